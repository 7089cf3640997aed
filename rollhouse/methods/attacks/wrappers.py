"""Wrappers that attack the observations of one policy, and the random baseline for links."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rollhouse.agents.policies.graph import require_links
from rollhouse.engine import random
from rollhouse.engine.agent import Policy
from rollhouse.engine.env import BatchedEnv, Step
from rollhouse.engine.spaces import as_dict, is_image, leaves
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.team import LINKS
from rollhouse.engine.tensors import Tensors, prefixed, section, tree_map, where_rows
from rollhouse.envs.wrappers.disturbances import bounds_of
from rollhouse.envs.wrappers.filters import Filter, Rows, chosen_keys
from rollhouse.envs.wrappers.terms import within
from rollhouse.errors import InputError
from rollhouse.methods.attacks.gradients import Norm, flip_random_edges, pgd_attack, pgd_edge_attack
from rollhouse.methods.attacks.policy_outputs import DifferentiablePolicy, PolicyInput, team_attack_loss
from rollhouse.methods.good_at.wrapper import GoodATWrapper
from rollhouse.nn.corruptions import noisy, to_frames, to_unit

EPSILONS = {"inf": 8 / 255, "2": 1.0, "warp": 0.5}


class Attack(Filter):
    """An observation attack. It tracks the victim's recurrent memory by replaying its inputs through the defences."""

    victim: DifferentiablePolicy | None = None

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        self.capturable = False
        self.defences: Sequence[Filter] = ()
        # The memory that meets the present view; what it was before an autoreset; and that view.
        self._memory: Tensors = {}
        self._ending: Tensors = {}
        self._last: Tensors = {}

    @abstractmethod
    def attack(self, view: PolicyInput, victim: DifferentiablePolicy, keys: Tensor) -> Tensors:
        """The perturbed entries of `view.obs`."""

    def aim(self, policy: Policy, outside: Sequence[BatchedEnv]) -> None:
        """`outside` are the wrappers between this one and the policy, the innermost first."""
        for layer in outside:
            if not isinstance(layer, Filter) and layer.observation_space != getattr(layer, "env").observation_space:  # noqa: B009
                raise InputError(f"an attack can't see through {type(layer).__name__}; give the attack after it")
        self.defences = [layer for layer in outside if isinstance(layer, Filter) and not isinstance(layer, Attack)]
        self.victim = DifferentiablePolicy(policy, EnvSpec.of(outside[-1] if outside else self))
        self._memory = self._ending = policy.drop_caches(policy.initial_memory(self.num_envs, self.device))

    def defended(self, view: PolicyInput, keys: Tensor | None) -> PolicyInput:
        """`view` after the outer filters, with fresh randomness from `keys` or else with their own."""
        obs = view.obs
        for index, layer in enumerate(self.defences):
            obs = layer.applied(obs, layer.changes(obs, layer.keys if keys is None else random.fold(keys, index)))
        return view._replace(obs=obs)

    def reset(
        self, *, seed: int | Tensor | None = None, mask: Tensor | None = None, task: Tensor | None = None
    ) -> Step:
        self._forget(torch.ones(self.num_envs, dtype=torch.bool, device=self.device) if mask is None else mask)
        return super().reset(seed=seed, mask=mask, task=task)

    @torch.no_grad()
    def step(self, actions: Tensor, active: Tensor | None = None) -> Step:
        if self._memory and self._last and self.victim:
            view = self.defended(PolicyInput.of(self._last)._replace(memory=self._memory), None)
            after = self.victim.memory_after(view, actions)
            self._memory = after if active is None else where_rows(active, after, self._memory)
        return super().step(actions, active)

    def show(self, step: Step, moved: Tensor | None) -> Step:
        self._ending = self._memory
        if self.autoreset:
            self._forget(step.done)
        step = super().show(step, moved)
        if self._memory:
            self._last = tree_map(torch.clone, PolicyInput(as_dict(step.obs), {}, step.action_mask).fields())
        return step

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        raise NotImplementedError("an attack needs the policy's memory too")

    def changes_in(self, obs: Tensors, rows: Rows, step: Step, final: bool) -> Tensors:
        if self.victim is None:
            raise InputError("an attack needs the policy to aim at: use wrap(env, specs, policy)")
        view = PolicyInput(obs, self._ending) if final else PolicyInput(obs, self._memory, step.action_mask)
        view = PolicyInput.of({name: part[rows] for name, part in view.fields().items()})
        return self.attack(view, self.victim, self.keys[rows])

    def state_dict(self) -> Tensors:
        own = prefixed("memory", self._memory) | prefixed("last", self._last)
        return super().state_dict() | prefixed(self._name, {name: part.clone() for name, part in own.items()})

    def load_state_dict(self, state: Tensors) -> Step | None:
        own = {name: part.to(self.device, copy=True) for name, part in section(self._name, state).items()}
        self._memory, self._last = section("memory", own), section("last", own)
        return super().load_state_dict({k: part for k, part in state.items() if not k.startswith(f"{self._name}.")})

    def _forget(self, rows: Tensor) -> None:
        if self._memory and self.victim:
            self._memory = self.victim.policy.forget(self._memory, rows)


