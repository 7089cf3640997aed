"""A server's URL, and which API key may be sent to it."""

import os
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from rollhouse.errors import InputError
from rollhouse.llm_bridges.backends.settings import AUTO, DEFAULT_KEY_VARIABLE

BASE_URL_VARIABLE = "OPENAI_BASE_URL"


def endpoint(url: Any) -> str:
    """The url of `/chat/completions`, from the API's base."""
    # These errors don't repeat the url, which may hold a secret.
    try:
        parts = urlsplit(url if isinstance(url, str) and url.isprintable() and not {" ", "\\"} & set(url) else "")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("url must be a server's address, such as http://localhost:8000/v1")
    if "@" in parts.netloc:
        raise InputError("url must hold no user name or password; name the API key's variable in api_key_env")
    path = parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    return parts._replace(path=path, fragment="").geturl()


def is_openai(url: str) -> bool:
    """Whether `url` is OpenAI's own API, or one of its regions, over HTTPS."""
    scheme, host, port, _ = _location(url)
    return scheme == "https" and port == 443 and f".{host}".endswith(".api.openai.com")


def key_variable(api_key_env: Any, url: str) -> str | None:
    """The name of the API key's variable for `url`. By default, OpenAI's goes only to OpenAI and OPENAI_BASE_URL."""
    if api_key_env == AUTO:
        return DEFAULT_KEY_VARIABLE if is_openai(url) or _is_base_url(url) else None
    if api_key_env in (None, DEFAULT_KEY_VARIABLE) or (isinstance(api_key_env, str) and os.environ.get(api_key_env)):
        return api_key_env
    # Not repeated, as it may be the key itself.
    raise InputError("api_key_env must be the name of an environment variable that is set, or null for no key")


def read_key(variable: str | None) -> str:
    """The API key in an environment variable, or ""."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the API key in {variable} holds a line break or a character outside ASCII")
    return key


def _is_base_url(url: str) -> bool:
    with suppress(InputError):
        return _location(url) == _location(endpoint(os.environ.get(BASE_URL_VARIABLE, "").strip()))
    return False


def _location(url: str) -> tuple[str, str | None, int, str]:
    """The scheme, host, port and path. The path matters, since a gateway serves many tenants from one host."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80), parts.path
