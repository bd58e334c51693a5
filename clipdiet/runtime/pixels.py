"""Turn a photo into a model's input. The teacher, training, calibration and devices all use it."""

import io
import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from clipdiet.errors import InputError, UnreadablePhoto
from clipdiet.runtime.pictures.colour import SRGB
from clipdiet.runtime.pictures.decoders import decode, pillow, raw
from clipdiet.runtime.pictures.decoders.picture import MAX_PIXELS, Picture, Request
from clipdiet.runtime.pictures.depth import Levels, Samples, own_levels
from clipdiet.runtime.pictures.render import render

Photo = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8] | NDArray[np.uint16]
"""A path, a file's contents, a picture, or a grey [h, w] or RGB [h, w, 3] array."""
Pixels = NDArray[np.uint8]
Filter = Literal["bicubic", "bilinear"]
"""How a picture is resized. Both are antialiased, as in Pillow."""
T = TypeVar("T")

# Cached teacher outputs are keyed by this name and a file's digest, so it changes whenever a file
# would give other pixels.
PREPROCESSING = "whole-frame-bicubic-2"
RAW_SUFFIXES = raw.SUFFIXES
PHOTO_SUFFIXES = RAW_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"}
    | {".jxl", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
)
_DECODERS = min(8, os.cpu_count() or 1)
_AHEAD = 64
# Decoding at reduced size leaves the filter this many pixels a side to take off.
DECODE_MARGIN = 56
# The frames that are open at once share this many pixels: two plain ones of 12 megapixels.
_SHARED_PIXELS = 26_000_000


@dataclass(frozen=True)
class Reading:
    """How files are read. The default shows each as a viewer would."""

    whole: bool = False
    """Refuse a file that is cut short, however little it lacks: it may be half written."""
    levels: Callable[[Samples], Levels] = own_levels
    """Chooses black and white for samples of more than 8 bits."""
    as_stored: bool = False
    """Ignore what a file says of its colours, as a classifier of version 1 learnt to."""


AS_VIEWED = Reading()


class _Budget:
    """Limits the pixels that are decoded at once. A frame above the limit is decoded alone."""

    def __init__(self) -> None:
        self.taken = 0
        self.changed = threading.Condition()

    @contextmanager
    def take(self, pixels: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.taken or self.taken + pixels <= _SHARED_PIXELS)
            self.taken += pixels
        try:
            yield
        finally:
            with self.changed:
                self.taken -= pixels
                self.changed.notify_all()


_budget = _Budget()


def load_pixels(photo: Photo, size: int, image_filter: Filter = "bicubic") -> Pixels:
    """Load the whole frame, upright, as uint8 sRGB [size, size, 3]. Nothing is cropped."""
    return read_photo(photo, size + DECODE_MARGIN, lambda frame: squash(frame, size, image_filter))


def squash(frame: Image.Image, size: int, image_filter: Filter) -> Pixels:
    """Resize an RGB picture to uint8 [size, size, 3], whatever its shape."""
    # Across and then down. Left to itself, Pillow picks the order by shape and by version.
    resampling = Image.Resampling[image_filter.upper()]
    narrow = frame.resize((size, frame.height), resampling)
    return np.asarray(narrow.resize((size, size), resampling))


def load_frame(photo: Photo, least: int | None = None, reading: Reading = AS_VIEWED) -> Image.Image:
    """Load the picture, upright and in sRGB.

    Given `least`, it may be decoded at a reduced size, down to so many pixels a side.
    """
    return read_photo(photo, least, lambda frame: frame, reading)


def load_many(
    photos: Iterable[Photo], size: int, image_filter: Filter = "bicubic"
) -> Iterator[Pixels | UnreadablePhoto]:
    """Run `load_pixels` on several threads. An unreadable photo gives its error, in its place."""
    return map_photos(lambda photo: load_pixels(photo, size, image_filter), photos)


