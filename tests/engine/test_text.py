from contextlib import closing

import gymnasium as gym
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollhouse.engine.text import Utf8Text, decode_text, encode_text, plain_text, text_capacity
from rollhouse.errors import InputError


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8), max_size=4))
def test_any_text_survives(texts):
    rows = encode_text(texts, 32)
    assert rows.shape == (len(texts), 32)
    assert [decode_text(row) for row in rows] == [plain_text(text) for text in texts]


def test_the_limit_counts_bytes_and_never_cuts():
    assert decode_text(encode_text(["左右"], 6)[0]) == "左右"
    with pytest.raises(InputError, match="takes 6 bytes, and the limit is 5"):
        encode_text(["ok", "左右"], 5)


def test_the_space_holds_any_string_that_fits():
    space = Utf8Text(6)
    assert all(text in space for text in ("", "a b, c", "左右"))
    assert not any(value in space for value in ("左右!", b"abc", None))


def test_samples_fit_although_characters_are_wide():
    space = Utf8Text(4, map(chr, range(0x4E00, 0x4F00)))
    space.seed(0)
    assert all(space.sample() in space for _ in range(200))


def test_a_plain_text_space_has_room_for_its_widest_character():
    assert text_capacity(spaces.Text(5)) == 5
    assert text_capacity(spaces.Text(5, charset="a左")) == 15


@pytest.mark.parametrize(
    ("typeset", "plain"),
    [
        ("a\u00a0b\u202fc\u2009d\u3000e\u2028f", "a b c d e f"),
        ("\ufeffap\u200bp\u00adl\u200de\u2060\u200e", "apple"),
        ("\u201cit\u2019s\u201d \u2013 non\u2011stop\u2026", '"it\'s" - non-stop...'),
        ("\uff34\uff36\uff0c \ufb01nd \U0001d41a", "TV, find a"),
        ("cafe\u0301", "caf\u00e9"),
        ("左 ключ m\u00b2 \u00bd", "左 ключ m\u00b2 \u00bd"),
    ],
)
def test_typeset_text_becomes_what_a_keyboard_gives(typeset, plain):
    assert decode_text(encode_text([typeset], 32)[0]) == plain


@pytest.mark.parametrize("copy", [True, False])
def test_text_crosses_an_async_vector_envs_shared_memory(copy):
    class Speaker(gym.Env):
        observation_space, action_space = spaces.Dict(text=Utf8Text(8)), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return {"text": f"左 {seed}"}, {}

        def step(self, action):
            return {"text": "ab"[action]}, 0.0, False, False, {}

    with closing(gym.vector.AsyncVectorEnv([Speaker] * 2, copy=copy)) as envs:
        first = envs.reset(seed=4)[0]
        assert first["text"] == ("左 4", "左 5")
        assert envs.step([1, 0])[0]["text"] == ("b", "a")
        assert not copy or (first["text"] == ("左 4", "左 5") and first in envs.observation_space)
