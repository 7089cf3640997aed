"""A judge's prompts. The same templates serve captions under a goal, and responses to an instruction."""

from collections.abc import Sequence
from dataclasses import dataclass

LABELS, YES_NO, NEITHER = ("A", "B"), ("Yes", "No"), "Neither"


@dataclass(frozen=True)
class Wording:
    """The prompt templates for one kind of text."""

    task: str
    item: str
    blank: str  # stands for an empty text
    which: str  # the question about two
    whether: str  # the question about one
    example: str  # asks for the judge's own reference
    offers_tie: bool

    def rules(self) -> str:
        task, item = self.task.lower(), self.item.lower()
        return (
            f"Rules: What counts first is whether the {item} does exactly what the {task} asks. Doing less or doing "
            "something else is a fault, however good it sounds. The order of A and B means nothing."
        )

    def rating(self, goal: str, text: str) -> str:
        return f"{self.task}: {goal}\n{self.show(text)}\n{self.whether} Answer Yes or No."

    def comparison(self, goal: str, a: str, b: str, notes: Sequence[str], ending: str) -> str:
        """`notes` come after the two texts, and `ending` after the question."""
        shown = [self.show(text, f" {label}") for label, text in zip(LABELS, (a, b), strict=True)]
        return "\n".join([f"{self.task}: {goal}", *shown, *notes, f"{self.which} {ending}"])

    def verdict(self, in_text: bool) -> str:
        return f"Answer A, B or {NEITHER}." if in_text and self.offers_tie else "Answer A or B."

    def reasoned_verdict(self) -> str:
        tie = f', or "Answer: {NEITHER}" if they are equal' if self.offers_tie else ""
        return f'Think step by step, briefly. Then end with "Answer: A" or "Answer: B"{tie}.'

    def metrics(self, goal: str) -> str:
        item, task = self.item.lower(), self.task.lower()
        return (
            f"{self.task}: {goal}\nWrite up to three short questions, the most important first, "
            f"that would test whether some {item} meets this {task}."
        )

    def reference(self, goal: str) -> str:
        return self.example.replace("{goal}", goal)

    def show(self, text: str, label: str = "") -> str:
        return f'{self.item}{label}: "{text.strip() or self.blank}"'


WORDINGS = {
    "captions": Wording(
        "Goal",
        "Event",
        "Nothing happens.",
        "Which event is better for the goal?",
        "Is this good for the goal?",
        "Goal: {goal}\nDescribe briefly what would happen if this goal were being reached.",
        offers_tie=True,
    ),
    "responses": Wording(
        "Instruction",
        "Response",
        "",
        "Which response follows the instruction better?",
        "Does the response follow the instruction?",
        "{goal}",
        offers_tie=False,
    ),
}
