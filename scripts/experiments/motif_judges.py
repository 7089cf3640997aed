"""The choice of Motif's default judge: candidates on the goals of motif_goals.toml, and on LLMBar's shortest pairs."""

import tomllib
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import combinations, product
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.claims import SUCCESS, Options, claim, markdown, shown
from rollhouse.errors import InputError
from rollhouse.llm_bridges.judges import GoldPair, Judge, check_judge, open_judge, read_llmbar
from rollhouse.llm_bridges.judges.judge import DEFAULT_JUDGE
from rollhouse.llm_bridges.preferences import annotate, run_control

CANDIDATES = {"flan-t5-base": "google/flan-t5-base", "flan-t5-large": "google/flan-t5-large", "default": DEFAULT_JUDGE}
GOALS = tomllib.loads(Path(__file__).with_name("motif_goals.toml").read_text("utf-8"))
RANKS = ("good", "neutral", "bad")
LLMBAR_PAIRS = 6  # from each subset
AIM = 0.85


def rows() -> dict[str, Callable[[Options], Any]]:
    """Their names are `judge-CANDIDATE-PART`."""
    parts: dict[str, Callable[..., Any]] = {half: partial(_goals, half) for half in ("choosing", "test")}
    parts |= {"control": _control, "llmbar": _llmbar}
    return {f"judge-{name}-{part}": partial(parts[part], model) for name, model in CANDIDATES.items() for part in parts}


@lru_cache(maxsize=1)
def judge_of(model: str) -> Judge:
    judge = open_judge(model)
    judge.backend.show_progress = True
    return judge


def _goals(split: str, model: str, options: Options) -> dict[str, Any]:
    """For each two ranks and each goal, the share of pairs labelled right. A tie is wrong."""

    def share(goal: dict[str, Any], better: str, worse: str) -> float:
        pairs = [GoldPair(goal["goal"], *pair) for pair in product(goal[better], goal[worse])]
        return fmean(check_judge(judge_of(model), pairs).labelled)

    by_goal = [{" over ".join(two): share(goal, *two) for two in combinations(RANKS, 2)} for goal in GOALS[split]]
    return {kind: [own[kind] for own in by_goal] for kind in by_goal[0]}


def _control(model: str, options: Options) -> list[int]:
    """Whether the judge passes Motif's control, for each test goal."""
    judge, passed = judge_of(model), []
    for goal in GOALS["test"]:
        captions = [*(caption for rank in RANKS for caption in goal[rank]), ""]
        labelled = annotate(judge, goal["goal"], [*combinations(captions, 2)])
        passed.append(int(run_control(judge, goal["goal"], labelled).passed))
    return passed


def _llmbar(model: str, options: Options) -> list[int]:
    """A pair at a time, so that its two texts share their instruction's tokens."""
    if options.data is None:
        raise InputError("give the folder of LLMBar's data with --data")
    subsets = [sorted(own, key=lambda p: len(p.goal + p.good + p.bad)) for own in read_llmbar(options.data).values()]
    return [check_judge(judge_of(model), [pair]).labelled[0] for own in subsets for pair in own[:LLMBAR_PAIRS]]


def _by_goal(row: Mapping[str, list[float]]) -> list[float]:
    return [fmean(shares) for shares in zip(*row.values(), strict=True)]


def claims(found: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "judge-default-test" not in found:
        return []
    return [
        claim("The default judge: clear pairs of the test goals", SUCCESS, _by_goal(found["judge-default-test"]), AIM)
    ]


def table(found: Mapping[str, Any]) -> str:
    def negated(row: Mapping[str, list[float]]) -> list[float]:
        return [share for share, goal in zip(_by_goal(row), GOALS["test"], strict=True) if goal.get("negated")]

    measures: dict[str, tuple[str, Callable[[Any], list[float]]]] = {
        "Goals for choosing": ("choosing", _by_goal),
        "LLMBar's sample": ("llmbar", list),
        "**Test goals**": ("test", _by_goal),
        "…with a negation": ("test", negated),
        **{f"…{a} over {b}": ("test", itemgetter(f"{a} over {b}")) for a, b in combinations(RANKS, 2)},
        "…that pass the control": ("control", list),
    }
    lines = []
    for title, (part, read) in measures.items():
        own = [found.get(f"judge-{name}-{part}") for name in CANDIDATES]
        lines.append([title, *(shown(read(row), SUCCESS) if row else "not measured" for row in own)])
    return markdown(["Right, %", *(model.partition("/")[2] for model in CANDIDATES.values())], lines)
