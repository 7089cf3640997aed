"""Checks of settings that arrive as a user's JSON."""

import inspect
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rollhouse.errors import InputError, unknown_name

DEFAULT_KEY_VARIABLE, AUTO = "OPENAI_API_KEY", "auto"
# Servers that check no key are often given one such as "none", which other text may hold as a word.
MIN_SECRET_LENGTH = 8
# In JSON: a field or a url's parameter that is named like a secret, or a url with a password.
_SECRET = re.compile(r'["?&](?:[\w-]*[_-]|api)?(?:key|token|secret|password|authorization)(?:":|=)|://[^/"]*@', re.I)


def require_known(names: Iterable[str], owner: str, *kinds: type) -> None:
    """Refuse a name that is not a keyword-only parameter of one of `kinds`."""
    parameters = [part for kind in kinds for part in inspect.signature(kind).parameters.values()]
    known = dict.fromkeys(part.name for part in parameters if part.kind is part.KEYWORD_ONLY)
    for name in names:
        if name not in known:
            raise unknown_name(f"option of {owner}:", name, known)


def stop_texts(stop: Any) -> tuple[str, ...]:
    """Validate one stop sequence, or a list of them."""
    texts = [stop] if isinstance(stop, str) else stop
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"stop must be a text or a list of texts, none of them empty, not {stop!r}")
    return tuple(texts)


def answer_texts(answers: Any) -> tuple[str, ...]:
    """Validate and strip the candidate answers of `Backend.log_probs`."""
    texts = answers if isinstance(answers, list | tuple) else []
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"answers must be a list of texts, none of them blank, not {answers!r}")
    return tuple(text.strip() for text in texts)


def require_no_secret(options: Mapping[str, Any]) -> None:
    """Refuse a back end's options that can't be written to a file. The error doesn't repeat them."""
    text, variable = json.dumps(options, default=str), options.get("api_key_env") or AUTO
    variable = DEFAULT_KEY_VARIABLE if variable == AUTO else variable
    if not re.fullmatch(r"[A-Z_][A-Z\d_]*", str(variable)):
        raise InputError("api_key_env must be the name of an environment variable, in capitals")
    key = os.environ.get(variable, "").strip()
    if _SECRET.search(text) or (len(key) >= MIN_SECRET_LENGTH and key in text):
        raise InputError(
            "the judge's options are stored with its results, so they must hold no API key or password; "
            "put the key in an environment variable, and name that in api_key_env"
        )
