"""`rollhouse fit scod`."""

import os
from typing import Annotated, Any, Literal

import tyro

from rollhouse.cli.arguments import Json, json_object
from rollhouse.terminal import print_table, printable


def scod(
    run: Annotated[str, tyro.conf.arg(metavar="RUN")],
    out: Annotated[str, tyro.conf.arg(metavar="DIR")],
    env_kwargs: Json = "{}",
    wrap: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    budget: float = 0.2,
    fallback: str | None = None,
    estimator: Literal["loss", "residual", "norm"] = "loss",
    outlier_weight: float = 0.75,
    inlier_share: float = 0.5,
    costs: tuple[float, float] | None = None,
    episodes: int = 1000,
    seed: int = 0,
    device: str | None = None,
) -> None:
    """Fit the rule by which a policy hands over to a fallback. `rollhouse eval DIR` then runs the two together.

    Args:
        run: The policy: a run of ppo, bc or llarp, or pretrained:NAME. Its own env is what counts as familiar.
        out: The new folder.
        env_kwargs: What turns the run's env into the deployment.
        wrap: A wrapper that the deployment adds, as NAME[:ARG]. May be repeated.
        budget: The share of steps to hand over.
        fallback: expert[:NAME], or your own module:function; by default, the expert that the run imitated.
        estimator: loss learns from unlabelled deployment states. residual and norm need only the familiar ones.
        outlier_weight: How much acting on an unfamiliar state counts, against a mistake on a familiar one.
        inlier_share: For residual and norm: the share of familiar states in deployment.
        costs: In place of a budget: the costs of handing over a familiar state, and of acting on an unfamiliar one.
        episodes: In each env. Half fit the estimator, and half calibrate it.
        seed: Seeds the episodes and the estimator.
        device: A torch device; by default, CUDA where there is one.
    """
    arguments: dict[str, Any] = locals() | {"env_kwargs": json_object(env_kwargs, "--env-kwargs")}
    from rollhouse.agents.handover.fitting import fit_hand_over
    from rollhouse.agents.handover.stored import CURVE

    found = fit_hand_over(**arguments)
    columns = [curve[name] for curve in found.curves.values() for name in ("rates", "results")]
    form = ".1%" if found.measure == "success" else ".2f"
    rows = [[f"{a:.1%}", f"{b:{form}}", f"{c:.1%}", f"{d:{form}}"] for a, b, c, d in zip(*columns, strict=True)]
    print_table(["handed over", found.measure, "at random", found.measure], rows)
    print("\n" + ", ".join(f"{name.replace('_', ' ')} {value:.1%}" for name, value in found.risks.items()))
    print(printable(f"wrote {out}; the curve is {os.path.join(out, CURVE)}"))


def main(argv: list[str]) -> None:
    tyro.cli(scod, args=argv, prog="rollhouse fit scod")
