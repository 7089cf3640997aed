"""A network over a table with a row for each candidate object and a column for each place.

All rows share their weights. So what it learns of one object holds for any other, and for more objects than it met.
"""

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.tied.reader import NAMED_PLACES
from rollhouse.agents.pretrained.eyes import OUTPUTS, RoomEncoder
from rollhouse.engine.agent import Encoder
from rollhouse.engine.spaces import Space, leaves
from rollhouse.engine.spec import EnvSpec
from rollhouse.envs.rearrange.world import ACTIONS, CATEGORIES, PLACE_OF_SPOT, SPOTS, STOP
from rollhouse.errors import InputError
from rollhouse.nn.actions import head_for
from rollhouse.nn.layers import MLP, linear
from rollhouse.nn.observations import ObservationEncoder

PICKS = slice(ACTIONS.index(f"pick {CATEGORIES[0]}"), ACTIONS.index(f"pick {CATEGORIES[-1]}") + 1)
_PLACE_VERBS = ("navigate {}", "navigate {}_handle", "place {}", "open {}", "close {}")


class _Exchange(nn.Module):
    """Updates each entry of a `[B, objects, places, size]` table from the maxima of its row, its column and all."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm, self.cell = nn.LayerNorm(size), linear(size, size)
        self.row, self.column, self.whole = (linear(size, size, 0.7) for _ in range(3))

    def forward(self, table: Tensor) -> Tensor:
        cells = self.norm(table)
        rows, columns = cells.max(2, keepdim=True).values, cells.max(1, keepdim=True).values
        pooled = self.row(rows) + self.whole(rows.max(1, keepdim=True).values)
        return table + (self.cell(cells) + pooled + self.column(columns)).relu()


class TablePolicy(ActorCritic):
    """Scores LangRearrange's actions from a table. Its memory is not learned, so it learns from single steps."""

    capturable = False  # it tokenises on the host
    recurrent = False

    def __init__(self, name: str, spec: EnvSpec, vision: Encoder | None, sizes: tuple[int, ...]) -> None:
        keys = set(leaves(spec.observation_space))
        parts = {"instruction", "symbolic" if vision is None else "rgb"}
        if keys != parts or not isinstance(vision, RoomEncoder | None):
            raise InputError(
                f"the {name} policy is for LangRearrange: its frames through pretrained:rearrange-eyes "
                "or pretrained:rearrange-eyes-robust, or symbolic alone"
            )
        super().__init__(spec, ObservationEncoder(spec.observation_space, False, vision, hash_words=False))
        if len(set(sizes)) != 1:
            raise InputError(f"the {name} policy's layers all have one width, so hidden_sizes can't be {list(sizes)}")
        spots = functional.one_hot(torch.tensor(PLACE_OF_SPOT[: len(SPOTS) + 1]))[:, : len(NAMED_PLACES)].float()
        outputs = [verb.format(place) for place in NAMED_PLACES for verb in _PLACE_VERBS]
        outputs += [*ACTIONS[PICKS], "stop"]
        self.place_of_spot = nn.Buffer(spots, persistent=False)
        self.output_of_action = nn.Buffer(torch.tensor([*map(outputs.index, (*ACTIONS, "stop"))]), persistent=False)
        self._knows_stop = self.head.input_size > STOP

    @property
    def default_actions(self) -> Space:
        return spaces.Discrete(STOP)

    def adopt_actions(self, space: Space) -> bool:
        if fits := self._knows_stop and space in (spaces.Discrete(STOP), spaces.Discrete(STOP + 1)):
            self.head = head_for(space).to(self.place_of_spot.device)
        return fits

    def add_table_layers(self, sizes: tuple[int, ...]) -> None:
        """Build the layers that `score` uses, and `place_identity`, an embedding of each column."""
        size = sizes[0]
        self.place_identity = nn.Parameter(torch.randn(len(NAMED_PLACES), size) * 0.3)
        self.exchanges = nn.Sequential(*(_Exchange(size) for _ in sizes), nn.LayerNorm(size))
        self.by_object, self.by_place = _scorer(size, 1), _scorer(size, len(_PLACE_VERBS))
        self.by_table, self.critic = _scorer(size, 2), _scorer(size, 1)

    def score(
        self, table: Tensor, candidates: Tensor, place_penalty: Tensor | float = 0.0, idle_at: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The actions' logits and the critic's input, from `[B, candidates, places, size]` and the rows' categories.

        Where the env has no `stop`, a policy that would stop navigates to the place `idle_at` `[B, 1]`, if given.
        """
        table = self.exchanges(table)
        objects, places = table.max(2).values, table.max(1).values
        whole = objects.max(1).values
        other_pick, stop = self.by_table(whole).split(1, -1)
        picks = other_pick.expand(-1, len(CATEGORIES)).scatter(1, candidates, self.by_object(objects).squeeze(-1))
        by_place = self.by_place(places) - place_penalty
        if idle_at is not None and self._knows_stop and self.head.input_size == STOP:
            is_idle = (torch.arange(len(NAMED_PLACES), device=table.device) == idle_at).unsqueeze(-1)
            walks, others = by_place.split([2, len(_PLACE_VERBS) - 2], -1)
            by_place = torch.cat([torch.where(is_idle, walks.logaddexp(stop.unsqueeze(1)), walks), others], -1)
        outputs = torch.cat([by_place.flatten(1), picks, stop], 1)
        return outputs[:, self.output_of_action[: self.head.input_size]], whole

    def here(self, view: Tensor) -> Tensor:
        """`[B, places]`: where the robot stands, from the vision encoder's output."""
        return view[:, OUTPUTS["spot"]] @ self.place_of_spot


def _scorer(size: int, outputs: int) -> nn.Module:
    return MLP(size, [2 * size], "relu").append(linear(2 * size, outputs, 0.01))
