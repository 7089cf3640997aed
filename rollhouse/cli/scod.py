"""`rollhouse fit scod`."""

import os
from typing import Any

from rollhouse.cli import arguments
from rollhouse.cli.arguments import Folder, Json, json_object, passes_on
from rollhouse.terminal import print_table, printable


@passes_on("rollhouse.methods.scod.fit:fit_hand_over")
def scod(
    run: str,
    out: Folder,
    env_kwargs: Json = "{}",
    wrap: tuple[str, ...] = (),
    fallback: str | None = None,
    device: str | None = None,
    **terms: Any,
) -> None:
    """Fit the rule by which a policy hands over to a fallback. `rollhouse eval DIR` then runs the two together.

    Args:
        run: The policy: a run of ppo, bc or llarp, or pretrained:NAME. Its own env is the in-distribution one.
        out: The new folder.
        env_kwargs: What turns the run's env into the deployment.
        wrap: A wrapper that the deployment adds. May be repeated.
        budget: The share of steps to hand over.
        fallback: expert[:NAME], or your own module:function; by default, the expert that the run imitated.
        estimator: disagreement, the default, learns where the fallback acts otherwise. loss, residual and norm look
            for outliers, and loss is the default with --costs or --outlier-weight.
        outlier_weight: The weight of acting on an out-of-distribution state, against a mistake in distribution.
        inlier_share: For residual and norm: the share of in-distribution states in deployment.
        costs: In place of a budget: the costs of handing over an inlier, and of acting on an outlier.
        episodes: In each env. Half fit the estimator, and half calibrate it.
        seed: Seeds the episodes and the estimator.
    """
    from rollhouse.methods.scod.fit import fit_hand_over
    from rollhouse.methods.scod.stored import CURVE

    kwargs = json_object(env_kwargs, "--env-kwargs")
    found = fit_hand_over(run, out, env_kwargs=kwargs, wrap=wrap, fallback=fallback, device=device, **terms)
    columns = [curve[name] for curve in found.curves.values() for name in ("rates", "results")]
    form = ".1%" if found.measure == "success" else ".2f"
    rows = [[f"{a:.1%}", f"{b:{form}}", f"{c:.1%}", f"{d:{form}}"] for a, b, c, d in zip(*columns, strict=True)]
    print_table(["handed over", found.measure, "at random", found.measure], rows)
    risks = [f"{name.replace('_', ' ')}: {value:.1%}" for name, value in found.risks.items()]
    print("", *risks, *found.verdicts, sep="\n")
    print(printable(f"wrote {out}; the curve is {os.path.join(out, CURVE)}"))


def main(argv: list[str]) -> None:
    """Run the command with the flags `argv`."""
    arguments.run("fit scod", scod, argv)
