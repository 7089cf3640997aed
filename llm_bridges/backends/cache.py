"""The reply cache, in SQLite. Each write is a transaction, so a crash or another process can't corrupt it."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rollhouse.atomic_files import cache_folder
from rollhouse.errors import InputError

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"RHrc")  # tells our files from other databases
LOCK_SECONDS = 120
_TOKENS = ":tokens"  # after a reply's key, for the row with its token counts


def default_cache_path() -> Path:
    """`rollhouse/replies.sqlite` in the user's cache folder."""
    return cache_folder() / "replies.sqlite"


class ReplyCache:
    """Maps the hash of a request to its reply's text, and whether that was cut. Requests themselves are not stored."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._lock = threading.Lock()  # SQLite's own waiting polls, which is slow among many threads
        with self._open() as database:
            if not _is_blank(database):
                self._require_ours(database)
                return
            database.execute("BEGIN IMMEDIATE")
            if _is_blank(database):  # another process may have come first
                database.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, text TEXT NOT NULL, cut INT NOT NULL)")
                database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            database.execute("COMMIT")
            self._require_ours(database)

    def read(self, keys: Iterable[str]) -> dict[str, tuple[str, bool]]:
        with self._open() as database:
            query = "SELECT key, text, cut FROM replies WHERE key = ?"
            return {key: (text, bool(cut)) for wanted in keys for key, text, cut in database.execute(query, [wanted])}

    def by_age(self, keys: Iterable[str]) -> dict[int, str]:
        """The stored ones among `keys`, each under a number that is lower if it was written earlier."""
        with self._open() as database:
            query = "SELECT rowid, key FROM replies WHERE key = ?"
            return {age: key for wanted in keys for age, key in database.execute(query, [wanted])}

    def read_token_counts(self, keys: Iterable[str]) -> dict[str, list[Any]]:
        """Those that were written with these replies."""
        found = self.read(key + _TOKENS for key in keys)
        return {key.removesuffix(_TOKENS): json.loads(text) for key, (text, _) in found.items()}

    def write(self, key: str, text: str, cut: bool, *token_counts: int | None) -> None:
        values = [key, text, cut, *([key + _TOKENS, json.dumps(token_counts), False] if any(token_counts) else [])]
        with self._open() as database:
            rows = ", ".join(["(?, ?, ?)"] * (len(values) // 3))
            database.execute(f"INSERT OR REPLACE INTO replies VALUES {rows}", values)

    def _require_ours(self, database: sqlite3.Connection) -> None:
        if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise InputError(f"{self.path} is a database, but not a cache of replies; name another file")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT_VERSION:
            raise InputError(
                f"the cache {self.path} has format {version}, and this rollhouse reads format {FORMAT_VERSION}; "
                "upgrade rollhouse, or name another file"
            )

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, closing(sqlite3.connect(self.path, LOCK_SECONDS, isolation_level=None)) as database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"cannot use {self.path} as the cache of replies: {error}. Name another file, or set cache to false"
            ) from None


def _is_blank(database: sqlite3.Connection) -> bool:
    return database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] == 0
