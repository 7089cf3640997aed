"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight matrix's gradient statistics.

Layers that read a frozen model's activations get badly scaled, correlated inputs, on which Adam converges slowly.
"""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollhouse.engine import distributed
from rollhouse.engine.capture import fused, uncaptured
from rollhouse.engine.tensors import Tensors, on_host, prefixed
from rollhouse.nn.optim import FlatAdam, Rate

LARGEST_SIDE = 1024  # a longer side of a matrix is not rotated
LARGEST_HOST_SIDE = 192  # up to this, a GPU leaves the eigenvectors to the host
WARMUP_STEPS = 20
_STATISTICS_DECAY, _STEPS_PER_BASIS, _EARLY_BASES = 0.97, 25, (1, 4, 10)


class _Bases:
    """The rotation of one matrix's rows (axis 0) and columns (axis 1), or of each axis of a kernel."""

    def __init__(self, weight: Tensor) -> None:
        self.axes = [axis for axis in range(weight.dim()) if 1 < weight.shape[axis] <= LARGEST_SIDE]
        self.vectors = {axis: torch.eye(weight.shape[axis], device=weight.device) for axis in self.axes}
        self.statistics = {axis: torch.zeros_like(vectors) for axis, vectors in self.vectors.items()}

    def state(self) -> Tensors:
        kinds = {"vectors": self.vectors, "statistics": self.statistics}
        return {f"{kind}{axis}": tensors[axis] for kind, tensors in kinds.items() for axis in self.axes}

    def observe(self, gradient: Tensor, due: Tensor | None = None) -> None:
        for axis, statistics in self.statistics.items():
            lines = gradient.movedim(axis, 0).flatten(1)
            if due is None:
                statistics.addmm_(lines, lines.T, beta=_STATISTICS_DECAY)
            else:
                statistics.copy_(torch.where(due, _STATISTICS_DECAY * statistics + lines @ lines.T, statistics))

    def rotate(self, matrix: Tensor, back: bool = False) -> Tensor:
        for axis, vectors in self.vectors.items():
            basis = vectors.T if back else vectors
            if matrix.dim() > 2:
                matrix = torch.tensordot(matrix, basis, ([axis], [0])).movedim(-1, axis)
            else:
                matrix = matrix @ basis if axis else basis.T @ matrix
        return matrix


def _refresh(all_bases: list[_Bases]) -> None:
    """Find the eigenvectors of all the statistics, those of one size in one call."""
    pairs = [(bases.statistics[axis], bases.vectors[axis]) for bases in all_bases for axis in bases.axes]
    ordered = sorted(pairs, key=lambda pair: len(pair[0]))
    groups = [[*group] for _, group in groupby(ordered, lambda pair: len(pair[0]))]
    # A non-finite gradient is left to reach the weights, where the driver reports it.
    stacks = [torch.stack([matrix / matrix.trace() for matrix, _ in group]).nan_to_num(0, 0, 0) for group in groups]
    for stack in stacks:
        stack.diagonal(0, 1, 2).add_(1e-9)
    small = [stack for stack in stacks if not on_host(stack) and stack.shape[1] <= LARGEST_HOST_SIDE]
    solved = [*_eigenvectors_by_host(small), *map(_eigenvectors, stacks[len(small) :])]
    for group, found in zip(groups, map(Tensor.contiguous, solved), strict=True):
        # Eigenvectors are not unique, so processes on different hardware could choose differently.
        distributed.share_from(0, [found])
        torch._foreach_copy_([kept for _, kept in group], found.unbind())


def _eigenvectors_by_host(stacks: list[Tensor]) -> list[Tensor]:
    """With one wait for the device, where its own solver waits for each size, and is no faster on small ones."""
    if not stacks:
        return []
    sizes = [stack.numel() for stack in stacks]
    parts = np.split(
        torch.cat([stack.flatten() for stack in stacks]).numpy(force=True), np.cumsum(sizes[:-1], dtype=int)
    )
    vectors = [
        np.linalg.eigh(part.reshape(stack.shape)).eigenvectors for part, stack in zip(parts, stacks, strict=True)
    ]
    found = torch.from_numpy(np.concatenate(vectors, axis=None)).to(stacks[0].device)
    return [part.view_as(stack) for part, stack in zip(found.split(sizes), stacks, strict=True)]


