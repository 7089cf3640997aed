"""Run one benchmark, hold its figures to their targets, and write them to results/benchmark-NAME.json."""

import json
import pkgutil
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import tyro

from rollhouse.errors import InputError, unknown_name

SCRIPTS = Path(__file__).resolve().parent
_MODULES = [module.name for module in pkgutil.iter_modules([str(SCRIPTS / "benchmarks")])]
NAMES = sorted(name for name in _MODULES if name != "harness" and not name.startswith("_"))


@dataclass
class Arguments:
    """Run one benchmark and hold its figures to their targets. Use a quiet machine."""

    name: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="NAME", help=f"One of: {', '.join(NAMES)}.")]
    part: str = ""
    """Of a benchmark that runs in parts: training or scores."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """By default results/benchmark-NAME.json, with the part and cuda after NAME where they apply."""
    device: str = "cpu"
    """cpu, cuda or cuda:N."""
    quick: bool = False
    """Only check that the benchmark runs: the figures mean nothing, and are written only to --out."""


def describe(comparison: dict[str, Any]) -> str:
    from benchmarks.harness import figure

    if comparison["value"] is None:
        return f"{comparison['name']}: not measured"
    line = f"{comparison['name']} = {figure(comparison['value'])}"
    for bound in ("at_least", "at_most"):
        if comparison[bound] is not None:
            line += f", target {bound.replace('_', ' ')} {figure(comparison[bound])}"
    return line + {True: ": holds", False: ": FAILS", None: ""}[comparison["holds"]]


def run(arguments: Arguments) -> None:
    # Worker processes import this script again, and need none of these.
    import torch
    from benchmarks.harness import Options

    if arguments.name not in NAMES:
        raise unknown_name("benchmark", arguments.name, NAMES)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if arguments.device not in (["cpu", "cuda", *gpus] if gpus else ["cpu"]):
        raise InputError(f"this machine has no device {arguments.device!r}")
    device, module = torch.device(arguments.device), import_module(f"benchmarks.{arguments.name}")
    parts = list(getattr(module, "PARTS", ()))
    if arguments.part not in (parts or [""]):
        raise InputError(f"{arguments.name} takes " + (f"a --part: {', '.join(parts)}" if parts else "no --part"))
    name = f"{arguments.name}-{arguments.part}" if parts else arguments.name
    out = arguments.out
    if out is None and not arguments.quick:
        suffix = "" if device.type == "cpu" else f"-{device.type}"
        out = SCRIPTS.parent / "results" / f"benchmark-{name}{suffix}.json"
    if out is not None:
        if out.is_dir():
            raise InputError(f"--out must name a file, and {str(out)!r} is a directory")
        out.parent.mkdir(parents=True, exist_ok=True)

    start = time.perf_counter()
    results = module.run(Options(device, arguments.quick, arguments.part))
    document = results.document(name, time.perf_counter() - start)
    for comparison in document["comparisons"]:
        print(describe(comparison))
    if out is not None:
        out.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n")
        print(f"Wrote {out}", file=sys.stderr)


if __name__ == "__main__":
    try:
        run(tyro.cli(Arguments, config=(tyro.conf.FlagCreatePairsOff,)))
    except (InputError, OSError) as error:
        print(f"benchmark.py: {error}", file=sys.stderr)
        sys.exit(2)
