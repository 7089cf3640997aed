"""Parsing a user's questions, by a small grammar and a text encoder, and wording the answers."""

import re
from collections.abc import Sequence

from rollhouse.errors import InputError, MissingExtraError
from rollhouse.llm_bridges.encoders import sentence_encoder
from rollhouse.methods.llcp.reasoning import CausalAnalysis, Cause, Intervention
from rollhouse.world_models.tracks import MOTION, VX

MIN_COSINE, MIN_MARGIN = 0.3, 0.02  # of a phrase with the nearest name, and over the next
MAX_LENGTH = 300
_WHY = re.compile(r"why\b.*|(what|who|which)\b.*\b(caused?|blame|fault|responsible)\b.*")
_IF = r".*\b(?:if|had) (?P<who>.+?) (?:had |has |was |were |is |did )?"
_INTERVENTIONS: list[tuple[re.Pattern[str], Intervention]] = [
    (
        re.compile(_IF + r"(?:kept (?:its|their) course|\w+ normally|not (?:swerved?|braked?|sped up))\b.*"),
        "kept its course",
    ),
    (re.compile(_IF + r"(?:not (?:been )?there|(?:been )?(?:absent|removed|gone))\b.*"), "absent"),
    (re.compile(r".*\bwithout (?P<who>.+?)(?:,.*| would .*)?"), "absent"),
]
FORMS = "What caused it? Would it happen without X? Would it happen if X had kept its course?"


def parse(question: str, names: Sequence[str]) -> tuple[int, Intervention] | None:
    """The object and the change that a question supposes, or None if it asks for the cause."""
    text = " ".join(re.sub(r"n['’]t\b", " not", question.casefold()).split()).rstrip("?.! ")
    if len(text) <= MAX_LENGTH:
        for pattern, intervention in _INTERVENTIONS:
            if found := pattern.fullmatch(text):
                index = match(found["who"], names)
                if (index, intervention) == (0, "absent"):
                    raise InputError(f"{names[0]} is the agent, so it can't be left out")
                return index, intervention
        if _WHY.fullmatch(text):
            return None
    raise InputError(f"cannot read the question {question[:MAX_LENGTH]!r}. It can be one of: {FORMS}")


def match(phrase: str, names: Sequence[str]) -> int:
    """The one name that holds all of the phrase's words or, failing that, the nearest in meaning."""
    wanted, choices = _words(phrase), f"the objects are {', '.join(names)}"
    same = [index for index, name in enumerate(names) if wanted == _words(name)]
    holding = same or [index for index, name in enumerate(names) if wanted <= _words(name)]
    if len(holding) == 1:
        return holding[0]
    # To the encoder, "hazard 30" is as good as "hazard 3".
    if not holding and not any(word.isdecimal() for word in wanted):
        try:
            vectors = sentence_encoder().embed([phrase, *names])
        except MissingExtraError as error:
            raise InputError(f"no object is called {phrase!r}; {choices}. To match by meaning: {error}") from None
        (best, second), order = (vectors[1:] @ vectors[0]).topk(2)
        if best >= MIN_COSINE and best - second >= MIN_MARGIN:
            return int(order[0])
    raise InputError(f"cannot tell which object {phrase!r} is; {choices}")


def account(analysis: CausalAnalysis, cause: Cause, names: Sequence[str], first: int) -> str:
    """The explanation in sentences. `first` is the episode step at which the analysis's tracks begin."""
    move = f"{names[cause.object]} {_move(analysis, cause)} at step {first + cause.step}"
    finding = move if cause.abnormal else f"nothing moved more oddly than in safe episodes. The oddest was that {move}"
    outcome = "a collision is still" if cause.counterfactual.collides else "no collision is"
    sentences = [
        f"{names[0]} ran into {names[analysis.touched]} at step {first + analysis.violation}",
        f"{finding} (score {cause.score:.1f}, threshold {float(analysis.model.threshold):.1f})",
        f"had it kept its course, {outcome} predicted",
    ]
    return " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)


def answer(index: int, intervention: Intervention, collides: bool, names: Sequence[str]) -> str:
    """The reply to a counterfactual question."""
    supposed = f"without {names[index]}" if intervention == "absent" else f"had {names[index]} kept its course"
    return f"Yes: {supposed}, a collision is still predicted." if collides else f"No: {supposed}, none is predicted."


def _move(analysis: CausalAnalysis, cause: Cause) -> str:
    """What the residual of the velocity did, seen along the object's way."""
    way = complex(*analysis.tracks[cause.step - 1, cause.object, VX:MOTION].tolist())
    change = complex(*analysis.residuals[cause.step - 1, cause.object, VX:].tolist()) * way.conjugate()
    if not change:
        return "moved"
    if abs(change.imag) > abs(change.real):
        return "swerved left" if change.imag > 0 else "swerved right"
    return "sped up" if change.real > 0 else "braked"


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold())) - {"the", "a", "that", "one", "number"}
