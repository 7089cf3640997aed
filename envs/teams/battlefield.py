"""Skirmish's picture."""

import numpy as np
from numpy.typing import NDArray

from rollhouse.engine.tensors import Tensors
from rollhouse.envs.classic.drawing import INK, Canvas
from rollhouse.envs.teams.combat import Combat
from rollhouse.envs.teams.units import ARENA, STALKER, ZEALOT

ALLY, ENEMY, FALLEN, GROUND = "#3f74c9", "#d65745", "#c9ccd3", "#f3f4f6"
_CORES = {STALKER.kind: "white", ZEALOT.kind: INK}  # marines are plain


def draw_battle(combat: Combat, row: Tensors) -> NDArray[np.uint8]:
    """Allies in blue and enemies in red, each under its health bar, with a line to whom it attacks."""
    canvas = Canvas(480, 480, span=ARENA + 0.6, centre=(ARENA / 2, ARENA / 2))
    canvas.line((-0.3, ARENA / 2), (ARENA + 0.3, ARENA / 2), ARENA + 0.6, INK)
    canvas.line((0, ARENA / 2), (ARENA, ARENA / 2), ARENA, GROUND)
    places = [(x, y) for x, y in row["position"].tolist()]
    shares = (row["health"] / combat.units.health).tolist()
    radii, kinds = combat.units.radius.tolist(), combat.units.kind.tolist()
    colours = [ALLY] * combat.allies + [ENEMY] * combat.enemies
    living = [unit for unit, share in enumerate(shares) if share > 0]
    for place, radius in zip(places, radii, strict=True):
        canvas.disc(place, radius, FALLEN)
    for unit, target in combat.aim(row["action"]).nonzero().tolist():
        if unit in living:
            canvas.line(places[unit], places[target], 0.06, colours[unit])
    for unit in living:
        canvas.disc(places[unit], radii[unit], colours[unit])
        if kinds[unit] in _CORES:
            canvas.disc(places[unit], 0.45 * radii[unit], _CORES[kinds[unit]])
    for unit in living:
        left, top = places[unit][0] - 0.6, places[unit][1] + radii[unit] + 0.3
        canvas.line((left, top), (left + 1.2, top), 0.2, FALLEN)
        canvas.line((left, top), (left + 1.2 * shares[unit], top), 0.2, colours[unit])
    return canvas.pixels()
