"""API keys and passwords among settings. A file holds `${env:NAME}` in place of each, and never the value."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from rollhouse.errors import InputError

PLACEHOLDER = re.compile(r"\$\{env:(\w+)\}")
OWN_PREFIX = "ROLLHOUSE_"
MIN_LENGTH = 8  # `token`, `secret` and `key` also name a game's piece, its hidden word and an observation

_KINDS_OF_KEY = "api|access|secret|private|auth|licen[cs]e|subscription|account|client|service|app"
_ALWAYS = re.compile(rf"(({_KINDS_OF_KEY})[_-]?(key|token|secret)|pass(word|wd|phrase)|authorization)s?$", re.I)
_IF_LONG = re.compile(r"(token|secret|(?<![a-z])(auth|pwd|sig|bearer)|credentials?|cookies?|signature)$", re.I)
_IF_RANDOM = re.compile(r"keys?$", re.I)
_WORDS = re.compile(r"[A-Za-z_/. ]+\d{0,2}|(\w*[a-z]\d?[_/])+[a-z]+")
_IN_TEXT = re.compile(
    r"(?<![\w-])(?P<issued>(?:sk-|hf_|gh[pousr]_|github_pat_|xox[abp]-|AKIA|AIza)(?=[\w-]*[A-Z\d])[\w-]{16,})"
    r"|\bBearer (?P<bearer>[\w.~+/=-]{8,})"
    r"|://[^/\s:@]*:(?P<password>[^/\s]+)@"
    r"|(?<![\w-])(?P<name>[\w-]+)=(?=(?P<value>[^\s&,;]+))"
)

# The values that this process redacted, so that it can reopen a run that it has just written. A value is restored
# only whole and under its own name, or a file could assemble code from pieces that no check has seen together.
_originals: dict[tuple[str, str], str] = {}


def redacted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with each credential replaced by a placeholder, safe to store or show.

    A credential is detected by its name, its format, or as the value of an environment variable that is named like one.
    """
    exported = {v: name for name, v in sorted(os.environ.items()) if len(v) >= MIN_LENGTH and _is_credential(name, v)}

    def hide(text: str, path: tuple[str, ...]) -> str:
        name, whole = _name_in(path), text
        found = [value for value in exported if value in text]
        if not found and _is_credential(name, text):
            found = [text]
        for match in _IN_TEXT.finditer(text):
            named = match["value"] if match["name"] and _is_credential(match["name"], match["value"]) else ""
            found.append(match["issued"] or match["bearer"] or match["password"] or named)
        own = OWN_PREFIX + re.sub(r"\W", "_", "_".join(path), flags=re.ASCII).upper()
        for index, value in enumerate(dict.fromkeys(filter(None, found))):
            if value in text and not PLACEHOLDER.search(value):
                variable = exported.get(value, f"{own}_{index + 1}" if index else own)
                text = text.replace(value, f"${{env:{variable}}}")
        if text != whole:
            _originals[name, text] = whole
        return text

    return _map_strings(hide, dict(settings))


def revealed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with the value of each `${env:NAME}`, for whatever needs the credentials themselves."""

    def fill(text: str, path: tuple[str, ...]) -> str:
        if not (unset := [variable for variable in PLACEHOLDER.findall(text) if variable not in os.environ]):
            return PLACEHOLDER.sub(lambda match: os.environ[match[1]], text)
        if (_name_in(path), text) not in _originals:
            raise InputError(f"{'.'.join(path)} holds a credential, which is never stored; put it in ${unset[0]}")
        return _originals[_name_in(path), text]

    return _map_strings(fill, dict(settings))


def _name_in(path: tuple[str, ...]) -> str:
    return next((part for part in reversed(path) if not part.isdecimal()), "")


def _is_credential(name: str, value: str) -> bool:
    if _ALWAYS.search(name):
        return bool(value)
    if len(value) < MIN_LENGTH or value.startswith("<") or os.path.exists(value):
        return False
    return bool(_IF_LONG.search(name) or (_IF_RANDOM.search(name) and not _WORDS.fullmatch(value)))


def _map_strings(change: Callable[[str, tuple[str, ...]], str], value: Any, path: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(change, part, (*path, str(key))) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_strings(change, part, (*path, str(index))) for index, part in enumerate(value))
    return change(value, path) if isinstance(value, str) else value
