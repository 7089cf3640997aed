"""A model behind an OpenAI-compatible `/chat/completions`."""

import base64
import json
import math
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

from rollhouse.data.pictures import png_bytes
from rollhouse.errors import InputError, whole_number
from rollhouse.imports import require
from rollhouse.llm_bridges.backends.address import BASE_URL_VARIABLE, endpoint, is_openai, key_variable, read_key
from rollhouse.llm_bridges.backends.base import (
    LOG_PROBS,
    THINKING_TOKENS,
    Ask,
    Backend,
    CacheChoice,
    Chat,
    Deliver,
    DeliverScores,
    Message,
    NoLogProbsError,
    Reply,
)
from rollhouse.llm_bridges.backends.completion import Completion, as_completion, error_message, read_completion
from rollhouse.llm_bridges.backends.served_weights import ServedWeights
from rollhouse.llm_bridges.backends.settings import AUTO, DEFAULT_KEY_VARIABLE, MIN_SECRET_LENGTH
from rollhouse.llm_bridges.backends.thoughts import has_thoughts
from rollhouse.llm_bridges.backends.top_tokens import TOP_TOKENS, answer_log_probs

# Batching alone changes a server's log-probabilities a little, so long greedy replies eventually diverge.
LOG_PROB_TOLERANCE, COMPARED_CHARACTERS = 0.15, 200
_REFUSING_STATUSES = (400, 403, 422, 451)


