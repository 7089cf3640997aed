"""The parser that all commands share."""

import re

import pytest

from rollhouse.cli import COMMANDS, arguments, main
from rollhouse.cli.arguments import passes_on

GROUPS = ("data", "generate", "judge", "motif", "tasks")


@passes_on("textwrap:TextWrapper")
def fold(text: str, /, steps: int = 1, wrap: tuple[str, ...] = (), json: bool = False, **terms) -> None:
    """Fold a text.

    Args:
        text: What to fold.
        steps: How many,
            in two lines.
        width: In columns.
    """


def shown(words, capsys):
    try:
        status = main([*words, "--help"])
    except SystemExit as exit:
        status = exit.code
    assert status == 0
    return capsys.readouterr().out


def test_flags_come_from_the_signature_and_from_what_it_passes_terms_to():
    flags = {flag.name: flag for flag in arguments.flags_of(fold)}
    assert [*flags] == ["text", "steps", "wrap", "json", "width"]
    assert (flags["steps"].help, flags["width"].default, flags["text"].positional) == (
        "How many, in two lines.",
        70,
        True,
    )


@pytest.mark.parametrize(("word", "number"), [("12", 12), ("-3", -3), ("1e6", 10**6), ("2.5e3", 2500), ("1_000", 1000)])
def test_a_count_may_have_an_exponent(word, number):
    assert arguments.parse("x", "", [arguments.Flag("steps", int, 1, "")], ["--steps", word]) == {"steps": number}


@pytest.mark.parametrize("word", ["1.5", "1.25e1", "many", "1e999"])
def test_what_is_not_whole_is_refused(word, capsys):
    with pytest.raises(SystemExit, match="2"):
        arguments.parse("x", "", [arguments.Flag("steps", int, 1, "")], ["--steps", word])
    assert "is not a whole number" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    text = shown([command], capsys)
    assert f"usage: rollhouse {command}" in text
    names = re.findall(r"^  (\w+)  ", text, flags=re.MULTILINE) if command in GROUPS else []
    assert len(names) >= 2 * (command in GROUPS)
    for name in names:
        assert f"usage: rollhouse {command} {name}" in shown([command, name], capsys)
