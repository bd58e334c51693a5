"""Draw where a frame differs from the good parts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from clipdiet.errors import InputError
from clipdiet.runtime.classifier import Classifier, Verdict
from clipdiet.runtime.heat import Heat, frame_heat
from clipdiet.storage import replacing

SUFFIX = ".heat.jpg"

_LONGEST_SIDE = 2048
# Heat against the limit, and its colour and opacity: clear, then yellow at the limit, then red.
_STOPS = 0.7, 1.0, 1.6
_COLOURS = (255, 230, 0, 0), (255, 200, 0, 110), (255, 0, 0, 150)


def heat_of(verdict: Verdict, size: tuple[int, int], scale: float = 1) -> Heat:
    """The `frame_heat` of a verdict's tiles."""
    return frame_heat([(x.box, x.heat) for x in verdict.tiles if x.heat is not None], size, scale)


def drawn(picture: Image.Image, verdict: Verdict, limit: float, longest: int) -> Image.Image:
    """The frame, `longest` pixels long at most, under its heat. If it failed, its box is red."""
    canvas = picture.copy()
    canvas.thumbnail((longest, longest))
    scale = max(canvas.size) / max(picture.size)
    heat = heat_of(verdict, canvas.size, scale) / limit
    bands = [np.interp(heat, _STOPS, band) for band in zip(*_COLOURS, strict=True)]
    overlay = Image.fromarray(np.dstack(bands).astype(np.uint8))
    canvas.paste(overlay, mask=overlay)
    box = verdict.box
    if box and (verdict.defect or 0) > limit:
        corners = [scale * x for x in (box.x, box.y, box.x + box.width, box.y + box.height)]
        ImageDraw.Draw(canvas).rectangle(corners, outline="red", width=1 + max(canvas.size) // 300)
    return canvas


@dataclass(frozen=True)
class HeatmapFolder:
    """Draws each frame, at the same place below `folder` as the frame has below `root`."""

    folder: Path
    root: Path

    @classmethod
    def open(
        cls, folder: Path, inputs: Sequence[Path], examples: Sequence[Path]
    ) -> "HeatmapFolder":
        """Raise unless the pictures can go into `folder` without being taken for frames."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder}: heat maps go into a folder, and this is a file")
        for source in (*inputs, *examples):
            if source.is_dir() and folder.resolve().is_relative_to(source.resolve()):
                raise InputError(
                    f"{folder}: is within {source}, where heat maps would be taken for frames"
                )
        parents = [os.path.abspath(x if x.is_dir() else x.parent) for x in inputs]
        return cls(folder, Path(os.path.commonpath(parents or [os.getcwd()])))

    def classify(self, classifier: Classifier, frame: Path) -> Verdict:
        """Classify a frame, and draw it."""
        verdict, picture = classifier.inspect(frame)
        if picture:
            path = Path(os.path.abspath(frame))
            place = path.relative_to(self.root if path.is_relative_to(self.root) else path.anchor)
            target = self.folder / f"{place}{SUFFIX}"
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as file:
                image = drawn(picture, verdict, classifier.limit, _LONGEST_SIDE)
                image.save(file, "JPEG", quality=90, comment=b"")
        return verdict
