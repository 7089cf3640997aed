"""The kinds of task: the goal that each sets, and what its words reveal."""

from collections.abc import Callable
from typing import NamedTuple

from rollhouse.envs.rearrange.tasks.task import Goal, Placement
from rollhouse.envs.rearrange.tasks.wording import FURNITURE, THINGS


class Roles(NamedTuple):
    """What fills a template. x starts at `at`; in a swap, y starts at `to`."""

    x: str
    y: str
    z: str
    at: str
    to: str

    def fill(self, template: str, **phrases: object) -> str:
        x, y, z, at, to = self
        return template.format(x=THINGS[x], y=THINGS[y], z=THINGS[z], at=FURNITURE[at], to=FURNITURE[to], **phrases)


def on(category: str, receptacle: str, count: int | str = 1) -> Goal:
    """The fact that `count` objects of a category, or "all", are on a receptacle."""
    return {"on": {"object": category, "at": receptacle, "count": count}}


def arranged(*parts: Goal) -> Goal:
    """Every goal that moves objects also asks for an empty hand."""
    return {"all": [*parts, {"holding": None}]}


class Family(NamedTuple):
    """A kind of training task, with its sampling weight."""

    weight: int
    goal: Callable[[Roles], Goal]
    sources_told: int = 0  # of x, then y
    held_out_too: bool = False  # whether the held-out categories can be its targets
    fridge_open: bool = False

    def told(self, roles: Roles) -> tuple[Placement, ...]:
        return ((roles.x, roles.at), (roles.y, roles.to))[: self.sources_told]


FAMILIES = {
    "move": Family(4, lambda r: arranged(on(r.x, r.to)), sources_told=1),
    "move_with_search": Family(4, lambda r: arranged(on(r.x, r.to))),
    "removal": Family(4, lambda r: arranged({"not": on(r.x, r.at)}), sources_told=1, held_out_too=True),
    "pair": Family(4, lambda r: arranged(on(r.x, r.to), on(r.y, r.to)), held_out_too=True),
    "swap": Family(4, lambda r: arranged(on(r.x, r.to), on(r.y, r.at)), sources_told=2, held_out_too=True),
    "close_fridge": Family(1, lambda r: {"not": {"open": "fridge"}}, fridge_open=True),
    "open_fridge": Family(1, lambda r: {"open": "fridge"}),
    "navigation": Family(1, lambda r: {"robot_at": r.to}),
    "search": Family(1, lambda r: {"near": r.x}),
}
