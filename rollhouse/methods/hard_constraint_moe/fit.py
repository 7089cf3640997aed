"""`rollhouse fit hard-constraint-moe`. Rollouts supply only initial conditions, and the fitted run acts by planning."""

import inspect
from dataclasses import dataclass
from typing import get_args

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollhouse.engine import random
from rollhouse.engine.agent import Decision, Rollout
from rollhouse.engine.config import setting, without
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import ROOT, layout
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, section
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import resolve
from rollhouse.methods.common.dynamics import DynamicsConfig, DynamicsFitter, WorldModelPolicy
from rollhouse.methods.common.settings import REPLAY_IMAGES
from rollhouse.nn.actions import require_bounds
from rollhouse.world_models.physics import Equation
from rollhouse.world_models.physics.equation import Boundary
from rollhouse.world_models.physics.model import PHYSICS_FIELDS, PhysicsModel, PhysicsSettings
from rollhouse.world_models.physics.planning import improve_plan

NAME = "hard-constraint-moe"
EQUATIONS = {"burgers": "rollhouse.envs.burgers:Burgers"}
CHECKED_SEQUENCES = 16


@dataclass(kw_only=True)
@without(*REPLAY_IMAGES)
class HardConstraintMoEConfig(PhysicsSettings, DynamicsConfig):
    """The settings of `fit hard-constraint-moe`."""

    policy_fields = ("equation", *PHYSICS_FIELDS)
    acting_fields = ("plan_iterations", "replan_steps")

    equation: str = setting("", "The env's physics: burgers, or module:Class for your own Equation.")
    plan_iterations: int = setting(15, "Gradient steps on a plan.", low=1)
    replan_steps: int = setting(8, "The steps of a plan that are taken before planning again.", low=1)


class Planner(WorldModelPolicy):
    """Model-predictive control by gradient ascent. During fitting it acts by the behaviour policy instead."""

    capturable = False

    def __init__(self, config: HardConstraintMoEConfig, spec: EnvSpec) -> None:
        super().__init__()
        assert isinstance(spec.action_space, spaces.Box)
        self.config, self.model = config, PhysicsModel(spec, config, _equation(config.equation, spec))
        self.low = nn.Buffer(torch.tensor(spec.action_space.low).float(), persistent=False)
        self.high = nn.Buffer(torch.tensor(spec.action_space.high).float(), persistent=False)

    def initial_memory(self, rows: int, device: torch.device) -> Tensors:
        if self.has_behaviour:
            return super().initial_memory(rows, device)
        plan = ((self.low + self.high) / 2).expand(rows, self.config.horizon, *self.low.shape)
        return {"plan": plan.clone(), "left": torch.zeros(rows, dtype=torch.int64, device=device)}

    def act(self, step: Step, memory: Tensors, key: Tensor, greedy: bool) -> Decision:
        if self.has_behaviour:
            return super().act(step, memory, key, greedy)
        assert isinstance(step.obs, Tensor)
        plan, due, config = memory["plan"].clone(), memory["left"] == 0, self.config
        if due.any():
            guess, bounds = plan[due].transpose(0, 1), (self.low, self.high)
            obs, equation = step.obs[due].float(), self.model.equation
            improved = improve_plan(self.predict_fields, equation, obs, guess, bounds, config.plan_iterations)
            plan[due] = improved.transpose(0, 1)
        left = torch.where(due, min(config.replan_steps, config.horizon), memory["left"]) - 1
        return Decision(plan[:, 0], {"plan": torch.cat([plan[:, 1:], plan[:, -1:]], 1), "left": left})

    def predict_fields(self, start: Tensor, plan: Tensor) -> Tensor:
        """u `[horizon, B, *grid]`, from `start` `[B, *grid]` under the actions `[horizon, B, ...]`."""
        return self.model.solve(start, plan).fields[1:]


