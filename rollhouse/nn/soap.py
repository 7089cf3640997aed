"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each weight matrix's gradient statistics.

Layers that read a frozen model's activations get badly scaled, correlated inputs, on which Adam crawls.
"""

import torch
from torch import Tensor, nn

from rollhouse.engine import distributed
from rollhouse.engine.tensors import Tensors, prefixed
from rollhouse.nn.optim import FlatAdam

LARGEST_SIDE = 1024  # a longer side of a matrix is left in its own basis
WARMUP_STEPS = 20
_STATISTICS_DECAY, _STEPS_PER_BASIS, _EARLY_BASES = 0.97, 25, (1, 4, 10)


class _Bases:
    """The rotation of one matrix's rows (axis 0) and columns (axis 1), or of each axis of a kernel."""

    def __init__(self, weight: Tensor) -> None:
        self.axes = [axis for axis in range(weight.dim()) if 1 < weight.shape[axis] <= LARGEST_SIDE]
        eyes = {axis: torch.eye(weight.shape[axis], device=weight.device) for axis in self.axes}
        self.vectors, self.statistics = eyes, {axis: torch.zeros_like(eye) for axis, eye in eyes.items()}

    def state(self) -> Tensors:
        kinds = {"vectors": self.vectors, "statistics": self.statistics}
        return {f"{kind}{axis}": tensors[axis] for kind, tensors in kinds.items() for axis in self.axes}

    def observe(self, gradient: Tensor) -> None:
        for axis, statistics in self.statistics.items():
            lines = gradient.movedim(axis, 0).flatten(1)
            statistics.addmm_(lines, lines.T, beta=_STATISTICS_DECAY)

    def refresh(self) -> None:
        for axis, statistics in self.statistics.items():
            # A non-finite gradient is left to reach the weights, where the driver reports it.
            scaled = (statistics / statistics.trace()).nan_to_num(0, 0, 0)
            scaled.diagonal().add_(1e-9)
            # Eigenvectors are not unique, so processes on different hardware could choose differently.
            vectors = distributed.from_leader(lambda scaled=scaled: _eigenvectors(scaled))  # type: ignore[misc]
            self.vectors[axis].copy_(vectors)

    def rotate(self, matrix: Tensor, back: bool = False) -> Tensor:
        for axis, vectors in self.vectors.items():
            basis = vectors.T if back else vectors
            if matrix.dim() > 2:
                matrix = torch.tensordot(matrix, basis, ([axis], [0])).movedim(-1, axis)
            else:
                matrix = matrix @ basis if axis else basis.T @ matrix
        return matrix


def _eigenvectors(matrix: Tensor) -> Tensor:
    try:
        return torch.linalg.eigh(matrix).eigenvectors.cpu()
    except torch.linalg.LinAlgError:  # float32 can fail to converge where many eigenvalues are equal
        return torch.linalg.eigh(matrix.double()).eigenvectors.float().cpu()


class FlatSoap(FlatAdam):
    """Embedding tables, vectors and convolutions get plain Adam."""

    betas = (0.9, 0.99)
    rotated: tuple[type[nn.Linear | nn.Conv2d], ...] = (nn.Linear,)

    def __init__(self, module: nn.Module, max_grad_norm: float, weight_decay: float = 0.0, eps: float = 1e-5) -> None:
        super().__init__(module, max_grad_norm, weight_decay, eps)
        linears = (layer.weight for layer in module.modules() if isinstance(layer, self.rotated))
        self._matrices = [(weight, _Bases(weight)) for weight in linears if weight.requires_grad]
        for index, (_, bases) in enumerate(self._matrices):
            self._state |= prefixed(f"matrix{index}", bases.state())

    @torch.no_grad()
    def _descend(self, gradient: Tensor, learning_rate: float) -> None:
        step = int(self._state["step"]) + 1
        learning_rate *= min(1.0, step / WARMUP_STEPS)
        decayed = []
        for weight, bases in self._matrices:
            own, mean = self._part(gradient, weight), self._part(self._state["mean"], weight)
            if step <= WARMUP_STEPS or step % 2 == 0:  # the statistics move slowly, and cost as much as a rotation
                bases.observe(own)
            if step in _EARLY_BASES or step % _STEPS_PER_BASIS == 0:
                unrotated = bases.rotate(mean, back=True)
                bases.refresh()
                mean.copy_(bases.rotate(unrotated))
            own.copy_(bases.rotate(own))
            decayed.append(weight * (1 - learning_rate * self.weight_decay))
            weight.zero_()  # so that Adam leaves its rotated update here
        super()._descend(gradient, learning_rate)
        for (weight, bases), before in zip(self._matrices, decayed, strict=True):
            weight.copy_(before + bases.rotate(weight, back=True))


class ConvolutionSoap(FlatSoap):
    rotated = (nn.Linear, nn.Conv2d)


OPTIMIZERS: dict[str, type[FlatAdam]] = {"adam": FlatAdam, "soap": FlatSoap}
