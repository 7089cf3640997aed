"""Atomic, durable writes: a crash or a full disk leaves the old state or the new, never a mixture."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollhouse.errors import TrainingError

PARTIAL = ".partial"


def cache_folder() -> Path:
    """Our folder in the user's cache, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rollhouse"


def write_durably(path: Path, data: bytes) -> None:
    """Write and fsync a file."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    """Fsync a directory, so that a rename in it survives a power cut."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_atomically(path: Path, data: bytes) -> None:
    """Write a temporary file, and rename it to `path`."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        write_durably(partial, data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_directory(path.parent)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `TrainingError` that says that the run can be resumed."""
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"cannot write {path}: {error.strerror or error}. Earlier checkpoints are whole; resume once that is fixed"
        ) from None
