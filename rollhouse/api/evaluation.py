"""Pairing a policy with the env to run it in, for `eval`, `report` and `record`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from rollhouse.agents.policies.scripted import EXPERT, ExpertPolicy, RandomPolicy, UserPolicy
from rollhouse.api.config import one_run
from rollhouse.api.input_files import require_unchanged
from rollhouse.api.loading import load
from rollhouse.api.registry import PRETRAINED
from rollhouse.engine.agent import Policy
from rollhouse.engine.config import merge_env_kwargs
from rollhouse.engine.device import resolve_device
from rollhouse.engine.env import BatchedEnv
from rollhouse.engine.infos import expect
from rollhouse.engine.spec import EnvSpec
from rollhouse.envs.building import build_env
from rollhouse.envs.external.lookup import look_up
from rollhouse.envs.wrappers import for_evaluation
from rollhouse.envs.wrappers.layers import Aimed, aim_attacks, layers
from rollhouse.errors import InputError, unknown_name
from rollhouse.ids import NATIVE_ENVS
from rollhouse.methods.scod.policy import HandOver, Tally, is_expert
from rollhouse.methods.scod.stored import POLICY, is_hand_over, load_hand_over
from rollhouse.training.evaluator import run_episodes, summarise

DEFAULT_EPISODES = 100
HAND_OVER_OPTIONS = ("budget", "fallback")
NATIVE_BATCH, OUTSIDE_BATCH = 256, 10
# A model answers best when it gets a whole split's questions at once, and a hosted one charges for each.
PROMPTED_BATCH, MOST_PROMPTED_BY_DEFAULT = 1024, 10_000


@dataclass
class Evaluation:
    env: BatchedEnv
    policy: Policy
    episodes: int
    env_id: str
    env_kwargs: dict[str, Any]
    planner_counts: dict[str, int] = field(default_factory=dict)  # a prompted planner's, which grow as it acts
    tally: Tally | None = None  # of a policy that hands over; it must watch the episodes
    step: int | None = None  # of the checkpoint, for a trained policy
    planned_steps: int | None = None  # of its run, where the latest checkpoint is short of them

    @property
    def split(self) -> str | None:
        return split_name(self.env, self.env_kwargs)


def split_name(env: BatchedEnv, kwargs: Mapping[str, Any]) -> str | None:
    """What to call the env's set of tasks beside a score. A set of several splits may have no name but theirs."""
    splits = set(env.task_splits or ())
    name = os.path.basename(str(kwargs.get("tasks") or "")) or kwargs.get("split") or (len(splits) == 1 and min(splits))
    return str(name) if splits and name else None


def held_out_kwargs(env_id: str) -> dict[str, Any]:
    """The arguments that choose an env's test tasks, if it has any."""
    return {"split": "test"} if _identity(env_id) == "LangRearrange-v0" else {}


def evaluation_batch(env_id: str, episodes: int | None) -> int:
    """How many envs to evaluate in. It changes the speed, and not the result."""
    most = NATIVE_BATCH if _identity(env_id) in NATIVE_ENVS else OUTSIDE_BATCH
    return min(most, episodes or most)


