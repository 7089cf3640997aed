"""`rollhouse merge`."""

from typing import Annotated, Literal

import tyro

from rollhouse.errors import InputError
from rollhouse.runs.progress import waiting
from rollhouse.terminal import print_table, printable


def merge(
    base: str,
    runs: tuple[str, ...],
    /,
    out: Annotated[str, tyro.conf.arg(metavar="RUN")],
    rule: Literal["gradient-matching", "task-arithmetic", "average", "fisher"] = "gradient-matching",
    alpha: tuple[float, ...] = (1.0,),
    delta: float | None = None,
    base_weight: float = 1.0,
    episodes: int = 100,
) -> None:
    """Combine policies that were fine-tuned from one base.

    Args:
        base: The run that they were started from with --init.
        runs: The fine-tuned runs.
        out: The new run, which has the base's env.
        alpha: One weight for all the runs, or one for each. A negative one removes a run.
        delta: What is added to the base's Fisher, and so decides where no run cares about a weight.
        base_weight: A factor on the base's Fisher. A lower one moves gradient matching towards the fisher rule.
        episodes: How many to score the result on, in each run's env. With 0 and stored Fishers, no env is needed.
    """
    if episodes < 0:
        raise InputError(f"--episodes must be at least 0, not {episodes}")
    with waiting("merging"):
        from rollhouse.agents.evaluation import score_in_env_of
        from rollhouse.agents.transfer import merging

        weights = alpha[0] if len(alpha) == 1 else alpha
        merged = merging.merge(
            base,
            runs,
            out,
            rule=rule,
            alpha=weights,
            delta=merging.DELTA if delta is None else delta,
            base_weight=base_weight,
        )
    print(printable(f"wrote {out}"))
    rows, measure = [], "return"
    for run in runs if episodes else ():
        with waiting(f"scoring in the env of {printable(run)}"):
            scores = [score_in_env_of(run, source, episodes) for source in (base, run, merged)]
            measure = "success" if "success_rate" in scores[0] else "return"
            cells = [f"{s['success_rate']:.0%}" if measure == "success" else f"{s['return_mean']:.4g}" for s in scores]
            rows.append([run, *cells, f"{merging.mismatch(merged, run):.3g}"])
    if rows:
        print_table([f"{measure} in the env of", "base", "its own", "merged", "gradient mismatch"], rows)


def main(argv: list[str]) -> None:
    tyro.cli(merge, args=argv, prog="rollhouse merge")