class HardConstraintMoEFitter(DynamicsFitter):
    """A model of a controlled PDE that learns from the equation alone, and plans."""

    Config = HardConstraintMoEConfig
    action_spaces = (spaces.Box,)
    config: HardConstraintMoEConfig
    policy: Planner
    checkpointed = ("optimizer",)

    def __init__(self, config: HardConstraintMoEConfig, policy: Planner, env: BatchedEnv) -> None:
        super().__init__(config, policy, env, 1)
        self.optimizer = self.build_optimizer(policy.model)

    @classmethod
    def build_policy(cls, config: HardConstraintMoEConfig, spec: EnvSpec) -> Planner:
        return Planner(config, spec)

    @classmethod
    def check_spec(cls, spec: EnvSpec) -> None:
        super().check_spec(spec)
        require_bounds(spec.action_space, NAME)
        if not isinstance(space := spec.observation_space, spaces.Box):
            raise InputError(f"{NAME} takes observations that are a field on a grid, and the env's are {space}")

    def store(self, fields: Tensors) -> None:
        field, observed = self.policy.model.equation.field, (section(part, fields)[ROOT] for part in ("input", "next"))
        before, after = (field(obs.flatten(0, 1)).unflatten(0, obs.shape[:2]).float() for obs in observed)
        self.replay.add({"before": before, "after": after, "action": fields["action"], "first": fields["elapsed"] == 0})

    def learn(self, key: Tensor, steps: int) -> Tensors:
        starts = self.replay.sample(random.fold(key, 0), self.minibatch_size)["before"][0]
        loss, metrics = self.policy.model.loss(starts, self._plans(random.fold(key, 1)), random.fold(key, 2))
        self.optimizer.minimize(loss, self.config.learning_rate * self.lr_factor(steps))
        return metrics

    def update(self, rollout: Rollout, steps: int) -> dict[str, Tensor | float]:
        metrics = super().update(rollout, steps)
        return metrics | {"model/error": self._error(steps)} if len(self.replay) >= self.config.horizon else metrics

    def _plans(self, key: Tensor) -> Tensor:
        """Random plans between white noise and a constant action: a planner's are smoother than random actions."""
        low, high, horizon = self.policy.low, self.policy.high, self.config.horizon
        draws = random.normal(random.bits(random.bits(key, horizon + 2), self.minibatch_size), low.numel())
        angle, held, noise = draws.split([1, 1, horizon])
        unit = (held * angle.cos() + noise * angle.sin()).clamp(-1, 1).view(horizon, -1, *low.shape)
        return low + (high - low) * (unit + 1) / 2

    @torch.no_grad()
    def _error(self, steps: int) -> Tensor:
        """The relative error against the env's true transitions. It stays high if the equation is not the env's."""
        sequences = self.replay.sample(self.keys(steps, 1)[0], CHECKED_SEQUENCES, self.config.horizon)
        same_episode = (sequences["first"].cumsum(0) == sequences["first"][0]).unsqueeze(-1)
        error = self.policy.predict_fields(sequences["before"][0], sequences["action"].float()) - sequences["after"]
        error, real = (part.flatten(2) * same_episode for part in (error, sequences["after"]))
        return error.norm() / real.norm().clamp(min=1e-12)


def _equation(name: str, spec: EnvSpec) -> Equation:
    if not name:
        raise InputError(f"{NAME} learns from the env's equation; name it with --equation module:Class")
    if name not in EQUATIONS and ":" not in name:
        raise unknown_name("equation", name, [*EQUATIONS, "module:Class"])
    kind = resolve(EQUATIONS.get(name, name))
    if not (isinstance(kind, type) and issubclass(kind, Equation)):
        raise InputError(f"{name} is not a subclass of rollhouse.world_models.physics.Equation")
    lacking = [*sorted(kind.__abstractmethods__), *([] if hasattr(kind, "time_step") else ["time_step"])]
    if lacking:
        raise InputError(f"{name} lacks {' and '.join(lacking)}")
    equation, observed = kind(), layout(spec.observation_space).shape
    if equation.boundary not in get_args(Boundary):
        raise unknown_name("boundary", equation.boundary, get_args(Boundary))
    if equation.dimensions not in (1, 2) or len(observed) - equation.dimensions not in (0, 1):
        raise InputError(
            f"{name} has {equation.dimensions} dimensions, and the env's observations have shape {observed}"
        )
    grid = observed[-equation.dimensions :]
    try:
        inspect.signature(equation.rate).bind(*range(1 + 2 * len(grid)))
    except TypeError:
        raise InputError(f"the rate of {name} must take u, and then two derivatives for each dimension") from None
    try:
        shape = tuple(equation.forcing(torch.zeros(1, *layout(spec.action_space).shape)).shape)
    except RuntimeError as error:
        raise InputError(f"the forcing of {name} doesn't take the env's actions: {error}") from None
    if shape != (1, *grid):
        raise InputError(f"the forcing of {name} has shape {shape} for one action, and the env's grid is {grid}")
    return equation