@contextmanager
def prepare(
    source: str | os.PathLike[str],
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrap: Sequence[str] = (),
    episodes: int | None = None,
    device: str | None = None,
    checkpoint: str = "latest",
    policy_kwargs: Mapping[str, Any] | None = None,
    held_out: bool = False,
    own_reward: bool = True,
) -> Iterator[Evaluation]:
    """`source` is a run, `pretrained:NAME`, `expert[:NAME]`, `random`, `prompted:MODEL` or `module:function`.

    A run brings its env, with its arguments and wrappers; `env_kwargs` override those and `wrap` adds to these.
    Another `env` keeps the wrappers, and starts from its own defaults. With `held_out`, an env that has test
    tasks takes them, unless `env_kwargs` choose others.
    """
    if episodes is not None and episodes < 1:
        raise InputError(f"the number of episodes must be at least 1, not {episodes}")
    name, kwargs, options = os.fspath(source), dict(env_kwargs or {}), dict(policy_kwargs or {})
    kind, argument = _kind(name), name.partition(":")[2]
    if options and kind in ("random", "expert"):
        raise InputError(f"{name} takes no --policy-kwargs")
    hands_over = kind == "run" and is_hand_over(source)
    for option in options.keys() - HAND_OVER_OPTIONS if hands_over else ():
        raise unknown_name("option of a hand-over:", option, HAND_OVER_OPTIONS)
    if kind == "run":
        for flag in options.keys() & {"run", "checkpoint", "device", "seed"}:
            raise InputError(f"{flag} is a setting of its own, and doesn't belong in the policy's arguments")
        run = one_run(os.path.join(source, POLICY) if hands_over else source)
        settings = run.settings
        trained_with = for_evaluation(settings.get("wrap", ()))
        if env is None or _identity(env) == _identity(settings["env"]):
            env, kwargs = settings["env"], merge_env_kwargs(settings["env_kwargs"], kwargs)
        wrap = [*trained_with, *wrap]
    if env is None:
        raise InputError(f"{name} is not a run, so it needs an env; name one with --env")
    if held_out and not {"tasks", "split", "families"} & set(env_kwargs or ()):
        kwargs = merge_env_kwargs(kwargs, held_out_kwargs(env))
    if kind == "run":
        inherited = {key: value for key, value in kwargs.items() if key not in (env_kwargs or ())}
        require_unchanged(run, {"env_kwargs": inherited, "wrap": trained_with})
    asks_user = kind == "own" or (hands_over and not is_expert(options.get("fallback", EXPERT)))
    num_envs = 1 if asks_user else evaluation_batch(env, episodes)
    if kind == "prompted" and _identity(env) in NATIVE_ENVS:
        num_envs = min(episodes or PROMPTED_BATCH, PROMPTED_BATCH)

    with ExitStack() as stack:
        batch = stack.enter_context(build_env(env, kwargs, wrap, num_envs, device, own_reward))
        count = episodes or (DEFAULT_EPISODES if batch.task_splits is None else len(batch.task_splits))
        policy: Policy
        step = planned = None
        if kind == "own":
            policy = UserPolicy(name, batch, options)
        elif kind == "random":
            policy = RandomPolicy(batch)
        elif kind == "expert":
            policy = ExpertPolicy(batch, argument or None)
        elif kind == "prompted":
            from rollhouse.agents.policies.prompted.planner import PromptedPlanner

            if episodes is None and count > MOST_PROMPTED_BY_DEFAULT:
                raise InputError(
                    f"that would prompt the model for all {count:,} tasks; give --episodes, "
                    """or choose fewer, as with --env-kwargs '{"split": "test"}'"""
                )
            if options.get("url") is None:
                options.setdefault("device", batch.device)
            planner = PromptedPlanner(argument, batch, bool(kwargs.get("fatal_invalid")), **options)
            stack.enter_context(planner.backend)
            batch, policy = planner.env, planner
        else:
            loaded = (
                load_hand_over(source, env=batch, device=batch.device, **options)
                if hands_over
                else load(source, checkpoint=checkpoint, device=batch.device, **options)
            )
            loaded.spec.require_fit(EnvSpec.of(batch), f"the policy of {name} doesn't fit {env}")
            if env == settings["env"]:  # so that a policy which never incurs a cost shows 0, rather than nothing
                expect(batch, *loaded.spec.reported)
            policy, step = loaded.network, loaded.step
            if checkpoint != "best" and not name.startswith(PRETRAINED) and step is not None:
                planned = settings["steps"] if step < settings["steps"] else None
        aim_attacks(batch, policy)
        tally = Tally(policy) if isinstance(policy, HandOver) else None
        counts = planner.counts if kind == "prompted" else {}
        yield Evaluation(batch, policy, count, env, kwargs, counts, tally, step, planned)


@contextmanager
def own_env(run: str | os.PathLike[str], count: int, policy: Policy, device: str = "cpu") -> Iterator[BatchedEnv]:
    """The env that `run` was trained in, without what serves training alone. Its attacks aim at `policy`."""
    settings = one_run(run).settings
    wrap = for_evaluation(settings["wrap"])
    require_unchanged(one_run(run), {"env_kwargs": settings["env_kwargs"], "wrap": wrap})
    with build_env(settings["env"], settings["env_kwargs"], wrap, count, device, own_reward=True) as env:
        aim_attacks(env, policy)
        yield env


def score_in_env_of(run: str | os.PathLike[str], source: str | os.PathLike[str], episodes: int) -> dict[str, Any]:
    """The summary of `source`'s policy in the env that `run` was trained in."""
    loaded = load(source, device=resolve_device(None))
    settings = one_run(run).settings
    with own_env(run, evaluation_batch(settings["env"], episodes), loaded.network, str(loaded.device)) as env:
        expect(env, *load(run).spec.reported)
        split = split_name(env, settings["env_kwargs"])
        return summarise(run_episodes(env, loaded.network, episodes)) | ({"split": split} if split else {})


def aim_for_training(env: BatchedEnv, policy: Policy, watched: str) -> None:
    """Aim the attacks at whoever plays: `policy`, or the run that is `watched` by a fitter."""
    if any(isinstance(layer, Aimed) for layer in layers(env)):
        aim_attacks(env, load(watched, device=env.device) if watched not in ("", EXPERT) else policy)


def _kind(source: str) -> Literal["run", "random", "expert", "prompted", "own"]:
    before, colon, after = source.partition(":")
    if os.path.isdir(source) or source.startswith(PRETRAINED):
        return "run"
    if source == "random":
        return "random"
    if before == "expert":
        return "expert"
    if before == "prompted":
        return "prompted"
    if colon and before.endswith(".py"):
        module = os.path.basename(before).removesuffix(".py")
        raise InputError(f"name a module, not a file: {module}:{after}, from its folder or with that on PYTHONPATH")
    return "own" if after.isidentifier() else "run"


def _identity(env_id: str) -> object:
    """Equal for all spellings of one env: with or without its module, or its version."""
    try:
        found = look_up(env_id)
    except InputError:  # a run's own env need not be installed for the run to be scored on another
        return env_id
    return found if callable(found) else found.id
