"""Choosing the things and places that a request is about, and making what is said of them true in the scene."""

from collections.abc import Collection, Sequence
from typing import Any

from rollhouse.envs.rearrange.experts import SEARCH_ORDER
from rollhouse.envs.rearrange.tasks.draws import DeadEnd
from rollhouse.envs.rearrange.tasks.families import on
from rollhouse.envs.rearrange.tasks.open_set.grammar import entries
from rollhouse.envs.rearrange.tasks.open_set.landmarks import Landmarks
from rollhouse.envs.rearrange.tasks.open_set.operators import Request
from rollhouse.envs.rearrange.tasks.open_set.words import Phrase, Place, plural
from rollhouse.envs.rearrange.tasks.staging import CONTAINERS, any_of, on_any
from rollhouse.envs.rearrange.world import RECEPTACLES, SURFACES

SPOKEN = (*RECEPTACLES, "fridge")  # where the words send an object, or say that it is
UNSPOKEN = (*SURFACES * 7, "chair", "chair", "chair", *CONTAINERS)  # where it is when they don't say
_VAGUE = ("counter", "counter", "counter", "table", "table", "table", "drawer", "drawer", "seat")


class References(Landmarks):
    """The noun phrases of a task."""

    moves = 0  # the objects to carry
    search_steps = 0  # the most that finding them can take

    def somewhere(self, but: Collection[str] = (), reserve: bool = False) -> Place:
        return self.named(self.place(SPOKEN, but, reserve))

    def vague(self, but: Collection[str] = ()) -> Place:
        """The counter, the table or the drawer, of which there are two."""
        place = self.named(self.choice(_VAGUE))
        if any(name in but for name in place.names):
            raise DeadEnd
        self.use(place.names)
        return place

    def destination(self, request: Request) -> Place:
        if request.shut:
            return self.named(self.place(("fridge", *CONTAINERS)))
        if request.landmark:
            return self.choice((*[self.by_furniture] * 11, *[self.by_object] * 4, *[self.by_sort] * 2, self.by_door))()
        return self.vague() if self.chance(0.1) else self.somewhere()

    def hide(self, category: str, but: Collection[str]) -> str:
        """Put an object where the words don't say."""
        at = self.place(UNSPOKEN, but)
        self.put(category, at)
        self.search_steps = max(self.search_steps, steps_to_search(at))
        return at

    def source(self, category: str, but: Collection[str]) -> Place:
        """Put an object where the words say."""
        if self.chance(0.12) and (place := self.vague(but)).text.startswith(("the", "one")):
            at = self.choice(place.names)
            self.put(category, at)
            self.look_for(category, at, place.names)
            return place
        place = self.somewhere(but)
        self.put(category, place.names[0], told=True)
        return place

    def carried(self, request: Request, to: Place) -> tuple[Phrase, Place | None]:
        """One object that must go `to` a place, and where it is said to be."""
        self.moves += 1
        if request.sourced and request.described and self.chance(0.4):
            group, at = self.group(), self.somewhere(to.names)
            (category,) = self.members_at(group, at.names[0], 1, to.names)
            self.goal.append(on_any(category, to.names))
            return Phrase(f"the {self.choice(group['nouns'])}"), at
        category, twin = self.thing(), self.chance(0.2)
        self.goal.append(on_any(category, to.names))
        if request.located:
            return self._located(category, to)
        if not request.sourced:
            for _ in range(1 + twin):
                self.hide(category, to.names)
            return self.mention(category, request.described, the=0.0 if twin else 0.75), None
        at = self.source(category, to.names)
        if twin and len(at.names) == 1:
            self.loose[category] = (*to.names, *at.names)
            self.goal.append({"not": on(category, at.names[0])})
        return self.mention(category, request.described, the=0.9), at

    def beside_marker(self, category: str, to: Place, is_meant: bool) -> Phrase:
        """Put one of a category with a marker, which is returned, and one elsewhere. One of the two must move."""
        near, marker = self.marked_place("at" if is_meant else "away", category)
        self.put(category, near, told=True)
        self.hide(category, to.names)
        self.goal.append({"not": on(category, near)} if is_meant else on(category, near))
        return marker

    def one_of_two(self, category: str, at: str, to: Place) -> None:
        """Put one of a category `at` a place that it must leave, and another elsewhere."""
        self.put(category, at, told=True)
        self.loose[category] = (*to.names, at)
        self.goal.append({"not": on(category, at)})

    def _located(self, category: str, to: Place) -> tuple[Phrase, Place | None]:
        x = self.mention(category, the=1.0)
        if self.chance(0.45):
            is_meant = self.chance(0.5)
            y = self.beside_marker(category, to, is_meant)
            return Phrase(self.say("kept_with" if is_meant else "kept_apart", x=x, y=y), x.it == "them"), None
        at = self.by_furniture(category)
        self.one_of_two(category, at.names[0], to)
        return x, at

    def with_source(self, x: Phrase, at: Place | None) -> Phrase:
        return x if at is None else Phrase(self.say("sourced", x=x, at=at), x.it == "them")

    def bystander(self, but: Collection[str] = (), described: bool = False) -> tuple[Phrase, Place]:
        """An object that must stay where it is."""
        category, at = self.thing(), self.named(self.place(UNSPOKEN, but))
        self.put(category, at.names[0])
        self.keep(self.objects[-1:])
        return self.mention(category, described, the=1.0), at

    def group(self) -> dict[str, Any]:
        """Claim every category that a word such as "fruit" might mean. They are absent unless they are put."""
        groups = entries("groups")
        names = ("fruit", "fruit", "fruit", "tool", "tool", "toy", *groups)
        group: dict[str, Any] = groups[self.choice([n for n in names if self.claimed.isdisjoint(_meant(groups[n]))])]
        self.claimed.update(_meant(group))
        return group

    def members_at(self, group: dict[str, Any], at: str, count: int, but: Collection[str] = ()) -> list[str]:
        """Put so many of a group in a place that the words tell, and the rest elsewhere."""
        chosen = self.shuffled(group["members"])[:count]
        for category in chosen:
            self.put(category, at, told=True)
        self.loose |= {category: (at, *but) for category in _meant(group) if category not in chosen}
        return chosen

    def any_member(self, group: dict[str, Any], simple: bool = False) -> Phrase:
        noun = self.choice(group["nouns"])
        x = Phrase("", one=noun)
        if not simple and self.chance(0.5):
            return Phrase(self.say(group["any"]))
        x.text = x.a if simple else self.say("any_member", x=x, n=noun, many=plural(noun))
        return x

    def all_members(self, group: dict[str, Any]) -> Phrase:
        text = self.say(group["all"] if self.chance(0.4) else "every_there", many=plural(self.choice(group["nouns"])))
        return Phrase(text, plural=text.endswith("s"))

    def one_of(self, categories: Sequence[str], to: Place) -> None:
        """Any of these must go `to` a place."""
        self.moves += 1
        for category in categories:
            self.hide(category, to.names)
        self.goal.append(any_of([on(category, end) for category in categories for end in to.names]))


def steps_to_search(place: str) -> int:
    """How long the searching expert takes to see into a place, at most."""
    return sum(1 + (name in CONTAINERS) for name in SEARCH_ORDER[: SEARCH_ORDER.index(place) + 1])


def _meant(group: dict[str, Any]) -> list[str]:
    return [*group["members"], *group.get("doubtful", ())]
