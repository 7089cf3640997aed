"""Each kind of request: what it adds to the scene and the goal, and the clause that asks for it."""

from dataclasses import replace
from typing import Any, NamedTuple

from rollhouse.envs.rearrange.tasks.families import on
from rollhouse.envs.rearrange.tasks.open_set.grammar import entries
from rollhouse.envs.rearrange.tasks.open_set.landmarks import Clue
from rollhouse.envs.rearrange.tasks.open_set.operators import Request
from rollhouse.envs.rearrange.tasks.open_set.references import SPOKEN, References, steps_to_search
from rollhouse.envs.rearrange.tasks.open_set.words import NAME, Phrase, Place
from rollhouse.envs.rearrange.tasks.staging import CONTAINERS, any_of, door_is, on_any
from rollhouse.envs.rearrange.world import DOORS, SURFACES

_DRAWERS = DOORS[:4]
_WHOLE_SEARCH = steps_to_search(CONTAINERS[-1])
_NUMBERS = {2: "two", 3: "three", 4: "four"}


class Said(NamedTuple):
    """A clause without its capital and full stop. Only a command can be softened, or joined to another."""

    text: str
    mood: str


class Requests(References):
    """Has a method for each `Request.kind`."""

    mood = ""  # "command" or "terse", where the sentence needs one

    def ask(self, table: str, **slots: Any) -> Said:
        """One of the wordings in a table of phrases.toml."""
        wordings = entries("phrases")[table]
        mood = self.mood or ("statement" if self.chance(0.3) else "command")
        if mood not in wordings or (mood == "terse" and self.chance(0.4)):
            mood = "command" if "command" in wordings else "statement"
        return Said(self.say(wordings[mood], **slots), mood)

    def send(self, request: Request, x: Phrase, to: Place, table: str = "move", **slots: Any) -> Said:
        """Ask for `x` to be moved, and for the container to be closed if need be."""
        own = f"move_to_{to.names[0].rpartition('_')[2] if 'drawer' in to.names[0] else to.names[0]}"
        if table == "move" and not request.landmark and len(to.names) == 1 and own in entries("phrases"):
            table = own if self.chance(0.15) else table
        said = self.ask(table, x=x, to=to, **slots)
        return self._then_shut(said, to.names[0]) if request.shut else said

    def _then_shut(self, said: Said, container: str) -> Said:
        self.goal.append(door_is(container, False))
        self.reserved.add(container)
        door = "the drawer" if "drawer" in container else self.choice(("the fridge", "the door", "the fridge door"))
        after = self.say(entries("phrases")["shut_after"]["command"], to=self.choice((door, door, door, "it")))
        joint = self.say("and") if said.mood != "statement" else "" if said.text.endswith("?") else "."
        return said._replace(text=f"{said.text}{joint} {after}")

    def move(self, request: Request) -> Said:
        to = self.destination(request)
        x, at = self.carried(request, to)
        if request.corrected and self.chance(0.55):
            y, _ = self.bystander(to.names, request.described and self.chance(0.4))
            return self.send(request, self.with_source(x, at), to, "wrong_thing", y=y)
        if request.corrected:
            wrong = self.somewhere([*to.names, self.objects[-1][1]])
            return self.send(request, self.with_source(x, at), to, "wrong_place", at=wrong)
        if at is not None and self.chance(0.65):
            said, (*others, source) = self.send(request, x, to, "move_from", at=at), at.names
            is_alone = source in CONTAINERS and not others and not self.clues and to.names[0] not in CONTAINERS
            return self._then_shut(said, source) if is_alone and not self.mood and self.chance(0.3) else said
        return self.send(request, self.with_source(x, at), to)

    def several(self, request: Request) -> Said:
        to = self.destination(request)
        things = [self._one_among_others(request, to) for _ in range(self.choice((2, 2, 2, 3, 3)))]
        if len(things) == 2 and self.chance(0.4):
            return self.send(request, things[0], to, "pair", y=things[1])
        return self.send(request, self.joined(things), to)

    def spread(self, request: Request) -> Said:
        ends = [self.destination(replace(request, shut=False))]
        ends += [self.somewhere(ends[-1].names) for _ in range(self.choice((1, 1, 2)))]
        (x, to), *others = [(self._one_among_others(request, end), end) for end in self.shuffled(ends)]
        *middle, last = [f" {y} {end.on}" for y, end in others]
        return self.ask(
            "spread", x=x, to=to, rest="".join(f",{each}" for each in middle) + self.say(["[ and|, and|,]"]) + last
        )

    def need(self, request: Request) -> Said:
        """An object that only a situation implies."""
        category, x = self.thing(), Phrase(self.say("needed"))
        need, mood, self.mood = self.entry(category, "needs"), self.mood, "command"
        to = self.destination(request)
        self.one_of([category], to)
        command, self.mood = self.send(request, x, to).text, mood
        return self.ask("need", need=need, a=command)

    def count(self, request: Request) -> Said:
        to, category, count = self.destination(request), self.thing(), self.choice((2, 2, 2, 2, 2, 3, 3, 4))
        at = self.somewhere(to.names) if request.sourced or count == 4 else None
        spare = 1 if request.corrected else self.choice((0, 1, 1, 2))
        for _ in range(count + spare):
            self.put(category, at.names[0], told=True) if at else self.hide(category, to.names)
        self.moves += count
        self.goal.append(on_any(category, to.names, count))
        self.goal += [{"not": on(category, end, count + 1)} for end in to.names if spare]
        nouns = self.nouns(category)
        if request.corrected and not at:
            words = {"count": _NUMBERS[count], "wrong": self.choice([_NUMBERS[n] for n in _NUMBERS if n != count])}
            return self.send(request, Phrase(""), to, "wrong_count", **words, **nouns)
        text = f"{self.say(_NUMBERS[count])} {nouns['many']}"
        if count == 2 and not spare and self.chance(0.4):
            text = self.say("both", **nouns)
        return self._send_many(request, Phrase(text, plural=True), to, at)

    def another(self, request: Request) -> Said:
        to, category = self.somewhere(), self.thing()
        self.put(category, to.names[0], told=True)
        self.hide(category, to.names)
        self.moves += 1
        self.goal.append(on(category, to.names[0], 2))
        return self.ask("move", x=Phrase(self.say("another", **self.nouns(category))), to=to)

    def every(self, request: Request) -> Said:
        """All of a category, or all of them in one place."""
        to, category, count = self.destination(request), self.thing(), self.choice((1, 2, 2, 2, 3, 3))
        if request.sourced:
            at, count = self.somewhere(to.names), max(count, 2)
            for _ in range(count):
                self.put(category, at.names[0], told=True)
            self.loose |= {category: (*to.names, *at.names)} if self.chance(0.6) else {}
            self.moves += count
            self.goal += [on_any(category, to.names, count), {"not": on(category, at.names[0])}]
            return self._send_many(request, Phrase(self.say("every_there", **self.nouns(category)), True), to, at)
        for _ in range(count):
            self.hide(category, to.names)
        if len(to.names) == 1 and (count == 1 or self.chance(0.25)):
            self.put(category, to.names[0])
        self.moves, self.search_steps = self.moves + count, _WHOLE_SEARCH
        self.goal.append(on_any(category, to.names, "all"))
        each = self.chance(0.35)
        x = Phrase(self.say("each" if each else "every", **self.nouns(category)), plural=not each)
        x.it = "them"
        return self.send(request, x, to, "gather" if self.chance(0.15) else "move")

    def every_of_kind(self, request: Request) -> Said:
        """All the fruit, or all the fruit in one place, perhaps but for one."""
        to, group, count = self.destination(request), self.group(), self.choice((2, 2, 3))
        x, at = self.all_members(group), None
        if request.sourced or self.chance(0.35):
            at = self.somewhere(to.names)
            members = self.members_at(group, at.names[0], count, to.names)
        else:
            members, self.search_steps = self.shuffled(group["members"])[:count], _WHOLE_SEARCH
            for category in members:
                self.hide(category, to.names)
        if request.corrected or self.chance(0.15):
            self.keep(self.objects[-1:])
            x, at = self.with_source(x, at), None
            x.text = self.say("except", x=x, y=self.mention(members.pop(), the=1.0))
        self.moves += len(members)
        self.goal += [on_any(each, to.names, 1 if each in dict(self.told) else "all") for each in members]
        return self._send_many(request, x, to, at)

    def any_of_kind(self, request: Request) -> Said:
        to, group = self.destination(request), self.group()
        first, *others = self.shuffled(group["members"])[: self.choice((1, 2, 3, 3, 4))]
        if others and (request.corrected or self.chance(0.15)):
            self.hide(first, to.names)
            self.keep(self.objects[-1:])
            x = Phrase(self.say("one_except", x=self.any_member(group, simple=True), y=self.mention(first, the=1.0)))
        else:
            only = not others and self.chance(0.5)
            x, others = (
                Phrase(f"the {self.choice(group['nouns'])}") if only else self.any_member(group),
                [first, *others],
            )
        self.one_of(others, to)
        return self.send(request, x, to)

    def either(self, request: Request) -> Said:
        to, categories = self.destination(request), [self.thing(), self.thing()]
        self.one_of(categories, to)
        x, y = (self.mention(category, the=0.4) for category in categories)
        return self.send(request, Phrase(self.say("either", x=x, y=y)), to)

    def remove(self, request: Request) -> Said:
        category, at, count = self.thing(), self.somewhere(), 2 if self.chance(0.12) else 1
        for _ in range(count):
            self.put(category, at.names[0], told=True)
        self.moves += count
        self.goal.append({"not": on(category, at.names[0])})
        if count == 1:
            x = self.mention(category, request.described, the=1.0)
        else:
            x = Phrase(self.say("every_there", **self.nouns(category)), plural=True)
        if not request.corrected:
            return self.ask("remove", x=x, at=at)
        to = self.named(self.place(("black_table", "black_table", "brown_table", *SPOKEN), at.names))
        self.goal.append({"not": on(category, to.names[0])})
        return self.ask("remove_not_to", x=x, at=at, to=to)

    def clear(self, request: Request) -> Said:
        """Everything in one place, perhaps but for one object."""
        at = self.somewhere(reserve=True)
        self.sealed.add(at.names[0])
        things = [self.thing() for _ in range(self.choice((1, 2, 2, 3, 3, 4)))]
        for category in things:
            self.put(category, at.names[0], told=True)
        if self.chance(0.35):
            self.moves += len(things)
            self.goal += [{"not": on(category, at.names[0])} for category in things]
            return self.ask("clear", at=at)
        to, x = self.destination(request), Phrase(self.say("everything"))
        x.be, x.s, x.es = ("are", "", "") if x.text.endswith("s") else (x.be, x.s, x.es)
        spared = len(things) > 1 and (request.corrected or self.chance(0.25))
        if spared:
            self.keep([(things[-1], at.names[0])])
            x.text = self.say("except", x=self.with_source(x, at), y=self.mention(things.pop(), the=1.0))
        self.moves += len(things)
        self.goal += [on_any(category, to.names) for category in things]
        if not spared and self.chance(0.4):
            return self.send(request, x, to, "clear_to", at=at)
        return self._send_many(request, x, to, None if spared else at)

    def swap(self, request: Request) -> Said:
        at = self.somewhere()
        to, first, second = self.somewhere(at.names), self.thing(), self.thing()
        told = request.sourced or self.chance(0.6) or any(end.names[0] not in SURFACES for end in (at, to))
        for category, start, end in ((first, at, to), (second, to, at)):
            self.put(category, start.names[0], told)
            self.goal.append(on(category, end.names[0]))
            if not told:
                self.look_for(category, start.names[0], SURFACES)
                self.clues.append(Clue("at", start.names, marker=category))
        self.moves += 2
        x, y = self.mention(first, request.described, the=1.0), self.mention(second, the=1.0)
        return self.ask("swap" if told else "swap_unseen", x=x, y=y, at=at, to=to)

    def fetch(self, request: Request, table: str = "fetch", to: Place | None = None) -> Said:
        category, at, but = self.thing(), None, to.names if to else ()
        if request.sourced:
            at = self.source(category, but)
        else:
            self.hide(category, but)
        self.moves += 1
        self.goal.append({"near" if table == "find" else "holding": category})
        return self.ask(table, x=self.with_source(self.mention(category, request.described), at), to=to)

    def carry(self, request: Request) -> Said:
        to = self.somewhere()
        self.goal.append({"robot_at": to.names[0]})
        return self.fetch(request, "carry", to)

    def find(self, request: Request) -> Said:
        return self.fetch(replace(request, sourced=False), "find")

    def go(self, _: Request) -> Said:
        to = self.destination(Request("go")) if self.chance(0.85) else self.named(self.place(DOORS))
        self.goal.append(any_of([{"robot_at": name} for name in to.names]))
        return self.ask("go", to=to)

    def door(self, _: Request, is_met: bool = False) -> Said:
        door, opening = self.place((*DOORS, "fridge", "fridge"), reserve=True), self.chance(0.5)
        self.doors[door] = opening == is_met
        self.goal.append(door_is(door, opening))
        return self.ask("open" if opening else "close", to=self._door(door))

    def met(self, request: Request) -> Said:
        """A request that is already met."""
        if self.chance(0.5):
            return self.door(request, is_met=True)
        to, category = self.somewhere(), self.thing()
        self.put(category, to.names[0])
        self.search_steps = max(self.search_steps, steps_to_search(to.names[0]))
        self.goal.append(on(category, to.names[0]))
        return self.send(Request("move"), self.mention(category, the=1.0), to)

    def several_doors(self, _: Request) -> Said:
        """Several doors at once."""
        words = self.choice((*entries("phrases")["doors"], "two", "two", "two"))
        doors = {"top_drawers": CONTAINERS[1:], "all": DOORS, "two": self.shuffled(DOORS)[:2]}.get(words, _DRAWERS)
        opening = words == "any_drawer" or (words in ("drawers", "top_drawers", "two") and self.chance(0.5))
        self.use(doors, reserve=True)
        counts = {"open_drawer": 1, "open_drawers": 2, "all": self.choice((1, 2, 3)), "drawers": self.choice((2, 3, 4))}
        wrong = self.shuffled(doors)[: counts.get(words, len(doors))]
        self.doors |= {door: (door in wrong) != opening for door in doors}
        facts = [door_is(door, opening) for door in doors]
        self.goal += [any_of(facts)] if words == "any_drawer" else facts
        if words == "two":
            to = " and ".join(self._door(door).text for door in doors)
        else:
            to = self.say(entries("phrases")["doors"][words])
        return self.ask("open_several" if opening else "close_several", to=to)

    def leave(self, request: Request) -> Said:
        """Something that must stay as it is."""
        if self.chance(0.12):
            door = self.place(DOORS, reserve=True)
            self.doors[door] = True
            self.goal.append(door_is(door, True))
            return self.ask("keep_open", to=self._door(door))
        x, at = self.bystander(described=request.described)
        if self.chance(0.12):
            return self.ask("keep_two", x=x, y=self.bystander()[0])
        return self.ask("keep", x=x, at=at)

    def _door(self, door: str) -> Place:
        if door == "fridge" and self.chance(0.25):
            return Place(f"the {NAME.format(self.choice(('fridge', 'refrigerator')))} door", (door,))
        return self.named(door)

    def _one_among_others(self, request: Request, to: Place) -> Phrase:
        own = Request("move", request.sourced and self.chance(0.6), request.described and self.chance(0.6))
        return self.with_source(*self.carried(own, to))

    def _send_many(self, request: Request, x: Phrase, to: Place, at: Place | None) -> Said:
        if at is not None and self.chance(0.5):
            return self.send(request, x, to, "move_many_from", at=at)
        return self.send(request, self.with_source(x, at), to)
