"""Control pairs: whether a judge's preferences turn over when the goal is negated."""

import re
from collections import defaultdict
from dataclasses import dataclass

from rollhouse.llm_bridges.judges import Judge, Pair
from rollhouse.llm_bridges.preferences.files import Preferences

_PROHIBITION = re.compile(r"(?:(?P<avoid>avoid)|do not|don['’]t|never)\s+", re.IGNORECASE)


@dataclass(frozen=True)
class Control:
    """The captions that a judge told from an empty one under a goal, and those that changed sides under `negation`."""

    negation: str
    captions: list[str]
    turned: list[str]

    @property
    def share(self) -> float:
        return len(self.turned) / max(1, len(self.captions))

    @property
    def passed(self) -> bool:
        return self.share >= 0.5


def negations(goal: str) -> list[str]:
    """Wordings of the opposite of an English command."""
    goal = goal.strip()
    if found := _PROHIBITION.match(goal):
        rest = "seek " * bool(found["avoid"]) + goal[found.end() :]
        return [rest[:1].upper() + rest[1:]]
    return [f"Do not {goal[:1].lower()}{goal[1:]}", f"Do not do this: {goal}"]


def run_control(judge: Judge, goal: str, labelled: Preferences, negation: str = "", pairs: int = 4) -> Control:
    """Compare up to `pairs` of the best captions with an empty one, under `goal` and then under its negation.

    Only one end of a ranking has to turn over: a crash is bad under both "Win the race" and "Do not win the race".
    So if the best captions fail, the worst are tried. The result is the first that passes, or else the nearest.
    """
    ranked = [caption for caption in _by_win_rate(labelled) if caption.strip()]
    count = min(pairs, max(1, len(ranked) // 3))

    def with_label(label: int, asked: str, captions: list[str]) -> list[str]:
        verdicts = judge.compare([Pair(asked, caption, "") for caption in captions])
        return [caption for caption, verdict in zip(captions, verdicts, strict=True) if verdict.label == label]

    tried = []
    for label, end in ((1, ranked[:count]), (0, ranked[-count:])):
        captions = with_label(label, goal, end)
        for opposite in [negation] if negation.strip() else negations(goal):
            tried.append(Control(opposite, captions, with_label(1 - label, opposite, captions)))
            if tried[-1].passed:
                return tried[-1]
    return max(tried, key=lambda control: (control.share, bool(control.captions)))


def _by_win_rate(labelled: Preferences) -> list[str]:
    """Best first. Each caption starts with a win and a loss, so that one lucky pair doesn't put it on top."""
    outcomes: defaultdict[str, list[float]] = defaultdict(lambda: [1.0, 0.0])
    for first, second, label in labelled.pairs:
        if first != second:
            outcomes[first].append(label)
            outcomes[second].append(1 - label)
    return sorted(outcomes, key=lambda caption: -sum(outcomes[caption]) / len(outcomes[caption]))
