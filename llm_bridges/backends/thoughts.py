"""Finding and removing a reasoning model's chain of thought."""

import re

OPEN, CLOSE = "<think>", "</think>"
# As other families spell the two: among them Magistral, gpt-oss and Gemma.
_OPENS = re.compile(r"<(?:seed:)?(?:think|thinking|thought)>|\[THINK]|<\|channel\|>analysis|<\|channel>thought")
_CLOSES = re.compile(r"</(?:seed:)?(?:think|thinking|thought)>|\[/THINK]|<\|channel\|>final<\|message\|>|<channel\|>")


def with_think_tags(text: str) -> str:
    """With any model family's tags replaced by `OPEN` and `CLOSE`."""
    return _CLOSES.sub(CLOSE, _OPENS.sub(OPEN, text))


def has_thoughts(text: str) -> bool:
    """Whether `text` holds an opening or a closing think tag."""
    return bool(_OPENS.search(text) or _CLOSES.search(text))


def ends_in_thought(text: str) -> bool:
    """Whether `text` leaves a think tag open."""
    return OPEN in with_think_tags(text).rpartition(CLOSE)[2]


def without_thoughts(reply: str) -> str:
    """The answer alone. A chat template may have opened the thoughts, and a cut may leave them open."""
    if not has_thoughts(reply):
        return reply
    return with_think_tags(reply).rpartition(CLOSE)[2].partition(OPEN)[0].lstrip()
