"""Language models behind one interface, `Backend.complete`: a local transformers model, or a server."""

from typing import Any

from rollhouse.errors import InputError
from rollhouse.llm_bridges.backends.base import Backend, BackendError, Message, NoLogProbsError, Reply
from rollhouse.llm_bridges.backends.local import LocalBackend
from rollhouse.llm_bridges.backends.server import ServerBackend
from rollhouse.llm_bridges.backends.settings import require_known

__all__ = [
    "Backend",
    "BackendError",
    "LocalBackend",
    "Message",
    "NoLogProbsError",
    "Reply",
    "ServerBackend",
    "open_backend",
]


def open_backend(model: str, url: str | None = None, **options: Any) -> Backend:
    """Open the model `model` on the server at `url`; or, without a `url`, the local one of that name or folder."""
    if not isinstance(model, str) or not model:
        raise InputError(f"a model's name or folder is needed, and {model!r} is neither")
    if url is None:
        require_known(options, "a local model (a server needs a url)", LocalBackend)
        return LocalBackend(model, **options)
    require_known(options, "a server", ServerBackend)
    return ServerBackend(model, url, **options)
