"""Generated task sets, kept on disk so that only their first use waits."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from rollhouse.atomic_files import cache_folder, replace_atomically
from rollhouse.engine.jit import source_stamp
from rollhouse.engine.tensors import Tensors

_KEPT = 3  # files of one name, since several installations may share the folder


def cached_tensors(name: str, generate: Callable[[], Tensors], data: list[Path]) -> Tensors:
    """What `generate` returns, memory-mapped. A change to its code, or to the `data` that it reads, makes a new file.

    Processes that ask at once wait for one of them. Where nothing can be written, each generates its own.
    """
    digest = hashlib.sha256(source_stamp(generate.__module__).encode() + b"".join(map(Path.read_bytes, data)))
    folder = cache_folder() / "tasks"
    path = folder / f"{name}-{digest.hexdigest()[:16]}.safetensors"
    with ExitStack() as held:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / f"{name}.lock"))
        with suppress(OSError, SafetensorError):
            return load_file(path)
        tensors = generate()
        with suppress(OSError):
            replace_atomically(path, save(tensors))
            for old in sorted(folder.glob(f"{name}-*.safetensors"), key=os.path.getmtime)[:-_KEPT]:
                old.unlink()
        return tensors
