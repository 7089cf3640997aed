"""`rollhouse train AGENT`: its flags are the fields of that agent's config."""

import argparse
import dataclasses
import json
import os
from typing import Annotated, Any, get_type_hints

import tyro

from rollhouse.agents.registry import AGENTS
from rollhouse.cli import COMMANDS
from rollhouse.cli.arguments import json_object
from rollhouse.errors import InputError
from rollhouse.runs.config import Config, merge_env_kwargs
from rollhouse.runs.progress import waiting

_AGENT_NAMES = f"{', '.join(AGENTS)} or module:Class"
_OPTIONS = {
    "out": ("RUN", "The new run directory; by default, one under runs/."),
    "preset": ("NAME", "The agent's preset to start from; by default, cpu."),
    "config": ("FILE", "A TOML file to start from instead, such as a run's config.toml."),
}


def main(argv: list[str]) -> None:
    if argv[:1] in (["-h"], ["--help"]):
        about = f"AGENT is {_AGENT_NAMES}. Every agent has these flags; `rollhouse train AGENT --help` adds its own."
        _parse("train", "AGENT", Config(), ["--help"], about)
    if not argv or argv[0].startswith("-"):
        raise InputError(f"name the agent first: {_AGENT_NAMES}")
    run_command("train", argv[0], argv[1:])


def run_command(command: str, agent: str, flags: list[str]) -> None:
    with waiting("loading torch", visible="RANK" not in os.environ):
        from rollhouse.agents.configuring import configure
        from rollhouse.agents.fitting.fit import with_source
        from rollhouse.agents.training import train
        from rollhouse.engine import distributed

    distributed.join()
    # These decide the defaults of all the others, so they are read first.
    early = argparse.ArgumentParser(f"rollhouse {command} {agent}", add_help=False, allow_abbrev=False)
    sources = ("env", "init", *(("run", "dataset") if command == "fit" else ()))
    for name in (*sources, "preset", "config"):
        early.add_argument(f"--{name}")
    first = early.parse_known_args(flags)[0]
    given = with_source({name: getattr(first, name) for name in sources if getattr(first, name) is not None})
    defaults = configure(agent, given, first.preset, first.config)

    about = "The defaults shown are the preset's. Add --env ID to see those for that env."
    parsed = _parse(command, agent, defaults, flags, about) | ({"run": given["run"]} if "run" in given else {})
    for name, default in defaults.to_settings().items():
        if not isinstance(default, dict):
            given[name] = parsed[name]
        elif parsed[name] != json.dumps(default):
            given[name] = merge_env_kwargs(
                given.get(name, {}), json_object(parsed[name], "--" + name.replace("_", "-"))
            )
    given["wrap"] = parsed["wrap"] or defaults.wrap
    train(agent, out=parsed["out"], preset=first.preset, config=first.config, **given)


def _parse(command: str, agent: str, defaults: Config, argv: list[str], about: str) -> dict[str, Any]:
    """The command's own flags and the config's fields, whose present values are the defaults."""
    hints = get_type_hints(type(defaults))
    flags: list[Any] = [
        (name, Annotated[str | None, tyro.conf.arg(metavar=metavar, help=text, help_behavior_hint="")], None)
        for name, (metavar, text) in _OPTIONS.items()
    ]
    for field in dataclasses.fields(defaults):
        hint, default, text = hints[field.name], getattr(defaults, field.name), field.metadata.get("help", "")
        metavar = None
        if isinstance(default, dict):
            hint, default, metavar = str, json.dumps(default), "JSON"
        elif field.name == "seed":
            hint, default, metavar = tuple[int, ...], (default,), "INT [INT ...]"
            text += " Several give a run each."
        elif field.name == "wrap":
            hint, default, metavar = tyro.conf.UseAppendAction[tuple[str, ...]], (), "NAME[:ARG]"
        flags.append((field.name, Annotated[hint, tyro.conf.arg(help=text, metavar=metavar)], default))
    description = f"{COMMANDS[command]}\n\n{about}"
    schema = dataclasses.make_dataclass("Flags", flags)
    return dict(vars(tyro.cli(schema, args=argv, prog=f"rollhouse {command} {agent}", description=description)))
