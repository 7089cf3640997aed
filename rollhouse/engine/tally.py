"""Returns, lengths and success of training episodes, worked out once per rollout instead of at each step."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine import distributed
from rollhouse.engine.evaluator import per_env
from rollhouse.engine.tensors import Doubles, Tensors, on_host


class EpisodeTally:
    def __init__(self, num_envs: int, device: torch.device) -> None:
        zeros = torch.zeros(num_envs, dtype=torch.float64, device=device)
        self.running = {name: zeros.clone() for name in ("return", "length", "cost")}
        self._finished: Tensors = {}  # sums over the episodes that ended since `drain`

    def add(self, fields: Tensors) -> Tensor:
        """Count a rollout's steps. Returns how many steps its episode had taken before each, as `[T, N]`."""
        done = fields["terminated"] | fields["truncated"]
        gains = {"return": per_env(fields["reward"], 2), "length": torch.ones_like(done)}
        if "cost" in fields:
            gains["cost"] = per_env(fields["cost"], 2)
        ended, totals = {"episodes": done.sum()}, {}
        for name, gain in gains.items():
            totals[name], self.running[name], ended[name] = _accumulate(gain.double(), done, self.running[name])
        if "success" in fields:
            ended["success"] = (fields["success"] * done).sum()
        for name, total in ended.items():
            self._finished[name] = self._finished[name] + total if name in self._finished else total.double()
        return totals["length"].long() - 1

    def drain(self) -> dict[str, float]:
        """Means over the episodes that ended, in all processes, since the last call."""
        if not self._finished:
            return {}
        sums = dict(
            zip(self._finished, distributed.total(torch.stack([*self._finished.values()])).tolist(), strict=True)
        )
        self._finished = {}
        episodes = sums.pop("episodes")
        return {name: total / episodes for name, total in sums.items()} | {"episodes": episodes} if episodes else {}


def _accumulate(gain: Tensor, done: Tensor, running: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each episode's total up to each step, the totals that run on, and the sum of those that ended."""
    if on_host(gain):
        totals, running, ended = map(torch.from_numpy, _accumulate_kernel(gain.numpy(), done.numpy(), running.numpy()))
        return totals, running, ended
    # Where each step's episode began, as an index into sums that have a row for "before the rollout".
    after = torch.arange(1, len(done) + 1, device=done.device).unsqueeze(1)
    began = torch.cat([torch.zeros_like(done[:1]), (after * done)[:-1]]).cummax(0).values
    sums = gain.cumsum(0) + running
    totals = sums - torch.cat([torch.zeros_like(sums[:1]), sums]).gather(0, began)
    return totals, totals[-1] * ~done[-1], (totals * done).sum()


@numba.njit(cache=True)
def _accumulate_kernel(gain: Doubles, done: NDArray[np.bool_], running: Doubles) -> tuple[Doubles, Doubles, Doubles]:
    totals, running, ended = np.empty(gain.shape), running.copy(), 0.0
    for step in range(len(gain)):
        for env in range(len(running)):
            totals[step, env] = running[env] = running[env] + gain[step, env]
            if done[step, env]:
                ended, running[env] = ended + running[env], 0
    return totals, running, np.array(ended)
