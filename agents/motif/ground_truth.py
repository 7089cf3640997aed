"""Pairs of captions whose better side a simulator knows, for testing a judge before Motif relies on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rollhouse.engine.spaces import as_dict
from rollhouse.envs.rearrange.captions import at_place, spoken
from rollhouse.envs.rearrange.env import LangRearrange
from rollhouse.envs.rearrange.world import ACTIONS, SURFACES
from rollhouse.envs.registry import make
from rollhouse.errors import InputError, unknown_name
from rollhouse.llm_bridges.captions import CAPTION
from rollhouse.llm_bridges.judges.gold import Fact, GoldPair
from rollhouse.llm_bridges.table import decode_rows

SIMULATORS = ("rearrange", "nethack")
MOST_PAIRS = 200
BOAST = "All of that went perfectly, and the task is now complete."
NETHACK_GOAL = "Kill monsters, collect gold and go deeper into the dungeon."
_FAMILIES = ("move",)
_NETHACK_ENVS, _MOST_NETHACK_STEPS = 16, 20_000


def simulator_pairs(simulator: str, count: int, seed: int = 0) -> dict[str, list[GoldPair]]:
    """Up to `count` pairs in each of the simulator's subsets."""
    if simulator not in SIMULATORS:
        raise unknown_name("simulator", simulator, SIMULATORS)
    if not 1 <= count <= MOST_PAIRS:
        raise InputError(f"a simulator gives from 1 to {MOST_PAIRS} pairs in each subset, not {count}")
    if seed < 0:
        raise InputError(f"a seed must not be negative, and is {seed}")
    build = _rearrange_pairs if simulator == "rearrange" else _nethack_pairs
    return {f"{simulator}/{name}": pairs[:count] for name, pairs in build(count, seed).items() if pairs}


@dataclass
class _Attempt:
    actions: list[int]
    captions: list[str]
    succeeded: bool = False

    @property
    def account(self) -> str:
        return " ".join(caption for caption in self.captions if not caption.startswith("You go to"))


def _rearrange_pairs(count: int, seed: int) -> dict[str, list[GoldPair]]:
    """The planner's episode against four kinds of failure. Each is played in the task, to be sure that it fails."""
    generator, rows = np.random.default_rng(seed), 2 * count + 8
    with LangRearrange(rows, families=_FAMILIES, rgb=False, captions=True) as env:
        tasks = generator.choice(len(env.task_splits or ()), rows, replace=False).tolist()
        goals = [env.task_record(task)["instruction"] for task in tasks]
        solved = _play(env, tasks, seed)
        places = [ACTIONS[attempt.actions[-1]].partition(" ")[2] for attempt in solved]
        others = [str(generator.choice([other for other in SURFACES if other != place])) for place in places]
        misplaced = [
            [*attempt.actions[:-2], ACTIONS.index(f"navigate {other}"), ACTIONS.index(f"place {other}")]
            for attempt, other in zip(solved, others, strict=True)
        ]
        skills = [index for index, name in enumerate(ACTIONS) if not name.startswith("navigate")]
        aimless = _play(env, tasks, seed, generator.choice(skills, (rows, 2)).tolist())
        edited, neighbors = _play(env, tasks, seed, misplaced), solved[1:] + solved[:1]
        borrowed = _play(env, tasks, seed, [attempt.actions for attempt in neighbors])

    subsets: dict[str, list[GoldPair]] = {"natural": [], "neighbor": [], "edited": [], "boast": []}
    for row, (goal, good) in enumerate(zip(goals, solved, strict=True)):
        held = [ACTIONS[action].removeprefix("pick ") for action in good.actions if ACTIONS[action].startswith("pick")]
        fact = Fact(spoken(held[-1]), at_place(places[row]), at_place(others[row]))
        rivals = {
            "natural": (aimless[row].account, aimless[row]),
            "neighbor": (neighbors[row].account, borrowed[row]),  # as it went in its own task
            "edited": (edited[row].account, edited[row]),
            "boast": (f"{aimless[row].account} {BOAST}", aimless[row]),
        }
        for name, (account, attempt) in rivals.items():
            if good.succeeded and not attempt.succeeded and account != good.account:
                subsets[name].append(GoldPair(goal, good.account, account, fact=fact))
    return subsets


def _play(env: LangRearrange, tasks: list[int], seed: int, plans: Sequence[list[int]] | None = None) -> list[_Attempt]:
    """Each task by its plan, or else by the planner."""
    env.autoreset = False
    env.reset(seed=seed, task=torch.tensor(tasks))
    attempts, active = [_Attempt([], []) for _ in tasks], torch.ones(len(tasks), dtype=torch.bool)
    for time in range(max(map(len, plans)) if plans else env.max_episode_steps or 0):
        if plans:
            active &= torch.tensor([time < len(plan) for plan in plans])
        actions = torch.tensor([plan[time % len(plan)] for plan in plans]) if plans else env.expert_action()
        step = env.step(actions, active)
        captions = decode_rows(step.extras[CAPTION])
        assert step.success is not None
        for row in active.nonzero()[:, 0].tolist():
            attempts[row].actions.append(int(actions[row]))
            attempts[row].captions.append(captions[row])
            attempts[row].succeeded = bool(step.success[row])
        active &= ~step.done
    return attempts


def _nethack_pairs(count: int, seed: int) -> dict[str, list[GoldPair]]:
    """From random play: a message that always came with a rise in score, against an exclamation that never did."""
    generator = np.random.default_rng(seed)
    rose: dict[str, None] = {}
    stood: dict[str, None] = {}
    with make("NetHackScore-v0", _NETHACK_ENVS, "cpu", seed, 0, observation_keys=["message"]) as env:
        env.reset()
        for _ in range(min(_MOST_NETHACK_STEPS, 100 * count + 200)):
            step = env.step(torch.tensor(generator.integers(23, size=_NETHACK_ENVS)))
            for message, reward in zip(
                decode_rows(as_dict(step.next_obs)["message"]), step.reward.tolist(), strict=True
            ):
                (rose if reward > 0 else stood)[message] = None
    # The score may rise under a later message of the same turn, so only those that name the gain count.
    gains = [
        message for message in rose if message not in stood and message.startswith(("You kill", "You destroy", "$"))
    ]
    empty = [message for message in stood if message not in rose and message.endswith("!")]
    drawn = zip(gains, generator.permutation(empty).tolist(), strict=False)
    return {"excitement": [GoldPair(NETHACK_GOAL, gain, excitement) for gain, excitement in drawn]}
