"""`rollhouse fit good-at`: each detector learns, on an attack of its own, to tell inserted links from true ones."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from rollhouse.engine import random
from rollhouse.engine.config import setting
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.team import LINKS
from rollhouse.engine.tensors import Tensors
from rollhouse.errors import InputError
from rollhouse.methods.attacks.gradients import pgd_edge_attack
from rollhouse.methods.attacks.policy_outputs import PolicyInput, team_attack_loss
from rollhouse.methods.common.distillation import TARGET, DistillationConfig, DistillationFitter
from rollhouse.methods.common.supervised import ModelHolder
from rollhouse.methods.good_at.network import GoodAT
from rollhouse.runs.progress import counted


@dataclass(kw_only=True)
class GoodATConfig(DistillationConfig):
    """The settings of `fit good-at`."""

    policy_fields = ("detectors",)

    steps: int = setting(100_000, "Links drawn for each detector.", low=1)
    detectors: int = setting(5, "How many detectors. Each learns from an attack on its own half of the graphs.", low=1)
    budget: float = setting(0.3, "The pairs that an attack flips, as a share of a graph's links.", low=0)
    attack_steps: int = setting(100, "The gradient steps of an attack.", low=1)
    threshold: float = setting(0.1, "A link is dropped when any detector's score is above this.", 0, 1)
    lost_links: float = setting(0.0, "Calibrate the threshold to this false-positive rate; 0 keeps it.", 0, 1)
    weight_decay: float = setting(1e-4, "Decoupled weight decay.", low=0)


class GoodATFitter(DistillationFitter):
    """Detectors of the links that an attacker inserts into a team, for the good-at wrapper."""

    Config, Model = GoodATConfig, GoodAT
    config: GoodATConfig
    checkpointed = ("optimizer",)

    def __init__(self, config: GoodATConfig, policy: ModelHolder, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        model: GoodAT = self.policy.model
        model.policy.load_state_dict(self.teacher.policy.state_dict())
        self.optimizer = self.build_optimizer(model.detectors)
        self.optimizer.weight_decay = config.weight_decay
        *keys, last = random.bits(torch.tensor(config.seed, device=env.device), config.detectors + 1)
        count = len(self.train_set[TARGET])
        halves = [random.permutation(random.fold(key, 0), count)[: count // 2] for key in keys]
        self._links = [
            self._labelled_links({name: part[rows] for name, part in self.train_set.items()}, random.fold(key, 1))
            for rows, key in counted([*zip(halves, keys, strict=True)], "attacks")
        ]
        self._attacked = self._attack(self.held_out, last)

    @torch.no_grad()
    def _attack(self, graphs: Tensors, key: Tensor) -> Tensors:
        view, config = PolicyInput.of(graphs), self.config
        loss = partial(team_attack_loss, self.teacher, view, graphs[TARGET])
        keys = random.bits(key, len(graphs[TARGET]))
        links = pgd_edge_attack(loss, view.obs[LINKS].float(), config.budget, keys, config.attack_steps)
        return view.obs | {LINKS: links}

    @torch.no_grad()
    def _labelled_links(self, graphs: Tensors, key: Tensor) -> Tensors:
        obs = self._attack(graphs, key)
        present = obs[LINKS] > 0
        if not (inserted := graphs[f"obs.{LINKS}"][present] == 0).any():
            raise InputError("the attack inserted no link, so there is nothing to detect; raise --budget")
        return {"pairs": self.policy.model.edge_features(obs)[present], "inserted": inserted.float()}

    def learn(self, key: Tensor, steps: int) -> Tensors:
        losses = []
        for index, (detector, links) in enumerate(zip(self.policy.model.detectors, self._links, strict=True)):
            batch = self.sample_batch(random.fold(key, index), links)
            logits = detector(batch["pairs"])[:, 0]
            losses.append(functional.binary_cross_entropy_with_logits(logits, batch["inserted"]))
        self.optimizer.minimize(loss := torch.stack(losses).mean(), self.phase(steps, 0)[1])
        return {"loss/detection": loss.detach()}

    def held_out_metrics(self) -> dict[str, float]:
        model, clean, attacked = self.policy.model.eval(), PolicyInput.of(self.held_out), self._attacked
        scores = model.scores(clean.obs)[clean.obs[LINKS] > 0]
        if self.config.lost_links and len(scores):
            model.threshold.copy_(scores.quantile(1 - self.config.lost_links))
        inserted = attacked[LINKS] > clean.obs[LINKS]
        shown = {"attacked": attacked, "filtered": attacked | {LINKS: model.cleaned(attacked)}}
        caught = (model.flagged(attacked) & inserted).sum() / inserted.sum().clamp(min=1)
        lost = (scores > model.threshold).sum() / max(1, len(scores))
        model.train()
        return {"links/caught": caught.item(), "links/lost": lost.item(), "links/threshold": model.threshold.item()} | {
            f"agreement/{name}": self.teacher.agreement(self.teacher(clean.with_obs(obs)), self.held_out[TARGET])
            for name, obs in shown.items()
        }

    def verdicts(self) -> list[str]:
        model, view, lines = self.policy.model.eval(), PolicyInput.of(self.held_out), []
        for case, obs in {
            "on clean links": view.obs,
            "under an attack that ignores the filter": self._attacked,
        }.items():
            filtered, bare = (self.teacher(view.with_obs(own)) for own in (obs | {LINKS: model.cleaned(obs)}, obs))
            lines.append(self.agreement_verdict(case, filtered, "without it", bare))
        return lines