class PGD(Attack):
    """Attack the images, or else the numbers, by projected gradient ascent (pgd[:EPSILON,steps=20,norm=inf])."""

    def __init__(
        self,
        env: BatchedEnv,
        epsilon: float | None = None,
        steps: int = 20,
        norm: Norm = "inf",
        draws: int = 1,
        through: bool = True,
        key: str = "",
    ) -> None:
        super().__init__(env)
        self.epsilon = within("an attack's epsilon", EPSILONS[norm] if epsilon is None else epsilon, 0, 1e6)
        self.steps, self.draws = within("an attack's steps", steps, 1, 10**4), within("its draws", draws, 1, 10**4)
        self.norm, self.through, parts = norm, through, leaves(env.observation_space)
        keys = chosen_keys(env, key, "this attack", numbers=norm != "warp")
        self._bounds = {name: None if is_image(parts[name]) else bounds_of(env, name) for name in keys}

    def aim(self, policy: Policy, outside: Sequence[BatchedEnv]) -> None:
        super().aim(policy, outside)
        if not self.through and outside and outside[-1].observation_space != self.observation_space:
            raise InputError("through=0 attacks the bare policy, which can't read this view; leave it out")

    def attack(self, view: PolicyInput, victim: DifferentiablePolicy, keys: Tensor) -> Tensors:
        def outputs_on(changed: Tensors, draw: int) -> Tensor:
            perturbed = view.with_obs(changed)
            return victim(self.defended(perturbed, random.fold(keys, draw)) if self.through else perturbed)

        # The target is the policy's action on the clean input, without the defences where it can read that.
        bare = all(layer.observation_space == self.observation_space for layer in self.defences)
        target = victim(view) if bare else outputs_on({}, -1)
        if not victim.discrete:  # at the action itself a squared error has no gradient
            target = noisy(target, 1e-3, random.fold(keys, -2))
        changed: Tensors = {}
        for name, bounds in self._bounds.items():
            shape = view.obs[name].shape

            def loss(values: Tensor, draw: int, name: str = name, image: bool = not bounds) -> Tensor:
                perturbed = to_frames(values, False).view(view.obs[name].shape) if image else values
                return victim.attack_loss(outputs_on(changed | {name: perturbed}, draw), target)

            clean = view.obs[name] if bounds else to_unit(view.obs[name].flatten(0, -4))
            found = pgd_attack(loss, clean, bounds or (0.0, 1.0), self.epsilon, self.steps, self.norm, self.draws)
            changed[name] = found if bounds else to_frames(found).view(shape)
        return changed


class FGSM(PGD):
    """Attack the images, or else the numbers, by the sign of one gradient (fgsm[:EPSILON])."""

    def __init__(
        self, env: BatchedEnv, epsilon: float | None = None, draws: int = 1, through: bool = True, key: str = ""
    ) -> None:
        super().__init__(env, epsilon, 1, "inf", draws, through, key)


class LinkPGD(Attack):
    """Flip the pairs of a team's agents that mislead it most, up to a share of its links (link-pgd[:SHARE])."""

    def __init__(
        self, env: BatchedEnv, share: float = 0.3, steps: int = 100, stealth: float = 0.0, redraw: bool = False
    ) -> None:
        super().__init__(env)
        require_links(EnvSpec.of(env), "link-pgd")
        self.share, self.steps = within("link-pgd's share", share, 0, 100), within("its steps", steps, 1, 10**4)
        self.stealth, self.redraw = within("its stealth", stealth, 0, 1e6), redraw

    def aim(self, policy: Policy, outside: Sequence[BatchedEnv]) -> None:
        super().aim(policy, outside)
        self._detectors = next((layer.model for layer in outside if isinstance(layer, GoodATWrapper)), None)
        if (self.stealth or self.redraw) and self._detectors is None:
            raise InputError("stealth and redraw evade a filter, so good-at:DIR must follow link-pgd")

    def attack(self, view: PolicyInput, victim: DifferentiablePolicy, keys: Tensor) -> Tensors:
        links, target, detectors = view.obs[LINKS].float(), victim(view), self._detectors
        loss = partial(team_attack_loss, victim, view, target)

        def stealthy_loss(perturbed: Tensor) -> Tensor:
            assert detectors is not None
            noticed = (perturbed - links).relu() * detectors.scores(view.obs | {LINKS: perturbed})
            return loss(perturbed) - self.stealth * noticed.sum((1, 2)) / links.sum((1, 2)).clamp(min=1)

        caught = (lambda edges: detectors.flagged(view.obs | {LINKS: edges})) if detectors and self.redraw else None
        found = pgd_edge_attack(stealthy_loss if self.stealth else loss, links, self.share, keys, self.steps, caught)
        return {LINKS: found.to(view.obs[LINKS].dtype)}


class BadLinks(Filter):
    """Flip random pairs of a team's agents, as many as a share of its links (bad-links[:SHARE])."""

    def __init__(self, env: BatchedEnv, share: float = 0.3) -> None:
        super().__init__(env)
        require_links(EnvSpec.of(env), "bad-links")
        self.share = within("bad-links' share", share, 0, 100)

    def changes(self, obs: Tensors, keys: Tensor) -> Tensors:
        return {LINKS: flip_random_edges(obs[LINKS].float(), self.share, keys).to(obs[LINKS].dtype)}
