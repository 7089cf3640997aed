"""Motif's reward: a reward model's score of each step's caption, discounted by its count in the episode."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.config import check_fields, setting
from rollhouse.engine.env import BatchedEnv, Step, Wrapper
from rollhouse.engine.tensors import Tensors, on_host, prefixed, section, tree_map
from rollhouse.envs.wrappers.terms import with_terms_of
from rollhouse.llm_bridges.captions import CAPTION, CAPTION_BYTES, caption_reader
from rollhouse.llm_bridges.preferences import RewardModel
from rollhouse.llm_bridges.preferences.model import find_reward

INTRINSIC, TASK = "intrinsic_reward", "task_reward"  # in `Step.extras`
MAX_COUNTED = 512  # distinct paid captions in an episode; beyond them, the earliest is forgotten
MAX_CACHED = 200_000


@dataclass(kw_only=True)
class RewardTerms:
    """How the intrinsic reward is computed, and mixed with the env's."""

    intrinsic_weight: float = setting(0.1, "The weight of the captions' reward.", low=0)
    task_weight: float = setting(0.1, "The weight of the env's scaled reward; 0 for intrinsic reward alone.", low=0)
    task_scale: float = setting(0.1, "A factor on the env's reward.", low=0)
    task_clip: float = setting(0.0, "Clip the scaled reward to this size; 0 for no limit. The paper's is 10.", low=0)
    quantile: float = setting(0.5, "Only captions above this quantile of the distinct ones are paid.", low=0, high=1)
    count_exponent: float = setting(3.0, "The Nth repeat in an episode pays 1/N to this power.", low=0)
    caption_key: str = setting("", "The observation or extra that holds captions; '' finds caption or message.")

    def task_term(self, reward: Tensor) -> Tensor:
        """The env's `reward`, scaled, clipped and weighted."""
        task = self.task_scale * reward
        return self.task_weight * (task.clamp(-self.task_clip, self.task_clip) if self.task_clip else task)


class MotifReward(Wrapper):
    """Add the reward that Motif's model in DIR gives each caption (motif:DIR[,task_weight=0,...]).

    `reward` is a model, or its folder or run. `terms` are the fields of `RewardTerms`. `extras` gains
    `intrinsic_reward`, before its weight, and `task_reward`, the env's own.
    """

    @with_terms_of(RewardTerms)
    def __init__(self, env: BatchedEnv, reward: RewardModel | str | os.PathLike[str], **terms: Any) -> None:
        super().__init__(env)
        self.terms = RewardTerms(**terms)
        check_fields(self.terms)
        self.model = copy.deepcopy(reward) if isinstance(reward, RewardModel) else RewardModel.load(reward)
        self.model.network.to(env.device)
        self.threshold = self.model.threshold(self.terms.quantile)
        self.read_captions = caption_reader(env, self.terms.caption_key)
        slots = min(env.max_episode_steps or MAX_COUNTED, MAX_COUNTED)
        self._counts = _EpisodeCounts(env.num_envs, slots, env.device)
        self._known: dict[bytes, float] = {}
        self._from_obs = False

    @staticmethod
    def for_evaluation(spec: str) -> None:
        return None

    @staticmethod
    def file_read(path: Path) -> Path:
        return find_reward(path) or path

    def transform(self, step: Step) -> Step:
        """For resets, which earn no intrinsic reward."""
        self.read_captions(step)  # an env without captions is refused at once
        self._from_obs = (self.terms.caption_key or CAPTION) not in step.extras
        return self._mixed(step, torch.zeros(self.num_envs, device=self.device))

    def reset(
        self, *, seed: int | Tensor | None = None, mask: Tensor | None = None, task: Tensor | None = None
    ) -> Step:
        step = super().reset(seed=seed, mask=mask, task=task)
        self._counts.clear(mask)
        return step

    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        borrowed = self._from_obs and not self.keep_final
        if borrowed:  # an episode's last caption is in its last view
            self.keep_final = True
        step = self.env.step(actions, active)
        captions = self.read_captions(step)
        if borrowed:
            self.keep_final, step = False, replace(step, final_obs=None, final_state=None, final_alive=None)
        z = self._score(captions)
        paid = z > self.threshold if active is None else (z > self.threshold) & active
        intrinsic = z * paid
        if not on_host(paid) or paid.any():
            intrinsic = intrinsic / self._counts.add(captions, paid) ** self.terms.count_exponent
        self._counts.clear(step.done)
        return self._mixed(step, intrinsic)

    def state_dict(self) -> Tensors:
        return prefixed("env", self.env.state_dict()) | prefixed("counts", tree_map(torch.clone, self._counts.state))

    def load_state_dict(self, state: Tensors) -> Step | None:
        restarted = super().load_state_dict(section("env", state))
        tree_map(Tensor.copy_, self._counts.state, section("counts", state))
        if restarted is not None:
            self._counts.clear(None)
        return restarted

    def _score(self, captions: Tensor) -> Tensor:
        if not on_host(captions):
            return self.model(captions)
        if not self._known or len(self._known) > len(self.model.captions) + MAX_CACHED:
            self._known = {caption.encode(): z for caption, z in self.model.captions.items()}
        texts = captions.contiguous().numpy().view(f"S{captions.shape[1]}")[:, 0].tolist()
        for row, text in enumerate(texts):
            if text not in self._known:  # alone, since the last digits would depend on the batch
                self._known[text] = float(self.model(captions[row : row + 1]))
        return torch.tensor([self._known[text] for text in texts])

    def _mixed(self, step: Step, intrinsic: Tensor) -> Step:
        bonus = self.terms.intrinsic_weight * (intrinsic[:, None] if self.team else intrinsic)
        reward = self.terms.task_term(step.reward) + bonus
        return replace(step, reward=reward, extras=step.extras | {INTRINSIC: intrinsic, TASK: step.reward})


class _EpisodeCounts:
    """How often each env's episode has had each caption: a ring of hashes, changed in place so that it is captured."""

    def __init__(self, rows: int, slots: int, device: torch.device) -> None:
        self._weights = random.bits(torch.tensor(0), CAPTION_BYTES).to(device)
        hashes = torch.zeros(rows, slots, dtype=torch.int64, device=device)
        self.state = {"hashes": hashes, "counts": torch.zeros_like(hashes), "next": torch.zeros_like(hashes[:, :1])}

    def add(self, captions: Tensor, rows: Tensor) -> Tensor:
        """Count the captions of `rows`, and return their counts with this one. Other rows get any count from 1."""
        hashes, counts, following = self.state["hashes"], self.state["counts"], self.state["next"]
        wanted, rows = (captions * self._weights[: captions.shape[1]]).sum(1, keepdim=True) | 1, rows[:, None]
        known, slot = (hashes == wanted).max(1, keepdim=True)
        slot = torch.where(known, slot, following)
        count = counts.gather(1, slot) * known + 1
        hashes.scatter_(1, slot, torch.where(rows, wanted, hashes.gather(1, slot)))
        counts.scatter_(1, slot, torch.where(rows, count, counts.gather(1, slot)))
        following.add_(rows & ~known).remainder_(hashes.shape[1])
        return count[:, 0]

    def clear(self, rows: Tensor | None) -> None:
        if rows is not None and on_host(rows) and not rows.any():
            return
        for tensor in self.state.values():
            tensor.mul_(0 if rows is None else ~rows[:, None])
