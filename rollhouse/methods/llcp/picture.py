"""The moment of a violation from above, beside the same moment had its cause kept its course."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollhouse.envs.classic.drawing import INK, PIVOT, POLE, Canvas
from rollhouse.methods.llcp.reasoning import CausalAnalysis, Cause
from rollhouse.world_models.tracks import RADIUS, VX

SIZE, OTHER, PALER = 420, "#c3c7cf", {INK: "#8b909c", PIVOT: "#b4c5e4", POLE: "#ebc9a3"}
LEAD_IN = 5  # steps of the trails before the odd move


def draw(analysis: CausalAnalysis, cause: Cause, names: Sequence[str], first: int) -> NDArray[np.uint8]:
    """The cause is orange, what was touched is blue, and the agent is dark. A dot marks the odd move."""
    shown = slice(max(0, cause.step - LEAD_IN), analysis.violation + 1)
    real, supposed = analysis.tracks[shown].cpu(), cause.counterfactual.tracks[shown].cpu()
    colours = {0: INK, analysis.touched: PIVOT, cause.object: POLE}
    involved = torch.cat([real, supposed])[:, list(colours)].flatten(0, 1)
    low = (involved[:, :VX] - involved[:, RADIUS, None]).amin(0)
    high = (involved[:, :VX] + involved[:, RADIUS, None]).amax(0)
    span, (x, y) = 1.35 * max(float((high - low).max()), 1e-6), ((low + high) / 2).tolist()
    outcome = "still a collision" if cause.counterfactual.collides else "no collision"
    titles = (
        f"What happened, at step {first + analysis.violation}",
        f"Had {names[cause.object]} kept its course: {outcome}",
    )
    panels = []
    for title, tracks in zip(titles, (real, supposed), strict=True):
        canvas = Canvas(SIZE, SIZE, span, (x, y))
        _scene(canvas, tracks, colours, names, span)
        odd_x, odd_y = tracks[cause.step - shown.start, cause.object, :VX].tolist()
        canvas.disc((odd_x, odd_y), span / 80, POLE)
        canvas.line((x - span, y + span / 2), (x + span, y + span / 2), span / 7, "white")
        canvas.text((x, y + 0.465 * span), title, 14)
        panels.append(canvas.pixels())
    return np.concatenate([panels[0], np.full((SIZE, 1, 3), 200, np.uint8), panels[1]], 1)


def _scene(canvas: Canvas, tracks: Tensor, colours: dict[int, str], names: Sequence[str], span: float) -> None:
    paths = [[(x, y) for x, y in path] for path in tracks[..., :VX].transpose(0, 1).tolist()]
    order = [*(index for index in reversed(range(len(names))) if index not in colours), *reversed(colours)]
    for index in order:
        radius = max(float(tracks[-1, index, RADIUS]), span / 40)
        canvas.disc(paths[index][-1], radius, PALER[colours[index]] if index in colours else "#e9ebee")
    for index in order:
        for start, end in pairwise(paths[index]):
            canvas.line(start, end, span / 170, colours.get(index, OTHER))
    for index in order:
        canvas.text((paths[index][-1][0], paths[index][-1][1] - span / 25), names[index].removeprefix("the "), 12)
