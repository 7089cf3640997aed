"""A network proposes basis fields for a whole plan, and an expert for each block of cells weights them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.config import setting
from rollhouse.engine.spaces import layout
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.nn.layers import linear
from rollhouse.world_models.base import Prediction, WorldModel, checked_history
from rollhouse.world_models.physics.equation import Boundary, Equation, differences, neighbours, with_fields
from rollhouse.world_models.physics.solver import Constraints, solve, violation

PHYSICS_FIELDS = ("horizon", "basis_size", "width", "dilations", "experts")


@dataclass(kw_only=True)
class PhysicsSettings:
    """The sizes of a `PhysicsModel`, and of its solver."""

    horizon: int = setting(16, "The steps that one solve predicts.", low=1)
    basis_size: int = setting(8, "The basis fields that the network proposes.", low=1)
    width: int = setting(48, "The channels of the network.", low=1)
    dilations: tuple[int, ...] = setting((1, 2, 4, 8, 2, 1), "The dilation of each convolution, in cells.", low=1)
    experts: int = setting(4, "Blocks of cells, each with its own solve; 0 only penalises the residual.", low=0)
    points: int = setting(128, "The points at which each expert enforces the equation.", low=1)
    overlap: int = setting(6, "How many cells beyond its block those points may lie.", low=0)
    seam_weight: float = setting(0.3, "The weight of the jumps between blocks in the loss.", low=0)
    solver_steps: int = setting(4, "The most steps of a solve.", low=1)
    solver_tolerance: float = setting(1e-4, "A solve stops when its step is this share of the weights.", low=0)


class Solution(NamedTuple):
    """The predicted fields of one plan, and how well they meet the equation."""

    fields: Tensor  # [horizon + 1, B, *grid], from the start on
    residuals: Tensor  # [horizon, B, *grid]: how far u_t is from the equation's. Large ones warn of a poor forecast
    jumps: Tensor  # [horizon + 1, B, cells on seams]: how far neighbouring experts disagree where their blocks meet


class PhysicsModel(WorldModel):
    """A neural operator whose output is projected onto the equation, by a mixture of least-squares experts."""

    def __init__(self, spec: EnvSpec, settings: PhysicsSettings, equation: Equation) -> None:
        super().__init__()
        self.spec, self.settings, self.equation = spec, settings, equation
        self.grid = grid = layout(spec.observation_space).shape[-equation.dimensions :]
        self.cells, self.duration = math.prod(grid), settings.horizon * equation.time_step
        if settings.experts > grid[0]:
            raise InputError(f"there can't be more experts than the {grid[0]} cells, and there are {settings.experts}")
        # The blocks are strips of the first axis.
        blocks = max(1, settings.experts)
        self.starts = nn.Buffer(-(-torch.arange(blocks) * grid[0] // blocks), persistent=False)
        lines = torch.arange(self.cells) // (self.cells // grid[0])
        self.owners = nn.Buffer(lines * blocks // grid[0], persistent=False)
        free = torch.zeros(grid)  # 1 where u may change
        free[(slice(1, -1) if equation.boundary == "held" else slice(None),) * len(grid)] = 1
        self.free = nn.Buffer(free.flatten(), persistent=False)
        width = settings.width
        self.lift = linear(2 + settings.horizon, width, 3.0)
        # Convolutions of a cell and its neighbours, as products, which a CPU does faster at this size.
        self.layers = nn.ModuleList(linear((1 + 2 * len(grid)) * width, width, 1.0) for _ in settings.dilations)
        self.head = linear(width, settings.horizon * settings.basis_size, 0.1)

    def solve(self, start: Tensor, plan: Tensor, key: Tensor | None = None) -> Solution:
        """From u `[B, *grid]` under the actions `[horizon, B, ...]`, differentiable in both."""
        start, forcing = start.flatten(1), self.equation.forcing(plan).transpose(0, 1).flatten(2) * self.free
        basis = self._basis(start, forcing)
        # Differences come before the solve, so none is taken across a seam. The equation holds midway through a step.
        midway = self._differences((basis[:, 1:] + basis[:, :-1]) / 2, 2)
        terms = torch.stack([basis.diff(dim=1) / self.equation.time_step, *midway], -2)
        if self.equation.boundary == "held":
            terms = terms * self.free.view(-1, 1, 1)
        weights = self._weights(terms, forcing, basis[:, 0], start, key)
        by_cell = weights.index_select(1, self.owners).unsqueeze(1)
        residuals = violation(self.equation.rate, (terms * by_cell.unsqueeze(-2)).sum(-1), forcing) * self.free
        before = weights.roll(1, 1) if self.equation.boundary == "periodic" else neighbours(weights, 1, 1, "held")[0]
        seams = basis.unflatten(2, (self.grid[0], -1)).index_select(2, self.starts)
        jumps = (seams * (weights - before)[:, None, :, None]).sum(-1).flatten(2)
        on_grid = (part.unflatten(2, self.grid) for part in ((basis * by_cell).sum(-1), residuals))
        return Solution(*(part.transpose(0, 1) for part in (*on_grid, jumps)))

    def loss(self, start: Tensor, plan: Tensor, key: Tensor) -> tuple[Tensor, Tensors]:
        """No solution of the equation enters it."""
        solution = self.solve(start, plan, key)
        errors = {"residual": self.duration * solution.residuals, "start": solution.fields[0] - start}
        means = {name: error.square().mean() for name, error in (errors | {"jump": solution.jumps}).items()}
        loss = means["residual"] + means["start"] + self.settings.seam_weight * means["jump"]
        return loss, {f"model/{name}": mean.detach().sqrt() for name, mean in means.items()}

    @torch.no_grad()
    def predict(self, observations: Any, actions: Any, *, seed: int | None = None) -> Prediction:
        """Beyond the horizon it goes on from its own forecast. It is never sampled, so `seed` has no effect."""
        seen, actions = checked_history(self.spec, observations, actions, self.head.weight.device)
        assert isinstance(seen, Tensor)
        obs, actions, horizon = seen[-1].float(), actions[len(seen) - 1 :].float(), self.settings.horizon
        parts = [self.equation.field(obs).unsqueeze(0)]
        for plan in actions.split(horizon):
            padded = torch.cat([plan, plan.new_zeros(horizon - len(plan), *plan.shape[1:])])
            parts.append(self.solve(parts[-1][-1], padded).fields[1 : 1 + len(plan)])
        future = with_fields(obs, torch.cat(parts[1:]))
        reward = self.equation.reward(future, actions)
        return Prediction(future, reward, torch.zeros_like(reward), torch.ones_like(reward))

    def _differences(self, u: Tensor, axis: int) -> list[Tensor]:
        """The arguments of the equation's rate, for u with all its cells along `axis`."""
        axes, equation = tuple(range(axis, axis + len(self.grid))), self.equation
        found = differences(u.unflatten(axis, self.grid), equation.length, axes, equation.boundary)
        return [part.flatten(axis, axes[-1]) for part in found]

    def _basis(self, start: Tensor, forcing: Tensor) -> Tensor:
        """`[B, horizon + 1, cells, N]`. The network gives each field's u_t. The first has the start and forcing too."""
        drift = self.equation.rate(*self._differences(start, 1)) * self.free * self.duration / 4
        hidden = self.lift(torch.cat([start.unsqueeze(1), drift.unsqueeze(1), forcing * self.duration / 4], 1).mT)
        padding: Boundary = "periodic" if self.equation.boundary == "periodic" else "zero"  # which shows the edges
        for layer, dilation in zip(self.layers, self.settings.dilations, strict=True):
            on_grid, axes = hidden.unflatten(1, self.grid), range(1, 1 + len(self.grid))
            behind, ahead = zip(*(neighbours(on_grid, dilation, axis, padding) for axis in axes), strict=True)
            hidden = hidden + functional.silu(layer(torch.cat([*behind, on_grid, *ahead], -1).flatten(1, -2))) / 2
        rates = self.head(hidden).unflatten(-1, (self.settings.horizon, -1)).transpose(1, 2)
        first = functional.one_hot(torch.tensor(0), self.settings.basis_size).to(rates)
        changes = (rates + forcing.unsqueeze(-1) * first) * (self.equation.time_step * self.free.unsqueeze(-1))
        return torch.cat([start[:, None, :, None] * first, changes], 1).cumsum(1)

    def _weights(self, terms: Tensor, forcing: Tensor, first: Tensor, start: Tensor, key: Tensor | None) -> Tensor:
        """`[B, experts, N]`. Each expert meets the equation at its own points, and the start in every cell."""
        settings, device = self.settings, terms.device
        if not settings.experts:
            return torch.ones_like(first[:, :1])
        lines, experts = self.grid[0], torch.arange(settings.experts, device=device)
        span, across = min(lines, -(-lines // settings.experts) + 2 * settings.overlap), self.cells // lines
        lowest = self.starts.unsqueeze(1) - settings.overlap
        lowest = lowest if self.equation.boundary == "periodic" else lowest.clamp(0, lines - span)
        keys, window = random.fold(experts.new_zeros(()) if key is None else key, experts), span * across
        drawn = random.permutation(keys, settings.horizon * window)[:, : settings.points]
        steps, cells = drawn // window, (lowest * across + drawn % window) % self.cells
        share, points = self.cells**-0.5, (steps * self.cells + cells).flatten()
        constraints = Constraints(
            self.equation.rate,
            terms.flatten(1, 2).index_select(1, points).unflatten(1, drawn.shape).double(),
            forcing.flatten(1, 2).index_select(1, points).unflatten(1, drawn.shape).double(),
            (share * first).double().unsqueeze(1).expand(-1, settings.experts, -1, -1),
            (share * start).double().unsqueeze(1),
            scale=self.duration / drawn.shape[1] ** 0.5,
        )
        guess = torch.ones_like(constraints.conditions[..., 0, :])
        return solve(constraints, guess, settings.solver_steps, settings.solver_tolerance).float()
