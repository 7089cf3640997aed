import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollhouse.errors import InputError
from rollhouse.records import json_records, parse_toml, read_json
from rollhouse.text_files import UNICODE, read_text


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\r`")), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
)
def test_unicode_is_never_taken_for_a_code_page(tmp_path_factory, text, encoding):
    (path := tmp_path_factory.getbasetemp() / "text").write_bytes(f"x;−\n{text}".encode(encoding))
    assert read_text(str(path), "file", [*UNICODE, "cp1252"]) == f"x;−\n{text}"


def test_json_loses_its_comments_and_trailing_commas_and_nothing_in_its_strings(tmp_path):
    (path := tmp_path / "a.json").write_text('```json\n{"a": ["//", "\\",]", // b\n], "c": 1,}\n```')
    assert read_json(str(path), "file") == {"a": ["//", '",]'], "c": 1}


def test_toml_takes_any_space_outside_its_strings():
    pasted = "a\xa0= 'b\xa0c' # it's\n\xa0d =\u2009[\"e\xa0\",\xa0'''f\n\xa0''']"
    assert parse_toml(pasted) == {"a": "b\xa0c", "d": ["e\xa0", "f\n\xa0"]}
    with pytest.raises(tomllib.TOMLDecodeError):
        parse_toml("a = 1\xa0000")


def test_json_records_as_they_are_pasted_or_wrapped(tmp_path):
    pasted = '# mine\n{"tasks": [\n\xa0{"a":\xa0"#b\xa0"}, # c\n{"tasks": [1]},\n]\n}\n'
    (path := tmp_path / "a.json").write_text(pasted, encoding="utf-8")
    found = [(line, json.loads(text)) for line, text in json_records(str(path), "file", "tasks")]
    assert found == [(3, {"a": "#b\xa0"}), (4, {"tasks": [1]})]
    path.write_text("[1]", encoding="utf-16-le")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_json(str(path), "file")
