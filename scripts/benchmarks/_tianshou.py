"""Tianshou's PPO and SAC under our configs, on EnvPool, which its manual names as its fastest envs."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks._referee import Act, Referee
from rollhouse.agents.hasac.agent import HASACConfig
from rollhouse.agents.ppo.agent import PPOConfig


def ppo(config: PPOConfig, referee: Referee) -> None:
    from tianshou.algorithm import PPO
    from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

    def trunk() -> Any:
        return Net(state_shape=envs.observation_space.shape, hidden_sizes=config.hidden_sizes, activation=nn.Tanh)

    def distribution(logits: Any) -> Any:
        return torch.distributions.Categorical(logits=logits, validate_args=False)

    def update(buffer: Any, _: int) -> None:
        algorithm.update(buffer, config.minibatch_size, config.epochs)
        buffer.reset(keep_statistics=True)

    envs = _envs(config)
    actor = DiscreteActor(preprocess_net=trunk(), action_shape=envs.action_space.n, softmax_output=False)
    algorithm = PPO(
        policy=ProbabilisticActorPolicy(
            actor=actor, dist_fn=distribution, action_space=envs.action_space, action_scaling=False
        ),
        critic=DiscreteCritic(preprocess_net=trunk()),
        optim=AdamOptimizerFactory(lr=config.learning_rate),
        eps_clip=config.clip,
        ent_coef=config.entropy_weight,
        max_grad_norm=config.max_grad_norm,
        gae_lambda=config.gae_lambda,
        gamma=config.gamma,
        max_batchsize=config.num_envs * config.rollout_steps,
        return_scaling=config.normalize_rewards,
    )
    size = config.num_envs * config.rollout_steps
    _learn(algorithm, envs, size, update, lambda obs: actor(obs)[0].argmax(-1).detach().numpy(), config, referee)


def sac(config: HASACConfig, referee: Referee) -> None:
    from tianshou.algorithm import SAC
    from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic

    def critic() -> Any:
        net = Net(state_shape=seen, action_shape=acts, hidden_sizes=config.hidden_sizes, concat=True)
        return ContinuousCritic(preprocess_net=net)

    def update(buffer: Any, steps: int) -> None:
        for _ in range(config.updates if steps >= config.warmup_steps else 0):
            algorithm.update(buffer, config.minibatch_size)

    def act(obs: Any) -> Any:
        return policy.map_action(actor(obs)[0][0].tanh().detach().numpy())

    envs, adam = _envs(config), AdamOptimizerFactory(lr=config.learning_rate)
    seen, acts = envs.observation_space.shape, envs.action_space.shape
    trunk = Net(state_shape=seen, hidden_sizes=config.hidden_sizes)
    actor = ContinuousActorProbabilistic(
        preprocess_net=trunk, action_shape=acts, unbounded=True, conditioned_sigma=True
    )
    policy = SACPolicy(actor=actor, action_space=envs.action_space)
    algorithm: Any = SAC(
        policy=policy,
        policy_optim=adam,
        critic=critic(),
        critic_optim=adam,
        critic2=critic(),
        critic2_optim=adam,
        tau=config.target_rate,
        gamma=config.gamma,
        alpha=AutoAlpha(-acts[0], float(np.log(config.temperature)), adam),
        n_step_return_horizon=config.return_steps,
    )
    _learn(algorithm, envs, min(config.steps, config.replay_size), update, act, config, referee)


def _envs(config: Any) -> Any:
    import envpool

    torch.manual_seed(config.seed)
    np.random.seed(config.seed)
    name = config.env.removeprefix("rollhouse/")
    return envpool.make_gymnasium(name, num_envs=config.num_envs, num_threads=1, seed=config.seed)


def _learn(
    algorithm: Any, envs: Any, size: int, update: Callable[[Any, int], None], act: Act, config: Any, referee: Referee
) -> None:
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.utils.torch_utils import policy_within_training_step

    logging.getLogger("tianshou").setLevel(logging.ERROR)
    stride, buffer = config.num_envs * config.rollout_steps, VectorReplayBuffer(size, config.num_envs)
    collector: Any = Collector(algorithm, envs, buffer, raise_on_nan_in_buffer=False)
    collector.reset()
    with closing(envs), policy_within_training_step(algorithm.policy):
        for steps in range(stride, config.steps + stride, stride):
            collector.collect(n_step=stride)
            update(buffer, steps)
            referee.updated(np.zeros((config.rollout_steps, config.num_envs), bool), act)  # only evaluation judges it
