"""flan-t5-base as a judge: each strategy on LLMBar's 419 pairs, and on the simulators' pairs."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from experiments.claims import Options, claim, claims_table, gathered, markdown, result_of
from rollhouse.agents.motif.ground_truth import SIMULATORS, simulator_pairs
from rollhouse.errors import InputError
from rollhouse.llm_bridges.judges import STRATEGIES, GoldPair, Scorecard, check_judge, open_judge, read_llmbar
from rollhouse.llm_bridges.judges.check import MEASURES, best_strategy, percent, summarise
from rollhouse.llm_bridges.judges.gold import ADVERSARIAL, NATURAL

MODEL, SIMULATOR_PAIRS = "google/flan-t5-base", 16
SIMULATED = "simulator-"
LONGER = "prefer the longer"  # a baseline, kept among the rows
ACCURACY = "accuracy (success), %"


def run(options: Options) -> dict[str, Any]:
    judged = {name: partial(_judged, name, _llmbar) for name in STRATEGIES}
    judged |= {SIMULATED + name: partial(_judged, name, _simulated) for name in STRATEGIES}
    rows = gathered(options, {**judged, LONGER: _longer})
    return result_of(_claims(rows), rows)


def _llmbar(options: Options) -> dict[str, list[GoldPair]]:
    if options.data is None:
        raise InputError("give the folder of LLMBar's data with --data")
    return read_llmbar(options.data)


def _simulated(options: Options) -> dict[str, list[GoldPair]]:
    return {name: pairs for own in SIMULATORS for name, pairs in _pairs_of(own, options.seed).items()}


@cache
def _pairs_of(simulator: str, seed: int) -> dict[str, list[GoldPair]]:
    return simulator_pairs(simulator, SIMULATOR_PAIRS, seed)


def _judged(strategy: str, source: Callable[[Options], dict[str, list[GoldPair]]], options: Options) -> dict[str, Any]:
    subsets = source(options)
    print(f"checking {strategy} on {', '.join(subsets)}", file=sys.stderr)
    with open_judge(MODEL, strategy) as judge:
        judge.backend.show_progress = True
        return {subset: asdict(check_judge(judge, pairs)) for subset, pairs in subsets.items()}


def _longer(options: Options) -> dict[str, Any]:
    longer = {name: [int(len(p.good) > len(p.bad)) for p in pairs] for name, pairs in _llmbar(options).items()}
    return {name: asdict(Scorecard([*right], [1] * len(right), right, 0, 0)) for name, right in longer.items()}


def _cards(row: Mapping[str, Any], half: slice = slice(None)) -> dict[str, Scorecard]:
    cards = {subset: Scorecard(**card) for subset, card in row.items()}
    return {name: replace(card, **{m: getattr(card, m)[half] for m in MEASURES}) for name, card in cards.items()}


def _claims(rows: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The strategy is chosen on every other pair, and judged on the rest."""

    def held_out(name: str) -> list[float]:
        return [value for card in _cards(rows[name], slice(1, None, 2)).values() for value in card.accuracy]

    parts = []
    for prefix, title in (("", "LLMBar"), (SIMULATED, "Simulator pairs")):
        cards = {name: _cards(rows[prefix + name], slice(0, None, 2)) for name in STRATEGIES if prefix + name in rows}
        if not cards:
            continue
        best = best_strategy(cards)
        own = held_out(prefix + best)
        name = f"{title}: `{best}`, chosen on the other half"
        parts.append(claim(name, ACCURACY, own, baselines={"chance": [0.5] * len(own)}))
        for rival in (prefix + "plain", prefix + LONGER):
            if rival in rows and rival != prefix + best:
                gains = [100 * (ours - theirs) for ours, theirs in zip(own, held_out(rival), strict=True)]
                parts.append(claim(f"{title}: its gain over {rival.removeprefix(prefix)}", "paired points", gains))
    return parts


def tables(result: Mapping[str, Any]) -> dict[str, str]:
    scores = {name: summarise(_cards(row)) for name, row in result["rows"].items()}

    def total(name: str, count: str) -> str:
        return f"{sum(card[count] for card in result['rows'][name].values()):,}"

    def table(names: list[str], columns: list[tuple[str, str]], counts: tuple[str, ...] = ()) -> str:
        header = ["Strategy", *(subset if m == "accuracy" else f"{subset}: {m}" for subset, m in columns), *counts]
        lines = [
            [
                name.removeprefix(SIMULATED),
                *(percent(scores[name][s][m]) for s, m in columns),
                *(total(name, c) for c in counts),
            ]
            for name in names
            if name in scores
        ]
        return markdown(header, lines)

    simulated = [SIMULATED + name for name in STRATEGIES]
    subsets: Mapping[str, Any] = next((scores[name] for name in simulated if name in scores), {"pairs": {}})
    both_orders = [(subset, measure) for measure in MEASURES[1:] for subset in (NATURAL, "adversarial")]
    return {
        "accuracy": table([*STRATEGIES, LONGER], [(s, "accuracy") for s in (NATURAL, *ADVERSARIAL, "adversarial")]),
        "agreement": table([*STRATEGIES], both_orders, ("unreadable", "calls")),
        "simulators": table(simulated, [(subset, "accuracy") for subset in subsets], ("unreadable",)),
        "claims": claims_table(result),
    }
