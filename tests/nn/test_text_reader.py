"""The text reader reads whole texts, and gives the same on the host as in fixed shapes."""

import pytest
import torch
from off_host import off_host

from rollhouse.agents.policies.grounding import Grounding
from rollhouse.engine.text import encode_text
from rollhouse.methods.recat.chart import build_chart
from rollhouse.methods.recat.encoder import TreeEncoder
from rollhouse.nn.words import WordHasher

TEXTS = ["Put the pear on the sofa.", "", "go", "a b " * 20 + "left", "größe, 左へ"]
SIZES = {"text_size": 8, "tree_layers": 1, "node_layers": 1, "tree_splits": 2}


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def hashed(texts, capacity=96):
    return WordHasher()(torch.from_numpy(encode_text(texts, capacity)))


@pytest.mark.parametrize("tree", [False, True])
def test_the_last_word_of_a_long_text_counts(tree):
    grounding = Grounding(1, 4, 4, 8, TreeEncoder(SIZES) if tree else None)
    with torch.no_grad():
        left, right = grounding.read({"text0": hashed(["a " * 70 + way for way in ("left", "right")], 256)}, False)
    assert (left - right).abs().max() > 1e-4


def test_a_chart_may_be_deeper_than_the_call_stack():
    assert len(build_chart([range(1200)], 1).levels) == 1201


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("recording", [False, True])
def test_fixed_shapes_give_the_hosts_slots_and_gradients(monkeypatch, sequence, recording):
    for module in ("words", "reading"):
        monkeypatch.setattr(f"rollhouse.nn.{module}.may_read", lambda _: not recording)
    grounding, weights = Grounding(1, 4, 4, 8, None), torch.randn(3, len(TEXTS), 8, 8)

    def results():
        ids = torch.stack([hashed(TEXTS), hashed(TEXTS), hashed(TEXTS[::-1])])
        slots = grounding.read({"text0": ids}, sequence)
        return ids, slots, torch.autograd.grad((slots * weights).sum(), [*grounding.reader.parameters()])

    expected = results()
    with off_host():
        torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)


def test_the_fixed_shapes_read_no_value():
    grounding, hasher = Grounding(1, 4, 4, 8, None).to("meta"), WordHasher().to("meta")
    ids = hasher(torch.zeros(3, 2, 96, dtype=torch.uint8, device="meta"))
    assert grounding.read({"text0": ids}, True).shape == (3, 2, 8, 8)


def test_recats_losses_are_the_same_off_the_host():
    encoder, ids, key = TreeEncoder(SIZES), hashed(TEXTS[:3]), torch.tensor(3)
    expected = encoder.losses(ids, key)[:2]
    with off_host():
        torch.testing.assert_close(encoder.losses(ids, key)[:2], expected)
