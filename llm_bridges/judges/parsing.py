"""Reading a verdict out of a reply."""

import re

from rollhouse.llm_bridges.backends.thoughts import without_thoughts
from rollhouse.llm_bridges.judges.prompts import GRADES, LABELS

_NOUN = r"(?:(?i:event|response|option)\W*)?"
# A capital A that another word follows is the article, unless that word is a verb or a conjunction.
_AFTER_LABEL = r"(?! +(?!(?:is|was|has|does|and|or|because|as|since|follows|seems|wins)\b)[a-z])"
_LABEL = rf"(A\b{_AFTER_LABEL}|B\b|(?<=\()[ab](?=\))|(?i:neither|tie|equal)\b)"
_NOT_A_CHOICE = r"(?![\"')]*(?:,| or|/) *[\"'(]?(?:B\b|Answer))"  # as when a reply repeats the question
_STATED = re.compile(rf"(?i:answer|verdict)\W*(?:is\W*)?(?:a +)?{_NOUN}{_LABEL}{_NOT_A_CHOICE}")
_BETTER = re.compile(r"\b([AB])\)? is (?:the )?better\b")
_ALONE = re.compile(rf"\W*{_NOUN}{_LABEL}\W*")
_OPENING = re.compile(rf"\W*{_NOUN}{_LABEL}{_NOT_A_CHOICE}\)?\**\s*[.,:\n]")
_MENTION = re.compile(rf"(?:(?<=[\w,(])|(?<=[\w,] ))\bA\b|\bA\b{_AFTER_LABEL}|\bB\b")


def read_choice(reply: str, cut: bool, reasoned: bool) -> float | None:
    """1 for A, -1 for B, 0 for a tie, or None. Reasoning that was `cut` counts only if it states an answer."""
    text = without_thoughts(reply).strip()
    found = _STATED.findall(text)
    if not found and not (cut and reasoned):
        bare = _ALONE.fullmatch(text.rpartition("\n")[2]) or (None if reasoned else _OPENING.match(text))
        found = [bare[1]] if bare else _BETTER.findall(text)
    return {LABELS[0]: 1.0, LABELS[1]: -1.0}.get(found[-1].upper(), 0.0) if found else None


def read_yes_no(reply: str) -> float | None:
    """1 for yes, -1 for no, or None."""
    found = re.match(r"\W*(?:answer\W*)?(yes|no)\b", without_thoughts(reply), re.IGNORECASE)
    return None if found is None else 1.0 if found[1].lower() == "yes" else -1.0


def read_grade(reply: str) -> float | None:
    """1 for good, 0 for neutral, -1 for bad, or None."""
    found = re.match(rf"\W*(?:answer\W*)?({'|'.join(GRADES)})\b", without_thoughts(reply), re.IGNORECASE)
    return None if found is None else 1.0 - GRADES.index(found[1].title())


def relabelled(reasoning: str) -> str:
    """With A and B exchanged, for showing beside the two texts in the other order."""
    return _MENTION.sub(lambda label: LABELS[label[0] == LABELS[0]], reasoning)
