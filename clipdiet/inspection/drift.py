"""Compare a folder of frames with what a classifier's card keeps of its examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clipdiet import progress
from clipdiet.data.folders import spread
from clipdiet.errors import InputError, Skipped
from clipdiet.inspection.baseline import DIFFERENCE, Shift, mean_traits, picture_traits, shifts
from clipdiet.inspection.frames import list_frames
from clipdiet.runtime.classifier import Classifier, Verdict
from clipdiet.runtime.tiles import cut

_MOST_FRAMES, _FEWEST_FRAMES = 256, 5


@dataclass(frozen=True)
class FrameDrift:
    """What `drift` found for a classifier. The frames have `drifted` if any trait has moved."""

    drifted: bool
    photos: int
    flagged: int
    """The frames whose defect score is above the limit."""
    shifts: tuple[Shift, ...]
    skipped: tuple[Skipped, ...]


def frame_drift(classifier: Classifier, folders: Sequence[Path]) -> FrameDrift:
    """Measure the traits of a sample of the frames in `folders`."""
    card = classifier.card
    if not card.baseline:
        raise InputError("this classifier keeps no traits of examples. Make it from --examples.")
    listed = list_frames(folders)
    skipped = [frame for frame in listed if isinstance(frame, Skipped)]
    paths = spread([frame for frame in listed if isinstance(frame, Path)], _MOST_FRAMES)
    frames, flagged = [], 0
    with progress.task("Classifying", len(paths)) as advance:
        for path in paths:
            verdict, picture = classifier.inspect(path)
            if picture:
                boxes = [tile.box for tile in verdict.tiles]
                tiles = cut(picture, boxes, card.image_size, card.image_filter)
                traits = mean_traits([picture_traits(tile) for tile in tiles])
                frames.append(traits | {DIFFERENCE: _difference(verdict)})
                flagged += (verdict.defect or 0) > classifier.limit
            else:
                skipped.append(Skipped(str(path), str(verdict.error)))
            advance(1)
    if len(frames) < _FEWEST_FRAMES:
        cause = f" ({skipped[0].path}: {skipped[0].reason})" if skipped else ""
        raise InputError(f"drift needs {_FEWEST_FRAMES} frames, and has {len(frames)}{cause}")
    found = tuple(shifts(card.baseline, frames))
    return FrameDrift(any(x.moved for x in found), len(frames), flagged, found, tuple(skipped))


def _difference(verdict: Verdict) -> float:
    """The median heat, which a defect hardly moves, or else the tiles' median defect score."""
    return float(np.median([x.defect if x.heat is None else x.heat for x in verdict.tiles]))
