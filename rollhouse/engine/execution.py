"""How tensor code is run: eagerly, as CUDA graphs, compiled too, or rehearsed on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Execution:
    """The execution mode: whether to capture graphs, to compile them, and to rehearse on the CPU."""

    graphs: bool = True  # `captured` functions are recorded once, and then replayed
    compiler: str | Callable[..., Any] | None = None  # the `torch.compile` back end of `fused` functions
    rehearse: bool = False  # CPU tensors take the path that CUDA's take

    def off_host(self, device: torch.device) -> bool:
        """Whether tensors on `device` take the GPU's code path, which never reads their values."""
        return device.type == "cuda" or (self.rehearse and device.type == "cpu")

    def describe(self, device: torch.device) -> str:
        """A few words for the progress line. A plain CPU run needs none."""
        if not self.off_host(device):
            return ""
        if self.rehearse:
            return "rehearsal" if self.graphs else "eager rehearsal"
        return "eager" if not self.graphs else "compiled CUDA graphs" if self.compiler else "CUDA graphs"


DEFAULT_EXECUTION = Execution()
_current = ContextVar("execution", default=DEFAULT_EXECUTION)
current_execution = _current.get


@contextmanager
def executing(execution: Execution) -> Iterator[None]:
    """What is built and run inside follows `execution`."""
    token = _current.set(execution)
    try:
        yield
    finally:
        _current.reset(token)
