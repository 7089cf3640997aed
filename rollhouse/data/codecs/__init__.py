"""Lossless codecs for uint8 frames, as datasets and replay buffers store them."""

from rollhouse.data.codecs.frames import FrameCodec, open_codec

__all__ = ["FrameCodec", "open_codec"]