class ServerBackend(Backend):
    """A model on an OpenAI-compatible server. `url` is the API's base, such as `http://localhost:8000/v1`."""

    takes_images = True
    _sees_prompt = False

    def __init__(
        self,
        model: str,
        url: str,
        *,
        api_key_env: str | None = AUTO,
        timeout: float = 120.0,
        retries: int = 5,
        concurrency: int = 8,
        body: Mapping[str, Any] | None = None,
        thinking_tokens: int = THINKING_TOKENS,
        cache: CacheChoice = True,
        revision: str | None = None,
    ) -> None:
        require("openai", "llm")
        from rollhouse.llm_bridges.backends.connection import Connection

        url = endpoint(url)
        self._key_variable = key_variable(api_key_env, url)
        self._key = read_key(self._key_variable)
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if not isinstance(body, Mapping | None):
            raise InputError(f"body must be an object of further request fields, not {body!r}")
        if not isinstance(revision, str | None):
            raise InputError(f"revision must be a text that names the server's weights, not {revision!r}")
        self._body, self._concurrency = dict(body or {}), whole_number("concurrency", concurrency, 1)
        self._refused_fields: frozenset[str] = frozenset()
        super().__init__(model, cache, thinking_tokens)
        self._named = ["server", url, model, self._body, *([revision] if revision else [])]
        self._weights = None
        if self._cache and not revision:
            self._weights = ServedWeights(self._cache, self._named, model, is_openai(url))
        self._server = Connection(url, self._key, timeout, whole_number("retries", retries, 0), concurrency)

    def close(self) -> None:
        self._server.close()

    def _identity(self) -> Any:
        return [*self._named, self._weights.generation] if self._weights and self._weights.generation else self._named

    def _is_outdated(self, used: Mapping[str, tuple[Chat, str]], request: list[Any], ask: Ask) -> bool:
        agree = _same_log_probs if request[0] == LOG_PROBS else _same_start

        def recheck(keys: list[str]) -> bool:
            fresh: dict[int, Reply] = {}
            ask([used[key][0] for key in keys], fresh.__setitem__)
            return all(agree(used[keys[index]][1], reply.text) for index, reply in fresh.items())

        if not (self._weights and self._weights.have_changed(used, recheck)):
            return False
        warnings.warn(
            f"{self.model} no longer gives the cached replies, so they are asked anew. If its weights are the same and "
            'it only samples, name them to rely on the cache: {"revision": "1"}',
            stacklevel=2,
        )
        return True

    def _generate(self, chats: list[Chat], max_tokens: int, stop: tuple[str, ...], deliver: Deliver) -> None:
        def receive(index: int, completion: Completion) -> None:
            reply, is_secret = completion.reply, len(self._key) >= MIN_SECRET_LENGTH
            deliver(index, replace(reply, text=reply.text.replace(self._key, "[API key]")) if is_secret else reply)

        self._ask_each(chats, {"max_tokens": max_tokens, "stop": list(stop) or None}, receive)

    def _score(self, chats: list[Chat], answers: tuple[str, ...], deliver: DeliverScores) -> None:
        def receive(index: int, completion: Completion) -> None:
            if has_thoughts(completion.reply.text):
                raise NoLogProbsError(f"{self.model} thinks before it answers")
            try:
                found = answer_log_probs(completion.log_probs["content"][0]["top_logprobs"], answers)
            except (LookupError, TypeError, ValueError, AttributeError):
                if completion.reply.text:
                    raise NoLogProbsError(f"{self._server.name} gives no log-probabilities") from None
                found = None
            deliver(index, found)

        self._ask_each(chats, {"max_tokens": 1, "logprobs": True, "top_logprobs": TOP_TOKENS}, receive)

    def _ask_each(self, chats: list[Chat], fields: dict[str, Any], receive: Callable[[int, Completion], None]) -> None:
        abandoned, failures = threading.Event(), []

        def work(index: int) -> None:
            try:
                if not abandoned.is_set():
                    messages = [_encode(message) for message in chats[index]]
                    request = {"model": self.model, "messages": messages, "temperature": 0, **fields}
                    receive(index, self._ask(request, self._refused_fields))
            except Exception as error:
                failures.append(error)
                abandoned.set()

        # After a failure, requests in flight still reach the cache. After Ctrl-C, this pool's threads are not awaited.
        with ThreadPool(min(self._concurrency, len(chats))) as pool:
            try:
                pool.map(work, range(len(chats)), chunksize=1)
            finally:
                abandoned.set()
        if failures:
            raise failures[0]

    def _ask(self, request: dict[str, Any], without: frozenset[str]) -> Completion:
        """Send a request. A default field that the model rejects is dropped from then on."""
        fields = {name: value for name, value in request.items() if name not in without}
        if "max_tokens" in without:  # older servers know only one name, and newer models the other
            fields["max_completion_tokens"] = request["max_tokens"]
        fields = {name: value for name, value in (fields | self._body).items() if value is not None}
        status, text = self._server.post(fields)
        if status < 300:
            completion, self._refused_fields = read_completion(text), self._refused_fields | without
            if self._weights:
                self._weights.note(completion)
            return completion
        message, named = error_message(text), []
        if status in _REFUSING_STATUSES:
            if outcome := as_completion(message):
                return outcome
            named = [name for name in fields if re.search(rf"\b{re.escape(name)}\b", message, re.IGNORECASE)]
            dispensable = {"temperature", "stop", *(["max_tokens"] if "max_completion_tokens" in message else [])}
            if ours := (dispensable & set(named)) - self._body.keys():
                return self._ask(request, without | ours)
        problem = f"{self._server.name} refused the request with HTTP {status}: {self._server.quoted(message)}"
        if status in _REFUSING_STATUSES and "logprobs" in request and re.search("log.?prob", message, re.IGNORECASE):
            raise NoLogProbsError(problem)
        raise InputError(problem + self._advice(status, named))

    def _advice(self, status: int, named: list[str]) -> str:
        """`named` are the request's fields that the error speaks of."""
        if own := [name for name in named if name in self._body]:
            return f". Leave it out with {json.dumps({'body': dict.fromkeys(own)})}"
        if status in (401, 403):
            if self._key_variable:
                is_default = self._key_variable == DEFAULT_KEY_VARIABLE
                variable = DEFAULT_KEY_VARIABLE if is_default else "api_key_env's variable"
                return f". Check the API key in {variable}" if self._key else f". No API key was sent: set {variable}"
            return (
                ". No API key was sent: name its environment variable in api_key_env. Unless named, "
                f"{DEFAULT_KEY_VARIABLE} goes only to OpenAI and to {BASE_URL_VARIABLE}"
            )
        if status in (404, 405):
            return f". Check the model's name, {self.model!r}, and the url, which mostly ends in /v1"
        if status < 400:
            return ". Redirects are not followed: give the final url"
        return f". The model thinks first; lower thinking_tokens from {self._thinking_tokens}" if self._thinks else ""


def _same_start(cached: str, fresh: str) -> bool:
    return cached[:COMPARED_CHARACTERS].strip() == fresh[:COMPARED_CHARACTERS].strip()


def _same_log_probs(cached: str, fresh: str) -> bool:
    pairs = zip(json.loads(cached), json.loads(fresh or "[]"), strict=False)
    return bool(fresh) and all(math.isclose(*pair, rel_tol=0.05, abs_tol=LOG_PROB_TOLERANCE) for pair in pairs)


def _encode(message: Message) -> dict[str, Any]:
    if not len(message.images):
        return {"role": message.role, "content": message.text}
    parts: list[dict[str, Any]] = []
    for image in message.images:
        address = "data:image/png;base64," + base64.b64encode(png_bytes(image)).decode()
        parts.append({"type": "image_url", "image_url": {"url": address}})
    return {"role": message.role, "content": [*parts, {"type": "text", "text": message.text}]}
