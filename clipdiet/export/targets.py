"""Which formats an export writes, and whether their files fit a device."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from clipdiet.devices.profile import Profile
from clipdiet.errors import InputError
from clipdiet.export.bundle import Contents
from clipdiet.export.device_fit import examine, require_compiler, require_fit
from clipdiet.export.formats import (
    as_formats,
    default_formats,
    file_format,
)
from clipdiet.export.verify import golden_feeds
from clipdiet.runtime.bundle import Finding, Format

_EMULATED = 4


def choose_formats(formats: Iterable[str] | None, profile: Profile | None) -> tuple[Format, ...]:
    """The formats that are named, or else the device's, or else all that can be written here.

    Raises if one of them cannot be written.
    """
    if profile is None:
        kinds = default_formats() if formats is None else as_formats(formats)
    else:
        require_compiler(profile)
        kinds = as_formats(formats or profile.format)
        if profile.format not in kinds:
            raise InputError(
                f"{profile.name} needs {profile.format}. Add it, or leave out --format."
            )
    for kind in kinds:
        file_format(kind)  # A missing package should not show only after the work.
    return kinds


def fit_device(
    folder: Path,
    contents: Contents,
    profile: Profile,
    photos: Sequence[Image.Image],
    texts: Sequence[str],
) -> tuple[Finding, ...]:
    """Put the files in `folder` before the device's compiler and emulator. Raises if they fail."""
    towers = contents.towers
    feeds = golden_feeds(towers, contents.vocabulary, photos[:_EMULATED], texts[:_EMULATED])
    return require_fit(examine(folder, towers.graphs, feeds, profile, folder / profile.name))
