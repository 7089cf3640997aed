"""Reading and writing image files."""

import io
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rollhouse.errors import InputError

_FORMATS, _SUFFIXES = ("PNG", "JPEG", "BMP", "WEBP"), (".png", ".jpg", ".jpeg", ".bmp", ".webp")


def read_picture(path: str | os.PathLike[str], mode: str = "RGB", upright: bool = True) -> Image.Image:
    """A PNG, JPEG, BMP or WebP file, in a Pillow `mode`. If `upright`, its EXIF orientation is applied."""
    try:
        with Image.open(Path(path).expanduser(), formats=_FORMATS) as stored:
            file = ImageOps.exif_transpose(stored) if upright else stored
            if file.mode.startswith("I") and mode != "F":  # Pillow would clip 16 bits to 8
                return Image.fromarray((np.asarray(file) >> 8).astype(np.uint8)).convert(mode)
            return file.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture {os.fspath(path)}: {error}") from None


def stretched(path: str | os.PathLike[str], height: int, width: int) -> NDArray[np.uint8]:
    """An image file as `[height, width, 3]`, resized without regard to its aspect ratio."""
    return np.array(read_picture(path).resize((width, height), Image.Resampling.BICUBIC))


def visible_pixels(mask: str, size: tuple[int, int]) -> NDArray[np.bool_]:
    """`[H, W]`: True outside a central box that covers the fraction `mask`, or where the image file `mask` is light."""
    try:
        share = float(mask)
    except ValueError:
        return stretched(mask, *size).mean(-1) > 127
    if not 0 <= share <= 1:
        raise InputError(f"a mask is a picture file or a share from 0 to 1, not {mask}")
    rows, columns = (abs(np.arange(side, dtype=np.float32) + 0.5 - side / 2) >= side * share**0.5 / 2 for side in size)
    return rows[:, None] | columns


def picture_files(folder: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """The pictures in each subfolder by its name, and those at the top under ""."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise InputError(f"{os.fspath(folder)} is not a folder")
    found: dict[str, list[Path]] = {}
    for path in sorted([*root.glob("*"), *root.glob("*/*")]):
        hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
        if path.suffix.lower() in _SUFFIXES and not hidden:
            found.setdefault("" if path.parent == root else path.parent.name, []).append(path)
    if not found:
        raise InputError(f"{os.fspath(folder)} holds no picture ({', '.join(_SUFFIXES)})")
    return found


def png_bytes(pixels: NDArray[np.uint8]) -> bytes:
    """`[H, W, C]` pixels as a PNG file."""
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
