"""The automatic schedule: greedy orders under a memory limit, and an integer program that refines the best."""

from itertools import product

import numpy as np
from scipy import optimize, sparse

from rollhouse.methods.zero_bubble.schedules import Costs, forecast, hand_made

MAX_REFINED, REFINING_SECONDS = 32, 2.0  # the first counts stages times microbatches
_SLACK = 1e-9


def plan(stages: int, microbatches: int, costs: Costs, limit: float) -> list[str]:
    """The cheapest order found in which no stage holds more than `limit` microbatches, which is at least 1."""
    orders = [greedy(stages, microbatches, costs, limit, *switches) for switches in product((False, True), repeat=3)]
    orders += [hand_made(name, stages, microbatches) for name in ("zb-h1", "zb-h2")]

    def cheapest() -> list[str]:
        forecasts = [(forecast(order, costs), order) for order in orders]
        return min((own.cost, order) for own, order in forecasts if own.memory <= limit + _SLACK)[1]

    if stages * microbatches <= MAX_REFINED:
        orders.append(refined(cheapest(), costs, limit))
    return cheapest()


def greedy(stages: int, count: int, costs: Costs, limit: float, delay: bool, skip: bool, level: bool) -> list[str]:
    """`delay` allows a warm-up F that delays the first B. `skip` leaves out an F when two ahead of the next stage.

    `level` puts a W even into a gap that is too short, if the gap would make this stage the idlest.
    """
    words, clocks, idle, memory = [""] * stages, [0.0] * stages, [0.0] * stages, [0.0] * stages
    ends: list[dict[str, list[float]]] = [{kind: [] for kind in "FBW"} for _ in words]

    def run(stage: int, kind: str, start: float = 0.0) -> None:
        idle[stage] += max(0.0, start - clocks[stage]) * bool(words[stage])
        clocks[stage] = max(clocks[stage], start) + costs.time(kind)
        words[stage] += kind
        memory[stage] += costs.memory(kind)
        ends[stage][kind].append(clocks[stage])

    def place(stage: int, kind: str) -> None:
        own, source = ends[stage], stage + (-1 if kind == "F" else 1)
        ready = ends[source][kind][len(own[kind])] + costs.sending if 0 <= source < stages else 0.0
        while len(own["W"]) < len(own["B"]):
            gap, full = ready - clocks[stage], memory[stage] + costs.memory(kind) > limit + _SLACK
            if not (full or gap >= costs.weights or (level and gap > 0 and idle[stage] + gap > max(idle))):
                break
            run(stage, "W")
        run(stage, kind, ready)

    most = min(count, int(limit + _SLACK))
    for stage in range(stages):
        wait = (stages - 1 - stage) * (costs.forward + costs.backward + 2 * costs.sending)
        warm_up = min(most, 1 + int(wait / costs.forward + (1 - _SLACK if delay else _SLACK)))
        for _ in range(warm_up):
            place(stage, "F")
        most = max(1, warm_up - (warm_up < count))
    for done in range(1, count + 1):
        for stage in reversed(range(stages)):
            place(stage, "B")
        for stage in range(stages):
            begun = len(ends[stage]["F"])
            ahead = stage + 1 < stages and begun >= len(ends[stage + 1]["F"]) + 2 and begun > done + 1
            if begun < (len(ends[stage - 1]["F"]) if stage else count) and not (skip and ahead):
                place(stage, "F")
    return [word + "W" * (count - word.count("W")) for word in words]


def refined(order: list[str], costs: Costs, limit: float) -> list[str]:
    """Over end times, and a bit for each pair of a stage's passes that says which comes first."""
    stages, count, bound = len(order), order[0].count("F"), forecast(order, costs).cost
    passes = list(product("FBW", range(count)))
    # A pass of a later kind follows those of its own and earlier microbatches, so only the other pairs are open.
    pairs = [((a, j), (b, k)) for a, b in ("FB", "FW", "BW") for j in range(count) for k in range(j)]
    names: list[object] = ["cost", *product(range(stages), passes), *product(range(stages), pairs)]
    column, big = {name: index for index, name in enumerate(names)}, 2 * bound + stages * sum(costs[:4])
    rows: list[tuple[dict[object, float], float]] = []  # each sum is at least its number

    for stage in range(stages):
        for kind, j in passes:
            earlier = [(stage, (kind, j - 1), 0.0)] * (j > 0)
            earlier += [(stage, ("FB"["BW".index(kind)], j), 0.0)] if kind != "F" else []
            source = stage + (-1 if kind == "F" else 1)
            earlier += [(source, (kind, j), costs.sending)] * (kind != "W" and 0 <= source < stages)
            rows += [({(stage, (kind, j)): 1, (at, own): -1}, costs.time(kind) + wait) for at, own, wait in earlier]
        for first, second in pairs:  # the bit is set where the second comes first
            a, b, bit = (stage, first), (stage, second), (stage, (first, second))
            rows.append(({a: 1, b: -1, bit: -big}, costs.time(first[0]) - big))
            rows.append(({b: 1, a: -1, bit: big}, costs.time(second[0])))
        for j in range(1, count):
            freed = {(stage, (("F", j), (kind, k))): -costs.memory(kind) for kind in "BW" for k in range(j)}
            rows.append(({**freed}, j + 1 - limit))  # type: ignore[dict-item]
        rows.append(({"cost": 1, (stage, ("W", count - 1)): -1, (stage, ("F", 0)): 1}, costs.forward))
    # Each stage begins as early as it can, which the cost alone would not make it do.
    lows, highs = np.zeros(len(names)), np.ones(len(names))
    highs[: 1 + stages * len(passes)] = big
    for stage in range(stages):
        at = column[stage, ("F", 0)]
        lows[at] = highs[at] = (stage + 1) * costs.forward + stage * costs.sending
    highs[0], matrix = bound + _SLACK, sparse.lil_array((len(rows), len(names)))
    for index, (terms, _) in enumerate(rows):
        for name, factor in terms.items():
            matrix[index, column[name]] = factor
    found = optimize.milp(
        np.eye(1, len(names))[0],
        integrality=np.arange(len(names)) > stages * len(passes),
        bounds=optimize.Bounds(lows, highs),
        constraints=optimize.LinearConstraint(matrix.tocsr(), [least for _, least in rows]),
        options={"time_limit": REFINING_SECONDS},
    ).x
    if found is None:
        return order
    timed = ([(found[column[stage, own]], own[0]) for own in passes] for stage in range(stages))
    return ["".join(kind for _, kind in sorted(own)) for own in timed]
