"""`train` and `resume`: they build the env and the agent that a config names, and hand them to the driver."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollhouse.api.config import configure_and_explain, extended, one_run, stored_config
from rollhouse.api.evaluation import aim_for_training, evaluation_batch, prepare, split_name
from rollhouse.api.input_files import STARTING_POINTS, require_unchanged
from rollhouse.api.loading import load_weights, read_checkpoint
from rollhouse.api.memory_estimate import require_room, sizing_networks
from rollhouse.api.registry import DRIVERS, PRETRAINED, agent_class
from rollhouse.api.schedules import stretch_notes
from rollhouse.api.seeds import OF_THE_JOB, create, join
from rollhouse.credentials import revealed
from rollhouse.engine import distributed, random
from rollhouse.engine.agent import Agent
from rollhouse.engine.config import Config, merge_env_kwargs
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.execution import executing
from rollhouse.engine.memory import naming_the_size
from rollhouse.engine.spec import EnvSpec
from rollhouse.envs.building import build_env
from rollhouse.envs.instances import is_instance
from rollhouse.envs.naming import env_settings, with_env_named
from rollhouse.envs.wrappers import for_evaluation
from rollhouse.envs.wrappers.measuring import with_measures
from rollhouse.errors import InputError
from rollhouse.objects import is_object, label_of, name_of, supplied
from rollhouse.runs.directory import CONFIG, Run, find_runs
from rollhouse.runs.metrics import Row
from rollhouse.runs.progress import say, waiting
from rollhouse.runs.references import references
from rollhouse.runs.trackers import plan_tracking, tracker_names, tracking
from rollhouse.runs.trust import obeys_trust, remember
from rollhouse.training.driver import Driver
from rollhouse.training.hardware import belongs_on_cpu, execution_for, generator_of, reproducible, training_device
from rollhouse.training.interrupts import raise_for

Callback = Callable[[Row], object]


@dataclass(frozen=True)
class _Audience:
    """Who hears of a training, beside its directory."""

    visible: bool
    callback: Callback | None
    trackers: Sequence[str] | None

    @classmethod
    def of(cls, progress: bool, callback: Callback | None, track: str | Sequence[str] | None) -> "_Audience":
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function that takes a row of metrics, not {callback!r}")
        return cls(progress and distributed.rank() == 0, callback, tracker_names(track))


@obeys_trust
def train(
    agent: str | type[Agent],
    env: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callback: Callback | None = None,
    track: str | Sequence[str] | None = None,
    progress: bool = True,
    trust: bool = False,
    **settings: Any,
) -> Run:
    """Train `agent` on `env` in the new directory `out`.

    Args:
        agent: A name, or a subclass of `Agent`.
        env: An id, `module:Name`, a class, a factory, or an instance, which is copied.
        out: The run directory; by default, one under `runs/`.
        preset: The preset to start from.
        config: A TOML file to lay over the preset.
        resume: Carry on with the seeds that `out` holds, and add the others. Their settings must be these.
        callback: Gets each row of metrics, and returns True to stop that seed, resumably.
        track: "wandb", "mlflow", or a list of both.
        progress: Show the progress bar.
        trust: Let `config`, and the runs and datasets that are named, import code and contact servers.
        **settings: Fields of the agent's config. `seed` may be a list, which gives a run each under `out`.
    """
    distributed.join()
    audience, by_seed = _Audience.of(progress, callback, track), "seed" in settings
    if not isinstance(resume, bool) or (resume and not out):
        raise InputError("resume must be True or False, and --resume needs --out, the run to start or carry on")
    seeds = settings.pop("seed") if isinstance(settings.get("seed"), list | tuple | range) else None
    agent = name_of(agent) if isinstance(agent, type) else agent
    settings = with_env_named(settings if env is None else settings | {"env": env})
    resolved, notes = configure_and_explain(agent, settings, preset, config, built=is_instance(env))
    if not resolved.env:
        raise InputError("no env is given; name one with --env")
    configs = [resolved] if seeds is None else [replace(resolved, seed=seed) for seed in seeds]
    if not configs or len({seeded.seed for seeded in configs}) < len(configs):
        raise InputError(f"the seeds must be one or more different numbers, not {[c.seed for c in configs]}")

    def joined() -> list[Run]:
        return join(agent, configs, Run(out or ""), by_seed)

    if out and resume and distributed.from_leader(Run(out).runs):
        own = {name: getattr(resolved, name) for name in OF_THE_JOB if name not in resolved.constants}
        return _continue(Run(out), joined, resolved.steps, own, resolved.to_settings(), audience)
    if out:
        distributed.from_leader(partial(Run(out).require_unused, but_for_seeds=resume))

    def claim() -> tuple[Run, list[Run]]:
        if not (out and resume):
            return create(agent, configs, out, locks)
        for run in (runs := joined()):  # other seeds may have begun meanwhile
            locks.enter_context(run.locked())
            if run.checkpoints.folders("step"):
                raise InputError(f"another process has begun {run.path}; repeat the command to carry on with it")
        return Run(out), runs

    with ExitStack() as locks:
        for index, seeded in enumerate(configs):
            with _built(agent, seeded, use_init=True, visible=audience.visible) as driver:
                if index == 0:  # only now, so that a mistake leaves no directory behind
                    parent, runs = distributed.from_leader(claim)
                    for note in notes:
                        say(note, audience.visible)
                    distributed.from_leader(partial(plan_tracking, runs, audience.trackers))
                _drive(driver, runs[index], parent, audience)
    return parent


@obeys_trust
def resume(
    run: str | os.PathLike[str],
    steps: int | None = None,
    *,
    device: str | None = None,
    callback: Callback | None = None,
    track: str | Sequence[str] | None = None,
    progress: bool = True,
    trust: bool = False,
    **objects: Any,
) -> Run:
    """Continue a run, or each of its seeds, from the latest whole checkpoint. `steps` is the new total.

    `objects` give again what the run could not store, under the keywords of `train`, such as `env` or `policy`.
    It goes on with the run's trackers, unless `track` names others or is "none".
    """
    if os.fspath(run).startswith(PRETRAINED):
        raise InputError(f"{run} holds a policy alone; start a new run from it with --init")
    distributed.join()
    audience = _Audience.of(progress, callback, track)
    objects = {name: value for name, value in objects.items() if value is not None}
    changes = _given_again(distributed.from_leader(lambda: find_runs(run)[0].policy_settings), objects)
    changes |= {} if device is None else {"device": device}
    return _continue(Run(run), lambda: find_runs(run), steps, changes, changes, audience)


def _given_again(stored: dict[str, Any], objects: dict[str, Any]) -> dict[str, Any]:
    """The settings that `objects` change in a run that has `stored`."""
    for name in objects.keys() - {"env"}:
        if isinstance(stored.get(name), dict) or ":" not in str(stored.get(name)):
            raise InputError(f"resume takes `env` and other code that the run names, and can't change {name!r}")
    if "env" in objects:
        own = env_settings(objects["env"])
        kwargs = stored["env_kwargs"]
        if is_instance(objects["env"]):  # it has had its own arguments, but not those that we apply
            kwargs = {name: kwargs[name] for name in kwargs.keys() & {"max_episode_steps", "workers", "step_timeout"}}
        objects = objects | {"env": own["env"], "env_kwargs": kwargs | own.get("env_kwargs", {})}
    changes = supplied(stored, with_env_named(objects))
    arguments = {name: value for name, value in (stored | changes).items() if "kwargs" in name}
    if not references(arguments):  # which the user has not typed
        remember(arguments | changes)
    return {name: value for name, value in changes.items() if name != "agent"}


def _continue(
    parent: Run,
    runs: Callable[[], list[Run]],
    steps: int | None,
    changes: dict[str, Any],
    alike: dict[str, Any],
    audience: _Audience,
) -> Run:
    """Train each of `runs` on, with `changes` to its settings. `alike` may hold objects for those that it names."""
    visible = audience.visible
    with ExitStack() as locks:
        opened = distributed.from_leader(lambda: [_reopen(one, steps, changes, locks, visible) for one in runs()])
        for index, (one, agent, config) in enumerate(opened):
            supplied(config.to_settings(), alike)  # each process has its own names for them
            checkpoint = distributed.from_leader(partial(one.checkpoints.read, "step", with_states=True))
            spec = checkpoint.spec if checkpoint else None
            with _built(agent, config, checkpoint is None, visible, one.path, spec) as driver:
                if checkpoint is not None:
                    driver.restore(one, checkpoint)
                    del checkpoint  # it may hold a whole replay buffer
                if index == 0:  # for every seed, so that a plain `resume` finishes the job
                    if changes or steps is not None:
                        distributed.from_leader(partial(_save_settings, opened))
                    distributed.from_leader(partial(plan_tracking, [each[0] for each in opened], audience.trackers))
                _drive(driver, one, parent, audience)
    return parent


def _drive(driver: Driver, run: Run, parent: Run, audience: _Audience) -> None:
    schedule, visible = driver.schedule, audience.visible
    seed = {} if run.path == parent.path else {"seed": driver.config.seed}

    def on_row(row: Row) -> bool:
        send(row)
        answer: Any = audience.callback(seed | row) if audience.callback else None
        return (answer.item() if getattr(answer, "shape", None) == () else answer) is True

    with tracking(run, schedule.steps, audience.trackers if distributed.rank() == 0 else ()) as send:
        if schedule.finished:
            say(f"{run.path} has done its {schedule.steps:,} steps; a larger --steps extends it", visible)
            return
        if isinstance(driver.agent, Agent):
            distributed.from_leader(partial(driver.agent.write_run_files, run.path))
        say(f"training in {run.path}" + (f" from step {schedule.steps:,}" if schedule.steps else ""), visible)
        kwargs = merge_env_kwargs(driver.config.env_kwargs, driver.config.eval_env_kwargs)
        if driver.eval_env is not None and (split := split_name(driver.eval_env, kwargs)):
            say(f"evaluating on split {split}", visible)
        driver.on_row = on_row
        signal = driver.train(run, visible)
    if not schedule.finished:
        in_python = f"rollhouse.resume({str(parent.path)!r}, env=...)"
        how = in_python if is_object(driver.config.env) else parent.resume_command
        say(f"stopped at step {schedule.steps:,}; continue with: {how}", visible)
    raise_for(signal)
    if schedule.finished:
        driver.conclude(run, visible)


def _reopen(
    run: Run, steps: int | None, changes: dict[str, Any], locks: ExitStack, visible: bool
) -> tuple[Run, str, Config]:
    locks.enter_context(run.locked())
    (agent, stored), reached = stored_config(run), run.checkpoints.latest_step("step")
    if reached is None and run.checkpoints.folders("best"):
        raise InputError(f"{run.path} has a policy and no training state; start a new run from it with --init")
    if reached is None and run.metrics():
        again = shlex.join(["rollhouse", "train", agent, f"--config={run.path / CONFIG}"])
        raise InputError(f"{run.path} has metrics and no checkpoints; copy those too, or start a new run with: {again}")
    config = extended(run, agent, stored.updated(changes), steps)
    if reached is not None and config.steps < min(reached, stored.steps):
        raise InputError(f"{run.path} is at step {reached:,}; --steps is the new total, so it must be more")
    unread = STARTING_POINTS if reached is not None and not getattr(config, "anchor", 0) else ()
    require_unchanged(run, {name: value for name, value in run.settings.items() if name not in unread})
    for note in stretch_notes(stored.to_settings(), config.to_settings()):
        say(note, visible)
    return run, agent, config


def _save_settings(opened: Sequence[tuple[Run, str, Config]]) -> None:
    for run, agent, config in opened:
        run.save_settings(agent, config, run.digests)


@contextmanager
def _built(
    name: str,
    config: Config,
    use_init: bool,
    visible: bool,
    run: Path | None = None,
    stored_spec: dict[str, Any] | None = None,
) -> Iterator[Driver]:
    """The driver with its agent and envs. Torch's thread count and generator are restored after."""
    config = config.updated(revealed(config.to_settings()))
    agent, processes, device = agent_class(name), distributed.world_size(), training_device(config)
    if processes > 1 and not agent.supports_data_parallel:
        raise InputError(f"{name} doesn't train data-parallel, so it can't run in {processes} processes")
    if config.num_envs % processes and agent.needs_rollouts:
        raise InputError(f"num_envs ({config.num_envs}) is shared among {processes} processes, so they must divide it")
    if device.type == "meta":
        raise InputError("the meta device holds no values, so nothing can train on it")
    require_room(config, device)
    start = distributed.from_leader(lambda: read_checkpoint(one_run(config.init))) if config.init and use_init else None
    stored_spec = start.spec if start else stored_spec
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.threads or torch.get_num_threads())
        stack.enter_context(reproducible(config, device))
        stack.enter_context(executing(execution_for(config)))
        eval_envs: list[BatchedEnv] = []

        def build(kwargs: dict[str, Any], wrap: Sequence[str], count: int, own_reward: bool = False) -> BatchedEnv:
            torch.default_generator.manual_seed(random.derive_seed(config.seed, "building envs"))
            wrap = with_measures(wrap, config.measure)
            env = stack.enter_context(build_env(config.env, kwargs, wrap, count, str(device), own_reward=own_reward))
            if stored_spec:
                EnvSpec.from_json(stored_spec).pass_reading_to(env)
            return env

        def build_eval_env() -> None:
            kwargs = merge_env_kwargs(config.env_kwargs, config.eval_env_kwargs)
            count = evaluation_batch(config.env, config.eval_episodes)
            eval_envs.append(build(kwargs, for_evaluation(config.wrap), count, own_reward=True))
            spec.require_fit(EnvSpec.of(eval_envs[0]), "eval_env_kwargs make an env that the policy doesn't fit")

        envs, rows = f"{config.num_envs:,} envs", -(-config.num_envs // processes)
        with waiting(f"building {label_of(config.env)}", visible), naming_the_size(envs):
            env = build(config.env_kwargs, config.wrap, rows)
            if env.num_envs != rows:
                raise InputError(
                    f"{label_of(config.env)} is a batch of {env.num_envs} envs, and num_envs asks for {envs}"
                )
            spec = EnvSpec.of(env)
            agent.check_spec(spec)
            require_room(config, device, spec)
            torch.default_generator.manual_seed(random.derive_seed(config.seed, "weights"))
            with sizing_networks(name, config, device):
                policy = agent.build_policy(config, spec)
            with torch.random.fork_rng(devices=[]):  # the agent's own networks follow the policy's in the stream
                if config.device == "auto" and device.type == "cuda" and belongs_on_cpu(env, policy):
                    env.close()
                    device = torch.device("cpu")
                    env = build(config.env_kwargs, config.wrap, rows)
                if config.eval_episodes:
                    distributed.from_leader(build_eval_env)
            stack.enter_context(executing(execution_for(config, env)))
            policy = policy.to(env.device)
            if start:
                EnvSpec.from_json(start.spec).require_fit(spec, f"the policy of {config.init} doesn't fit {config.env}")
                load_weights(policy, start, config.init)
            if use_init and issubclass(agent, Agent):
                agent.warm_start(config, policy)
            distributed.share_weights(policy)
            for batch in (env, *eval_envs):
                aim_for_training(batch, policy, getattr(config, "run", ""))
            with sizing_networks(name, config, device):
                learner = agent(config, policy, env)
        if isinstance(learner, Agent):
            learner.before_training(run, visible, prepare)
        with waiting(f"starting {label_of(config.env)}", visible), naming_the_size(envs):
            for generator in (torch.default_generator, generator_of(device)):
                generator.manual_seed(random.derive_seed(config.seed, "training", distributed.rank()))
            kind = next((DRIVERS[setting] for setting in DRIVERS if getattr(config, setting)), Driver)
            driver = kind(learner, eval_envs[0] if eval_envs else None)
        yield driver
