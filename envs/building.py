"""Build an env with its wrappers from a run's settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollhouse.credentials import revealed
from rollhouse.engine.env import BatchedEnv
from rollhouse.envs.external.lookup import for_scoring
from rollhouse.envs.registry import make
from rollhouse.envs.wrappers import wrap as apply_wrappers
from rollhouse.envs.wrappers.own_reward import wrap_for_scoring
from rollhouse.errors import InputError


def build_env(
    env_id: str,
    kwargs: Mapping[str, Any],
    wrap: Sequence[str],
    num_envs: int,
    device: str | None,
    own_reward: bool = False,
) -> BatchedEnv:
    """`make`, then `wrap`. With `own_reward`, as in any evaluation, `Step.score` totals the env's own reward, and a
    simulator that is slow to start makes a smaller batch.
    """
    kwargs, wrap = revealed({"env_kwargs": dict(kwargs), "wrap": list(wrap)}).values()
    for name in kwargs.keys() & {"env", "num_envs", "device", "seed"}:
        raise InputError(f"{name} is a setting of its own, and doesn't belong in the env's arguments")
    kwargs = for_scoring(env_id, kwargs) if own_reward else kwargs
    env = make(env_id, num_envs=num_envs, device=device, _at_most=own_reward, **kwargs)
    try:
        return (wrap_for_scoring if own_reward else apply_wrappers)(env, wrap)
    except BaseException:
        env.close()
        raise
