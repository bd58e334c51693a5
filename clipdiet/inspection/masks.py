"""Measure how well heat maps find defects, against masks that are not black where a defect is."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clipdiet.data.folders import list_folder
from clipdiet.data.metrics import auroc_of_counts
from clipdiet.errors import InputError
from clipdiet.inspection.heatmaps import heat_of
from clipdiet.runtime.classifier import Classifier, Verdict
from clipdiet.runtime.pixels import load_frame

MASK_FOLDERS = ("masks", "ground_truth")

# Heat is counted in so many bins, up to the highest that a file puts out.
_BINS, _HIGHEST = 4096, 4.0
_LOSSY = (".jpg", ".jpeg", ".webp", ".heic", ".avif")


@dataclass(frozen=True, eq=False)
class PixelCounts:
    """How many sound and how many defective pixels had each heat."""

    frames: Path
    masks: dict[tuple[str, ...], list[Path]]
    """By the `_key` of their frames. Those in no subfolder go by the name alone."""
    counts: np.ndarray = field(default_factory=lambda: np.zeros((2, _BINS), np.int64))

    @classmethod
    def open(cls, frames: Path, masks: Path | None, classifier: Classifier) -> "PixelCounts | None":
        """List `masks`, or a folder of them within or beside `frames`. None if there is none."""
        if not classifier.card.inspection:
            if masks:
                raise InputError("--masks needs an inspector, which has a heat map")
            return None
        places = (place / name for place in (frames, frames / "..") for name in MASK_FOLDERS)
        masks = masks or next(filter(Path.is_dir, places), None)
        if masks is None:
            return None
        found = defaultdict(list)
        for path in list_folder(masks).photos:
            *folders, name = _key(path.relative_to(masks))
            found[*folders, re.sub(r"[_.-](mask|gt)$", "", name)].append(path)
        return cls(frames, found)

    def add(self, path: Path, verdict: Verdict, size: tuple[int, int], good: bool) -> None:
        """Count the pixels of a frame of `size`. Raises if it is bad and has no mask that fits."""
        marked = np.zeros(size[::-1], bool) if good else self._mask(path, size)
        scale = marked.shape[1] / size[0]
        heat = heat_of(verdict, marked.shape[::-1], scale)
        bins = (heat * (_BINS / _HIGHEST)).clip(0, _BINS - 1).astype(np.intp)
        for defective, row in enumerate(self.counts):
            # A mask of another size stands for as many pixels as its frame has.
            found = np.bincount(bins[marked == defective], minlength=_BINS)
            row += np.rint(found / scale**2).astype(np.int64)

    def _mask(self, frame: Path, size: tuple[int, int]) -> np.ndarray:
        key = _key(frame.relative_to(self.frames))
        found = self.masks.get(key) or self.masks.get(key[-1:]) or []
        if len(found) != 1:
            raise InputError("it has several masks" if found else "it has no mask")
        mask = load_frame(found[0])
        if abs(mask.height - size[1] * mask.width / size[0]) > 1:
            raise InputError(f"its mask, {found[0]}, has another shape")
        values = np.asarray(mask).max(2)
        return values > (values.max() / 2 if found[0].suffix.lower() in _LOSSY else 0)

    def auroc(self) -> float | None:
        """As a percentage. None without both kinds of pixel."""
        return round(100 * auroc_of_counts(*self.counts), 2) if self.counts.any(1).all() else None


def _key(relative: Path) -> tuple[str, ...]:
    return tuple(part.casefold() for part in (*relative.parent.parts, relative.stem))
