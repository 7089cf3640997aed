"""What the team envs share: their spaces, and the check of each agent's action against its own space."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine.spaces import Space
from rollhouse.engine.team import Team
from rollhouse.engine.tensors import Tensors, on_host
from rollhouse.envs.base import RenderedEnv
from rollhouse.errors import InputError


class NativeTeam(RenderedEnv):
    """A team whose agents are all `Discrete` or all `Box`.

    `transition` gets discrete actions as `[rows, agents]` int64, and continuous ones as `[rows, agents, widest]`.
    """

    team: Team
    render_modes = ("rgb_array",)

    def set_team(
        self, names: Sequence[str], observations: Sequence[Space], actions: Sequence[Space], state: Space
    ) -> None:
        self.team, self.state_space = Team(tuple(names), tuple(observations), tuple(actions)), state
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        self._agent_count = len(names)
        counts = [int(space.n) for space in actions if isinstance(space, spaces.Discrete)]
        self._last_choices = torch.tensor(counts, device=self.device) - 1 if counts else None

    def living_agents(self, state: Tensors) -> Tensor:
        rows = len(next(iter(state.values())))
        return torch.ones(rows, self._agent_count, dtype=torch.bool, device=self.device)

    def _checked(self, actions: Tensor, active: Tensor | None) -> Tensor:
        actions = super()._checked(actions, active).detach()
        if active is not None:
            actions = torch.where(active.view(-1, *[1] * (actions.dim() - 1)), actions, 0)
        if self._last_choices is None:
            actions = actions.float()
            if not on_host(actions):
                return self._replace_illegal(actions, torch.where(actions.isnan(), 0, actions))
            self._refuse(np.isnan(actions.numpy()), actions)
            return actions
        if actions.is_floating_point():
            raise InputError(f"discrete actions must be integers, and are {actions.dtype}")
        actions = actions.long().flatten(1)
        if not on_host(actions):
            return self._replace_illegal(actions, actions.clamp(min=0).minimum(self._last_choices))
        choices = actions.numpy()
        self._refuse((choices < 0) | (choices > self._last_choices.numpy()), actions)
        return actions

    def _refuse(self, wrong: np.ndarray, actions: Tensor) -> None:
        if wrong.any():
            row, agent = np.argwhere(wrong)[0, :2]
            name, space = self.team.names[agent], self.team.action_spaces[agent]
            raise InputError(f"the action {actions[row, agent].tolist()} of agent {name!r} is outside {space}")
