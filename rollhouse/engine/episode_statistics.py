"""Returns, lengths and success rates of training episodes, computed once per rollout."""

from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.engine import distributed
from rollhouse.engine.jit import njit
from rollhouse.engine.tensors import Doubles, Tensors, on_host, per_env

# Sums over the episodes that ended. A score counts games, which may span several. Every process has all the names.
_OPTIONAL = ("cost", "success")
_SUMS = ("episodes", "return", "length", "cost", "success", "score", "games")


class EpisodeStatistics:
    """Sums over finished training episodes. They stay on the device until `take`, and `drain` gives their means."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        zeros = torch.zeros(num_envs, dtype=torch.float64, device=device)
        self.running = {name: zeros.clone() for name in ("return", "length", "cost")}
        self.sums = zeros.new_zeros(len(_SUMS))  # since `take`
        self._taken = np.zeros(len(_SUMS) + len(_OPTIONAL))  # since `drain`, and then whether each field is reported

    def add(self, fields: Tensors) -> Tensor:
        """Count a rollout's steps. Returns how many steps its episode had taken before each, as `[T, N]`."""
        done = fields["terminated"] | fields["truncated"]
        gains = {"return": per_env(fields["reward"], 2), "length": torch.ones_like(done)}
        if "cost" in fields:
            gains["cost"] = per_env(fields["cost"], 2)
        ended, totals = {"episodes": done.sum(dtype=torch.float64)}, {}
        for name, gain in gains.items():
            totals[name], running, ended[name] = _accumulate(gain.double(), done, self.running[name])
            self.running[name].copy_(running)
        if "success" in fields:
            ended["success"] = (fields["success"] & done).sum(dtype=torch.float64)
        if "score" in fields:
            ended["score"] = fields["score"].nansum(dtype=torch.float64)
            ended["games"] = fields["score"].isfinite().sum(dtype=torch.float64)
        zero = self.sums.new_zeros(())
        self.sums.add_(torch.stack([ended.get(name, zero) for name in _SUMS]))
        return totals["length"].long() - 1

    def take(self, sums: Sequence[float], fields: Collection[str]) -> None:
        """Accept the values of `sums`, which the caller has read from the device along with others."""
        self._taken += [*sums, *(name in fields for name in _OPTIONAL)]
        self.sums.zero_()

    def drain(self) -> dict[str, float]:
        """Means over the episodes that ended, in all processes, and were taken since the last call."""
        totals = distributed.total(torch.from_numpy(self._taken)).tolist()
        sums, reported = dict(zip(_SUMS, totals, strict=False)), compress(_OPTIONAL, totals[len(_SUMS) :])
        self._taken[:] = 0
        if not (episodes := sums["episodes"]):
            return {}
        means = {name: sums[name] / episodes for name in ("return", "length", *reported)} | {"episodes": episodes}
        return means | {"score": sums["score"] / sums["games"]} if sums["games"] else means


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


@njit()
def _accumulate_kernel(gain: Doubles, done: NDArray[np.bool_], running: Doubles) -> tuple[Doubles, Doubles, Doubles]:
    totals, running, ended = np.empty(gain.shape), running.copy(), 0.0
    for step in range(len(gain)):
        for env in range(len(running)):
            totals[step, env] = running[env] = running[env] + gain[step, env]
            if done[step, env]:
                ended, running[env] = ended + running[env], 0
    return totals, running, np.array(ended)
