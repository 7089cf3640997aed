"""What the federated tasks share: one seed gives a family of MDPs, and each row plays one client's."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import NativeEnv
from rollhouse.errors import InputError


class MDPFamily(NativeEnv):
    """Client 0 has the nominal MDP, and the others differ from it by the two spreads.

    The tasks are continuing: an episode ends only by truncation.
    """

    max_episode_steps = 1000

    def __init__(
        self,
        num_envs: int,
        device: str | torch.device,
        seed: int,
        max_episode_steps: int | None,
        family: int,
        kernel_spread: float,
        reward_spread: float,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        for name, value in {"kernel_spread": kernel_spread, "reward_spread": reward_spread}.items():
            if not (math.isfinite(value) and value >= 0):
                raise InputError(f"{name} must be a finite number from 0, not {value!r}")
        self.kernel_spread, self.reward_spread = kernel_spread, reward_spread
        self._family_key = torch.tensor(random.derive_seed(family, type(self).__name__))

    @abstractmethod
    def assign(self, clients: Tensor) -> None:
        """Give each row the MDP of its entry in `clients`, a CPU tensor."""

    def _draws(self, clients: Tensor, stream: int, count: int) -> Tensor:
        """`count` numbers between −1 and 1 for each client, and zeros for client 0."""
        if not ((clients >= 0).all() and len(clients)):
            raise InputError(f"clients are numbered from 0, so they can't be {clients.unique().tolist()}")
        keys = random.fold(random.fold(self._family_key, stream), clients)
        return random.signed_uniform(keys, count) * (clients > 0).unsqueeze(1)
