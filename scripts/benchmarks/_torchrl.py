"""TorchRL's PPO and SAC under our configs, with its collector and fused Adam.

Its wrapper doesn't fit today's EnvPool, so it steps our envs, which are the faster anyway.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

import rollhouse
from benchmarks._referee import Referee
from rollhouse.agents.hasac.agent import HASACConfig
from rollhouse.agents.ppo.agent import PPOConfig
from rollhouse.nn import layers


def ppo(config: PPOConfig, referee: Referee) -> None:
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    def network(outputs: int, gain: float) -> Any:
        """With the orthogonal start that PPO usually has, and that TorchRL leaves to its user."""
        return layers.MLP(env.observation_spec["observation"].shape[-1], config.hidden_sizes, "tanh").with_output(
            outputs, gain
        )

    def update(rollout: Any, _: int) -> None:
        with torch.no_grad():
            data = advantages(rollout).reshape(-1)
        data = data.select("observation", "action", "action_log_prob", "advantage", "value_target")
        for _ in range(config.epochs):
            for rows in torch.randperm(len(data)).split(config.minibatch_size):
                _descend(loss(data[rows]), adam, config.max_grad_norm)

    env = _env(config)
    logits = TensorDictModule(network(env.action_spec.space.n, 0.01), ["observation"], ["logits"])
    kind = torch.distributions.Categorical
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=kind, return_log_prob=True)
    critic = ValueOperator(network(1, 1.0))
    advantages = GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=critic)
    loss = ClipPPOLoss(
        actor,
        critic,
        clip_epsilon=config.clip,
        entropy_bonus=bool(config.entropy_weight),
        entropy_coeff=config.entropy_weight,
        critic_coeff=config.value_weight,
        loss_critic_type="l2",
        normalize_advantage=True,
        functional=False,
    )
    adam = torch.optim.Adam(loss.parameters(), config.learning_rate, fused=True)
    _learn(env, actor, update, config, referee)


def sac(config: HASACConfig, referee: Referee) -> None:
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import SACLoss, SoftUpdate

    def network(inputs: int, outputs: int) -> Any:
        return MLP(inputs, outputs, num_cells=list(config.hidden_sizes), activation_class=nn.ReLU)

    def update(rollout: Any, steps: int) -> None:
        replay.extend(rollout.reshape(-1).select(*loss.in_keys, strict=False))
        for _ in range(config.updates if steps >= config.warmup_steps else 0):
            _descend(loss(replay.sample(config.minibatch_size)), adam, 0)
            targets.step()

    env = _env(config)
    spec, seen = env.action_spec_unbatched, env.observation_spec["observation"].shape[-1]
    moments = nn.Sequential(network(seen, 2 * spec.shape[-1]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(moments, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
    )
    critic = ValueOperator(network(seen + spec.shape[-1], 1), ["observation", "action"])
    loss = SACLoss(actor, critic, loss_function="l2", alpha_init=config.temperature)
    loss.make_value_estimator(gamma=config.gamma)  # of one step: it is spared `return_steps`
    targets = SoftUpdate(loss, tau=config.target_rate)
    adam = torch.optim.Adam([own for own in loss.parameters() if own.requires_grad], config.learning_rate, fused=True)
    replay = ReplayBuffer(storage=LazyTensorStorage(min(config.steps, config.replay_size)))
    _learn(env, actor, update, config, referee)


def _env(config: Any) -> Any:
    from tensordict import TensorDict
    from torchrl.data import Bounded, Categorical, Composite, Unbounded
    from torchrl.envs import EnvBase

    logging.getLogger("torchrl").setLevel(logging.ERROR)
    torch.manual_seed(config.seed)
    batch, rows = (
        rollhouse.make(config.env, num_envs=config.num_envs, device="cpu", seed=config.seed),
        [config.num_envs],
    )
    batch.autoreset = False

    class Ours(EnvBase):
        def _reset(self, given: Any) -> Any:
            mask = None if given is None else given.get("_reset", None)
            return TensorDict({"observation": batch.reset(mask=None if mask is None else mask[:, 0]).obs}, rows)

        def _step(self, given: Any) -> Any:
            step = batch.step(given["action"])
            columns = {"reward": step.reward, "terminated": step.terminated, "done": step.done}
            return TensorDict({"observation": step.obs} | {name: own[:, None] for name, own in columns.items()}, rows)

        def _set_seed(self, seed: int) -> None:
            batch.reset(seed=seed)

    env, seen, acts = Ours(batch_size=rows), batch.observation_space, batch.action_space
    env.observation_spec = Composite(observation=Unbounded((*rows, spaces.flatdim(seen))), shape=rows)
    env.reward_spec = Unbounded((*rows, 1))
    if isinstance(acts, spaces.Box):
        env.action_spec = Bounded(acts.low.item(), acts.high.item(), (*rows, 1))
    else:
        env.action_spec = Categorical(spaces.flatdim(acts), rows)
    return env


def _descend(terms: Any, adam: Any, max_norm: float) -> None:
    adam.zero_grad()
    torch.stack([term for name, term in terms.items() if name.startswith("loss_")]).sum().backward()
    if max_norm:
        nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], max_norm, foreach=True)
    adam.step()


def _learn(env: Any, actor: Any, update: Callable[[Any, int], None], config: Any, referee: Referee) -> None:
    from tensordict import TensorDict
    from torchrl.collectors import Collector
    from torchrl.envs import ExplorationType, set_exploration_type

    @torch.no_grad()
    def act(obs: Any) -> Any:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return actor(TensorDict({"observation": torch.as_tensor(obs)}, len(obs)))["action"].numpy()

    stride = config.num_envs * config.rollout_steps
    collector = Collector(env, actor, frames_per_batch=stride, auto_register_policy_transforms=False)
    try:
        for steps, rollout in zip(range(stride, config.steps + stride, stride), collector, strict=False):
            update(rollout, steps)
            referee.updated(rollout["next", "done"][..., 0].T.numpy(), act)
    finally:
        collector.shutdown()
