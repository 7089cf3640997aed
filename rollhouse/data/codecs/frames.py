"""What all the codecs share: a stream for each frame, with its shape and checksums."""

import io
import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import zstandard
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from rollhouse.data.pictures import png_bytes
from rollhouse.errors import InputError, unknown_name
from rollhouse.imports import Registry

Frames = NDArray[np.uint8]
Shape = tuple[int, int, int]
STREAM_VERSION, MAX_VALUES = 1, 2**28
# The version, the codec's number, height, width, channels, and a CRC of the pixels. A CRC of all else ends the stream.
_HEADER, _CRC = struct.Struct("<BBHHBI"), struct.Struct("<I")


class FrameCodec(ABC):
    """A lossless codec of uint8 `[B, H, W, C]` frames. A subclass defines `pack` and `unpack`."""

    name: ClassVar[str]
    number: ClassVar[int]

    @abstractmethod
    def pack(self, frames: Frames) -> list[bytes]:
        """Each frame's compressed payload, without a header."""

    @abstractmethod
    def unpack(self, payloads: Sequence[bytes], shape: Shape) -> Frames:
        """The inverse of `pack`. For any other payload it may return wrong pixels, or raise `ValueError`."""

    def encode(self, frames: ArrayLike) -> list[bytes]:
        """A stream for each of the uint8 `[B, H, W, C]` frames."""
        array = np.ascontiguousarray(frames)
        if array.dtype != np.uint8 or array.ndim != 4 or not _storable(array.shape[1:]):
            raise InputError(f"a codec takes uint8 frames [B, H, W, C], not {array.dtype} {array.shape}")
        streams = []
        for frame, payload in zip(array, self.pack(array) if len(array) else (), strict=True):
            body = _HEADER.pack(STREAM_VERSION, self.number, *frame.shape, zlib.crc32(frame.data)) + payload
            streams.append(body + _CRC.pack(zlib.crc32(body)))
        return streams

    def decode(self, streams: Sequence[bytes]) -> Frames:
        """`[B, H, W, C]` from streams of one shape. A checksum that fails raises `InputError`."""
        headers = [self._header(stream, index) for index, stream in enumerate(streams)]
        if len(shapes := {shape for shape, _ in headers}) != 1:
            raise InputError(f"decoding takes one or more streams of one shape, and got {sorted(shapes)}")
        try:
            frames = self.unpack([stream[_HEADER.size : -_CRC.size] for stream in streams], shapes.pop())
        except (ValueError, OSError, SyntaxError, zstandard.ZstdError) as error:
            raise InputError(f"a stream is damaged: {error}") from None
        for index, (frame, (_, checksum)) in enumerate(zip(frames, headers, strict=True)):
            if zlib.crc32(frame.data) != checksum:
                raise InputError(f"stream {index} is damaged, or another model encoded it")
        return frames

    def _header(self, stream: bytes, index: int) -> tuple[Shape, int]:
        body = stream[: -_CRC.size]
        if len(body) < _HEADER.size or _CRC.pack(zlib.crc32(body)) != stream[-_CRC.size :]:
            raise InputError(f"stream {index} is damaged: its checksum is wrong")
        version, number, height, width, channels, checksum = _HEADER.unpack_from(body)
        if version != STREAM_VERSION:
            raise InputError(f"stream {index} has format version {version}, and this rollhouse reads {STREAM_VERSION}")
        if number != self.number or not _storable((height, width, channels)):
            raise InputError(f"stream {index} is not one of {self.name}")
        return (height, width, channels), checksum


def _storable(shape: Sequence[int]) -> bool:
    return 0 < math.prod(shape) <= MAX_VALUES and max(shape[:2]) < 2**16 and shape[2] < 2**8


class Zstd(FrameCodec):
    """Zstandard, on each pixel's difference from the one above, and each channel's from the one before."""

    name, number = "zstd", 1

    def pack(self, frames: Frames) -> list[bytes]:
        changes = np.diff(frames, axis=1, prepend=np.uint8(0)).transpose(0, 3, 1, 2)
        planes, compressor = np.diff(changes, axis=1, prepend=np.uint8(0)), zstandard.ZstdCompressor(1)
        return [compressor.compress(own.tobytes()) for own in planes]

    def unpack(self, payloads: Sequence[bytes], shape: Shape) -> Frames:
        reader, size = zstandard.ZstdDecompressor(), math.prod(shape)
        if any(zstandard.frame_content_size(payload) != size for payload in payloads):
            raise ValueError("its size is wrong")
        data = bytearray().join(map(reader.decompress, payloads))
        planes = np.frombuffer(data, np.uint8).reshape(len(payloads), shape[2], *shape[:2])
        for channel in range(1, shape[2]):
            planes[:, channel] += planes[:, channel - 1]
        for row in range(1, shape[0]):  # several times faster than NumPy's cumsum
            planes[:, :, row] += planes[:, :, row - 1]
        return np.stack([planes[:, channel] for channel in range(shape[2])], -1)


class Png(FrameCodec):
    """PNG. Frames that are not RGB are stored as one wide grey image."""

    name, number = "png", 2

    def pack(self, frames: Frames) -> list[bytes]:
        return [png_bytes(frame if frame.shape[2] == 3 else frame.reshape(len(frame), -1, 1)) for frame in frames]

    def unpack(self, payloads: Sequence[bytes], shape: Shape) -> Frames:
        images = (Image.open(io.BytesIO(payload), formats=["PNG"]) for payload in payloads)
        return np.stack([np.asarray(image).reshape(shape) for image in images])


PLAIN_CODECS: dict[str, type[FrameCodec]] = {"zstd": Zstd, "png": Png}
LEARNED_CODECS = Registry({"fsar": "rollhouse.methods.fsar.codec:FSAR"})  # with `load`, `to_bytes` and `from_bytes`


def open_codec(name: str) -> FrameCodec:
    """The codec `zstd`, `png`, or `fsar:DIR` for the model that `rollhouse fit fsar` wrote."""
    if name.startswith("fsar:"):
        return LEARNED_CODECS["fsar"].load(name.removeprefix("fsar:"))
    if name not in PLAIN_CODECS:
        raise unknown_name("codec", name, [*PLAIN_CODECS, "fsar:DIR"])
    return PLAIN_CODECS[name]()
