"""The argument of a wrapper that takes a folder and settings."""

import re


def split_terms(argument: str) -> tuple[str, dict[str, str]]:
    """`DIR[,TERM=VALUE...]` as the folder and its terms. The folder may hold commas, and a later term wins."""
    folder, *options = re.split(r",(?=\w+=)", argument)
    return folder, dict(option.split("=", 1) for option in options)
