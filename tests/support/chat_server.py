"""An OpenAI-compatible server on 127.0.0.1, which answers as a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock


@dataclass
class Response:
    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)
    fault: str = ""  # "hang", "drip", "drop" or "short"


def completion(content, finish_reason="stop", **about):
    return Response(body={"choices": [{"message": {"content": content}, "finish_reason": finish_reason}], **about})


def top(**tokens):
    """A reply of one token, with the log-probabilities of `tokens`. An underscore stands for a space."""
    listed = [{"token": token.replace("_", " "), "logprob": value} for token, value in tokens.items()]
    response = completion(listed[0]["token"], "length")
    response.body["choices"][0]["logprobs"] = {"content": [{"top_logprobs": listed}]}
    return response


def failure(status, message="no", **headers):
    return Response(status, {"error": {"message": message}}, {k.replace("_", "-"): v for k, v in headers.items()})


def last_text(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def in_turn(*responses):
    """Gives these one after another, and then the last for ever."""
    waiting = list(responses)
    return lambda request: waiting.pop(0) if len(waiting) > 1 else waiting[0]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.envelopes.append((self.path, self.headers.get("Authorization")))
        self.server.headers = self.headers
        response = self.server.answer(request)
        with suppress(ConnectionError):
            self._send(completion(response) if isinstance(response, str) else response)

    def _send(self, response):
        if response.fault == "hang":
            self.server.closing.wait()
        if response.fault in ("hang", "drop"):
            return
        body = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_response(response.status)
        for name, value in {**response.headers, "Content-Length": len(body) + 10**6 * bool(response.fault)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        while response.fault == "drip" and not self.server.closing.wait(0.02):
            self.wfile.write(b" ")

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(answer):
    """`answer` maps a request to a `Response` or to a reply's text. The server has `url`, `requests`, `envelopes`."""
    with _Server(("127.0.0.1", 0), _Handler) as server, mock.patch("openai._base_client.INITIAL_RETRY_DELAY", 0.001):
        server.answer, server.requests, server.envelopes, server.closing = answer, [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
