"""`export`: a run's greedy policy as one file that torch or an ONNX runtime can run without rollhouse."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from rollhouse.api.config import one_run
from rollhouse.api.evaluation import own_env
from rollhouse.api.greedy_graph import GreedyGraph, trace
from rollhouse.api.loading import LoadedPolicy, load, read_checkpoint
from rollhouse.api.onnx_file import to_onnx
from rollhouse.atomic_files import replace_atomically
from rollhouse.engine.agent import Policy
from rollhouse.engine.spaces import choice_count
from rollhouse.errors import InputError, RollhouseError
from rollhouse.imports import require
from rollhouse.runs.trust import obeys_trust

FORMAT_VERSION = 1
ABOUT = "rollhouse.json"  # the description's name in either kind of file
TOLERANCE = 1e-3  # of a value, beside its own size
TRIED_BATCHES = (1, 33)

Runner = Callable[[dict[str, Any]], list[Tensor]]


@obeys_trust
def export(
    run: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    checkpoint: str = "latest",
    masks: bool | None = None,
    trust: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write the greedy policy of a run, or of `pretrained:NAME`, to `path`, which ends in `.pt2` or `.onnx`.

    The file takes `obs`, then `state` if the policy has a memory, then `action_mask` if `masks`; by default, if its
    env gave them. `options` are those of `load`. The file is first run, and must act as the loaded policy does.
    Returns the name, shape and dtype of each of its `inputs` and `outputs`, and the `env_wrappers`
    that it leaves to the env. The file holds these too.
    """
    path = Path(path).expanduser()
    if (suffix := path.suffix.lower()) not in (".pt2", ".onnx"):
        raise InputError(f"the file's name must end in .pt2 or .onnx, unlike {path.name!r}")
    for package in ("onnxscript", "onnxruntime") if suffix == ".onnx" else ():
        require(package, "onnx")
    loaded = load(run, checkpoint=checkpoint, device="cpu", **options)
    _require_exportable(loaded.network)
    masks = _had_masks(run, checkpoint, loaded) if masks is None else masks
    try:
        with _quietly():
            graph = GreedyGraph(loaded, masks).eval().requires_grad_(False)
            about = _described(graph) | {"env_wrappers": [*loaded.env_wrappers]}
            data, runner = (_as_onnx if suffix == ".onnx" else _as_pt2)(trace(graph), about)
            _require_equal(graph, runner, max(3, loaded.action_repeat + 1))
    except RollhouseError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        summary = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]:.400}"
        raise InputError(f"the policy of {os.fspath(run)} can't be exported as {suffix}: {summary}") from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_atomically(path, data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return about


def _require_exportable(network: Policy) -> None:
    if getattr(network, "plans", False):
        raise InputError("this policy plans at each step, which no file can hold; form='bsrp-lag' exports its actor")
    if getattr(getattr(network, "searcher", None), "simulations", 0):
        raise InputError("this policy searches at each step, which no file can hold; simulations=0 exports its network")
    if not network.capturable or getattr(network, "reads_on_host", False):
        raise InputError("this policy runs Python at each step, as to tokenise or parse text, so no file can hold it")


def _had_masks(run: str | os.PathLike[str], checkpoint: str, loaded: LoadedPolicy) -> bool:
    record = read_checkpoint(one_run(run), checkpoint).spec
    if "masked" in record or not any(map(choice_count, loaded.spec.action_spaces)):
        return bool(record.get("masked"))
    with own_env(run, 1, loaded.network) as env:  # an older run doesn't say
        return env.reset(seed=0).action_mask is not None


def _named(values: dict[str, Any]) -> dict[str, Tensor]:
    """Each tensor under its path, such as `obs.camera.rgb`."""
    found = pytree.tree_leaves_with_path(values)
    return {
        ".".join(str(getattr(step, "key", getattr(step, "idx", ""))) for step in path): part for path, part in found
    }


@torch.no_grad()
def _described(graph: GreedyGraph) -> dict[str, Any]:
    given = graph.examples(1)
    results = graph(*given.values())
    outputs = dict(zip(("action", "next_state"), results if "state" in given else [results], strict=False))
    about: dict[str, Any] = {"version": FORMAT_VERSION}
    for side, values in {"inputs": given, "outputs": outputs}.items():
        about[side] = {
            name: {"shape": ["batch", *part.shape[1:]], "dtype": str(part.dtype).removeprefix("torch.")}
            for name, part in _named(values).items()
        }
    return about | ({"agents": list(team.names)} if (team := graph.spec.team) else {})


def _as_pt2(program: torch.export.ExportedProgram, about: dict[str, Any]) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would name the paths of this machine
    torch.export.save(program, file := io.BytesIO(), extra_files={ABOUT: json.dumps(about)})
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda given: pytree.tree_leaves(module(*given.values()))


def _as_onnx(program: torch.export.ExportedProgram, about: dict[str, Any]) -> tuple[bytes, Runner]:
    import onnxruntime

    data = to_onnx(program, [*about["inputs"]], [*about["outputs"]], {ABOUT: json.dumps(about)})
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(given: dict[str, Any]) -> list[Tensor]:
        return [*map(torch.from_numpy, session.run(None, {name: t.numpy() for name, t in _named(given).items()}))]

    return data, run


@torch.no_grad()
def _require_equal(graph: GreedyGraph, runner: Runner, steps: int) -> None:
    for rows in TRIED_BATCHES:
        carried: dict[str, Any] = {}
        for seed in range(steps):
            given = graph.examples(rows, seed) | carried
            expected = pytree.tree_leaves(graph(*given.values()))
            same = [
                found.isclose(part, TOLERANCE, TOLERANCE).view(rows, -1).all(1)
                for found, part in zip(runner(given), expected, strict=True)
            ]
            # Rounding may tip a near tie in one row of many.
            if (~torch.stack(same).all(0)).sum() > (rows > 1):
                raise ValueError(f"its file acts differently from the policy, on a batch of {rows}")
            carried = {"state": expected[-1]} if "state" in given else {}


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch's exporters warn and log about their own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
