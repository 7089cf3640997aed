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
