"""`rollhouse/MatrixGame-v0`: a one-step game with one payoff table for the whole team."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine.memory import require_memory
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.base import Frame
from rollhouse.envs.classic.drawing import INK, Canvas
from rollhouse.envs.teams.base import NativeTeam
from rollhouse.errors import InputError, unknown_name

# Three equilibria, and a penalty for leaving any of them alone: the example of Liu et al., arXiv 2306.10715.
DEFAULT_PAYOFF = ((5, -20, -20), (-20, 10, -20), (-20, -20, 20))
_GAIN, _LOSS = np.array([63, 116, 201]), np.array([214, 87, 69])
_MAX_CELLS_ACROSS = 120


class MatrixGame(NativeTeam):
    """Agent i picks an index on axis i of `payoff`, and every agent is paid that entry."""

    max_episode_steps = 1
    render_fps = 1
    stochastic = False

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        payoff: Any = DEFAULT_PAYOFF,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self._table = table = _payoff_table(payoff)
        self.payoff = torch.tensor(table, device=self.device)
        self._strides = torch.tensor(self.payoff.stride(), device=self.device)
        constant = spaces.Box(0, 1, (1,))
        names = [f"agent_{agent}" for agent in range(table.ndim)]
        self.set_team(names, [constant] * table.ndim, [spaces.Discrete(count) for count in table.shape], constant)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        return {"played": torch.full_like(key, -1)}  # an index into the flattened table

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        played = (actions * self._strides).sum(-1)
        reward = self.payoff.flatten()[played, None].repeat(1, self._agent_count)
        return {"played": played}, Outcome(reward, torch.ones_like(played, dtype=torch.bool))

    def observe(self, state: Tensors) -> Tensor:
        return torch.ones(len(state["played"]), self._agent_count, 1, device=self.device)

    def global_state(self, state: Tensors) -> Tensor:
        return torch.ones(len(state["played"]), 1, device=self.device)

    def expert_action(self, expert: str | None = None) -> Tensor:
        """The joint action that pays most."""
        if expert is not None:
            raise unknown_name("expert", expert, ())
        best = torch.stack(torch.unravel_index(self.payoff.argmax(), self.payoff.shape)).repeat(self.num_envs, 1)
        return best if self.team.equal_actions else best.unsqueeze(-1)

    def _render(self, index: int) -> Frame:
        """The table, with a row for each action of the first agent, and a dot on the entry just played."""
        table = self._table.reshape(len(self._table), -1)
        shares = (table / (np.abs(table).max() or 1))[:_MAX_CELLS_ACROSS, :_MAX_CELLS_ACROSS]
        rows, columns = shares.shape
        canvas = Canvas(480, 480, span=1.05 * max(rows, columns), centre=((columns - 1) / 2, (1 - rows) / 2))
        for (row, column), share in np.ndenumerate(shares):
            red, green, blue = (240 + abs(share) * ((_GAIN if share > 0 else _LOSS) - 240)).astype(int)
            canvas.line((column - 0.48, -row), (column + 0.48, -row), 0.96, f"rgb({red},{green},{blue})")
        if (played := int(self.state["played"][index])) >= 0:
            row, column = divmod(played, table.shape[1])
            canvas.disc((column, -row), 0.2, "white")
            canvas.disc((column, -row), 0.15, INK)
        return canvas.pixels()


def _payoff_table(payoff: Any) -> NDArray[np.float32]:
    try:
        table = np.asarray(payoff)
    except ValueError:
        raise InputError("payoff's lists must have one length at each depth: that agent's number of actions") from None
    if table.dtype.kind not in "iuf" or not table.ndim or not table.size:
        raise InputError(f"payoff must be nested lists of numbers, one level for each agent, not {payoff!r}")
    require_memory(8 * table.size, f"a payoff table of {table.size:,} entries")  # in float32, twice
    if not (np.abs(table) <= np.finfo(np.float32).max).all():
        raise InputError("payoff must hold finite numbers that fit a float32")
    return np.array(table, np.float32, order="C")
