"""The peers that are written in JAX: gymnax's and JaxMARL's envs, and rejax's PPO.

Each runs a whole stretch of work as one program (`jit`, `vmap` and `scan`), which is their fastest form.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from benchmarks.harness import Results, Work
from rollhouse.agents.ppo.agent import PPOConfig


def has_jax_peer(results: Results, name: str, module: str) -> bool:
    """Whether `module` is installed, and JAX runs where we do. If not, the measurement `name` is noted as absent."""
    if not results.has_peer(name, module):
        return False
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it would take most of the GPU's memory
    import jax

    device = results.options.device
    try:
        jax.config.update("jax_default_device", jax.devices(device.type)[device.index or 0])
    except RuntimeError:
        results.absent(name, f"this build of JAX has no {device.type}")
        return False
    return True


def gymnax_classic(name: str, actions: Tensor, stretches: int = 1) -> Work:
    import gymnax

    env, parameters = gymnax.make(name)

    def step(key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        return env.step(key, state, action, parameters)[:-1]  # the info holds the final observation

    return _scanned(partial(env.reset, params=parameters), step, actions.int().numpy(), stretches, restart=False)


def jaxmarl_particles(name: str, actions: Tensor, stretches: int = 1) -> Work:
    from jaxmarl import make

    # `step` would draw a new episode at every step, in case it is needed. One reset per stretch is faster.
    env = make(name)
    return _scanned(env.reset, env.step_env, _by_agent(env, actions), stretches, restart=True)


def jaxmarl_smax(actions: Tensor, stretches: int = 1) -> Work:
    from jaxmarl import make
    from jaxmarl.environments.smax import map_name_to_scenario

    env = make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"))

    def step(key: Any, state: Any, joint_action: Any) -> tuple[Any, ...]:
        obs, state, reward, done, _ = env.step(key, state, joint_action)
        return obs, state, reward, done, env.get_avail_actions(state)

    return _scanned(env.reset, step, _by_agent(env, actions), stretches, restart=False)


def rejax_ppo(config: PPOConfig, iterations: int) -> Work:
    """Iterations of PPO with these sizes, networks and normalisers."""
    import gymnax
    import jax
    import rejax

    env, parameters = gymnax.make(config.env.removeprefix("rollhouse/"))

    def step(self: Any, *args: Any) -> tuple[Any, ...]:
        *results, terminated, truncated, info = type(env).step(self, *args)
        return *results, terminated | truncated, info  # rejax expects one flag, as earlier versions of gymnax gave

    stride = config.num_envs * config.rollout_steps
    ppo = rejax.PPO.create(
        env=type("OneFlag", (type(env),), {"step": step})(),
        env_params=parameters,
        agent_kwargs={"hidden_layer_sizes": config.hidden_sizes, "activation": config.activation},
        num_envs=config.num_envs,
        num_steps=config.rollout_steps,
        num_epochs=config.epochs,
        num_minibatches=stride // config.minibatch_size,
        learning_rate=config.learning_rate,
        max_grad_norm=config.max_grad_norm,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        clip_eps=config.clip,
        ent_coef=config.entropy_weight,
        vf_coef=config.value_weight,
        normalize_observations=config.normalize_observations,
        normalize_rewards=config.normalize_rewards,
    )
    iterate = jax.jit(partial(jax.lax.fori_loop, 0, iterations, lambda _, state: ppo.train_iteration(state)))
    # The first call changes the types of some constants, so the second compiles again.
    state = iterate(ppo.init_state(jax.random.key(config.seed)))

    def work() -> float:
        nonlocal state
        state = jax.block_until_ready(iterate(state))
        return iterations * stride

    return work


def _by_agent(env: Any, actions: Tensor) -> dict[str, Any]:
    return {name: actions[..., agent].int().numpy() for agent, name in enumerate(env.agents)}


def _scanned(reset: Any, step: Callable[..., Any], plan: Any, stretches: int, restart: bool) -> Work:
    """Takes the `[steps, envs]` actions of `plan` so many times, and only then waits.

    What a step returns is carried, so that it is computed but no history is written.
    """
    import jax

    plan = jax.tree.map(jax.numpy.asarray, plan)
    steps, count = jax.tree.leaves(plan)[0].shape

    def reset_all(key: Any) -> Any:
        return jax.vmap(reset)(jax.random.split(key, count))[1]

    def advance(carry: Any, action: Any) -> tuple[Any, None]:
        key, step_key = jax.random.split(carry[0])
        obs, state, *others = jax.vmap(step)(jax.random.split(step_key, count), carry[1], action)
        return (key, state, obs, others), None

    @partial(jax.jit, donate_argnums=0)
    def stretch(carry: Any, plan: Any) -> Any:
        key, state, *outputs = carry
        key, reset_key = jax.random.split(key)
        return jax.lax.scan(advance, (key, reset_all(reset_key) if restart else state, *outputs), plan)[0]

    start = (jax.random.key(0), jax.jit(reset_all)(jax.random.key(1)))
    shapes, _ = jax.eval_shape(advance, start, jax.tree.map(lambda each: each[0], plan))
    carry = (*start, *jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, leaf.dtype), shapes[2:]))

    def work() -> float:
        nonlocal carry
        for _ in range(stretches):
            carry = stretch(carry, plan)
        jax.block_until_ready(carry)
        return stretches * steps * count

    return work
