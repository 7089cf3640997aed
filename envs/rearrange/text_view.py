"""One world as text: what the robot can see and reach."""

from collections import Counter
from collections.abc import Sequence

from rollhouse.envs.rearrange.scene.apartments import neighbours
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS, PLACE_OF_SPOT, PLACES, RECEPTACLES
from rollhouse.terminal import printable


def describe(instruction: str, apartment: int, spot: int, held: int, is_open: Sequence[bool], seen: list[int]) -> str:
    """`seen` is the slots in view. Names are those of the actions."""
    place = PLACES[PLACE_OF_SPOT[spot]]
    door = f" ({'open' if is_open[DOORS.index(place)] else 'closed'})" if place in DOORS else ""
    lines = [f"Instruction: {printable(instruction)}", f"At: {place}{door}"]
    if place in RECEPTACLES:
        left, right = neighbours(apartment)[place]
        lines.append(f"Beside it: {left or 'a corner'} on the left, {right or 'a corner'} on the right")
    counts = Counter(CATEGORIES[value - 1] for value in seen if value)
    objects = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in sorted(counts.items()))
    lines += [f"In reach: {objects or 'nothing'}", f"Holding: {CATEGORIES[held - 1] if held else 'nothing'}"]
    return "\n".join(lines)
