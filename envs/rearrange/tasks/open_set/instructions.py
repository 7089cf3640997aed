"""From an outline to a whole task: conditions, sentences, small talk and typing."""

import re
from functools import cache

from rollhouse.envs.rearrange.tasks.families import on
from rollhouse.envs.rearrange.tasks.open_set.grammar import FOLDER, entries
from rollhouse.envs.rearrange.tasks.open_set.operators import LAST, Outline, Request
from rollhouse.envs.rearrange.tasks.open_set.references import UNSPOKEN
from rollhouse.envs.rearrange.tasks.open_set.requests import Requests, Said
from rollhouse.envs.rearrange.tasks.open_set.words import Phrase, Place
from rollhouse.envs.rearrange.tasks.staging import CONTAINERS, any_of, door_is
from rollhouse.envs.rearrange.tasks.task import Goal
from rollhouse.envs.rearrange.world import CATEGORIES, DOORS

_STRAY_MARKS = re.compile(r"[.,;](?:(?<=[?!].)|(?<=,)(?=[,.;:?!)]|$))")
_SENTENCE_START = re.compile(r"(?:^|(?<!\.)[.?!] )\x01?[a-z]")
_ARTICLES = re.compile(r"\b(?:the|an?|my|our) (?!one|right one|left one|couple|trio|second)")
_WORD = re.compile(r"[A-Za-z]{3,}")
_KEYS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")