def map_photos(
    load: Callable[[Photo], T], photos: Iterable[Photo]
) -> Iterator[T | UnreadablePhoto]:
    """Run `load` on several threads, in order, a bounded number ahead of the caller."""

    def attempt(photo: Photo) -> T | UnreadablePhoto:
        try:
            return load(photo)
        except UnreadablePhoto as error:
            # A fresh error has no traceback, which would keep the decoded frame alive.
            return UnreadablePhoto(error.path, error.reason)

    pool = ThreadPoolExecutor(_DECODERS)
    ahead: deque[Future] = deque()
    try:
        for photo in photos:
            ahead.append(pool.submit(attempt, photo))
            # A PIL image loads lazily, and may be given twice: that is not safe across threads.
            # An array may be a camera's buffer, which the next frame overwrites.
            most = 0 if isinstance(photo, Image.Image | np.ndarray) else _AHEAD
            while len(ahead) > most:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_photo(
    photo: Photo, least: int | None, use: Callable[[Image.Image], T], reading: Reading = AS_VIEWED
) -> T:
    """Load a frame as `load_frame` does, and return `use(frame)`.

    The frame counts against the shared memory budget until `use` returns.
    """
    _check(photo)
    name = os.fspath(photo) if isinstance(photo, str | os.PathLike) else "the image"
    with ExitStack() as reserved:

        def reserve(pixels: int) -> None:
            reserved.close()  # A second try must not wait for the first one's share.
            reserved.enter_context(_budget.take(pixels))

        try:
            request = Request(least, reading.whole, reserve)
            # One expression, so that the stored pixels are freed before `use` runs.
            return use(render(_picture(photo, request, reading), least, reading.levels))
        except Exception as error:  # Decoders raise a dozen unrelated types on damaged files.
            raise UnreadablePhoto(name, _reason(error)) from error


def _check(photo: object) -> None:
    if not isinstance(photo, str | os.PathLike | bytes | Image.Image | np.ndarray):
        raise InputError(f"not a picture, but {type(photo).__name__}")  # A failed grab gives None.
    if isinstance(photo, np.ndarray):
        shaped = photo.size and (photo.ndim == 2 or photo.shape[2:] == (3,))
        if not shaped or photo.dtype not in (np.uint8, np.uint16):
            raise InputError(
                "an array must be uint8 or uint16, and grey [h, w] or RGB [h, w, 3], "
                f"not {photo.dtype} {list(photo.shape)}"
            )


def _picture(photo: Photo, request: Request, reading: Reading) -> Picture:
    picture = _decode(photo, request)
    if not reading.as_stored:
        return picture
    pixels = picture.pixels
    if isinstance(pixels, Samples):
        pixels = replace(pixels, white_is_zero=False)
    return replace(picture, pixels=pixels, colour=SRGB)


def _decode(photo: Photo, request: Request) -> Picture:
    if isinstance(photo, np.ndarray):
        return Picture(Image.fromarray(photo) if photo.dtype == np.uint8 else Samples(photo))
    if isinstance(photo, Image.Image):
        return _decode_image(photo, request)
    if isinstance(photo, bytes):
        return decode(io.BytesIO(photo), "", request)
    with open(photo, "rb") as file:
        source: BinaryIO = file if file.seekable() else io.BytesIO(file.read())
        return decode(source, os.path.splitext(photo)[1].lower(), request)


def _decode_image(image: Image.Image, request: Request) -> Picture:
    """An image that is not loaded yet is read from its file, which says more than Pillow keeps."""
    if isinstance(image, ImageFile.ImageFile) and _is_untouched(image):
        image.fp.seek(0)  # type: ignore[union-attr]
        content = io.BytesIO(image.fp.read())  # type: ignore[union-attr]
        return decode(content, "", replace(request, least=None))
    image.load()
    picture = pillow.describe(image)
    return replace(picture, pixels=image.copy()) if picture.pixels is image else picture


def _is_untouched(image: ImageFile.ImageFile) -> bool:
    """Whether it is still the first frame of an open file, not loaded and not set to shrink."""
    ours = image.format in (*pillow.FORMATS, "MPO")
    unread = image.tile or image.format == "AVIF"  # That one lets go of its file once loaded.
    return bool(ours and image.fp and unread and not (image.tell() or image.decoderconfig))


def _reason(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    if isinstance(error, UnidentifiedImageError):
        return "not a picture in a supported format"
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"more than {MAX_PIXELS // 10**6} megapixels"
    # A header that ends early, and Pillow's words for a WebP file that does.
    if isinstance(error, struct.error) or str(error) == "could not create decoder object":
        return "image file is truncated or damaged"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
