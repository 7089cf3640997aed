import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rollhouse
from rollhouse.engine.text import encode_text
from rollhouse.envs.wrappers import wrap
from rollhouse.errors import InputError
from rollhouse.methods.recat.chart import best_trees, build_chart
from rollhouse.methods.recat.encoder import TreeEncoder
from rollhouse.methods.recat.layers import Compatibility, Compose, inside, outside
from rollhouse.nn.words import WordHasher, split_words

SIZES = {"text_size": 8, "tree_layers": 2, "node_layers": 1, "tree_splits": 2}
TASKS = {"split": "new_scenes", "rgb": False, "symbolic": True}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def ways_of(chart):
    spans = [tuple(span) for span in chart.spans.tolist()]
    return {(spans[cell], spans[left][1]) for cell, left, _ in np.concatenate(chart.splits)}


def merged_from_below(gaps, most):
    """The paper's pruning, step by step, and then only what the root reaches."""
    bounds, splits = [*range(len(gaps) + 2)], {}
    for gap in [*sorted(range(len(gaps)), key=gaps.__getitem__), None]:
        for first in range(len(bounds)):
            for last in range(first + 1, min(first + most + 2, len(bounds))):
                splits.setdefault((bounds[first], bounds[last]), bounds[first + 1 : last])
        bounds = [bound for bound in bounds if bound - 1 != gap]
    reached, ways = [(0, len(gaps) + 1)], set()
    for start, end in reached:
        ways |= {((start, end), split) for split in splits[start, end]}
        reached += {part for k in splits[start, end] for part in ((start, k), (k, end))} - {*reached}
    return ways


def test_a_full_chart_of_four_words():
    chart = build_chart([[0.3, 0.1, 0.2]], 3)
    assert (len(chart.spans), len(ways_of(chart))) == (10, 10)
    assert len(best_trees(chart, np.zeros(10))[0]) == 7
    assert ways_of(build_chart([[0.1, 0.3, 0.2]], 9)) == ways_of(chart)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 12).flatmap(lambda gaps: st.permutations(range(gaps))), st.integers(1, 3))
def test_the_chart_is_that_of_merging_from_the_lowest_gap(gaps, most):
    assert ways_of(build_chart([gaps], most)) == merged_from_below(gaps, most)


def test_the_root_weighs_its_splits_by_their_scores():
    chart, words = build_chart([[0, 0]], 2), torch.eye(3)

    def compose(_, left, right, __):
        return (2 * left + right).unsqueeze(0)

    def fit(left, right):
        return math.log(3) * ((left == words[0]) & (right == words[1])).all(1)

    vectors, scores, ways = inside(chart, words, torch.zeros(6, 3), compose, fit)
    assert scores[chart.roots].item() == pytest.approx(0.8240, abs=1e-4)
    assert vectors[chart.roots][0].tolist() == pytest.approx([0.75 * 4 + 0.25 * 2, 2, 1])
    assert best_trees(chart, ways.numpy())[0][3][1] == 2


def test_a_span_hears_of_a_later_word_only_from_the_second_layer():
    chart, compose, fit = build_chart([[0, 0]], 2), Compose(8), Compatibility(8)
    cell, found = chart.spans.tolist().index([0, 2]), []
    words = torch.randn(4, 8)
    for last in (2, 3):
        first, scores, _ = inside(chart, words[[0, 1, last]], torch.zeros(6, 8), compose, fit)
        context = outside(chart, first, scores, compose, fit)
        found.append((first[cell], inside(chart, context[:3], context, compose, fit)[0][cell]))
    assert torch.allclose(found[0][0], found[1][0]) and not torch.allclose(found[0][1], found[1][1], atol=1e-3)


def test_a_text_is_read_the_same_in_any_batch_and_printed_whole():
    encoder, texts = TreeEncoder(SIZES), ["Put the café's pear on the sofa.", "", "Go", "a " * 70]
    together = encoder.encode(texts)
    assert together.present.sum(1).tolist() == [19, 1, 1, 139]
    for text, pooled, tree in zip(texts, together.pooled, encoder.trees(texts), strict=True):
        assert torch.allclose(encoder.encode([text]).pooled[0], pooled, atol=1e-5)
        assert tree.replace("(", "").replace(")", "").split() == split_words(text)
        assert tree.count("(") == tree.count(")") == max(0, len(split_words(text)) - 1)


def test_a_masked_word_reaches_no_node_of_a_full_chart():
    encoder = TreeEncoder(SIZES | {"tree_splits": 3})
    ids = WordHasher()(torch.from_numpy(encode_text(["put the pear down", "put the cup down"], 32)))
    nodes = encoder(ids, masked=(torch.arange(64) == 2).expand(2, -1)).nodes
    assert torch.allclose(nodes[0], nodes[1], atol=1e-5)


def test_pre_training_learns_and_serves_a_policy_and_the_wrapper(tmp_path):
    sizes = {"episodes": 100, "steps": 256, "num_envs": 32, "rollout_steps": 2, "minibatch_size": 16, "text_size": 16}
    fitted = rollhouse.fit(
        "recat", "LangRearrange-v0", env_kwargs=TASKS, learning_rate=0.02, out=tmp_path / "fit", **sizes
    )
    losses = [row["model/held_out_words"] for row in fitted.metrics()]
    assert losses[-1] < losses[0] - 1

    quick = {"env_kwargs": TASKS, "vision": "", "steps": 32, "num_envs": 4, "rollout_steps": 8, "eval_episodes": 0}
    quick |= {"text_encoder": "recat", "text_init": str(fitted.path), "updates": 1, "minibatch_size": 32}
    with pytest.raises(InputError, match="other sizes"):
        rollhouse.train("bc", "LangRearrange-v0", out=tmp_path / "wrong", **quick)
    run = rollhouse.train("bc", "LangRearrange-v0", out=tmp_path / "bc", text_size=16, **quick)
    env = rollhouse.make("LangRearrange-v0", 2, "cpu", max_episode_steps=3, **TASKS)
    assert wrap(env, [f"recat:{fitted.path}"]).reset().obs["instruction"].shape == (2, 16)

    start = TreeEncoder.load(fitted.path)
    fitted.path.rename(tmp_path / "moved")
    policy = rollhouse.load(run)
    own = policy.network.grounding.reader.encoder
    assert torch.equal(own.vocabulary.weight, start.vocabulary.weight)
    assert not torch.equal(own.compositions[0].roles, start.compositions[0].roles)
    assert policy.act(env.reset()).shape == (2,)
