"""Argument parsing that several commands share."""

import json
from typing import Annotated, Any

import tyro

from rollhouse.errors import InputError

Json = Annotated[str, tyro.conf.arg(metavar="JSON")]
File = Annotated[str | None, tyro.conf.arg(metavar="FILE")]
NewFile = Annotated[str, tyro.conf.arg(metavar="FILE")]
PRIOR = "pretrained:rearrange-prior"  # named here, so that --help loads no torch


def json_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f'{flag} must be a JSON object, such as \'{{"split": "test"}}\'')
    return value
