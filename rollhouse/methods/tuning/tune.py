"""`tune`: the one loop of all the searches."""

import json
import math
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import rollhouse
from rollhouse.atomic_files import replace_atomically, writing
from rollhouse.credentials import redacted
from rollhouse.engine.config import dump_toml, read_toml
from rollhouse.errors import InputError, MissingExtraError, TrainingError, UntrustedError, unknown_name
from rollhouse.imports import Registry
from rollhouse.methods.tuning import trials as log
from rollhouse.methods.tuning.search import Search, Trial, described, succeeded
from rollhouse.runs.directory import Run
from rollhouse.runs.plots import picture
from rollhouse.runs.progress import say
from rollhouse.runs.trust import obeys_trust, require_trust
from rollhouse.terminal import printable

METHODS = Registry(
    {
        "random": "rollhouse.methods.tuning.search:RandomSearch",
        "decoupled-bo": "rollhouse.methods.decoupled_bo.search:DecoupledSearch",
        "quick-tune": "rollhouse.methods.quick_tune.search:QuickTune",
        "swap-nas": "rollhouse.methods.swap_nas.search:EncoderSearch",
    }
)
BEST, PLOT = "best.toml", "trials.png"


class Tuned(NamedTuple):
    """What `tune` found."""

    config: Path  # for `train`
    summary: list[str]
    trials: list[Trial]


@obeys_trust
def tune(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    budget: int | None = None,
    seconds: float | None = None,
    progress: bool = True,
    trust: bool = False,
) -> Tuned:
    """Run the search that a TOML `file` describes, or carry on with it if `out` already holds its trials."""
    path, folder = Path(file).expanduser(), Path(out).expanduser()
    table = read_toml(path) | {name: own for name, own in (("budget", budget), ("seconds", seconds)) if own is not None}
    require_trust(table, path)
    if not isinstance(method := table.get("method", "random"), str) or method not in METHODS:
        raise unknown_name("method", method, METHODS)
    kind: type[Search] = METHODS[method]
    try:
        given = kind.File.from_table(table)
        if not given.budget and not given.seconds:
            raise InputError("give a budget of trials, or of seconds")
        search = kind(given, path, folder)
    except (MissingExtraError, UntrustedError):
        raise
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    log.require_same_search(folder, complete := json.loads(json.dumps(redacted(asdict(given)))))

    with Run(folder).locked():
        log.begin(folder, complete)
        trials = [*map(search.completed, log.read_trials(folder))]
        max_trials, max_seconds = given.budget or math.inf, given.seconds or math.inf
        while len(trials) < max_trials and sum(t["seconds"] for t in trials) < max_seconds:
            start = time.perf_counter()
            if (proposal := search.propose(trials)) is None:
                break
            trial = {"trial": len(trials)} | proposal | _attempt(search, proposal, trials)
            trials.append(trial | {"seconds": time.perf_counter() - start})
            log.append(folder, shown := redacted(trials[-1]))
            said = {name: shown[name] for name in proposal if name != "point"} | shown["point"]
            outcome = f"failed: {shown['error']}" if "error" in trial else search.outcome(trial)
            say(printable(f"trial {trial['trial']}: {described(said)}: {outcome}"), progress)
        if not succeeded(trials):
            raise TrainingError(f"no trial has succeeded{': ' + trials[-1]['error'] if trials else ''}")
        config, summary = search.best(trials)
        with writing(folder):
            replace_atomically(folder / BEST, dump_toml(config, {"rollhouse": rollhouse.__version__}))
            replace_atomically(folder / PLOT, picture(search.panels(trials), PLOT))
    return Tuned(folder / BEST, summary, trials)


def _attempt(search: Search, proposal: Trial, trials: list[Trial]) -> dict[str, Any]:
    try:
        outcome = search.run(proposal, trials)
    except (MissingExtraError, UntrustedError):
        raise
    except Exception as error:  # a user's env or agent may raise anything
        if isinstance(error.__context__, OSError) and isinstance(error, TrainingError):
            raise  # a full disk is not the trial's fault
        return {"error": f"{type(error).__name__}: {error}"}
    return outcome if math.isfinite(outcome["score"]) else {"error": f"its score is {outcome['score']}"}
