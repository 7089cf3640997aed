"""A model behind an OpenAI-compatible `/chat/completions`."""

import base64
import json
import math
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import urlsplit

from rollhouse.data.pictures import png_bytes
from rollhouse.errors import InputError
from rollhouse.imports import require
from rollhouse.llm_bridges.backends.base import (
    Backend,
    BackendError,
    CacheChoice,
    Chat,
    Deliver,
    DeliverScores,
    LogProbs,
    Message,
    Reply,
)
from rollhouse.llm_bridges.backends.settings import DEFAULT_KEY_VARIABLE, SHORTEST_SECRET, whole_number
from rollhouse.llm_bridges.backends.top_tokens import TOP_TOKENS, answer_log_probs

FIRST_WAIT, LONGEST_WAIT, LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0
MOST_BYTES = 16 * 2**20
_PASSING_STATUSES = (408, 409, 429)
_jitter = random.Random()
Answer = TypeVar("Answer")
# Reads a response: its answer, and whether that is empty.
Parse = Callable[[str], tuple[Answer, bool]]


class _PassingFault(Exception):
    """A failure that another try may not meet. `wait` is the pause that the server asked for, in seconds."""

    def __init__(self, problem: str, wait: float | None = None) -> None:
        super().__init__(problem)
        self.wait = wait


class _Abandoned(Exception):
    """Another request has failed for good, so this one is given up."""


class ServerBackend(Backend):
    """`url` is the API's base, such as `http://localhost:8000/v1`. docs/language-models.md describes the options."""

    takes_images = True

    def __init__(
        self,
        model: str,
        url: str,
        *,
        api_key_env: str | None = DEFAULT_KEY_VARIABLE,
        timeout: float = 120.0,
        retries: int = 5,
        concurrency: int = 8,
        body: Mapping[str, Any] | None = None,
        cache: CacheChoice = True,
    ) -> None:
        self._http = require("httpx2", "llm")
        self._url = _endpoint(url)
        self._name = f"the server at {self._url.partition('?')[0]}"
        self._key, self._key_variable = _read_key(api_key_env), api_key_env
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if not isinstance(body, Mapping | None):
            raise InputError(f"body must be an object of further request fields, not {body!r}")
        self._timeout, self._body, self._limit_field = timeout, dict(body or {}), "max_tokens"
        self._retries = whole_number("retries", retries, 0)
        self._concurrency = whole_number("concurrency", concurrency, 1)
        super().__init__(model, cache)
        # Redirects are not followed, so the key goes to the address that the user named and to no other.
        self._client = self._http.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=timeout,
            limits=self._http.Limits(max_connections=None, max_keepalive_connections=concurrency),
            follow_redirects=False,
        )

    def close(self) -> None:
        self._client.close()

    def _identity(self) -> Any:
        return ["server", self._url, self.model, self._body]

    def _generate(self, chats: list[Chat], max_tokens: int, stop: tuple[str, ...], deliver: Deliver) -> None:
        self._ask_each(chats, {"stop": list(stop)} if stop else {}, max_tokens, self._parse_text, deliver)

    def _score(self, chats: list[Chat], answers: tuple[str, ...], deliver: DeliverScores) -> None:
        def parse(text: str) -> tuple[LogProbs | None, bool]:
            reply, _ = self._parse_text(text)
            try:
                tokens = json.loads(text)["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
                return answer_log_probs(tokens, answers), False
            except (LookupError, TypeError, ValueError, AttributeError):
                if not reply.text and not reply.cut:
                    return None, True
            raise InputError(f'{self._name} gives no log-probabilities; a judge reads text with {{"log_probs": false}}')

        self._ask_each(chats, {"logprobs": True, "top_logprobs": TOP_TOKENS}, 1, parse, deliver)

    def _ask_each(
        self,
        chats: list[Chat],
        fields: dict[str, Any],
        max_tokens: int,
        parse: Parse[Answer],
        deliver: Callable[[int, Answer], None],
    ) -> None:
        abandoned, failures = threading.Event(), []

        def work(index: int) -> None:
            try:
                if not abandoned.is_set():
                    messages = [_encode(message) for message in chats[index]]
                    request = {"model": self.model, "messages": messages, "temperature": 0, **fields}
                    deliver(index, self._ask(request, max_tokens, parse, abandoned))
            except _Abandoned:
                pass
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

    def _ask(
        self, request: dict[str, Any], max_tokens: int, parse: Parse[Answer], abandoned: threading.Event
    ) -> Answer:
        was_empty = False
        for attempt in range(self._retries + 1):
            wait = min(FIRST_WAIT * 2 ** min(attempt, 16), LONGEST_WAIT) * _jitter.uniform(0.75, 1)
            try:
                answer, is_empty = parse(self._try(request, max_tokens))
            except _PassingFault as fault:
                problem, wait = str(fault), wait if fault.wait is None else fault.wait
            else:
                # An empty reply may be the model's real answer, so it gets one more try and no error.
                if not is_empty or was_empty or attempt == self._retries:
                    return answer
                was_empty = True
            if wait > LONGEST_ASKED_WAIT:
                raise BackendError(f"{self._name} asks for a pause of {wait:.0f} s: {problem}")
            if attempt < self._retries and abandoned.wait(wait):
                raise _Abandoned
        raise BackendError(f"{self._name} gave no answer in {self._retries + 1} attempt(s); the last: {problem}")

    def _try(self, request: dict[str, Any], max_tokens: int) -> str:
        limit_field = self._limit_field
        fields = request | {limit_field: max_tokens} | self._body
        status, headers, text = self._post({name: value for name, value in fields.items() if value is not None})
        if status == 200:
            return text
        if status == 400 and limit_field == "max_tokens" and "max_completion_tokens" in text:
            self._limit_field = "max_completion_tokens"  # older servers know only one name, and newer models the other
            return self._try(request, max_tokens)
        problem = f"HTTP {status}: {self._quoted(_error_message(text))}"
        if status in _PASSING_STATUSES or status >= 500:
            raise _PassingFault(problem, _asked_wait(headers))
        raise InputError(f"{self._name} refused the request with {problem}{self._advice(status)}")

    def _post(self, fields: dict[str, Any]) -> tuple[int, Mapping[str, str], str]:
        deadline, content = time.monotonic() + self._timeout, bytearray()
        try:
            with self._client.stream("POST", self._url, json=fields) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if time.monotonic() > deadline:  # the client's own limit starts again with each chunk
                        raise self._http.ReadTimeout("")
                    if len(content) > MOST_BYTES:
                        raise _PassingFault(f"a reply of over {MOST_BYTES:,} bytes")
        except self._http.TimeoutException:
            raise _PassingFault(f"timed out after {self._timeout:g} s") from None
        except self._http.HTTPError as error:
            raise _PassingFault(f"{type(error).__name__}: {self._quoted(str(error))}") from None
        return response.status_code, response.headers, content.decode(errors="replace")

    def _parse_text(self, text: str) -> tuple[Reply, bool]:
        try:
            choice = json.loads(text)["choices"][0]
            content = choice["message"].get("content") or ""
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content)
            content = content.encode(errors="replace").decode()  # JSON can hold lone surrogates, and files can't
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _PassingFault(f"a reply that is not a chat completion: {self._quoted(text)}") from None
        if len(self._key) >= SHORTEST_SECRET:
            content = content.replace(self._key, "[API key]")
        cut = choice.get("finish_reason") == "length"
        return Reply(content, cut), not content.strip() and not cut

    def _quoted(self, text: str) -> str:
        """A server's words for an error message: without the key, which some repeat, and without escape codes."""
        for spelling in {self._key, json.dumps(self._key)[1:-1], self._key.replace("/", "\\/")} - {""}:
            text = text.replace(spelling, "[API key]")
        return repr(text[:300])

    def _advice(self, status: int) -> str:
        if status in (401, 403):
            variable = "an environment variable" if self._key_variable is None else "the variable of api_key_env"
            variable = DEFAULT_KEY_VARIABLE if self._key_variable == DEFAULT_KEY_VARIABLE else variable
            return f". Check the API key in {variable}" if self._key else f". No API key was sent: set {variable}"
        if status in (404, 405):
            return f". Check the model's name, {self.model!r}, and the url, which mostly ends in /v1"
        return ". Redirects are not followed: give the final url" if status < 400 else ""


