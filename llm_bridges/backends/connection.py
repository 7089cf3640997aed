"""Requests through the official `openai` client, which does the retrying. Needs the `llm` extra."""

import json
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import httpx2
import openai

from rollhouse.llm_bridges.backends.base import BackendError
from rollhouse.llm_bridges.backends.completion import error_message, read_completion

MAX_BYTES = 16 * 2**20
_TRANSIENT_STATUSES = (408, 409, 429)
# The client adds others from the environment, such as the organisation, whichever server it talks to.
_SENT_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent")


class Connection:
    """An HTTP client for one endpoint. Redirects are not followed, so the key goes there and nowhere else."""

    def __init__(self, url: str, key: str, timeout: float, retries: int, concurrency: int) -> None:
        self.name = f"the server at {url.partition('?')[0]}"
        self._url, self._key, self._timeout = url, key, timeout
        transport = httpx2.Client(
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=concurrency),
            follow_redirects=False,
            event_hooks={"request": [self._sign], "response": [self._receive]},
        )
        # Given no key, the client would take OPENAI_API_KEY.
        self._client = openai.OpenAI(
            api_key="none", base_url=url, timeout=timeout, max_retries=retries, http_client=transport
        )

    def close(self) -> None:
        self._client.close()

    def post(self, fields: Mapping[str, Any]) -> tuple[int, str]:
        """The status and the body of a chat completion, or of a refusal that no retry would change."""
        try:
            response = self._client.post(self._url, body=dict(fields), cast_to=httpx2.Response)
        except openai.APIStatusError as error:
            response = error.response
        except openai.APITimeoutError:
            raise BackendError(f"{self.name} gave no answer: timed out after {self._timeout:g} s") from None
        except openai.APIConnectionError as error:
            cause = f"{type(error.__cause__).__name__}: {self.quoted(str(error.__cause__))}"
            raise BackendError(f"{self.name} gave no answer: {cause}") from None
        if (status := response.status_code) in _TRANSIENT_STATUSES or status >= 500:
            wait = response.headers.get("retry-after")
            problem = f"HTTP {status}: {self.quoted(error_message(response.text))}"
            raise BackendError(f"{self.name} gave no answer: {problem}" + f", Retry-After {wait!r}" * bool(wait))
        return status, response.text

    def quoted(self, text: str) -> str:
        """A server's words for an error message: without the key, which some repeat, and without escape codes."""
        return repr(self._without_key(text)[:300])

    def _without_key(self, text: str) -> str:
        for spelling in {self._key, json.dumps(self._key)[1:-1], self._key.replace("/", "\\/")} - {""}:
            text = text.replace(spelling, "[API key]")
        return text

    def _sign(self, request: httpx2.Request) -> None:
        for name in set(request.headers) - set(_SENT_HEADERS):
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _receive(self, response: httpx2.Response) -> None:
        """Turn a body that is too slow, too long or malformed into a transport error, which the client retries."""
        deadline, content = time.monotonic() + self._timeout, bytearray()
        assert isinstance(response.stream, httpx2.SyncByteStream)
        with closing(response.stream) as stream:
            for chunk in stream:
                content += chunk
                if time.monotonic() > deadline:  # the client's own limit starts again with each chunk
                    raise httpx2.ReadTimeout("")
                if len(content) > MAX_BYTES:
                    raise httpx2.DecodingError(f"a reply of over {MAX_BYTES:,} bytes")
        response.stream = httpx2.ByteStream(bytes(content))
        response.read()
        try:
            if response.is_success:
                read_completion(response.text)
        except ValueError:
            raise httpx2.DecodingError(f"not a chat completion: {self._without_key(response.text)[:300]}") from None
