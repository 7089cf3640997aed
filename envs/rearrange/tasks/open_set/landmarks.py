"""Places that the words give by a landmark: a piece of furniture, a marker object, or an open door."""

from collections.abc import Sequence
from typing import NamedTuple

from rollhouse.envs.rearrange.scene.apartments import TRAIN_APARTMENTS, floor_plan, neighbours
from rollhouse.envs.rearrange.tasks.draws import DeadEnd
from rollhouse.envs.rearrange.tasks.open_set.words import Phrase, Place, Speaker
from rollhouse.envs.rearrange.tasks.staging import CONTAINERS, door_is
from rollhouse.envs.rearrange.world import RECEPTACLES, SURFACES

SORTS = {sort: [name for name in RECEPTACLES if name.endswith(sort)] for sort in ("table", "counter", "drawer")}
# Where each relation's landmarks stand along the wall, counted from the place that is meant.
_OFFSETS = {"left": (1,), "right": (-1,), "between": (-1, 1), "far_left": (2,), "far_right": (-2,)}
_BARE = ("to the", "left of", "right of", "just to", "next to", "beside", "between")  # these need no noun
_RELATIONS = (*("left", "right") * 4, "between", "between", "far_left", "far_right")


class Clue(NamedTuple):
    """How the words give the places `names`: by their `relation` to some `landmarks`, or to where a `marker` is."""

    relation: str
    names: Sequence[str]
    landmarks: Sequence[str] = ()
    marker: str = ""
    sort: str = ""  # one of `SORTS`, if the words say so
    source_of: str = ""  # the category that is to be taken from there, or else they are a destination


class Landmarks(Speaker):
    """Each method makes its place true of the scene, keeps other requests from it, and adds to `clues`."""

    def __init__(self, *stream: str | int) -> None:
        super().__init__(*stream)
        self.clues: list[Clue] = []

    def by_furniture(self, source_of: str = "") -> Place:
        relation = "beside" if not source_of and self.chance(0.14) else self.choice(_RELATIONS)
        clue, marks = self.neighbour(relation, source_of, may_sort=True)
        noun = clue.sort or self.say("furniture")
        text = self.say(relation, n=noun, y=marks[0], z=marks[-1])
        place, bare = Place(f"the {text}", clue.names), text.removeprefix(f"{noun} ")
        if not clue.sort and bare.startswith(_BARE) and self.chance(0.5):
            place.on = place.onto = bare
        return place

    def neighbour(self, relation: str, source_of: str = "", may_sort: bool = False) -> tuple[Clue, list[Place]]:
        """A place along a wall from its landmarks, and the words for these."""
        offsets = _OFFSETS.get(relation) or (self.choice((-1, 1)),)
        marked = relation in ("left", "right") and self.chance(0.25)
        options = [
            (wall, index)
            for wall in floor_plan(self._settled_apartment())
            for index in range(len(wall))
            if all(0 <= index + offset < len(wall) for offset in offsets)
            and (not marked or wall[index + offsets[0]] in SURFACES)
        ]
        wall, index = self.choice(options)
        names, landmarks = [wall[index]], self.shuffled([wall[index + offset] for offset in offsets])
        sort = names[0].rpartition("_")[2] if may_sort and self.chance(0.25) else ""
        sort = sort if sort in SORTS else ""
        if relation == "beside":  # either neighbour is, unless the noun tells them apart
            names = [name for name in self._beside(landmarks[0]) if name.endswith(sort)]
        self.use(names, reserve=True)
        if marked:
            marker, y = self._marker(landmarks[0])
            self.clues.append(Clue(relation, names, (), marker, sort, source_of))
            return self.clues[-1], [Place(y.text if self.chance(0.4) else f"the {self.say('holding', y=y)}", landmarks)]
        # Two steps away, the piece in between shows the answer.
        self._visit([*landmarks, *([wall[index + offsets[0] // 2]] if relation.startswith("far") else [])])
        self.clues.append(Clue(relation, names, landmarks, "", sort, source_of))
        return self.clues[-1], [self.named(name) for name in landmarks]

    def by_sort(self) -> Place:
        clue, mark = self.one_of_sort()
        return Place(f"the {self.say(clue.relation, n=clue.sort, y=mark)}", clue.names)

    def one_of_sort(self) -> tuple[Clue, Place]:
        """The table, counter or top drawer that is beside a landmark, or the other one."""
        relation, sort = self.choice(("beside", "apart")), self.choice(list(SORTS))
        two = SORTS[sort]
        mark = self.choice([n for n in RECEPTACLES if n not in two and len({*two}.intersection(self._beside(n))) == 1])
        names = [name for name in two if (name in self._beside(mark)) == (relation == "beside")]
        self.use(names, reserve=True)
        self._visit([mark])
        self.clues.append(Clue(relation, names, [mark], sort=sort))
        return self.clues[-1], self.named(mark)

    def by_door(self) -> Place:
        """The top drawer that is open, or the one that is closed."""
        (drawer, other), is_open = self.shuffled(CONTAINERS[1:]), self.chance(0.5)
        self.use([drawer, other], reserve=True)
        self.doors |= {drawer: is_open, other: not is_open}
        self.checks += [door_is(drawer, is_open), door_is(other, not is_open)]
        self.clues.append(Clue("open" if is_open else "closed", [drawer], CONTAINERS[1:], sort="drawer"))
        return Place(f"the {self.say('open_drawer' if is_open else 'closed_drawer')}", [drawer])

    def by_object(self) -> Place:
        at, y = self.marked_place()
        return Place(f"the {self.say('holding', y=y)}", (at,), on=self.say("with", y=y) if self.chance(0.7) else "")

    def marked_place(self, relation: str = "at", source_of: str = "") -> tuple[str, Phrase]:
        """A surface, and the object that marks it."""
        at = self.place(SURFACES, reserve=True)
        marker, y = self._marker(at, reserved=True)
        self.clues.append(Clue(relation, [at], marker=marker, source_of=source_of))
        return at, y

    def _marker(self, at: str, reserved: bool = False) -> tuple[str, Phrase]:
        category = self.thing()
        self.use([] if reserved else [at])
        self.put(category, at)
        self.keep(self.objects[-1:])
        self.look_for(category, at, SURFACES)
        return category, self.mention(category, the=1.0)

    def _visit(self, places: Sequence[str]) -> None:
        self.use(places)
        if "fridge" in places and self.doors.setdefault("fridge", False):
            raise DeadEnd  # open, it hides its neighbours
        self.checks += [{"robot_at": name} for name in places]

    def _beside(self, landmark: str) -> list[str]:
        return [name for name in neighbours(self._settled_apartment())[landmark] if name]

    def _settled_apartment(self) -> int:
        self.apartment = self.choice(TRAIN_APARTMENTS) if self.apartment is None else self.apartment
        return self.apartment
