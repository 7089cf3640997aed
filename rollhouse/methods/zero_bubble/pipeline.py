"""One process's stage of a pipeline: its passes in a schedule's order, and a step that is validated afterwards.

The split backward pass is `torch.distributed.pipelining`'s. Its runners need one shape for all microbatches and end
each step with all stages idle, so the loop is ours.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

from rollhouse.engine import distributed
from rollhouse.methods.zero_bubble.optimizer import RollbackAdam
from rollhouse.methods.zero_bubble.schedules import Costs


class Microbatch(NamedTuple):
    """One microbatch's forward pass through this stage."""

    # From what the stage before sent (None in the first) to what the next one gets, or in the last to the loss.
    forward: Callable[[Tensor | None], Tensor]
    incoming: tuple[int, ...]  # the shape of what it is sent, as float32


@cache
def _channels() -> tuple[Any, Any, Any]:
    """A group each for activations, gradients and norms, so that none queues behind another kind."""
    return dist.new_group(), dist.new_group(), dist.new_group(backend="gloo")


class Pipeline:
    """Runs this process's stage. With `post_validation`, it steps before the global gradient norm is known."""

    def __init__(self, optimizer: RollbackAdam, device: torch.device, max_grad_norm: float, post_validation: bool):
        self.optimizer, self.device, self.post_validation = optimizer, device, post_validation
        self.stage, self.last = distributed.rank(), distributed.world_size() - 1
        self.max_norm = max_grad_norm or math.inf
        self.forward_group, self.backward_group, self.norm_group = _channels()
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.found_norms: list[float] = []
        self.redone = 0
        self._sent: list[Any] = []
        self._unvalidated: tuple[float, bool] | None = None  # the lr of the last step, and whether it was taken

    def train(self, minibatches: Iterable[Sequence[Microbatch]], order: Sequence[str], fused: bool, lr: float) -> None:
        """A step for each minibatch. One whose gradient is not finite is skipped."""
        self.seconds.clear()
        self.found_norms, self.redone = [], 0
        warm_ups = [passes.index("B") for passes in order[:-1]] + [0]
        with distributed.communicating():
            for microbatches in minibatches:
                begun: list[tuple[Tensor | None, Tensor]] = []
                if self._unvalidated:
                    begun = [self._forward(own) for own in microbatches[: warm_ups[self.stage]]]
                    if not self._validate():
                        for stale in microbatches[len(begun) : warm_ups[self.stage - 1] if self.stage else 0]:
                            self._receive(stale.incoming, self.stage - 1, self.forward_group)
                        begun, self.redone = [], self.redone + 1
                self.optimizer.clear()
                self._run(microbatches, order[self.stage][len(begun) :], begun, fused)
                self._step(lr)
            if self._unvalidated:
                self._validate()
            while self._sent:
                self._sent.pop().wait()

    def costs(self, shape: tuple[int, ...]) -> Costs:
        """The latest passes' times, averaged over the stages that split theirs; and the time to send `shape`."""
        start, message = time.perf_counter(), torch.zeros(shape, device=self.device)
        for turn in range(4):  # the first only brings the stages together
            start = time.perf_counter() if turn == 1 else start
            with distributed.communicating():
                dist.broadcast(message, turn % 2, self.forward_group)
        times = [*(median(self.seconds[kind]) for kind in "FBW"), (self._now() - start) / 3]
        return Costs(*(distributed.total(torch.tensor(times) * (self.stage > 0)) / self.last).tolist())

    def _run(self, microbatches: Sequence[Microbatch], passes: str, begun: list[Any], fused: bool) -> None:
        waiting, running, weight_passes = deque(microbatches[len(begun) :]), deque(begun), deque[Callable[[], Any]]()
        del begun[:]  # so that a microbatch's memory goes with its W
        for kind in passes:
            if kind == "F":
                running.append(self._forward(waiting.popleft()))
            elif kind == "B":
                weight_passes.append(self._backward(running.popleft(), fused))
            else:
                start = self._now()
                weight_passes.popleft()()
                self.seconds["W"].append(self._now() - start)

    def _forward(self, microbatch: Microbatch) -> tuple[Tensor | None, Tensor]:
        given = None
        if self.stage:
            given = self._receive(microbatch.incoming, self.stage - 1, self.forward_group).requires_grad_()
        start, output = self._now(), microbatch.forward(given)
        self.seconds["F"].append(self._now() - start)
        if self.stage < self.last:
            self._send(output, self.stage + 1, self.forward_group)
        return given, output

    def _backward(self, passed: tuple[Tensor | None, Tensor], fused: bool) -> Callable[[], Any]:
        """Returns the W pass."""
        given, output = passed
        gradient = self._receive(output.shape, self.stage + 1, self.backward_group) if self.stage < self.last else None
        if given is None:  # nothing waits for the first stage, so its whole backward pass is its W
            self.seconds["B"].append(0.0)
            return lambda: output.backward(gradient)
        start, weights, groups = self._now(), self.optimizer.parameters, None
        if fused or not weights:
            output.backward(gradient)
        else:
            # The function detaches its outputs in place, and Python must still own their graph for W.
            gradients = None if gradient is None else [gradient]
            _, groups = stage_backward_input([output * 1], gradients, [given], iter(weights))
        self.seconds["B"].append(self._now() - start)
        self._send(torch.zeros_like(given) if given.grad is None else given.grad, self.stage - 1, self.backward_group)
        return lambda: groups and stage_backward_weight(iter(weights), groups)

    def _step(self, lr: float) -> None:
        squares = torch.tensor(self.optimizer.squared_norm(), dtype=torch.float64)
        if not self.post_validation:
            dist.all_reduce(squares, group=self.norm_group)
            self._step_by(squares.sqrt().item(), lr)
            return
        if self.stage:
            squares += self._receive_norm(self.stage - 1)
        for stage in [self.stage + 1] if self.stage < self.last else range(self.last):
            self._send(squares, stage, self.norm_group)
        self._running_total, optimistic = squares, self._is_valid(squares.sqrt().item())
        self._unvalidated = lr, optimistic
        if optimistic:
            self.optimizer.step(lr)

    def _validate(self) -> bool:
        """Whether the optimistic step was right. If not, roll it back and redo it with clipping."""
        assert self._unvalidated
        (lr, taken), self._unvalidated = self._unvalidated, None
        norm = (self._running_total if self.stage == self.last else self._receive_norm(self.last)).sqrt().item()
        if self._is_valid(norm):
            self.found_norms.append(norm)
            return True
        if taken:
            self.optimizer.rollback(lr)
        self._step_by(norm, lr)
        return False

    def _is_valid(self, norm: float) -> bool:
        return math.isfinite(norm) and norm <= self.max_norm

    def _step_by(self, norm: float, lr: float) -> None:
        self.found_norms.append(norm)
        if math.isfinite(norm):
            self.optimizer.step(lr, 1 / max(1.0, norm / self.max_norm))

    def _send(self, tensor: Tensor, stage: int, channel: Any) -> None:
        self._sent.append(dist.isend(tensor.detach().contiguous(), stage, channel))

    def _receive(self, shape: Sequence[int], stage: int, channel: Any) -> Tensor:
        dist.recv(tensor := torch.empty(tuple(shape), device=self.device), stage, channel)
        return tensor

    def _receive_norm(self, stage: int) -> Tensor:
        dist.recv(squares := torch.zeros((), dtype=torch.float64), stage, self.norm_group)
        return squares

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()
