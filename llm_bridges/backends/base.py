"""What every back end shares: chats in, replies out, and nothing asked twice."""

import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rollhouse.errors import InputError, RollhouseError, unknown_name
from rollhouse.llm_bridges.backends.cache import ReplyCache, default_cache_path
from rollhouse.llm_bridges.backends.settings import answer_texts, stop_texts, whole_number
from rollhouse.runs.progress import Progress

ROLES = ("system", "user", "assistant")
CacheChoice = bool | str | os.PathLike[str] | None


class BackendError(RollhouseError, RuntimeError):
    """A server gave no usable answer, however often it was asked. The CLI exits with 1."""


@dataclass(frozen=True, eq=False)
class Message:
    role: str
    text: str
    images: Sequence[NDArray[np.uint8]] = ()  # [height, width, 3] each

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise unknown_name("role", self.role, ROLES)
        if not isinstance(self.text, str):
            raise InputError(f"a message's text must be a str, not a {type(self.text).__name__}")
        for image in self.images:
            if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)):
                raise InputError("a message's images must be a list of uint8 arrays of shape [height, width, 3]")


@dataclass(frozen=True)
class Reply:
    text: str
    cut: bool = False  # it ran into `max_tokens`
    cached: bool = False  # it came from the disk cache


Chat = Sequence[Message]
Deliver = Callable[[int, Reply], None]
LogProbs = tuple[float, ...]
DeliverScores = Callable[[int, LogProbs | None], None]


class Backend(ABC):
    """`cache` is a file for the replies, True for the user's default one, or False for none."""

    takes_images = False
    show_progress = False  # on standard error

    def __init__(self, model: str, cache: CacheChoice) -> None:
        if not isinstance(cache, bool | str | os.PathLike | None):
            raise InputError(f"cache must be a file's path, true or false, not {cache!r}")
        self.model = model
        self._cache = ReplyCache(default_cache_path() if cache is True else cache) if cache else None

    def complete(
        self, chats: Sequence[Chat | str], *, max_tokens: int = 256, stop: str | Sequence[str] = ()
    ) -> list[Reply]:
        """A reply to each chat, up to the first of the `stop` texts. A str is a chat of one message."""
        max_tokens, stop = whole_number("max_tokens", max_tokens, 1), stop_texts(stop)

        def generate(missing: list[Chat], deliver: Deliver) -> None:
            def deliver_stopped(index: int, reply: Reply) -> None:
                ends = [reply.text.index(text) for text in stop if text in reply.text]
                deliver(index, Reply(reply.text[: min(ends)]) if ends else reply)

            self._generate(missing, max_tokens, stop, deliver_stopped)

        return self._ask_once(chats, [self._identity(), max_tokens, stop], generate)

    def log_probs(self, chats: Sequence[Chat | str], answers: Sequence[str]) -> list[LogProbs | None]:
        """For each chat, the log-probability that the reply begins as each of `answers` does, by its first token.

        None stands for a server's reply in which no answer is among the likeliest tokens.
        """
        wanted = answer_texts(answers)

        def score(missing: list[Chat], deliver: Deliver) -> None:
            self._score(missing, wanted, lambda index, found: deliver(index, Reply(json.dumps(found) if found else "")))

        replies = self._ask_once(chats, [self._identity(), "log-probabilities", wanted], score)
        return [tuple(json.loads(reply.text)) if reply.text else None for reply in replies]

    def _ask_once(
        self, chats: Sequence[Chat | str], settings: Any, ask: Callable[[list[Chat], Deliver], None]
    ) -> list[Reply]:
        """`ask` gets the distinct chats that the cache lacks."""
        if isinstance(chats, str):
            raise InputError("a back end takes a list of chats; put a single one in a list")
        checked = [self._checked(chat) for chat in chats]
        keys = [_key(settings, chat) for chat in checked]
        stored = self._cache.read(keys) if self._cache else {}
        replies = {key: Reply(text, cut, cached=True) for key, (text, cut) in stored.items()}
        missing = {key: chat for key, chat in zip(keys, checked, strict=True) if key not in replies}
        missing_keys = list(missing)

        def deliver(index: int, reply: Reply) -> None:
            replies[missing_keys[index]] = reply
            if self._cache and reply.text.strip():  # an empty reply may be a passing fault
                self._cache.write(missing_keys[index], reply.text, reply.cut)
            progress.update(len(replies))

        if missing:
            with Progress("replies", len(stored) + len(missing), len(stored), self.show_progress) as progress:
                ask(list(missing.values()), deliver)
        return [replies[key] for key in keys]

    @abstractmethod
    def _identity(self) -> Any:
        """All that a reply depends on beside the request, as JSON values."""

    @abstractmethod
    def _generate(self, chats: list[Chat], max_tokens: int, stop: tuple[str, ...], deliver: Deliver) -> None:
        """Hand each chat's index and reply to `deliver` as soon as it is there, from any thread."""

    def _score(self, chats: list[Chat], answers: tuple[str, ...], deliver: DeliverScores) -> None:
        """As `_generate`, for `log_probs`."""
        raise InputError(f"{type(self).__name__} gives no log-probabilities")

    def close(self) -> None:  # noqa: B027
        """Release connections. Safe to call twice."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, chat: Chat | str) -> Chat:
        if isinstance(chat, str):
            return [Message("user", chat)]
        messages: list[Any] = list(chat) if isinstance(chat, list | tuple) else []
        if not messages or not all(isinstance(message, Message) for message in messages):
            raise InputError("a chat must be a str, or a list of one or more Messages")
        if not self.takes_images and any(len(message.images) for message in messages):
            raise InputError(f"{self.model} is run locally, on text alone; to show it images, serve it and give a url")
        return messages


def without_thoughts(reply: str) -> str:
    """Without what is in `<think>` tags. A chat template may have opened them, and a cut may leave them open."""
    return re.sub(r"^.*</think>|<think>.*", "", reply, flags=re.DOTALL)


def _key(settings: Any, chat: Chat) -> str:
    def fingerprint(image: NDArray[np.uint8]) -> Any:
        return image.shape, hashlib.sha256(image.tobytes()).hexdigest()

    messages = [(message.role, message.text, [fingerprint(image) for image in message.images]) for message in chat]
    return hashlib.sha256(json.dumps([settings, messages], sort_keys=True).encode()).hexdigest()
