import copy

import pytest
import torch
from gymnasium import spaces
from torch import nn

from rollhouse.agents.policies.grounding import TextReader
from rollhouse.engine.text import encode_text
from rollhouse.nn.layers import GRU, MLP, ImageEncoder
from rollhouse.nn.observations import ObservationEncoder
from rollhouse.nn.optim import FlatAdam, annealed
from rollhouse.nn.reading import read_once
from rollhouse.nn.words import WordHasher


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def hashed(*texts, capacity=400):
    return WordHasher()(torch.from_numpy(encode_text(texts, capacity)))


def words(text):
    return [tuple(pair) for pair in hashed(text).view(-1, 2).tolist() if pair[0]]


def test_the_gru_is_torchs_with_resets():
    ours, theirs = GRU(3, 4), nn.GRUCell(3, 4)
    ours.from_input.load_state_dict({"weight": theirs.weight_ih, "bias": theirs.bias_ih})
    ours.from_state.load_state_dict({"weight": theirs.weight_hh, "bias": theirs.bias_hh})
    inputs, first, state = torch.randn(6, 2, 3), torch.rand(6, 2) < 0.4, torch.randn(2, 4)
    for step, actual in enumerate(ours(inputs, state, first)):
        state = theirs(inputs[step], state * ~first[step, :, None])
        torch.testing.assert_close(actual, state)


@pytest.mark.parametrize("shape", [(16, 16, 1), (64, 64, 3), (84, 50, 4), (210, 160, 3)])
def test_the_image_encoder_takes_any_size(shape):
    assert ImageEncoder(*shape)(torch.zeros(2, *shape, dtype=torch.uint8)).shape == (2, ImageEncoder.output_size)


def test_flat_adam_is_torchs_adamw_with_clipping():
    ours = MLP(3, [5, 2], "tanh")
    theirs, inputs = copy.deepcopy(ours), torch.randn(8, 3)
    flat, reference = FlatAdam(ours, 0.1, 0.2), torch.optim.AdamW(theirs.parameters(), 0.01, eps=1e-5, weight_decay=0.2)
    for _ in range(5):
        norm = flat.minimize(ours(inputs).square().sum(), 0.01)
        reference.zero_grad()
        theirs(inputs).square().sum().backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), 0.1))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_annealing():
    assert [annealed(steps, 100) for steps in (0, 50, 100, 900)] == pytest.approx([1, 0.51, 0.02, 0.02])
    assert annealed(900, 0) == 1


def test_words_ignore_case_and_spacing_and_share_stems():
    assert words("Put  the\tAPPLE, now.") == [*words("put the apple"), *words(","), *words("now"), *words(".")]
    (apple, apple_stem), (apples, apples_stem) = words("apple apples")
    assert apple != apples and apple_stem == apples_stem
    assert len(set(words("on no pear reap größe 左へ"))) == 6
    assert words("") == [] and len(words("a " * 150)) == 150 and len(words("!" * 400)) == 400


def test_word_ids_never_change():
    """Stored policies depend on them."""
    assert words("Apple, größe") == [(1156, 2521), (2685, 2409), (1152, 3165)]


def test_a_texts_reading_does_not_depend_on_its_batch():
    reader, texts = TextReader(8, None), ["go left", "", "a far longer instruction than that one is"]
    together = reader(hashed(*texts))
    for text, expected in zip(texts, together, strict=True):
        torch.testing.assert_close(reader(hashed(text, capacity=50))[0], expected)


def test_read_once_reads_each_run_of_a_text_once():
    texts, counts = torch.tensor([[1, 5], [1, 6], [2, 6], [2, 6]]).unsqueeze(-1), []
    assert read_once(lambda rows: counts.append(len(rows)) or 10 * rows, texts).equal(10 * texts)
    assert counts == [4]


def test_a_dict_is_matched_by_key_whatever_its_order():
    a, b = spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (2,))
    obs = {"b": torch.tensor([[2.0, 3.0]]), "a": torch.tensor([[1.0]])}
    for space in (spaces.Dict([("b", b), ("a", a)]), spaces.Dict([("a", a), ("b", b)])):
        assert ObservationEncoder(space, False).prepare(obs)["numbers"].tolist() == [[1, 2, 3]]
