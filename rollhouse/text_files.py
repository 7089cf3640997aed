"""Reading a user's text file."""

import math
import os
import re

import charset_normalizer

from rollhouse.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
UNICODE = ["utf_8", "utf_16", "utf_32"]  # the last two by their byte-order mark
_FENCED = re.compile(r"(\s*+)```[\w+-]*+ *+(\n.*\n) *+```\s*+", re.DOTALL)


def read_text(name: str, kind: str, encodings: list[str] = UNICODE) -> str:
    """The file's text, with line feeds, and without the code fence in which a chat or a README shows a file."""
    try:
        with open(os.path.expanduser(name), "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind} {name!r}: {getattr(error, 'strerror', None) or error}") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    # Code and numbers look like noise to a judge of prose, so the order of `encodings` decides, and not its score.
    fits = charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False)
    decoded = min(fits, key=lambda fit: encodings.index(fit.encoding), default=None)
    if decoded is None or "\0" in str(decoded)[:2]:  # UTF-16 without its mark can pass for UTF-8
        raise InputError(f"{name} is not UTF-8, and does not say what its encoding is; save it as UTF-8")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n")
    return fenced.expand(r"\1\2") if (fenced := _FENCED.fullmatch(text)) else text
