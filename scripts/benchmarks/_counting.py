"""Counting what a rehearsal would ask of a GPU. Each torch operator that computes is taken for one kernel."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rollhouse.engine.capture import capturing
from rollhouse.engine.tape import _HOST_READS, _WAITING, _WAITING_TAGS, Tape


class Tally:
    """Counts "launches" by the host, "kernels" inside the graphs among those, and "reads" that wait for the device."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.hidden = False  # inside a replay
        self.fetched: set[int] = set()  # the addresses of copies to the host, which nothing waits for

    @contextmanager
    def counting(self) -> Iterator[Counter[str]]:
        replay = Tape.replay

        def counted(tape: Tape) -> None:
            self.counts["launches"] += sum(not python for python, _ in groupby(tape.steps, callable))
            self.counts["kernels"] += sum(_computes(step.function) for step in tape.operations)
            self.hidden = True
            replay(tape)
            self.hidden = False

        with mock.patch.object(Tape, "replay", counted), _Reads(self), _Launches(self):
            yield self.counts


class _Reads(TorchFunctionMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "copy_" and kwargs.get("non_blocking"):
            self.tally.fetched.add(args[0].data_ptr())
        # Memory that can't be resized is NumPy's, and so the host's.
        if (
            name in _HOST_READS
            and args[0].data_ptr() not in self.tally.fetched
            and args[0].untyped_storage().resizable()
        ):
            self.tally.counts["reads"] += 1
        return function(*args, **kwargs)


class _Launches(TorchDispatchMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _computes(function) and (capturing() or not self.tally.hidden):  # Python between two graphs counts
            self.tally.counts["launches"] += 1
            self.tally.counts["reads"] += _waits(function, args, kwargs or {})
        return function(*args, **(kwargs or {}))


def _waits(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = function.overloadpacket.__name__
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _WAITING or (bool(_WAITING_TAGS & {*function.tags}) and kwargs.get("output_size") is None)


def _computes(function: Any) -> bool:
    name = function.overloadpacket.__name__
    free = function.is_view or torch.Tag.inplace_view in function.tags or function.namespace == "profiler"
    return not (free or "empty" in name or name in ("_local_scalar_dense", "_unsafe_view"))
