"""The `--trust` check: stored settings may import code or contact a server only if the user has allowed it.

Training records a hash of each reference, with its arguments, in the user's state folder, which marks it as their own.
That is outside the run, so nothing written into a run can make it pass.
"""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from rollhouse.credentials import redacted
from rollhouse.errors import InputError, UntrustedError
from rollhouse.runs.references import Reference, folder_of, is_already_loaded, leaves, local_models, references

FOLDERS_VARIABLE = "ROLLHOUSE_TRUST"
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_trusting = ContextVar("trusting", default=False)
_unsaved_records: set[Path] = set()  # those that could not be written to the state folder


@contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """If `trust`, trust everything that the block reads, such as the runs that a run names."""
    if not isinstance(trust, bool):
        raise InputError(f"trust must be True or False, not {trust!r}")
    token = _trusting.set(trust or _trusting.get())
    try:
        yield
    finally:
        _trusting.reset(token)


def obeys_trust(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function with the keyword-only parameter `trust`: it runs inside `trusting`."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with trusting(keywords.get("trust", False)):  # type: ignore[arg-type]
            return function(*arguments, **keywords)

    return call


def require_trust(settings: Mapping[str, Any], file: str | os.PathLike[str], unused: Collection[str] = ()) -> None:
    """Refuse the `settings` that were read from `file`, unless all that they name is ours, the user's own or trusted.

    `unused` names the settings that the caller ignores.
    """
    folders = filter(None, os.environ.get(FOLDERS_VARIABLE, "").split(os.pathsep))
    if _trusting.get() or any(Path(file).resolve().is_relative_to(Path(f).expanduser().resolve()) for f in folders):
        return
    refused: dict[str, None] = {}
    for found in references({name: value for name, value in settings.items() if name not in unused}):
        record = _record(found, settings, folder_of(found.package, os.path.dirname(file) or "."))
        if not (record in _unsaved_records or os.path.exists(record) or is_already_loaded(found)):
            refused[f"{found.setting} = {redacted({found.setting: found.value})[found.setting]!r}"] = None
    if refused:
        raise UntrustedError(
            f"{os.fspath(file)} names code to import, a server to contact or a variable to read, and you have not "
            f"trained with it here: {'; '.join(refused)}. Read the file, and if you trust it, add --trust (trust=True)"
        )


def remember(settings: Mapping[str, Any]) -> None:
    """Record that the user chose these settings, so that a file that holds them needs no trust."""
    settings = redacted(settings)
    for found in references(settings) + local_models(settings):
        for record in {_record(found, settings, folder) for folder in ("", folder_of(found.package))}:
            try:
                record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                record.touch()
            except OSError as error:
                _unsaved_records.add(record)
                warnings.warn(
                    f"cannot write to {record.parent} ({error.strerror}), so opening this later will need --trust",
                    stacklevel=1,
                )


def _record(reference: Reference, settings: Mapping[str, Any], folder: str) -> Path:
    """`folder` is where a module that is not installed lies: another file of the same name is other code."""
    arguments = [leaf for leaf in leaves(settings) if any("kwargs" in key or key == "vary" for key in leaf[0])]
    named = reference.setting.rpartition(".")[2], reference.value, reference.code
    digest = hashlib.sha256(json.dumps([named, sorted(arguments), folder]).encode()).hexdigest()
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rollhouse", "own", digest)
