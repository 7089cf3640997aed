"""JSON files that say their kind and version, and writing any result without overwriting another."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rollhouse.atomic_files import replace_atomically
from rollhouse.errors import InputError
from rollhouse.records import as_number, json_records, read_json, squash

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]


def read_bytes(path: PathLike) -> bytes:
    """A file's bytes, or an `InputError` with the cause."""
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def parse(data: bytes | str, place: str) -> Any:
    """A JSON value. `place` names its source in the error."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON: {error}") from None


def read_object(path: PathLike, kind: str) -> dict[str, Any]:
    """The content of a file that `write_object` wrote, after checking its kind and version."""
    return _without_header(read_json(os.fspath(path), kind), kind, os.fspath(path))


def read_lines(path: PathLike, kind: str) -> tuple[dict[str, Any], list[tuple[str, dict[str, Any]]]]:
    """What the first line says of the file, if it is a header; and each other object, with its place for errors."""
    rows = []
    for number, text in json_records(os.fspath(path), f"file of {kind}"):
        place = f"{os.fspath(path)}, line {number}"
        if not text.startswith("{"):
            raise InputError(f"{place} must be a JSON object; the file holds a list of them, and nothing else")
        rows.append((place, parse(text, place)))
        _require_version(rows[-1][1], place)
    about = _without_header(rows.pop(0)[1], kind, os.fspath(path)) if rows and "kind" in rows[0][1] else {}
    if not rows:
        raise InputError(f"{os.fspath(path)} holds no {kind}")
    return about, rows


def text_field(row: Any, name: str, place: str) -> str:
    """The string under `name` in a JSON object. `place` names the object in the error."""
    if not isinstance(row, dict) or not isinstance(row.get(name), str):
        raise InputError(f"{place} needs text under {name!r}")
    return row[name].encode(errors="replace").decode()  # JSON can hold lone surrogates, and tokenizers can't


def write_object(path: PathLike, kind: str, content: Mapping[str, Any]) -> None:
    """Write a new JSON file, with a header of its kind and version."""
    write_new(path, (json.dumps(_header(kind) | dict(content), indent=1) + "\n").encode())


def write_lines(path: PathLike, kind: str, about: Mapping[str, Any], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a new JSON Lines file: a header with `about`, and then the `rows`."""
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in [_header(kind) | dict(about), *rows]]
    write_new(path, "".join(lines).encode(errors="replace"))


def require_new(path: PathLike) -> Path:
    """Raise `InputError` unless `path` is new and writable. Call it before long work whose result goes there."""
    if os.path.lexists(os.path.expanduser(path)):
        raise InputError(f"{os.fspath(path)} exists already; choose another name")
    return require_writable(path)


def require_writable(path: PathLike) -> Path:
    """Raise `InputError` unless `path` is within a writable folder."""
    target = Path(path).expanduser()
    folder = next(parent for parent in target.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {os.fspath(path)}: {folder} is not a folder that can be written to")
    return target


def write_new(path: PathLike, data: bytes) -> None:
    """Write a file that must not exist yet."""
    require_new(path)
    overwrite(path, data)


def overwrite(path: PathLike, data: bytes) -> None:
    """Write a file atomically, creating its folder if needed."""
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_atomically(target, data)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def _header(kind: str) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "kind": kind}


def _without_header(stored: Any, kind: str, name: str) -> dict[str, Any]:
    if not isinstance(stored, dict) or squash(str(stored.get("kind"))) != squash(kind):
        found = f", but of {stored['kind']!r}" if isinstance(stored, dict) and "kind" in stored else ""
        raise InputError(f"{name} is not a file of the kind {kind!r}{found}")
    _require_version(stored, name)
    return {key: value for key, value in stored.items() if key not in _header(kind)}


def _require_version(stored: Mapping[str, Any], name: str) -> None:
    if (version := as_number(stored.get("version", 1))) != FORMAT_VERSION:
        raise InputError(f"{name} has format version {version!r}, and this rollhouse reads version {FORMAT_VERSION}")
