"""`clipdiet verify`: check a bundle or a classifier, on a folder's pictures too if given."""

from dataclasses import replace
from pathlib import Path

from PIL import Image

from clipdiet.data.folders import read_folders, spread
from clipdiet.errors import InputError, UnreadablePhoto
from clipdiet.export import verify as checks
from clipdiet.inspection.verify import verify_classifier
from clipdiet.runtime.bundle import Bundle
from clipdiet.runtime.card import format_of
from clipdiet.runtime.pixels import load_many
from clipdiet.storage import StrPath

_MOST_PHOTOS = 100
_MOST_CAPTIONS = 500


def verify(bundle: StrPath, data: StrPath | None = None) -> checks.Verification:
    """Hold each file of `bundle` to the integer graph, on a sample of the folder `data` too.

    `bundle` may be a classifier's file.
    """
    if format_of(Path(bundle)):
        return verify_classifier(Path(bundle), Path(data) if data else None)
    if data is None:
        return checks.verify(bundle)
    manifest = Bundle.open(bundle).manifest
    samples, skipped = read_folders([data])
    paths = [s.path for s in spread(samples, _MOST_PHOTOS)]
    loaded = load_many(paths, manifest.image_size, manifest.image_filter)
    photos = [Image.fromarray(x) for x in loaded if not isinstance(x, UnreadablePhoto)]
    if not photos:
        raise InputError(f"{data}: none of the photos can be read")
    captions = [caption for s in samples for caption in s.captions]
    checked = checks.verify(bundle, photos, spread(captions, _MOST_CAPTIONS))
    return replace(checked, skipped=tuple(skipped))
