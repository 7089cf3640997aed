"""`rollhouse motif`: the steps that `rollhouse train motif` takes before RL, one at a time and with the same flags."""

import argparse
import dataclasses
import json
from typing import Annotated, Any, get_type_hints

import tyro

from rollhouse.cli.arguments import json_object
from rollhouse.errors import unknown_name
from rollhouse.terminal import printable

# For each step: what it does, what it reads, what it writes, and its settings.
STEPS = {
    "collect": (
        "Play an env, and count its captions.",
        None,
        "FILE",
        (
            "env",
            "env_kwargs",
            "wrap",
            "caption_key",
            "collect_policy",
            "collect_episodes",
            "collect_env_kwargs",
            "device",
        ),
    ),
    "annotate": (
        "Have a judge label pairs of captions. Run it again after a stop, and it goes on from the cache.",
        "CAPTIONS",
        "FILE",
        ("goal", "judge", "strategy", "judge_kwargs", "pairs", "frequency_power"),
    ),
    "fit": (
        "Fit a reward model to labelled pairs.",
        "PREFERENCES",
        "DIR",
        ("reward_network", "reward_updates", "reward_learning_rate", "reward_batch_size", "held_out", "device"),
    ),
}
SHOWN = 5


def main(argv: list[str]) -> None:
    step, *flags = argv or ["--help"]
    if step in ("-h", "--help"):
        print("usage: rollhouse motif STEP [--help]\n")
        print("\n".join(f"  {name:10}{about.partition('. ')[0].rstrip('.')}." for name, (about, *_) in STEPS.items()))
        print("\nThen train with `rollhouse train motif --reward DIR`, or any agent with `--wrap motif:DIR`.")
        return
    if step not in STEPS:
        raise unknown_name("step", step, STEPS)
    from rollhouse.agents.motif import steps
    from rollhouse.agents.motif.exhibits import shown
    from rollhouse.llm_bridges.preferences import CaptionCounts, Preferences
    from rollhouse.stored import require_new

    config, source, out = _parse(step, flags)
    require_new(out)
    if step == "collect":
        captions = steps.collect(config, visible=True)
        captions.save(out)
        lines = [f"wrote {len(captions.counts):,} distinct captions of {captions.counts.total():,} to {out}"]
    elif step == "annotate":
        captions = CaptionCounts.load(source)
        with steps.judge_of(config, visible=True) as judge:
            labelled = steps.annotate(config, judge, captions, visible=True)
        labelled.save(out)
        ties, dropped = sum(pair.label == 0.5 for pair in labelled.pairs), labelled.about["dropped"]
        lines = [
            f"wrote {len(labelled.pairs):,} pairs to {out}: {ties:,} are ties, and {dropped:,} more were unreadable"
        ]
    else:
        model = steps.fit(config, Preferences.load(source), visible=True)
        model.save(out)
        ranked = [f"{z:6.2f}  {shown(caption)}" for caption, z in model.captions.items()]
        ranked = ranked if len(ranked) <= 2 * SHOWN else [*ranked[:SHOWN], "   ...", *ranked[-SHOWN:]]
        lines = ["     z  caption", *ranked, f"wrote the reward model to {out}"]
    print(printable("\n".join(lines)))


def _parse(step: str, argv: list[str]) -> tuple[Any, str, str]:
    """The config, the input and the output."""
    from rollhouse.agents.configuring import configure

    about, reads, writes, names = STEPS[step]
    early = argparse.ArgumentParser(f"rollhouse motif {step}", add_help=False, allow_abbrev=False)
    for name in ("env", "preset"):  # these decide the defaults of the others
        early.add_argument(f"--{name}")
    first = early.parse_known_args(argv)[0]
    given = {"env": first.env or ""}
    defaults = configure("motif", given, first.preset)

    arg, hints = tyro.conf.arg, get_type_hints(type(defaults))
    helps = {field.name: field.metadata["help"] for field in dataclasses.fields(defaults)}
    if reads:
        helps["env"] = "Take the defaults that the preset has for this env."
    flags: list[Any] = [("source", Annotated[tyro.conf.Positional[str], arg(metavar=reads)])] if reads else []
    flags.append(("out", Annotated[str, arg(metavar=writes, help="Where to write. It must not exist.")]))
    flags.append(("preset", Annotated[str | None, arg(metavar="NAME", help="By default, cpu.")], None))
    for name in dict.fromkeys(("env", *names, "label_seed")):
        hint, default, metavar = hints[name], getattr(defaults, name), None
        if isinstance(default, dict):
            hint, default, metavar = str, json.dumps(default), "JSON"
        elif name == "wrap":
            hint, metavar = tyro.conf.UseAppendAction[tuple[str, ...]], "NAME[:ARG]"
        flags.append((name, Annotated[hint, arg(help=helps[name], metavar=metavar)], default))
    schema = dataclasses.make_dataclass("Flags", flags)
    parsed = dict(vars(tyro.cli(schema, args=argv, prog=f"rollhouse motif {step}", description=about)))

    source, out, preset = parsed.pop("source", ""), parsed.pop("out"), parsed.pop("preset")
    for name, value in parsed.items():
        is_table = isinstance(getattr(defaults, name), dict)
        parsed[name] = json_object(value, "--" + name.replace("_", "-")) if is_table else value
    return configure("motif", parsed, preset), source, out
