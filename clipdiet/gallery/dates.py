"""When a photo or a video was taken, by the clock of the place where it was taken."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import BinaryIO

from PIL import ExifTags, Image

from clipdiet.data.walk import is_video
from clipdiet.gallery.video.containers import Clip
from clipdiet.runtime.pictures.decoders import jxl, pillow, raw, tiff

_STATED = re.compile(r"(\d{4})[-:/.](\d\d)[-:/.](\d\d)(?:[ T](\d\d)[:.](\d\d)(?:[:.](\d\d))?)?")
# As in IMG_20240312_101500, IMG-20240312-WA0001 and "Screenshot 2024-03-12 at 10.15.00".
_IN_NAME = re.compile(
    r"(?<![\d.])((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)"
    r"(?:(?:[-_ T]| at |)([01]\d|2[0-3])[-_.]?([0-5]\d)[-_.]?([0-5]\d)(?:\d{3})?)?(?!\d)"
)
_EXIF_DATE = re.compile(rb"\d{4}:\d\d:\d\d \d\d:\d\d:\d\d")
_RAW_HEADER = 1 << 20
_XMP_FIELDS = (b"exif:DateTimeOriginal", b"photoshop:DateCreated", b"xmp:CreateDate")
# A recorder whose clock was never set says 1904 or 1970.
_FIRST_VIDEO = datetime(1970, 1, 3)


def taken(path: str, modified: int) -> datetime:
    """The date that a file's metadata states, or else its name, or else its time on the disk.

    `modified` is that time, in nanoseconds.
    """
    on_disk = datetime.fromtimestamp(min(max(0, modified // 10**9), 2**37))
    # Metadata that cannot be read is as good as none, whatever its reader raises.
    with suppress(Exception), open(path, "rb") as file:
        dates = _of_video(file) if is_video(path) else _of_photo(file)
        if stated := next(filter(None, dates), None):
            return stated
    named = _date(_IN_NAME.search(os.path.basename(path)))
    # A number that only looks like a date often lies after the file was written.
    return named if named and named <= on_disk + timedelta(days=1) else on_disk


def _date(found: re.Match[str] | None) -> datetime | None:
    with suppress(ValueError):  # Cameras write zeros for a date that they do not know.
        return found and datetime(*map(int, found.groups("0")))  # type: ignore[arg-type]
    return None


def _stated(value: object) -> datetime | None:
    return _date(
        _STATED.search(value.decode("latin-1") if isinstance(value, bytes) else str(value))
    )


def _of_photo(file: BinaryIO) -> Iterator[datetime | None]:
    """The dates in a photo's metadata, the most telling first."""
    start = file.read(16)
    file.seek(0)
    exif, xmp = Image.Exif(), b""
    if start.startswith(tiff.MARKS):  # Most RAW files too, which Pillow would not open.
        exif.load_from_fp(file)
    elif raw.has_mark(start):
        # LibRaw would unpack the whole sensor's data before it gave a date.
        dates = map(_stated, _EXIF_DATE.findall(file.read(_RAW_HEADER)))
        yield min(filter(None, dates), default=None)
    elif start.startswith(jxl.MARKS):
        exif.load(jxl.exif(file.read()))
    else:
        image = Image.open(file, formats=pillow.FORMATS)
        # A PNG's own method would decode all its pixels, to look for metadata after them.
        exif, xmp = Image.Image.getexif(image), image.info.get("xmp", b"")
    of_capture = exif.get_ifd(ExifTags.IFD.Exif)
    yield _stated(of_capture.get(ExifTags.Base.DateTimeOriginal))
    for field in _XMP_FIELDS:
        found = re.search(field + rb"""(?:>|=["'])\s*([^<"']*)""", xmp)
        yield _stated(found and found[1])
    yield _stated(of_capture.get(ExifTags.Base.DateTimeDigitized))
    yield _stated(exif.get(ExifTags.Base.DateTime))


def _of_video(file: BinaryIO) -> Iterator[datetime | None]:
    with Clip(file, 0, os.fstat(file.fileno()).st_size).open() as container:
        fields = {name.lower(): value for name, value in container.metadata.items()}
    yield _stated(fields.get("com.apple.quicktime.creationdate"))
    if utc := _stated(fields.get("creation_time")):  # Only this machine's time zone is known.
        when = utc.replace(tzinfo=UTC).astimezone().replace(tzinfo=None)
        yield when if when > _FIRST_VIDEO else None
    yield _stated(fields.get("date"))