def _endpoint(url: Any) -> str:
    # These errors don't repeat the url, which may hold a secret.
    try:
        parts = urlsplit(url if isinstance(url, str) and url.isprintable() and " " not in url else "")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("url must be a server's address, such as http://localhost:8000/v1")
    if "@" in parts.netloc:
        raise InputError(f"url must hold no user name or password; put the API key in {DEFAULT_KEY_VARIABLE}")
    path = parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    return parts._replace(path=path, fragment="").geturl()


def _read_key(variable: Any) -> str:
    if variable is None:
        return ""
    if not isinstance(variable, str) or (variable != DEFAULT_KEY_VARIABLE and not os.environ.get(variable)):
        # Not repeated, as it may be the key itself.
        raise InputError("api_key_env must be the name of an environment variable that is set, or null for no key")
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the API key in {variable} holds a line break or a character outside ASCII")
    return key


def _encode(message: Message) -> dict[str, Any]:
    if not len(message.images):
        return {"role": message.role, "content": message.text}
    parts: list[dict[str, Any]] = []
    for image in message.images:
        address = "data:image/png;base64," + base64.b64encode(png_bytes(image)).decode()
        parts.append({"type": "image_url", "image_url": {"url": address}})
    return {"role": message.role, "content": [*parts, {"type": "text", "text": message.text}]}


def _error_message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return text


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds of `retry-after-ms`, or of `Retry-After` as a number or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            if (seconds := float(headers[name]) * unit) >= 0:
                return seconds
        except (KeyError, ValueError):
            continue
    try:
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    except (KeyError, ValueError, OverflowError):
        return None