class Writer(Requests):
    """Writes one task."""

    def write(self, outline: Outline) -> str:
        """The instruction, with its names still marked."""
        first, *others = outline.requests
        usual = self.mood = "terse" if outline.style == "terse" else ""
        optional = outline.frame == "conditional" and any(request.kind not in ("leave", "met") for request in others)
        if outline.frame:
            self.mood = "command"
            parts = [Said(self._framed(first, outline.frame, optional), "statement")]
            self.mood = usual
        else:
            parts = [self._said(first)]
        ranks = [self._rank(request) for request in outline.requests]
        for request, rank in zip(others, ranks[1:], strict=True):
            said = self._said(request)
            if outline.frame == "conditional" and rank > ranks[0]:  # or it might be read as part of the last branch
                said = said._replace(text=f"{self.say('anyway')} {said.text}", mood="statement")
            parts.append(said)
        parts = [part for _, part in sorted(zip(ranks, parts, strict=True))]

        if outline.style == "listed" and len(parts) > 1:
            mark, gap = self.choice(("{}) ", "{}. ", "- ", "({}) ", "* ")), self.choice((" ", "; ", ", "))
            return self.say("heading") + gap.join(mark.format(n) + part.text for n, part in enumerate(parts, 1))
        if outline.style == "terse":
            return self.choice((", ", "; ", ". ")).join(part.text for part in parts)
        sentences = self._sentences(parts, 0.6 if outline.style == "chatty" else 0.3)
        return ". ".join(self._chatty(sentences) if outline.style == "chatty" else sentences)

    def typed(self, text: str, terse: bool) -> str:
        """`text` as someone would type it, carefully or not."""
        text, roll = _STRAY_MARKS.sub("", text), self.random()
        if terse and self.chance(0.75):
            text = _ARTICLES.sub("", text)
        if roll < (0.3 if terse else 0.66):
            text = _SENTENCE_START.sub(lambda start: start[0].upper(), text)
            text += "" if text[-1] in "?!" else self.choice((".", ".", ".", ".", ".", ".", "", "", "!"))
        else:
            text = text.upper() if roll > 0.985 else text.lower()
            text = text.replace("'", "") if self.chance(0.4) else text
        text = text.replace("\x01", "").replace("\x02", "")
        for _ in range(self.choice((1, 1, 2, 3)) if self.chance(0.14) else 0):
            word = self.choice(list(_WORD.finditer(text)))
            text = text[: word.start()] + self._mistyped(word[0]) + text[word.end() :]
        return text

    def _said(self, request: Request) -> Said:
        said: Said = getattr(self, request.kind)(request)
        return said

    def _rank(self, request: Request) -> float:
        """Where a request comes among the others."""
        return 2.0 if request.kind in LAST else self.random() + 0.3 * (request.kind == "leave")

    def _framed(self, request: Request, frame: str, optional: bool) -> str:
        """A request and its alternative. They are worded alike, so only the frame says which one counts."""
        request.landmark = request.located = request.corrected = request.shut = False
        if frame == "cancelled":
            return self.say("cancelled", a=self._not_done(request), b=self._said(request).text)
        holds = self.chance(0.5)
        c, d = self._condition(holds)
        if optional and self.chance(0.6):
            return self.say("if_only", c=c, d=d, a=self._said(request).text if holds else self._not_done(request))
        if request.kind == "move" and self.chance(0.55):
            done, other = self._two_ways(request)
        else:
            done, other = self._said(request).text, self._not_done(request)
        return self.say("if_else", c=c, d=d, a=done if holds else other, b=other if holds else done)

    def _two_ways(self, request: Request) -> tuple[str, str]:
        """Two objects for one place, or two places for one object."""
        to = self.destination(request)
        x = self.with_source(*self.carried(Request("move", described=request.described), to))
        start = self.objects[-1][1]
        if self.chance(0.5):
            y, other = x, self.somewhere([*to.names, start])
        else:
            self.bystander(to.names)
            y, other = self.mention(self.objects[-1][0], request.described, the=0.6), to
        return self.send(request, x, to).text, self.send(request, y, other).text

    def _not_done(self, request: Request) -> str:
        """Word a request, and have what it is about stay as it is."""
        goal, objects, doors, moves = len(self.goal), len(self.objects), set(self.doors), self.moves
        checks = len(self.checks)
        text = self._said(request).text
        del self.goal[goal:], self.checks[checks:]
        self.moves = moves
        self.keep(self.objects[objects:])
        self.goal += [door_is(door, is_open) for door, is_open in self.doors.items() if door not in doors]
        return text

    def _condition(self, holds: bool) -> tuple[str, str]:
        """A condition that `holds` or not, and its opposite."""
        true, topic = self.chance(0.5), self.choice(("open",) * 5 + ("there",) * 5 + ("several", "empty"))
        slots: dict[str, object]
        if topic == "open":
            door = self.place((*DOORS, "fridge", "fridge", "fridge"), reserve=True)
            self.doors[door], slots, fact = true, {"at": self._door(door)}, door_is(door, True)
            self.goal.append(door_is(door, true))  # a search may open it, and must then close it
        elif topic == "empty":
            at = self.named(self.place(("chair", "sink", "sofa", *CONTAINERS), reserve=True))
            self.sealed.update(at.names)
            for _ in range(0 if true else self.choice((1, 2, 3))):
                self.put(self.thing(), at.names[0])
            slots, fact = {"at": at}, {"not": any_of([on(category, at.names[0]) for category in CATEGORIES])}
        else:
            at = self.somewhere(reserve=True)
            slots, fact = self._presence(at, true, topic == "several")
        self.checks.append(fact if true else {"not": fact})
        yes, no = self.say(f"is_{topic}", **slots), self.say(f"not_{topic}", **slots)
        return (yes, no) if true == holds else (no, yes)

    def _presence(self, at: Place, true: bool, several: bool) -> tuple[dict[str, object], Goal]:
        name = at.names[0]
        if not several and self.chance(0.2):
            group = self.group()
            self.members_at(group, name, int(true))
            del self.told[len(self.told) - true :]
            fact = any_of([on(category, name) for category in group["members"]])
            return {"x": self.any_member(group, simple=True), "at": at}, fact
        category = self.thing()
        for _ in range(several + true):
            self.put(category, name)
        if not true or self.chance(0.3):
            self.loose[category] = at.names
        nouns = self.nouns(category)
        return {"x": Phrase("", one=nouns["n"]), "at": at, **nouns}, on(category, name, 1 + several)

    def _sentences(self, parts: list[Said], softening: float) -> list[str]:
        merged = parts[:1]
        for part in parts[1:]:
            if part.mood == merged[-1].mood == "command" and self.chance(0.55):
                merged[-1] = Said(f"{merged[-1].text}{self.say('then')} {part.text}", "command")
            else:
                merged.append(part)
        sentences: list[str] = []
        for text, mood in merged:
            lead = self.say("also") if sentences and mood == "command" else ""
            sentences.append(
                lead + (self.say("softened", a=text) if mood == "command" and self.chance(softening) else text)
            )
        return sentences

    def _chatty(self, sentences: list[str]) -> list[str]:
        asides = [self.say("chatter")] if self.chance(0.5) else []
        if self.chance(0.45):
            category, at = self.thing(), self.named(self.place(UNSPOKEN))
            self.put(category, at.names[0])
            asides.append(self.say("remark", y=self.mention(category, the=1.0), at=at))
        for aside in asides:
            sentences.insert(0 if self.chance(0.6) else len(sentences), aside)
        if self.chance(0.45):
            sentences[0] = self.say("greeting") + sentences[0]
        return [*sentences, self.say("closing")] if self.chance(0.45) else sentences

    def _mistyped(self, word: str) -> str:
        """A slip that doesn't spell another word of the grammar."""
        slips = entries("phrases")["slips"]
        if word in slips and (len(word) < 4 or self.chance(0.5)):
            return str(self.choice(slips[word]))
        if len(word) < 4:
            return word
        index = self.choice(range(1, len(word) - 1))
        before, letter, after = word[:index], word[index], word[index + 1 :]
        row = next(row for row in _KEYS if letter.lower() in row)
        near = row[abs(row.index(letter.lower()) - 1)]
        slip = before + self.choice((after, letter * 2 + after, after[0] + letter + after[1:], near + after))
        return word if slip.lower() in _vocabulary() else slip


@cache
def _vocabulary() -> frozenset[str]:
    return frozenset(word for path in FOLDER.glob("*.toml") for word in _WORD.findall(path.read_text("utf-8").lower()))
