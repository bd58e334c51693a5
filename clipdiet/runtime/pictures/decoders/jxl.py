"""Decode JPEG XL with libjxl, through imagecodecs."""

import ctypes
import io
from contextlib import suppress
from importlib import import_module
from typing import BinaryIO

from numpy.typing import NDArray
from PIL import Image

from clipdiet.runtime.pictures.decoders import jpeg
from clipdiet.runtime.pictures.decoders.boxes import boxes
from clipdiet.runtime.pictures.decoders.jxl_header import DAMAGED, Header, read_header
from clipdiet.runtime.pictures.decoders.picture import Picture, Request, import_extra
from clipdiet.runtime.pictures.depth import Levels, Samples

# A bare codestream, and a container of boxes.
MARKS = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_HEADER_BYTES = 1 << 14
_MOST_EXIF = 1 << 20
# libjxl's JXL_DEC_COLOR_ENCODING and JXL_COLOR_PROFILE_TARGET_DATA.
_COLOUR_EVENT, _OF_PIXELS = 0x100, 1


def decode(file: BinaryIO, request: Request) -> Picture:
    """Decode the first frame, which libjxl turns upright."""
    codecs = import_extra("imagecodecs", "JPEG XL")
    content = file.read()
    codestream, is_packed_jpeg = _unpack(content)
    header = read_header(codestream)
    request.admit(header.width, header.height, 4)
    if is_packed_jpeg:  # As a JPEG, it can be decoded at a reduced size.
        with suppress(RuntimeError, ValueError):
            original = codecs.jpegxl_decode_jpeg(content, numthreads=1)
            return jpeg.decode(io.BytesIO(original), request)
    try:
        channels = codecs.jpegxl_decode(content, index=0, numthreads=1)
    except (RuntimeError, ValueError) as error:
        raise OSError(DAMAGED) from error
    return Picture(_pixels(channels, header), colour=header.colour or _icc_profile(content))


def exif(content: bytes) -> bytes:
    """The EXIF of a file, which may be compressed with Brotli. Empty if it has none."""
    for name, body in boxes(content if content.startswith(MARKS[1]) else b""):
        if name == b"brob" and body[:4] == b"Exif":
            codecs = import_extra("imagecodecs", "JPEG XL")
            name, body = b"Exif", memoryview(codecs.brotli_decode(body[4:], out=_MOST_EXIF))
        if name == b"Exif":  # It starts with the offset of its TIFF header.
            return bytes(body[4 + int.from_bytes(body[:4]) :])
    return b""


def _pixels(channels: NDArray, header: Header) -> Image.Image | Samples:
    """Keep the colours and the alpha of what imagecodecs decoded."""
    if channels.ndim == 3:
        if channels.shape[0] * channels.shape[1] != header.width * header.height:
            channels = channels.transpose(1, 2, 0)  # Channels beyond alpha make it give planes.
        count = (1 if header.grey else 3) + header.alpha
        channels = channels[..., :count] if count > 1 else channels[..., 0]
    if channels.dtype == "u1" and header.bits == 8:
        return Image.fromarray(channels)
    if channels.dtype.kind == "f":
        return Samples.split(channels, Levels(0, 1))
    if header.bits == 16:  # It may hold a sensor's fewer bits, so the levels are left to a guess.
        return Samples.split(channels)
    return Samples.split(channels, Levels(0, 2**header.bits - 1))


def _unpack(content: bytes) -> tuple[bytes, bool]:
    """The start of the codestream, and whether the file can give back a JPEG that it packs."""
    if content.startswith(MARKS[0]):
        return content[:_HEADER_BYTES], False
    codestream = b""
    is_packed_jpeg = False
    for name, body in boxes(content):
        if name in (b"jxlc", b"jxlp"):
            part = body[4:] if name == b"jxlp" else body  # A part starts with its number.
            codestream += part[: _HEADER_BYTES - len(codestream)]
        is_packed_jpeg |= name == b"jbrd"
    return codestream, is_packed_jpeg


def _icc_profile(content: bytes) -> bytes:
    """Read a lossless file's ICC profile, which imagecodecs does not report.

    The profile is entropy-coded, so the libjxl that imagecodecs links is asked for it.
    """
    libjxl = ctypes.CDLL(import_module("imagecodecs._jpegxl").__file__)
    if not hasattr(libjxl, "JxlDecoderCreate"):
        raise OSError("the colour profile of a lossless JPEG XL cannot be read on this system")
    size = ctypes.c_size_t()
    libjxl.JxlDecoderCreate.restype = ctypes.c_void_p
    decoder = ctypes.c_void_p(libjxl.JxlDecoderCreate(None))
    try:
        libjxl.JxlDecoderSubscribeEvents(decoder, _COLOUR_EVENT)
        libjxl.JxlDecoderSetInput(decoder, content, ctypes.c_size_t(len(content)))
        libjxl.JxlDecoderProcessInput(decoder)
        libjxl.JxlDecoderGetICCProfileSize(decoder, _OF_PIXELS, ctypes.byref(size))
        profile = ctypes.create_string_buffer(size.value)
        libjxl.JxlDecoderGetColorAsICCProfile(decoder, _OF_PIXELS, profile, size)
        return profile.raw
    finally:
        libjxl.JxlDecoderDestroy(decoder)
