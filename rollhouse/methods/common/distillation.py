"""The base of fitters that distil a trained policy: they learn to preserve its outputs on the states that it visits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollhouse.agents.policies.scripted import EXPERT
from rollhouse.api.config import one_run
from rollhouse.api.registry import MODELS, agent_class
from rollhouse.engine import random
from rollhouse.engine.agent import Policy
from rollhouse.engine.config import setting, without
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.spaces import as_dict
from rollhouse.engine.spec import EnvSpec
from rollhouse.engine.tensors import Tensors, tree_map
from rollhouse.errors import InputError
from rollhouse.methods.attacks.policy_outputs import DifferentiablePolicy, PolicyInput
from rollhouse.methods.common.dynamics import behaviour_policy
from rollhouse.methods.common.settings import COMPRESSION
from rollhouse.methods.common.supervised import SupervisedConfig, SupervisedFitter, split_held_out
from rollhouse.methods.common.verdict import verdict
from rollhouse.nn.corruptions import to_frames, to_unit
from rollhouse.runs.progress import counted

TARGET, MAX_HELD_OUT, CHUNK = "target", 128, 256


@dataclass(kw_only=True)
@without(*COMPRESSION)
class DistillationConfig(SupervisedConfig):
    """The teacher policy, and how many of its states to collect."""

    run: str = setting("", "The teacher policy: a run, or pretrained:NAME.")
    states: int = setting(8192, "States to collect from it. A tenth are held out.", low=20)
    player: dict[str, Any] = setting({}, "Filled in: the settings of that run.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run and self.run != EXPERT and not self.player:
            self.player = one_run(self.run).settings
            if (name := self.player["agent"]) in MODELS and not getattr(agent_class(name), "trains_policy", False):
                raise InputError(f"--run must hold a trained policy, and {self.run} is a run of `rollhouse fit`")


@dataclass(kw_only=True)
class CameraConfig(DistillationConfig):
    """For a model that filters the policy's camera image."""

    key: str = setting("", "The observation to work on; by default, the only image, or rgb.")
    temperature: float = setting(4.0, "The softmax temperature of the distillation loss.", low=0.01)


class DistillationFitter(SupervisedFitter):
    """Its examples are the fields of a `PolicyInput`, and the teacher's outputs under `TARGET`."""

    supports_teams = True

    def __init__(self, config: Any, policy: Policy, env: BatchedEnv) -> None:
        super().__init__(config, policy, env)
        self.teacher = DifferentiablePolicy(behaviour_policy(config.run, env).requires_grad_(False), EnvSpec.of(env))
        states = collect_labelled_states(self.teacher, env, config.states, config.seed)
        self.train_set, self.held_out = split_held_out(states, MAX_HELD_OUT)

    @classmethod
    def build_policy(cls, config: Any, spec: EnvSpec) -> Policy:
        if not config.player:
            raise InputError("this model is fitted to a trained policy; name its run with --run")
        return super().build_policy(config, spec)

    def agreement_verdict(self, case: str, outputs: Tensor, rival: str, theirs: Tensor) -> str:
        """Which of two outputs on the held-out states keeps more of the teacher's actions."""
        own, others = (self.teacher.agrees(part, self.held_out[TARGET]) for part in (outputs, theirs))
        return verdict(f"actions kept {case}", own, rival, others)


class CameraFitter(DistillationFitter):
    """For a model that stands between the camera and the policy."""

    def images_of(self, batch: Tensors) -> Tensor:
        """The batch's camera images as floats `[B * agents, C, H, W]`, from 0 to 1."""
        return to_unit(batch[f"obs.{self.policy.model.key}"].flatten(0, -4))

    def outputs_on(self, batch: Tensors, images: Tensor) -> Tensor:
        """The teacher's outputs on the batch, with `images` in place of its own."""
        view, key = PolicyInput.of(batch), self.policy.model.key
        return self.teacher(view.with_obs({key: to_frames(images, whole=False).reshape(view.obs[key].shape)}))


@torch.no_grad()
def collect_labelled_states(teacher: DifferentiablePolicy, env: BatchedEnv, count: int, seed: int) -> Tensors:
    """`collect_states`, with the teacher's outputs under `TARGET`."""
    states = collect_states(teacher.policy, env, count, seed)
    chunks = zip(*(values.split(CHUNK) for values in states.values()), strict=True)
    outputs = [teacher(PolicyInput.of(dict(zip(states, chunk, strict=True)))) for chunk in chunks]
    return states | {TARGET: torch.cat(outputs)}


@torch.no_grad()
def collect_states(policy: Policy, env: BatchedEnv, count: int, seed: int) -> Tensors:
    """The fields of `count` inputs, `[count, ...]` in env-major order, from sampled rollouts of `policy`."""
    env.autoreset, env.keep_final = True, False
    first = random.derive_seed(seed, "watching") % 2**30
    step, memory, views = env.reset(seed=first), policy.initial_memory(env.num_envs, env.device), []
    keys: Tensor = random.fold(first + torch.arange(env.num_envs, device=env.device), -2)
    for clock in counted(range(-(-count // env.num_envs)), "steps"):
        memory = policy.drop_caches(memory)
        views.append(tree_map(torch.clone, PolicyInput(as_dict(step.obs), memory, step.action_mask).fields()))
        decision = policy.act(step, memory, random.fold(keys, clock), greedy=False)
        step = env.step(decision.action)
        memory = policy.forget(decision.memory, step.done)
    return {name: torch.stack([view.pop(name) for view in views], 1).flatten(0, 1)[:count] for name in list(views[0])}
