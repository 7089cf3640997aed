"""`rollhouse/RandomMDP-v0`: the heterogeneous finite MDPs of Zhang et al. (2024)."""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.envs.federated.family import MDPFamily
from rollhouse.envs.federated.fixed_point import sarsa_fixed_point
from rollhouse.errors import InputError

MAX_REWARD = 10.0
MAX_STATES = 500


class RandomMDP(MDPFamily):
    """A state leads to a draw from its row of a random kernel, shifted by the action. The reward is the state's."""

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        states: int = 100,
        family: int = 0,
        client: int = 0,
        kernel_spread: float = 0.0,
        reward_spread: float = 0.0,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps, family, kernel_spread, reward_spread)
        if not 2 <= states <= MAX_STATES:
            raise InputError(f"states must be from 2 to {MAX_STATES}, not {states}")
        self.states = states
        self.observation_space, self.action_space = spaces.Discrete(states), spaces.Discrete(states)
        self._kernel = _with_peaks(random.uniform(random.fold(self._family_key, 0), states**2), 0.7).view(states, -1)
        reward = _with_peaks(random.uniform(random.fold(self._family_key, 1), states), 0.95)
        self._reward = MAX_REWARD * (reward - reward.min()) / (reward.max() - reward.min())
        self.assign(torch.full((num_envs,), client))

    def assign(self, clients: Tensor) -> None:
        distinct, table = clients.unique(return_inverse=True)
        kernels, rewards = self._tables(distinct)
        self._first_row = (table * self.states).to(self.device)
        self._cumulative = kernels.cumsum(-1).flatten(0, 1).to(self.device)
        self._rewards = rewards.flatten().to(self.device)

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        return {"state": random.integers(key, 1, self.states)[:, 0]}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        rows = self._first_row + state["state"]
        cumulative = self._cumulative.index_select(0, rows)
        drawn = torch.searchsorted(cumulative, random.uniform(key, 1) * cumulative[:, -1:])[:, 0]
        never = torch.zeros_like(rows, dtype=torch.bool)
        return {"state": (drawn + actions) % self.states}, Outcome(self._rewards.index_select(0, rows), never)

    def observe(self, state: Tensors) -> Tensor:
        return state["state"]

    def model(self, client: int = 0) -> tuple[Tensor, Tensor]:
        """A client's kernel `[state, action, next state]` and rewards `[state, action]`, in float64."""
        kernel, reward = (table[0].double() for table in self._tables(torch.tensor([client])))
        shifted = torch.stack([kernel.roll(action, 1) for action in range(self.states)], 1)
        return shifted / shifted.sum(-1, keepdim=True), reward.unsqueeze(1).expand(-1, self.states)

    def fixed_point(self, gamma: float, temperature: float, classes: int = 5, clients: Sequence[int] = (0,)) -> Tensor:
        """The weights that `fedsarsa` converges to with one-hot features of `classes`, for one client or several."""
        classes = min(classes or self.states, self.states)
        if classes**2 * self.states**2 > 10**8:
            raise InputError(f"{classes} classes of {self.states} states are too many to solve for; use fewer")
        residue = torch.arange(self.states) % classes
        features = functional.one_hot(residue.unsqueeze(1) * classes + residue).double()
        return sarsa_fixed_point([self.model(client) for client in clients], features, gamma, temperature)

    def _tables(self, clients: Tensor) -> tuple[Tensor, Tensor]:
        kernels = self._kernel.expand(len(clients), -1, -1)
        if self.kernel_spread:
            sizes, signs = (self._draws(clients, stream, self.states**2).view(kernels.shape) for stream in (2, 3))
            factors = ((1 + self.kernel_spread * sizes) * (1 + self.kernel_spread * signs.sign())).clamp(min=0)
            kernels = kernels * torch.where(factors.sum(-1, keepdim=True) > 0, factors, 1.0)
        shifts = MAX_REWARD * self.reward_spread * self._draws(clients, 4, self.states).sign()
        return kernels / kernels.sum(-1, keepdim=True), (self._reward + shifts).clamp(-MAX_REWARD, MAX_REWARD)


def _with_peaks(values: Tensor, threshold: float) -> Tensor:
    return torch.where(values > threshold, values * 10, values / 10)
