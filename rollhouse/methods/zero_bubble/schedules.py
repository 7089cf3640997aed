"""Pipeline schedules, and what each costs.

An order holds a string for each stage. Its n-th F, B and W are the n-th microbatch's forward pass, the backward pass to
the stage's input, and the one to its weights.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

HAND_MADE = ("1f1b", "zb-h1", "zb-h2")


class Costs(NamedTuple):
    """The time of an F, a B and a W pass, and of sending between stages."""

    forward: float = 1.0
    backward: float = 1.0
    weights: float = 1.0
    sending: float = 0.0
    held: float = 1.0  # the share of a microbatch's memory that stays between its B and its W

    def time(self, kind: str) -> float:
        return self["FBW".index(kind)]

    def memory(self, kind: str) -> float:
        return {"F": 1.0, "B": self.held - 1, "W": -self.held}[kind]


class Forecast(NamedTuple):
    """A schedule's simulated cost."""

    cost: float  # the longest that a stage takes from its first F to its last W
    bubble: float  # the share of that in which it idles
    memory: float  # the most that a stage holds, in microbatches


def hand_made(name: str, stages: int, microbatches: int) -> list[str]:
    """The order of a named schedule: 1f1b, zb-h1 or zb-h2."""
    words = []
    for stage in range(stages):
        later = stages - 1 - stage
        warm_up, lag = {"1f1b": (later, 0), "zb-h1": (later, stage), "zb-h2": (2 * later, 2 * stage)}[name]
        word = "F" * min(warm_up + 1, microbatches)
        for done in range(1, microbatches + 1):
            word += "B" + "W" * (done > lag) + "F" * (word.count("F") < microbatches)
        words.append(word + "W" * min(lag, microbatches))
    return words


def end_times(order: Sequence[str], costs: Costs, fused: bool = False) -> list[dict[str, list[float]]]:
    """When each pass ends. Where B and W are `fused`, as in 1F1B, the stage before waits for both."""
    ends: list[dict[str, list[float]]] = [{kind: [] for kind in "FBW"} for _ in order]
    clocks, taken = [0.0] * len(order), [0] * len(order)
    while sum(taken) < sum(map(len, order)):
        before = sum(taken)
        for stage, word in enumerate(order):
            for kind in word[taken[stage] :]:
                source, awaited = (stage - 1, "F") if kind == "F" else (stage + 1, "W" if fused else "B")
                if kind != "W" and 0 <= source < len(order):
                    if (number := len(ends[stage][kind])) >= len(ends[source][awaited]):
                        break
                    clocks[stage] = max(clocks[stage], ends[source][awaited][number] + costs.sending)
                clocks[stage] += costs.time(kind)
                ends[stage][kind].append(clocks[stage])
                taken[stage] += 1
        if sum(taken) == before:
            raise ValueError("the stages wait for one another")
    return ends


def forecast(order: Sequence[str], costs: Costs, fused: bool = False) -> Forecast:
    """Simulate an order. `fused` joins each B to its W, as 1F1B does."""
    cost = max(own["W"][-1] - own["F"][0] + costs.forward for own in end_times(order, costs, fused))
    work = sum(count * costs.time(kind) for kind, count in Counter(order[0]).items())
    return Forecast(cost, 1 - work / cost, max(max(accumulate(map(costs.memory, word))) for word in order))
