"""Stable-Baselines3's PPO and SAC under our configs, on Gymnasium's envs or on ours."""

from typing import Any

import numpy as np

import rollhouse
from benchmarks._referee import Ended, Referee
from rollhouse.agents.hasac.agent import HASACConfig
from rollhouse.agents.ppo.agent import PPOConfig
from rollhouse.envs.export import to_sb3


def ppo(config: PPOConfig, referee: Referee, our_env: bool = False) -> None:
    from stable_baselines3 import PPO

    def schedule(start: float) -> Any:
        return (lambda left: start * max(0.0, 1 - (1 - left) * share)) if share else start

    share = config.anneal_steps and config.steps / config.anneal_steps
    model = PPO(
        "MlpPolicy",
        _envs(config, config.normalize_rewards, our_env),
        n_steps=config.rollout_steps,
        batch_size=config.minibatch_size,
        n_epochs=config.epochs,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        learning_rate=schedule(config.learning_rate),
        clip_range=schedule(config.clip),
        ent_coef=config.entropy_weight,
        policy_kwargs={"net_arch": list(config.hidden_sizes)},
        seed=config.seed,
        device="cpu",
    )
    _learn(model, config.steps, referee)


def sac(config: HASACConfig, referee: Referee) -> None:
    from stable_baselines3 import SAC

    model = SAC(
        "MlpPolicy",
        _envs(config, False, False),
        learning_rate=config.learning_rate,
        learning_starts=config.warmup_steps,
        batch_size=config.minibatch_size,
        tau=config.target_rate,
        gamma=config.gamma,
        train_freq=config.rollout_steps,
        gradient_steps=config.updates,
        n_steps=config.return_steps,
        ent_coef=f"auto_{config.temperature}",
        policy_kwargs={"net_arch": list(config.hidden_sizes)},
        seed=config.seed,
        device="cpu",
    )
    _learn(model, config.steps, referee)


def _envs(config: Any, normalize_rewards: bool, our_env: bool) -> Any:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs: Any
    if our_env:
        envs = to_sb3(rollhouse.make(config.env, num_envs=config.num_envs, device="cpu"))
    else:
        envs = make_vec_env(config.env.removeprefix("rollhouse/"), config.num_envs, seed=config.seed)
    if not (config.normalize_observations or normalize_rewards):
        return envs
    return VecNormalize(envs, norm_obs=config.normalize_observations, norm_reward=normalize_rewards, gamma=config.gamma)


def _learn(model: Any, steps: int, referee: Referee) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    ended: list[Ended] = []
    normalizer = model.get_vec_normalize_env()

    def act(obs: Any) -> Any:
        return model.predict(normalizer.normalize_obs(obs) if normalizer else obs, deterministic=True)[0]

    class Reporting(BaseCallback):
        def _on_step(self) -> bool:
            ended.append(self.locals["dones"])
            return True

        def _on_rollout_start(self) -> None:
            if ended:
                referee.updated(np.stack(ended), act)
                ended.clear()

    model.learn(steps, Reporting())
