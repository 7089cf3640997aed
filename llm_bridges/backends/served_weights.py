"""Cache invalidation for a server. No API says when a model's weights change, so a few cached replies are rechecked."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

from rollhouse.llm_bridges.backends.cache import ReplyCache
from rollhouse.llm_bridges.backends.completion import Completion

SPOT_CHECKS = 8
TRUSTED_SECONDS = 600  # after which the checks begin anew
_DATED = re.compile(r"\d{4}-?\d\d-?\d\d$")


class ServedWeights:
    """Tracks the `generation` of the weights behind a model's name. Each has its own keys in the cache."""

    def __init__(self, cache: ReplyCache, identity: Any, model: str, is_openai: bool) -> None:
        self._cache, self._model, self._is_openai = cache, model, is_openai
        self._key = hashlib.sha256(json.dumps(["weights", identity], sort_keys=True).encode()).hexdigest()
        self._checked: set[int] = set()
        self._checked_since = time.monotonic()
        self._stamp: list[str] | None = None  # what the server last said of its model
        self._known_stamp: list[str] | None = None  # what it said when this generation began
        self.generation = 0
        for text, _ in self._cache.read([self._key]).values():
            self.generation, self._known_stamp = json.loads(text)

    def note(self, completion: Completion) -> None:
        """Call with each of the server's answers."""
        if completion.model or completion.fingerprint:
            # A host's dated snapshot never changes, though its fingerprint does, with the machine that answers.
            is_snapshot = _DATED.search(completion.model) and (self._is_openai or completion.model != self._model)
            self._stamp = [completion.model] if is_snapshot else [completion.model, completion.fingerprint]
            if self._known_stamp is None:
                self._save(self.generation)

    def have_changed(self, used: Iterable[str], recheck: Callable[[list[str]], bool]) -> bool:
        """`used` are the keys of the cached replies that are wanted, and `recheck` asks some of them again.

        The oldest are asked, since whatever was cached after them came from the same weights if they did.
        """
        if time.monotonic() > self._checked_since + TRUSTED_SECONDS:
            self._checked, self._checked_since = set(), time.monotonic()
        keys = self._cache.by_age(used)
        unchecked = [age for age in sorted(self._checked | keys.keys())[:SPOT_CHECKS] if age not in self._checked]
        if not unchecked:
            return False
        agree = recheck([keys[age] for age in unchecked])
        is_snapshot = self._stamp is not None and len(self._stamp) == 1
        if self._stamp in (None, self._known_stamp) and (agree or is_snapshot):
            self._checked.update(unchecked)
            return False
        self._checked = set()
        self._save(self.generation + 1)
        return True

    def _save(self, generation: int) -> None:
        self.generation, self._known_stamp = generation, self._stamp
        self._cache.write(self._key, json.dumps([generation, self._stamp]), False)
