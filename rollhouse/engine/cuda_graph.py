"""One call as CUDA graphs, with Python between them wherever the call asked for it."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream can't be captured, and libraries must have met the other one before a capture."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


class CudaGraphs:
    """Recording runs nothing, so after a failure the call can still be made eagerly."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        self.steps: list[Callable[[], None]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Enter it on the side stream."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # what the eager calls left cached can't be freed during a capture
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would end the capture
        try:
            self._begin()
            try:
                yield
            except BaseException:
                with suppress(RuntimeError):
                    self._end()
                raise
            self._end()
        finally:
            if collecting:
                gc.enable()

    def interrupt(self, call: Callable[[], None]) -> None:
        """Run Python here in each replay."""
        self._end()
        self.steps.append(call)
        self._begin()

    def replay(self) -> None:
        for step in self.steps:
            step()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()
        self.steps.append(self._graph.replay)
