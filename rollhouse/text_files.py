"""Reading a user's text file."""

import codecs
import os

from rollhouse.errors import InputError

MAX_FILE_BYTES = 256 * 2**20


def read_text(name: str, kind: str, otherwise: str | None = None) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or else the encoding `otherwise`. Lines end in a line feed alone."""
    try:
        with open(os.path.expanduser(name), "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind} {name!r}: {getattr(error, 'strerror', None) or error}") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return _with_line_feeds(data.decode(encoding).removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        if otherwise and encoding == "utf-8":
            return _with_line_feeds(data.decode(otherwise, errors="replace"))
        number = _with_line_feeds(data[: error.start].decode(encoding, errors="ignore")).count("\n") + 1
        raise InputError(f"{name}, line {number}: the text is not {encoding.upper()}; save the file as UTF-8") from None


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
