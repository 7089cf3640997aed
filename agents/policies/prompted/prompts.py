"""What the planner's model is told. The examples are worded like training tasks, and like no evaluation task."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, RECEPTACLES, SURFACES
from rollhouse.llm_bridges.backends import Message

RULES = """\
You plan for a one-armed robot in an apartment. Turn the instruction into a list of the robot's skills.

Skills:
- navigate RECEPTACLE: go and stand at it. This always works.
- pick OBJECT: works if the hand is empty and the object is at the receptacle where the robot stands.
- place RECEPTACLE: works if the robot holds something and stands at that receptacle.
- open DOOR, close DOOR: works if the robot stands at that door.{stop_skill}

Receptacles: {receptacles}.
Doors: {doors}.
Objects: {categories}.

Rules:
- Use only these names. If the instruction describes an object or a place, work out which one it means.
- The robot starts with an empty hand and with nothing in reach. It holds one object at a time.
- Nothing can be taken from or put in a fridge or a drawer while it is closed.
- The sink is between the left_counter and the right_counter.
- {failure_rule}
- The robot has {steps} steps, one for each skill. {ending_rule}

Advice:
- Objects are mostly at these receptacles: {surfaces}.
- If you don't know where an object is, navigate to each of them in turn{search_advice}.
- To find an object, it is enough to stand where it is.{feedback_advice}{frame_advice}

Answer with the skills alone, on one line, with commas between them."""

FEEDBACK_ADVICE = """
- You are asked again when a skill fails or your list runs out. Go on from what has been done, and don't repeat a try \
that failed."""
FRAME_ADVICE = "\n- A picture, where there is one, shows what the robot sees now."
UNREADABLE_NOTE = "Your last answer named no skill that the robot has."


class Setting(NamedTuple):
    """The options of the planner and the env that change the prompt."""

    feedback: bool
    frames: bool
    steps: int
    require_stop: bool
    fatal_invalid: bool


class PastAction(NamedTuple):
    """An action that was taken, and whether it failed."""

    action: str
    failed: bool = False


class Example(NamedTuple):
    """A few-shot example."""

    instruction: str
    plan: str
    done: Sequence[PastAction] = ()


_TOLD = Example("Move the lemon from the sofa to the sink.", "navigate sofa, pick lemon, navigate sink, place sink")
_DOOR = Example("Please shut the fridge door.", "navigate fridge, close fridge")
_SWEEP = Example(
    "Find a book and put it on the TV stand.",
    ", ".join(f"navigate {surface}, pick book" for surface in SURFACES if surface != "tv_stand")
    + ", navigate tv_stand, place tv_stand",
)
_SECOND_TRY = Example(
    _SWEEP.instruction,
    "navigate brown_table, pick book, navigate tv_stand, place tv_stand",
    [PastAction("navigate black_table"), PastAction("pick book", failed=True)],
)


def opening(setting: Setting) -> list[Message]:
    """The rules and the worked examples. There is no system message, because some models take none."""
    can_try = not setting.fatal_invalid
    rules = RULES.format(
        stop_skill="\n- stop: say that the task is done." if setting.require_stop else "",
        receptacles=", ".join(RECEPTACLES),
        doors=", ".join(DOORS),
        categories=", ".join(CATEGORIES),
        failure_rule="A skill that fails changes nothing." if can_try else "A skill that fails loses the task.",
        steps=setting.steps,
        ending_rule="End with stop." if setting.require_stop else "The task ends by itself once it is done.",
        surfaces=", ".join(SURFACES),
        search_advice=" and try to pick it" if can_try else "",
        feedback_advice=FEEDBACK_ADVICE if setting.feedback else "",
        frame_advice=FRAME_ADVICE if setting.frames else "",
    )
    searching = [_SECOND_TRY if setting.feedback else _SWEEP] if can_try else []
    messages: list[Message] = []
    for example in [*searching, _DOOR, _TOLD]:
        text = _situation(example.instruction, example.done, setting)
        messages.append(Message("user", text if messages else f"{rules}\n\n{text}"))
        messages.append(Message("assistant", example.plan + (", stop" if setting.require_stop else "")))
    return messages


def question(
    instruction: str, done: Sequence[PastAction], setting: Setting, frame: NDArray[np.uint8] | None, unreadable: bool
) -> Message:
    """The user message that asks for the next plan."""
    text = _situation(instruction, done, setting) + (f"\n{UNREADABLE_NOTE}" if unreadable else "")
    return Message("user", text, () if frame is None else [frame])


def location(done: Sequence[PastAction]) -> str | None:
    """Where the robot stands; None before it has moved."""
    moves = [past.action.removeprefix("navigate ") for past in done if past.action.startswith("navigate ")]
    return moves[-1] if moves else None


def _situation(instruction: str, done: Sequence[PastAction], setting: Setting) -> str:
    if not setting.feedback:
        return f"Instruction: {instruction}"
    history = ", ".join(past.action + (" (failed)" if past.failed else "") for past in done)
    return f"Instruction: {instruction}\nDone so far: {history or 'nothing'}\nLocation: {location(done) or 'the start'}"
