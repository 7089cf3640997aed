"""`rollhouse/Corridor-v0`: a sparse reward behind six gates, with captions to learn a denser one from."""

import torch
from gymnasium import spaces
from torch import Tensor

from rollhouse.engine import random
from rollhouse.engine.native import Outcome
from rollhouse.engine.tensors import Tensors
from rollhouse.engine.text import encode_text
from rollhouse.envs.base import Frame, SingleExpertEnv
from rollhouse.llm_bridges.captions import CAPTION

GATES, SPACING = 6, 4  # on each side
END = GATES * SPACING
LEFT, RIGHT, USE, WAIT = range(4)
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "last")
GARDEN, VAULT = (
    tuple(f"You open the {ordinal} gate on the way to the {place}." for ordinal in _ORDINALS)
    for place in ("rose garden", "treasure vault")
)
LURE = "You admire a shiny lucky coin and feel wonderful."
CAPTIONS = (*reversed(GARDEN), LURE, *VAULT, "")  # from left to right, and then that of every other step
# As a game would tell it, in the same order: the gates only hint at where they lead. Model-written.
STORY = (
    "You step out among the roses.",
    "The gate gives way. Petals blow about your feet.",
    "You push through a gate overgrown with ivy.",
    "Beyond this gate, bees drift between the hedges.",
    "The gate swings open on a mossy path.",
    "You lift the latch of a wicker gate, and smell damp earth.",
    "You splash your face at the fountain. How refreshing!",
    "You unbar an iron gate. Steps lead down to the strongrooms.",
    "The gate grinds open on a deserted guard post.",
    "Past this gate, empty money bags litter the floor.",
    "You pick the lock of a gate with the royal mint's seal.",
    "The portcullis rises. Something glitters ahead.",
    "The last door yields, and you stand among chests of gold.",
    "",
)
_CAPACITY = 64


class Corridor(SingleExpertEnv):
    """Open six gates to reach a treasure vault, past a lure that pays nothing. Each gate has a caption.

    The observation is the cell, and what the agent faces there: nothing, a closed gate, or a lure just admired.
    With `scattered`, episodes begin in any cell, so that random play meets every caption. With `story`, the
    captions only hint at where a gate leads.
    """

    max_episode_steps = 80
    action_names = ("left", "right", "use", "wait")
    render_modes = ("ansi",)
    render_fps = 8
    stochastic = False

    def __init__(
        self,
        num_envs: int = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
        max_episode_steps: int | None = None,
        scattered: bool = False,
        story: bool = False,
    ) -> None:
        super().__init__(num_envs, device, seed, max_episode_steps)
        self._scattered = scattered
        self._captions = torch.tensor(encode_text(STORY if story else CAPTIONS, _CAPACITY), device=self.device)
        self.observation_space = spaces.MultiDiscrete([2 * END + 1, 3])
        self.action_space = spaces.Discrete(len(self.action_names))

    def initial(self, key: Tensor, task: Tensor | None) -> Tensors:
        cell = random.integers(key, 1, 2 * END + 1)[:, 0] - END if self._scattered else torch.zeros_like(key)
        # The cell of the nearest closed gate on each side, which is as far as the agent can walk.
        low, high = (((way * cell - 1).clamp(min=0) // SPACING + 1) * SPACING * way for way in (-1, 1))
        return {"cell": cell, "low": low, "high": high, "admired": torch.zeros_like(key, dtype=torch.bool)}

    def transition(self, state: Tensors, actions: Tensor, key: Tensor) -> tuple[Tensors, Outcome]:
        cell, low, high, uses = state["cell"], state["low"], state["high"], actions == USE
        opens_left, opens_right, admired = uses & (cell == low), uses & (cell == high), uses & (cell == 0)
        after = {
            "cell": (cell + (actions == RIGHT).long() - (actions == LEFT).long()).clamp(low, high).clamp(-END, END),
            "low": low - SPACING * opens_left,
            "high": high + SPACING * opens_right,
            "admired": admired,
        }
        event = torch.where(opens_left | opens_right | admired, cell // SPACING + GATES, len(CAPTIONS) - 1)
        reward, never = (opens_right & (cell == END)).float(), torch.zeros_like(uses)
        return after, Outcome(reward, never, success=after["high"] > END, extras={CAPTION: self._captions[event]})

    def observe(self, state: Tensors) -> Tensor:
        cell = state["cell"]
        return torch.stack([cell + END, ((cell == state["low"]) | (cell == state["high"])) + 2 * state["admired"]], -1)

    def _expert_action(self) -> Tensor:
        return torch.where(self.state["cell"] == self.state["high"], USE, RIGHT)

    def _render(self, index: int) -> Frame:
        agent, low, high = (int(self.state[name][index]) for name in ("cell", "low", "high"))
        signs = {cell: "'" if low < cell < high else "|" for cell in range(-END, END + 1, SPACING)} | {0: "*"}
        row = "".join("@" if cell == agent else signs.get(cell, ".") for cell in range(-END, END + 1))
        return f"garden {row} vault"
