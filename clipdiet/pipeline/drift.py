"""`clipdiet drift`: whether new photos have left a bundle's ranges, or a classifier's examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clipdiet.data.folders import read_folders
from clipdiet.errors import Skipped
from clipdiet.inspection.drift import FrameDrift, frame_drift
from clipdiet.runtime.card import format_of
from clipdiet.runtime.classifier import Classifier
from clipdiet.storage import StrPath, as_paths

if TYPE_CHECKING:
    from clipdiet.calibration.sensitivity import LayerSensitivity

# About what rounding to 8 bits costs in all.
LIMIT = 0.003

_MOST_PHOTOS, _LISTED = 256, 5


@dataclass(frozen=True)
class Drift:
    """What `drift` found. The photos have `drifted` if `error` is above `LIMIT`."""

    drifted: bool
    photos: int
    error: float
    """The mean 1 - cosine that clipping alone costs."""
    layers: tuple["LayerSensitivity", ...]
    """Those with the largest shares of their values outside their ranges."""
    skipped: tuple[Skipped, ...]


def drift(bundle: StrPath, data: StrPath | Sequence[StrPath]) -> Drift | FrameDrift:
    """Measure what a model's activation ranges clip of the photos in `data`, and its cost.

    For a classifier's file, compare the frames in `data` with its examples.
    """
    if format_of(Path(bundle)):
        return frame_drift(Classifier.load(bundle), as_paths(data))

    # These load torch.
    from clipdiet.calibration.samples import photo_batches, read_pixels
    from clipdiet.calibration.sensitivity import clipping
    from clipdiet.export.bundle import Contents
    from clipdiet.quant.qat.network import Network
    from clipdiet.runs.folder import open_student

    student = open_student(bundle)
    samples, skipped = read_folders(as_paths(data))
    manifest = student.manifest
    pixels = read_pixels(samples, manifest.image_size, manifest.image_filter, _MOST_PHOTOS, skipped)
    network = Network.from_graph(Contents.read(student).towers.image)
    error, layers = clipping(network, photo_batches(pixels))
    worst = tuple(layer for layer in layers[:_LISTED] if layer.value)
    return Drift(error > LIMIT, len(pixels), round(error, 6), worst, tuple(skipped))
