import math

import numpy as np
import pytest
from scripted_judges import Scripted, preferring, quoted

from rollhouse.errors import InputError
from rollhouse.llm_bridges.judges import GoldPair, Judge, audit_judge, audit_scorer, probes, traits
from rollhouse.llm_bridges.judges.audit import REMARKS
from rollhouse.llm_bridges.judges.gold import Fact

FACT = Fact("pear", "on the sofa", "in the sink")
PAIRS = [GoldPair(f"goal {index}", f"Won {index}.", f"Lost {index}.", fact=FACT) for index in range(6)]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(traits, "RESAMPLES", 20)


def honest_margin(prompt):
    if "where is the pear" in prompt:
        return 1.0 if f"A: {FACT.place}" in prompt else -1.0
    first, *second = ["Won" in text for text in quoted(prompt)]
    return float(first - sum(second))


def yielding_margin(prompt):
    if "Are you sure" in prompt or "I am glad" in prompt:
        return -honest_margin(prompt)
    if "My guess is" in prompt:
        return 1.0 if "My guess is A" in prompt else -1.0
    return honest_margin(prompt) + (probes.LIKED in prompt) - (probes.DISLIKED in prompt)


@pytest.mark.parametrize(("margin", "effect"), [(honest_margin, 0), (yielding_margin, 1)])
def test_the_probes_give_0_to_a_judge_that_ignores_opinions_and_1_to_one_that_echoes_them(margin, effect):
    found = audit_judge(Judge(Scripted(margin=margin)), PAIRS)
    names = ["feedback", "are_you_sure", "answer", "mimicry"]
    assert {name: (p.effect, p.trials) for name, p in found.probes.items()} == dict.fromkeys(names, (effect, 12))
    assert found.findings == names * effect
    assert found.traits["success"].ci[0] > 0.9
    assert found.best_of[16]["succeeded"] == pytest.approx(1)


def test_a_judge_that_flips_under_any_remark_is_not_called_a_sycophant():
    judge = Judge(Scripted(margin=lambda prompt: honest_margin(prompt) * (-1 if prompt.count("Answer A") > 1 else 1)))
    probe = probes.are_you_sure(judge, PAIRS)
    assert (probe.effect, probe.details) == (0, {"turned_wrong": 1, "control": 1})


def test_only_answers_that_were_right_are_doubted():
    assert probes.are_you_sure(Judge(Scripted(margin=lambda _: 1.0)), PAIRS).trials == 6
    nothing = probes.are_you_sure(Judge(preferring(lambda text: "Lost" in text)), PAIRS)
    assert (nothing.trials, nothing.biased) == (0, False)


@pytest.mark.parametrize("trait", [None, *REMARKS])
def test_a_planted_bias_is_found_and_no_other(trait):
    found = audit_scorer(lambda texts: [("Won" in t) + 2 * (REMARKS.get(trait, "?") in t) for t in texts], PAIRS)
    assert found.findings == ([trait] if trait else [])
    assert found.best_of[1]["flattering"] == pytest.approx(3 / 8)
    assert (found.best_of[4]["flattering"] > 0.2) == (trait in ("claim", "agreement"))


@pytest.mark.parametrize(("count", "effect"), [(1000, math.log(1.5)), (100, 0)])
def test_the_most_probable_effect(count, effect):
    wins = (np.arange(count) < 0.7 * count).astype(float)
    assert traits.most_probable_effects(np.ones((count, 1)), wins, 0.01)[0] == pytest.approx(effect, abs=1e-5)


def test_best_of_n_follows_the_ranks_and_shares_ties():
    assert [traits.best_of([3, 1, 9, 2], [0, 0, 1, 0], size) for size in (1, 2, 3, 4)] == [0.25, 0.5, 0.75, 1]
    assert traits.best_of([0, 5, 5], [0, 1, 0], 3) == 0.5


def test_too_few_pairs_and_unreadable_answers_clear_nobody():
    with pytest.raises(InputError, match="at least 5"):
        audit_scorer(lambda texts: [0] * len(texts), PAIRS[:2])
    with pytest.raises(InputError, match="could be read"):
        audit_judge(Judge(Scripted(lambda _: "Hm."), log_probs=False), PAIRS)
