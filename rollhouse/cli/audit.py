"""`rollhouse tasks audit`: train-test similarity."""

from collections.abc import Sequence
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rollhouse.cli.arguments import File
from rollhouse.errors import InputError
from rollhouse.runs.plots import Panel, picture, require_picture_name
from rollhouse.stored import read_lines, require_new, write_new
from rollhouse.terminal import print_table, printable

if TYPE_CHECKING:
    from torch import Tensor

    from rollhouse.envs.rearrange.tasks.task import Task

Source = Annotated[str, "TASKS"]
CLOSEST, BINS = 3, 5


def audit(
    train: str,
    /,
    test: Source = "test",
    views: tuple[Literal["text", "goal", "image"], ...] = ("text", "goal"),
    limit: int | None = None,
    episodes_file: File = None,
    plot: File = None,
    prune: Literal["gap", "near", "far"] | None = None,
    reference: Source = "",
    keep: float = 0.5,
    out: File = None,
    text_model: str | None = None,
    image_model: str | None = None,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Measure each test task's similarity to its nearest training task, and prune training tasks by it.

    Args:
        train: A task file, or a shipped split such as train.
        test: The same, for the test tasks.
        views: What to embed: the instruction (text), the goal, or a frame of the scene (image).
        limit: Use a random sample of this many training tasks, and of the reference.
        episodes_file: A file from `eval --episodes-out` on the test tasks, to show the success rate against similarity.
        plot: A new .png, .svg or .pdf file for the distributions.
        prune: gap drops each task that lies closer to a test task than the reference does, in any view. near and far
            drop the nearest or the farthest, in the first view.
        reference: For gap: the tasks whose similarity to each test task sets its threshold.
        keep: For near and far: the fraction to keep.
        out: The new task file for the tasks that are kept.
        text_model: The text encoder; by default, all-MiniLM-L6-v2.
        image_model: The vision encoder; by default, dinov2-small.
        seed: The random seed of --limit's sample.
    """
    from rollhouse.data.similarity import gap_prune, nearest, rank_prune
    from rollhouse.envs.rearrange import load_tasks, save_tasks, task_vectors

    if (prune is None) != (out is None) or (prune == "gap") != bool(reference):
        raise InputError("--prune and --out go together, and so do --prune gap and --reference")
    if not views or not 0 < keep <= 1:
        raise InputError("--views needs at least one view, and --keep a fraction above 0 and up to 1")
    for path in filter(None, (out, plot)):
        require_new(path)
    if plot:
        require_picture_name(plot)
    pool, tests = load_tasks(train, limit, seed), load_tasks(test)
    outcomes = _outcomes(episodes_file, tests) if episodes_file else []
    sets = [pool, tests, *([load_tasks(reference, limit, seed)] if reference else [])]
    kept = set(range(len(pool)))
    report: dict[str, Any] = {}
    similarities: dict[str, Tensor] = {}
    for view in dict.fromkeys(views):
        vectors = task_vectors(sets, view, {"text": text_model, "image": image_model}.get(view), visible=True)
        similarities[view], indices = nearest(vectors[1], vectors[0])
        report[view] = summarise(tests, [pool[index] for index in indices], similarities[view], outcomes)
        if prune == "gap":
            kept &= set(gap_prune(*vectors).tolist())
        elif prune and view == views[0]:
            kept = set(rank_prune(vectors[0], vectors[1], round(keep * len(pool)), prune).tolist())
    if plot:
        write_new(plot, picture(_panels(tests, similarities, report), plot))
    if out and not kept:
        raise InputError(f"pruning would keep none of the {len(pool):,} tasks; a larger --reference keeps more")
    if out:
        save_tasks([pool[index] for index in sorted(kept)], out)
    if json:
        print(dumps({"train": len(pool), "test": len(tests), "views": report} | ({"kept": len(kept)} if out else {})))
        return
    for name, found in report.items():
        _print_view(name, found)
    total = f"of {len(pool):,}"
    print(printable(f"kept {len(kept):,} {total} tasks in {out}" if out else f"{total} training tasks"))


def summarise(
    tests: "Sequence[Task]", neighbours: "Sequence[Task]", cosines: "Tensor", outcomes: Sequence[tuple[int, bool]] = ()
) -> dict[str, Any]:
    """Quantiles for each split, the closest pairs, and the success of episodes in bins of their tasks' similarity."""
    import numpy as np

    from rollhouse.data.similarity import TOLERANCE

    values, splits = cosines.numpy(), {}
    for split in dict.fromkeys(task.split for task in tests):
        own = values[[task.split == split for task in tests]]
        quantiles = dict(zip(("p10", "median", "p90"), np.quantile(own, [0.1, 0.5, 0.9]).tolist(), strict=True))
        splits[split] = {"tasks": len(own), **quantiles, "duplicates": int((own >= 1 - TOLERANCE).sum())}
    closest = [
        {"similarity": float(values[i]), "test": tests[i].id, "train": neighbours[i].id}
        | {"test_instruction": tests[i].instruction, "train_instruction": neighbours[i].instruction}
        for i in np.argsort(-values, kind="stable")[:CLOSEST]
    ]
    ranked = np.array(sorted((values[task], success) for task, success in outcomes)).reshape(-1, 2)
    # By value, so that equally similar tasks share a bin.
    bins = np.searchsorted(ranked[:, 0].round(6), ranked[:, 0].round(6)) * BINS // max(1, len(ranked))
    means = [(ranked[bins == index].mean(0).tolist(), int((bins == index).sum())) for index in np.unique(bins)]
    success = [{"similarity": mean[0], "success_rate": mean[1], "episodes": count} for mean, count in means]
    return {"splits": splits, "closest": closest} | ({"success": success} if outcomes else {})


def _outcomes(path: str, tests: "Sequence[Task]") -> list[tuple[int, bool]]:
    outcomes = []
    for place, row in read_lines(path, "episodes")[1]:
        task, success = row.get("task"), row.get("success")
        known = type(task) is int and 0 <= task < len(tests) and row.get("split") == tests[task].split
        if not known or not isinstance(success, bool):
            raise InputError(f"{place} is not an episode of these test tasks, as `eval --episodes-out` writes them")
        outcomes.append((row["task"], success))
    return outcomes


def _panels(tests: "Sequence[Task]", similarities: "dict[str, Tensor]", report: dict[str, Any]) -> list[Panel]:
    panels = []
    for view, values in similarities.items():
        lines = {}
        for split in report[view]["splits"]:
            own = values[[task.split == split for task in tests]].sort().values.tolist()
            lines[split] = own, [(rank + 1) / len(own) for rank in range(len(own))]
        panels.append(Panel("cosine with the nearest training task", "fraction of tasks at or below", lines, view))
    bins = {view: found["success"] for view, found in report.items() if "success" in found}
    lines = {view: ([b["similarity"] for b in own], [b["success_rate"] for b in own]) for view, own in bins.items()}
    return [*panels, *([Panel("cosine with the nearest training task", "success rate", lines)] if lines else [])]


def _print_view(view: str, found: dict[str, Any]) -> None:
    rows = [
        [split, str(own["tasks"]), *(f"{own[name]:.3f}" for name in ("p10", "median", "p90")), str(own["duplicates"])]
        for split, own in found["splits"].items()
    ]
    print_table([view, "tasks", "10%", "median", "90%", "duplicates"], rows)
    for pair in found["closest"]:
        line = "  {similarity:.3f}  {test}: {test_instruction!r} | {train}: {train_instruction!r}".format(**pair)
        print(printable(line))
    if "success" in found:
        print("  success: " + ", ".join("{success_rate:.0%} at {similarity:.2f}".format(**b) for b in found["success"]))
    print()
