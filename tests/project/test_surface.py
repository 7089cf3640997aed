"""What the manual has shown keeps working. At a release, run this file as a script to pin what it shows now."""

import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

PIN = Path(__file__).with_name("surface.json")


def parameters(thing):
    """`name` must be given, `name=` may be, and a leading `*` takes only a keyword."""
    try:
        declared = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "*" * (p.kind >= p.KEYWORD_ONLY)
        + p.name
        + "=" * (p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        for p in declared
    ]


def commands():
    """Each command's arguments, in the notation of `parameters`."""
    from rollhouse.cli import COMMANDS, arguments
    from rollhouse.cli import scod as handing_over

    found = {"fit scod": handing_over.scod}
    for command in sorted(COMMANDS.keys() - {"train", "fit", "motif"}):  # their flags are the settings
        with mock.patch.object(arguments, "run") as one, mock.patch.object(arguments, "run_one_of") as many:
            import_module(f"rollhouse.cli.{command}").main([])
        functions = many.call_args.args[1] if many.called else {"": one.call_args.args[1]}
        found |= {f"{command} {name}".strip(): function for name, function in functions.items()}
    for name, function in found.items():
        flags = arguments.flags_of(function)
        yield name, ["*" * (not f.positional) + f.name + "=" * (f.default is not arguments.NEEDED) for f in flags]


def surface():
    import checkout

    from rollhouse.api.registry import AGENTS, MODELS, agent_class, presets, pretrained_runs
    from rollhouse.envs.wrappers import WRAPPERS
    from rollhouse.ids import NATIVE_ENVS
    from rollhouse.imports import resolve
    from rollhouse.methods.tuning.tune import METHODS

    def keywords(names):
        return sorted(f"*{name}=" for name in names)

    found = {f"policy {name}": [] for name in pretrained_runs()}
    for name, path in checkout.modules().items():
        for public in import_module(name).__all__ if "\n__all__ = " in path.read_text() else ():
            thing = getattr(import_module(name), public)
            found[f"{name}.{public}"] = parameters(thing)
            own = (
                member
                for kind in getattr(thing, "__mro__", ())
                if kind.__module__.startswith("rollhouse")
                for member in vars(kind)
            )
            methods = {member for member in own if member[0] != "_" and inspect.isroutine(getattr(thing, member, None))}
            found |= {f"{name}.{public}.{member}": parameters(getattr(thing, member)) for member in methods}
    for name in AGENTS | MODELS:
        found[f"settings {name}"] = keywords(dict.fromkeys(agent_class(name).Config.setting_names()))
        found[f"presets {name}"] = keywords(presets(name))
    found |= {f"search {name}": keywords(at.File.__dataclass_fields__) for name, at in METHODS.items()}
    found |= {f"env {name}": parameters(resolve(native.reference)) for name, native in NATIVE_ENVS.items()}
    found |= {f"wrapper {name}": parameters(wrapper) for name, wrapper in WRAPPERS.items()}
    return found | {f"command {name}": flags for name, flags in commands()}


def documented(found, pages):
    """The part of a surface that these pages' code spans and examples show."""

    def shown(pages):
        code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`\n]+`", page, re.DOTALL))
        return {*re.findall(r"\w+", re.sub(r"(?<=\w)-", "_", code.replace("--no-", "--")))}

    everywhere, kept = shown(pages), {}
    for entry, own in found.items():
        kind, _, name = entry.partition(" ")
        if name or {*entry.split(".")[-2:]} <= everywhere:
            # Agents and fitters share the names of settings, so a flag counts only on a page that runs this one.
            running = re.compile(rf"""(train|fit)( |\("){name}\b""")
            words = shown(filter(running.search, pages)) if kind == "settings" else everywhere
            kept[entry] = [
                p for p in own if p[0] != "*" or not p.endswith("=") or p.strip("*=").replace("-", "_") in words
            ]
    return kept


def read_pin():
    return {name: own.split() for name, own in json.loads(PIN.read_text()).items()}


def breaks(old, new):
    """Whether some call that `old` takes would fail under `new`."""
    names, placed = {own.strip("*="): own for own in new}, [own.strip("=") for own in old if own[0] != "*"]
    return (
        [own.strip("=") for own in new[: len(placed)]] != placed
        or any(own.strip("*=") not in names for own in old)
        or any(not own.endswith("=") and own not in old and f"*{own}" not in old for own in new)
    )


def test_nothing_documented_is_lost():
    found = surface()
    assert {name: old for name, old in read_pin().items() if name not in found or breaks(old, found[name])} == {}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a b= *c= *d=", False),
        ("a= b= c=", False),
        ("b= a *c=", True),
        ("a b *c=", True),
        ("a b=", True),
        ("a b= *c= *d", True),
    ],
)
def test_the_rule_knows_a_break(new, broken):
    assert breaks(["a", "b=", "*c="], new.split()) == broken


if __name__ == "__main__":
    sys.path.append(str(PIN.parent.parent / "support"))
    manual = [page.read_text() for page in PIN.parents[2].glob("docs/*.md")]
    pinned, current = read_pin(), surface()
    for name, own in documented(current, manual).items():
        pinned[name] = [p for p in current[name] if p in own or p in pinned.get(name, ())]
    PIN.write_text(json.dumps({name: " ".join(own) for name, own in pinned.items()}, indent=0, sort_keys=True) + "\n")
