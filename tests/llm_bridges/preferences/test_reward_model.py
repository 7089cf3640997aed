import json
import math
from collections import Counter

import pytest
import torch
from scripted_judges import Scripted, corridor_preferences, digit_reward, preferring

from rollhouse.errors import InputError
from rollhouse.llm_bridges.judges import Judge
from rollhouse.llm_bridges.preferences import (
    CaptionCounts,
    Preference,
    Preferences,
    RewardModel,
    annotate,
    fit_reward,
    sample_pairs,
)
from rollhouse.llm_bridges.preferences.fitting import preference_loss


def votes(wins, ties, losses, first="A", second="B"):
    return [Preference(first, second, label) for label, n in ((1, wins), (0.5, ties), (0, losses)) for _ in range(n)]


def raw_rewards(pairs):
    model = fit_reward(Preferences(pairs), updates=200, learning_rate=0.03, held_out=0)
    return {caption: z * model.deviation for caption, z in model.captions.items()}


@pytest.mark.parametrize(
    ("counts", "gap"),
    [((70, 0, 30), 0.847298), ((60, 20, 20), 0.847298), ((60, 0, 20), math.log(3)), ((70, 30, 0), 1.734601)],
)
def test_the_fitted_gap_is_the_log_odds_with_ties_as_halves(counts, gap):
    rewards = raw_rewards(votes(*counts))
    assert rewards["A"] - rewards["B"] == pytest.approx(gap, abs=1e-3)


def test_three_captions_reach_their_compromise():
    rewards = raw_rewards([pair for a, b in ("AB", "BC", "AC") for pair in votes(7, 0, 3, a, b)])
    assert [rewards[name] - rewards["C"] for name in "AB"] == pytest.approx([1.151924, 0.575962], abs=1e-3)


@pytest.mark.parametrize(
    ("gap", "label", "loss"), [(0.847298, 0.7, 0.610864), (0, 0.5, math.log(2)), (1, 1, 0.313262), (1, 0.5, 0.813262)]
)
def test_the_loss(gap, label, loss):
    assert preference_loss(*torch.tensor([[gap + 2.0], [2.0], [label]])).item() == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("offset", [0.0, 40.0])
def test_the_scale_counts_repeats_and_the_threshold_does_not(offset):
    model = digit_reward(offset)
    assert (model.mean - offset, model.deviation) == pytest.approx((1, 2.097618))
    assert model.score(list("0127")) == pytest.approx([-0.476731, 0, 0.476731, 2.860388], abs=1e-6)
    assert (model.threshold(0.5), model.threshold(0)) == (pytest.approx(0.238366, abs=1e-6), 0)


def test_labels_become_a_reward_that_carries_over_to_new_captions():
    names = ["newt", "jackal", "lichen", "kobold", "rat", "fox", "goblin", "bat"]
    counts = {form.format(name): 1 for name in names for form in ("You kill the {}!", "The {} bites!")} | {"": 50}
    judge = Judge(preferring(lambda text: ("kill" in text) - ("bites" in text)))
    labelled = annotate(judge, "Win.", sample_pairs(counts, 500, power=0.5))
    assert len(judge.backend.asked) == len(counts)
    model = fit_reward(labelled, updates=20)
    assert (model.about["agreement"], model.about["goal"]) == (1, "Win.")
    assert model.about["held_out_pairs"] > 5
    kill, nothing, bite = model.score(["You kill the gnome!", "", "The gnome bites!" + " " * 300])
    assert kill > max(nothing, bite)


def test_no_copy_of_a_held_out_pair_is_fitted():
    pairs = [pair for a, b in ("AB", "CD") for pair in [*votes(5, 0, 0, a, b), *votes(0, 0, 5, b, a)]]
    model = fit_reward(Preferences(pairs), updates=5, held_out=0.5)
    assert (len(model.captions), model.about["held_out_pairs"], model.about["agreement"]) == (2, 1, 0)


def test_pairs_are_drawn_by_their_counts():
    def share(power):
        return Counter(a for a, _ in sample_pairs({"wall": 81, "kill": 1}, 4000, power))["kill"] / 4000

    assert [share(0), share(0.5), share(1)] == pytest.approx([0.5, 0.1, 1 / 82], abs=0.02)


def test_what_can_teach_nothing_is_refused():
    with pytest.raises(InputError, match="only ties"):
        fit_reward(Preferences(votes(0, 9, 0)))
    with pytest.raises(InputError, match="two different"):
        sample_pairs({"": 9}, 5)
    with pytest.raises(InputError, match="could be read"):
        annotate(Judge(Scripted(lambda _: "Hm."), "cot"), "Win.", [("a", "b"), ("a", "a")])


@pytest.mark.parametrize("network", ["ngrams", "conv"])
def test_a_saved_model_scores_alike_and_a_damaged_one_is_named(network, tmp_path):
    before = torch.get_rng_state()
    model = fit_reward(corridor_preferences(), network=network, updates=2, learning_rate=1e-3)
    model.save(tmp_path / "model")
    assert RewardModel.load(tmp_path / "model").score(["é" * 200, ""]) == model.score(["é" * 200, ""])
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(InputError, match="exists already"):
        model.save(tmp_path / "model")
    (tmp_path / "model/weights.safetensors").write_bytes(b"junk")
    with pytest.raises(InputError, match="is damaged"):
        RewardModel.load(tmp_path / "model")


def test_files_keep_any_text(tmp_path):
    odd = 'a "b"\n\u2028\x85é'
    for name, stored in (
        ("c", CaptionCounts(Counter({odd: 2, "": 1}), {"env": "e"})),
        ("p", Preferences(votes(1, 1, 0, odd))),
    ):
        stored.save(tmp_path / name)
        assert type(stored).load(tmp_path / name) == stored


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ([], "holds no preferences"),
        ([{"version": 2, "kind": "preferences"}], "format version 2"),
        ([{"version": 1, "kind": "captions"}], "but of 'captions'"),
        ([{"first": "a", "second": "b", "label": 1}, {"first": "a", "second": "b", "label": 2}], "line 2: label"),
        ([{"first": "a", "label": 1}], "line 1 needs text under 'second'"),
        ([[1]], "must be a JSON object"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(lines, problem, tmp_path):
    (tmp_path / "file").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(InputError, match=problem):
        Preferences.load(tmp_path / "file")
