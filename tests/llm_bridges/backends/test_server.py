import base64
import io
import json
import logging
import socket
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest
from chat_server import Response, completion, failure, in_turn, last_text, serving
from PIL import Image

from rollhouse.errors import InputError
from rollhouse.llm_bridges.backends import BackendError, Message, Reply, open_backend
from rollhouse.llm_bridges.backends.address import endpoint, key_variable

KEY = "sk-made/up-0123456789"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def ask(url, chats=("hello",), request=None, **options):
    with open_backend("m", url, **{"cache": False, **options}) as backend:
        return backend.complete(chats, **request or {})


def test_requests_run_side_by_side_up_to_the_limit_and_replies_keep_their_order():
    together, threads = threading.Barrier(3), threading.BoundedSemaphore(3)

    def answer(request):
        if not threads.acquire(blocking=False):
            return failure(400, "too many at once")
        together.wait(30)
        threads.release()
        return last_text(request).upper()

    with serving(answer) as mock:
        assert [reply.text for reply in ask(mock.url, list("abcdefa"), concurrency=3)] == list("ABCDEFA")
    assert len(mock.requests) == 6


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
def test_the_request_is_a_greedy_chat_completion_with_lossless_images(ending):
    image = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    chat = [Message("system", "Be brief."), Message("user", "Was ist das?", [image])]
    with serving(lambda _: "noise. Or not") as mock:
        assert ask(mock.url + ending, [chat], {"max_tokens": 9, "stop": "."}) == [Reply("noise")]
    request = mock.requests[0]
    system, user = request.pop("messages")
    assert request == {"model": "m", "temperature": 0, "max_tokens": 9, "stop": ["."]}
    assert set(mock.envelopes) == {("/v1/chat/completions", None)}
    assert system == {"role": "system", "content": "Be brief."}
    png = base64.b64decode(user["content"][0]["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert (np.asarray(Image.open(io.BytesIO(png))) == image).all()


FAULTS = {
    "408": (failure(408), "HTTP 408"),
    "429": (failure(429, "slow down"), "HTTP 429: 'slow down'"),
    "503": (Response(503, "<html>\x1b[2J"), r"HTTP 503: '<html>\\x1b"),
    "not JSON": (Response(body='{"choices": [{"mess'), "not a chat completion"),
    "no choice": (Response(body={"choices": []}), "not a chat completion"),
    "a number": (completion(7), "not a chat completion"),
    "aborted": (completion("half", "abort"), "not a chat completion"),
    "dropped": (Response(fault="drop"), "RemoteProtocolError"),
    "short": (Response(body="{", fault="short"), "RemoteProtocolError"),
}


@pytest.mark.parametrize(("fault", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_retried_and_named_if_it_stays(fault, cause):
    with serving(in_turn(fault, fault, "fine", fault)) as mock:
        assert ask(mock.url, retries=2) == [Reply("fine")]
        with pytest.raises(BackendError, match=cause):
            ask(mock.url, retries=1)
    assert len(mock.requests) == 5


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_a_reply_that_never_ends_times_out(fault):
    with serving(lambda _: Response(fault=fault)) as mock, pytest.raises(BackendError, match="timed out"):
        ask(mock.url, timeout=0.2, retries=1)


def test_a_port_that_takes_no_connection_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match=r"127\.0\.0\.1.*ConnectError"):
            ask(f"http://127.0.0.1:{unheard.getsockname()[1]}/v1", retries=0)


def test_the_pause_that_a_server_asks_for_is_kept():
    arrivals, answers = [], in_turn(failure(429, Retry_After="0.3"), "fine")
    with serving(lambda request: arrivals.append(time.monotonic()) or answers(request)) as mock:
        ask(mock.url)
    assert arrivals[1] - arrivals[0] >= 0.3


def test_too_long_a_pause_ends_the_call_at_once():
    with serving(lambda _: failure(429, Retry_After="3600")) as mock, pytest.raises(BackendError, match="3600"):
        ask(mock.url)
    assert len(mock.requests) == 1


@pytest.mark.parametrize(("status", "advice"), [(400, "no"), (401, "OPENAI_API_KEY"), (404, "/v1"), (307, "Redirects")])
def test_a_refusal_is_the_users_to_fix_and_stops_the_other_requests(status, advice):
    with serving(lambda _: failure(status, Location="/moved")) as mock, pytest.raises(InputError, match=advice):
        ask(mock.url, list("abcdef"), concurrency=1)
    assert len(mock.requests) == 1


def test_cut_replies_are_cached_and_empty_ones_are_not(tmp_path):
    options = {"cache": tmp_path / "cache", "revision": "1", "concurrency": 1}
    with serving(in_turn(completion("half a", "length"), completion(None), "late")) as mock:
        assert ask(mock.url, ["a", "b"], **options) == [Reply("half a", cut=True), Reply("")]
        assert ask(mock.url, ["a", "b"], **options) == [Reply("half a", cut=True, cached=True), Reply("late")]


def test_content_in_parts_and_broken_unicode_are_read(tmp_path):
    with serving(lambda _: completion([{"type": "text", "text": "a"}, {"type": "text", "text": "\ud83d"}])) as mock:
        assert ask(mock.url, cache=tmp_path / "cache") == [Reply("a?")]


def fussy(request):
    for name in request.keys() & {"max_tokens", "temperature", "stop", "top_p"}:
        return failure(400, f"Unsupported parameter: '{name}'." + " Use 'max_completion_tokens'." * ("max" in name))
    return "fine. And more"


def test_fields_of_ours_that_a_model_refuses_are_left_out_from_then_on():
    with serving(fussy) as mock:
        replies = ask(mock.url, ["a", "b"], {"stop": "."}, concurrency=1, body={"reasoning_effort": "low"})
    assert (replies, len(mock.requests)) == ([Reply("fine")] * 2, 6)
    assert mock.requests[-1].keys() == {"model", "messages", "max_completion_tokens", "reasoning_effort"}


@pytest.mark.parametrize("field", ["temperature", "top_p"])
def test_the_advice_on_a_refused_field_of_the_users_works(field):
    with serving(fussy) as mock:
        with pytest.raises(InputError, match="Leave it out with") as raised:
            ask(mock.url, body={field: 0.5})
        assert ask(mock.url, **json.loads(str(raised.value).partition("Leave it out with")[2]))[0].text


@pytest.mark.parametrize(
    ("base_url", "options", "is_sent"),
    [
        ("", {}, False),
        ("{url}/", {}, True),
        ("{url}/another-owner", {}, False),
        ("", {"api_key_env": "OPENAI_API_KEY"}, True),
        ("{url}", {"api_key_env": None}, False),
    ],
)
def test_openais_key_goes_only_to_its_base_url_unless_it_is_named(base_url, options, is_sent, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Key: {KEY}")
    with serving(lambda _: "fine") as mock:
        monkeypatch.setenv("OPENAI_BASE_URL", base_url.format(url=mock.url))
        ask(mock.url, **options)
    assert [value for value in mock.headers.values() if KEY in value] == [f"Bearer {KEY}"] * is_sent


def test_openai_is_known_by_its_whole_host_and_by_https():
    own = ["https://api.openai.com/v1", "https://EU.api.openai.com:443/v1/"]
    others = ["http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://myapi.openai.com:8443"]
    assert [key_variable("auto", endpoint(url)) for url in own + others] == ["OPENAI_API_KEY"] * 2 + [None] * 3


def test_a_redirect_takes_neither_the_key_nor_the_prompt_elsewhere(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(lambda _: "fine") as other, serving(lambda _: failure(307, Location=other.url)) as mock:
        monkeypatch.setenv("OPENAI_BASE_URL", mock.url)
        with pytest.raises(InputError, match="Redirects"):
            ask(mock.url)
    assert other.requests == []


@pytest.mark.parametrize("status", [401, 500, 200])
def test_the_key_goes_to_the_server_and_nowhere_else(status, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    caplog.set_level(logging.DEBUG)
    options = {"api_key_env": "MY_KEY", "cache": tmp_path / "cache", "retries": 0}
    with serving(in_turn(f"your key is {KEY}", failure(status, "x" * 285 + KEY))) as mock:
        (reply,) = ask(mock.url, ["a"], **options)
        with pytest.raises((InputError, BackendError)) as raised:
            ask(mock.url, ["b"], **options)
    assert {authorization for _, authorization in mock.envelopes} == {f"Bearer {KEY}"}
    files = [path.read_bytes().decode(errors="replace") for path in tmp_path.iterdir()]
    assert KEY[:7] not in "".join([reply.text, caplog.text, *traceback.format_exception(raised.value), *files])


@pytest.mark.parametrize(
    ("url", "options", "problem"),
    [
        ("{address}/v1", {}, "url must be"),
        ("", {}, "url must be"),
        (f"http://me:{KEY[:7]}@{{address}}/v1", {}, "no user name"),
        ("http://{address}/v1", {"api_key_env": KEY}, "name of an environment variable"),
        ("http://{address}/v1", {"api_key_env": "BROKEN_KEY"}, "line break"),
        ("http://{address}/v1", {"api_key": KEY}, "did you mean 'api_key_env'"),
        ("http://{address}/v1", {"timeout": 0}, "timeout must be"),
        ("http://{address}/v1", {"retries": "2"}, "retries must be"),
        ("http://{address}/v1", {"concurrency": 0}, "concurrency must be"),
    ],
)
def test_bad_settings_are_refused_without_showing_a_secret(url, options, problem, monkeypatch):
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\n{KEY}")
    with serving(lambda _: "fine") as mock, pytest.raises(InputError, match=problem) as raised:
        ask(url.format(address=f"127.0.0.1:{mock.server_port}"), **options)
    assert KEY[:7] not in str(raised.value)
    assert mock.requests == []


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
def test_a_real_server_answers_as_the_local_model_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", SMOL, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    chats, log = ["What is the capital of France?", "Write a long story about a robot."], tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            local = open_backend(SMOL, device="cpu", cache=False).complete(chats, max_tokens=12)
            while not is_listening(port):
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            with open_backend(SMOL, f"http://127.0.0.1:{port}/v1", api_key_env=None, cache=False) as backend:
                served = backend.complete(chats, max_tokens=12)
        finally:
            process.kill()
    assert served == local
    assert "Paris" in served[0].text
    assert [reply.cut for reply in served] == [False, True]