def _eigenvectors(matrices: Tensor) -> Tensor:
    try:
        return torch.linalg.eigh(matrices).eigenvectors
    except torch.linalg.LinAlgError:  # float32 can fail to converge where many eigenvalues are equal
        return torch.linalg.eigh(matrices.double()).eigenvectors.float()


class FlatSoap(FlatAdam):
    """SOAP on linear layers' weights. Embedding tables, vectors and convolutions get plain Adam."""

    betas = (0.9, 0.99)
    rotated: tuple[type[nn.Linear | nn.Conv2d], ...] = (nn.Linear,)

    def __init__(self, module: nn.Module, max_grad_norm: float, weight_decay: float = 0.0, eps: float = 1e-5) -> None:
        super().__init__(module, max_grad_norm, weight_decay, eps)
        linears = (layer.weight for layer in module.modules() if isinstance(layer, self.rotated))
        matrices = [weight for weight in linears if weight.requires_grad]
        self._bases = [_Bases(weight) for weight in matrices]
        self._spans = [(int(weight.storage_offset()), weight.shape) for weight in matrices]
        self._steps = 0  # a host copy of the state's, which saves a device sync
        for index, bases in enumerate(self._bases):
            self._state |= prefixed(f"matrix{index}", bases.state())

    def load_state_dict(self, state: Tensors) -> None:
        super().load_state_dict(state)
        self._steps = int(state["step"])

    def _clip_and_descend(self, gradient: Tensor, learning_rate: Rate) -> Tensor:
        norm = self._fused_clip(gradient)
        self._descend(gradient, learning_rate)
        return norm

    _fused_clip = fused(FlatAdam._clip)

    def _descend(self, gradient: Tensor, learning_rate: Rate) -> None:
        self._observe(gradient)
        uncaptured(self._refresh_if_due)
        self._descend_in_bases(gradient, learning_rate)

    @fused
    def _observe(self, gradient: Tensor) -> None:
        host, step = on_host(gradient), self._next_step()
        due = (step <= WARMUP_STEPS) | (step % 2 == 0)  # the statistics move slowly, and cost as much as a rotation
        for bases, own in zip(self._bases, self._matrices(gradient), strict=True) if not host or due else ():
            bases.observe(own, None if host else due)

    def _refresh_if_due(self) -> None:
        self._steps += 1
        if self._steps in _EARLY_BASES or self._steps % _STEPS_PER_BASIS == 0:
            means = [*zip(self._bases, self._matrices(self._state["mean"]), strict=True)]
            unrotated = [bases.rotate(mean, back=True) for bases, mean in means]
            _refresh(self._bases)
            for (bases, mean), plain in zip(means, unrotated, strict=True):
                mean.copy_(bases.rotate(plain))

    @fused
    def _descend_in_bases(self, gradient: Tensor, learning_rate: Rate) -> None:
        warmup = self._next_step() / WARMUP_STEPS
        learning_rate = learning_rate * (warmup.clamp(max=1) if isinstance(warmup, Tensor) else min(1.0, warmup))
        weights, decayed = self._matrices(self.weights), []
        for bases, own, weight in zip(self._bases, self._matrices(gradient), weights, strict=True):
            own.copy_(bases.rotate(own))
            decayed.append(weight * (1 - learning_rate * self.weight_decay))
            weight.zero_()  # so that Adam leaves its rotated update here
        FlatAdam._descend(self, gradient, learning_rate)
        for bases, weight, before in zip(self._bases, weights, decayed, strict=True):
            weight.copy_(before + bases.rotate(weight, back=True))

    def _next_step(self) -> Any:
        step = self._state["step"]
        return int(step) + 1 if on_host(step) else step + 1

    def _matrices(self, flat: Tensor) -> list[Tensor]:
        return [flat[start : start + shape.numel()].view(shape) for start, shape in self._spans]


class ConvolutionSoap(FlatSoap):
    """SOAP on convolutions' kernels too."""

    rotated = (nn.Linear, nn.Conv2d)


OPTIMIZERS: dict[str, type[FlatAdam]] = {"adam": FlatAdam, "soap": FlatSoap}
