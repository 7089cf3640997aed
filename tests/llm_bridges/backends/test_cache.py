import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from chat_server import completion, failure, in_turn, last_text, serving, top

from rollhouse.errors import InputError
from rollhouse.llm_bridges.backends import BackendError, Message, cache, open_backend
from rollhouse.llm_bridges.backends.cache import ReplyCache

# Runs the module by its path, which spares each process the import of torch.
WRITER = """
import itertools, runpy, sys
replies = runpy.run_path(sys.argv[1])["ReplyCache"](sys.argv[2])
for number in itertools.count():
    replies.write(f"{sys.argv[3]}{number}", str(number) * 5000, False)
    print(number, flush=True)
    if number == 10:
        input()
"""


def test_a_failed_call_resumes_and_nothing_is_asked_twice_of_named_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with serving(lambda request: failure(500) if last_text(request) == "c" else last_text(request)) as mock:
        with (
            open_backend("m", mock.url, retries=0, concurrency=1, revision="1") as backend,
            pytest.raises(BackendError),
        ):
            backend.complete(list("abcd"))
        mock.answer, mock.requests = last_text, []
        with open_backend("m", mock.url, revision="1") as backend:
            replies = backend.complete(list("abcd"))
    assert [(reply.text, reply.cached) for reply in replies] == [("a", True), ("b", True), ("c", False), ("d", False)]
    assert sorted(map(last_text, mock.requests)) == ["c", "d"]
    assert (tmp_path / "rollhouse" / "replies.sqlite").is_file()


def test_whatever_can_change_a_reply_makes_a_new_request(tmp_path):
    def is_cached(url, model="m", role="user", shade=0, options=None, **request):
        chat = [Message(role, "look", [np.full((2, 2, 3), shade, np.uint8)])]
        with open_backend(model, url, cache=tmp_path / "cache", **options or {}) as backend:
            return backend.complete([chat], **request)[0].cached

    changes = [{"model": "n"}, {"role": "system"}, {"shade": 1}, {"max_tokens": 5}, {"stop": "."}]
    with serving(last_text) as mock:
        assert not is_cached(mock.url)
        assert not is_cached(mock.url + "/other")
        assert not any(is_cached(mock.url, **change) for change in [*changes, {"options": {"body": {"seed": 1}}}])
        assert is_cached(mock.url, options={"timeout": 30, "concurrency": 2})


def ask_with_cache(url, cache, chats, scored=False):
    with open_backend("m", url, cache=cache) as backend:
        return backend.log_probs(chats, ["Yes", "No"]) if scored else backend.complete(chats)


CHATS = [f"chat {number}" for number in range(20)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (completion("old"), completion("new")),
        (completion("same", system_fingerprint="a"), completion("same", system_fingerprint="b")),
        (completion("same", model="m-2025-01-01"), completion("same", model="m-2026-01-01")),
        (top(Yes=-0.5, No=-1.0), top(Yes=-0.3, No=-1.4)),
    ],
)
def test_a_servers_new_weights_are_asked_anew_and_then_cached(tmp_path, before, after):
    def ask(chats):
        mock.requests.clear()
        return ask_with_cache(mock.url, tmp_path / "cache", chats, "logprobs" in str(before)), len(mock.requests)

    with serving(lambda _: before) as mock:
        assert [ask(CHATS)[1], ask(CHATS)[1]] == [20, 8]
        mock.answer = lambda _: after
        others = [f"another {chat}" for chat in CHATS]
        ask(others)  # these would pass a check, and must not vouch for the older ones
        with pytest.warns(match="no longer gives the cached replies"):
            found, requests = ask(others + CHATS)
        assert (len(set(found)), requests, ask(CHATS)[1]) == (1, 48, 8)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (top(Yes=-0.5, No=-1.0), top(Yes=-0.55, No=-0.95)),
        (completion("one", model="m-2025-01-01"), completion("two", model="m-2025-01-01", system_fingerprint="b")),
    ],
)
def test_noise_and_a_snapshots_sampling_keep_the_cache(tmp_path, before, after):
    with serving(in_turn(*[before] * 20, after)) as mock:
        for _ in range(2):
            ask_with_cache(mock.url, tmp_path / "cache", CHATS, "logprobs" in str(before))
    assert len(mock.requests) == 28


def test_processes_share_a_new_cache_and_a_kill_loses_no_reply(tmp_path):
    path, pipes = tmp_path / "cache", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = {n: subprocess.Popen([sys.executable, "-c", WRITER, cache.__file__, path, n], **pipes) for n in "abc"}
    expected = {}
    try:
        for name, writer in writers.items():
            written = [writer.stdout.readline() for _ in range(11)]
            print(file=writer.stdin, flush=True)
            written += [writer.stdout.readline() for _ in range(5)]
            writer.kill()
            expected |= {f"{name}{int(line)}": (line.strip() * 5000, False) for line in [*written, *writer.stdout]}
    finally:
        for writer in writers.values():
            writer.kill()
            writer.communicate()
    assert len(expected) >= 48
    assert ReplyCache(path).read(expected) == expected


@pytest.mark.parametrize(
    ("change", "problem"), [("PRAGMA user_version = 2", "has format 2"), ("PRAGMA application_id = 0", "not a cache")]
)
def test_another_format_or_database_is_refused_and_left_alone(tmp_path, change, problem):
    path = ReplyCache(tmp_path / "cache").path
    with closing(sqlite3.connect(path)) as database:
        database.execute(change)
    before = path.read_bytes()
    with pytest.raises(InputError, match=problem):
        ReplyCache(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["notes.txt", "notes.txt/cache", "."])
def test_a_path_that_cannot_be_a_cache_is_named(tmp_path, name):
    (tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(InputError, match=r"cannot use .* as the cache"):
        ReplyCache(tmp_path / name)
    assert (tmp_path / "notes.txt").read_text() == "my notes"
