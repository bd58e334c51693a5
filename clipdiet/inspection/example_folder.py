"""Read a folder of example pictures: their classes and their sizes."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from clipdiet import progress
from clipdiet.data.folders import list_folder
from clipdiet.data.walk import is_visible
from clipdiet.errors import InputError, Skipped, UnreadablePhoto
from clipdiet.runtime.pictures.depth import Levels, Samples, own_levels
from clipdiet.runtime.pixels import Reading, load_frame
from clipdiet.runtime.tiles import LONG_ASPECT, Box, Layout

T = TypeVar("T")
Size = tuple[int, int]

# How much wider or taller than any example a frame may be, and still be resized whole.
_STRETCH = 1.5


@dataclass
class ExampleFolder:
    """Example pictures with their classes. Those that prove unreadable join `skipped`."""

    folder: Path
    labels: dict[Path, str]
    skipped: list[Skipped] = field(default_factory=list)

    @classmethod
    def open(cls, folder: Path) -> "ExampleFolder":
        """List the pictures. Each subfolder is a class, and bare pictures are the class `good`."""
        listing = list_folder(folder)
        if listing.unreadable:  # It could be a whole class.
            raise InputError(f"{listing.unreadable[0].path}: {listing.unreadable[0].reason}")
        loose = [path for path in listing.photos if path.parent == folder]
        nested = [path for path in listing.photos if path.parent != folder]
        if not nested:
            return cls(folder, dict.fromkeys(loose, "good"))
        labels = {path: path.relative_to(folder).parts[0] for path in nested}
        names = set(labels.values())
        if loose and len(names) == 1:
            raise InputError(
                f"{folder}: holds both pictures and a folder of them. Put each class in a folder."
            )
        subfolders = {entry.name for entry in os.scandir(folder) if entry.is_dir()}
        empty = sorted(filter(is_visible, subfolders - names))
        skipped = [Skipped(str(path), "not in a class folder") for path in loose]
        skipped += [Skipped(str(folder / name), "holds no photos") for name in empty]
        return cls(folder, labels, skipped)

    def measure(self, region: Box | None) -> tuple[dict[Path, Size], Levels | None]:
        """Each readable example's size, and the levels that cover all of more than 8 bits."""
        deep: list[Levels] = []

        def record_levels(samples: Samples) -> Levels:
            levels = own_levels(samples)
            if samples.values.itemsize > 1:
                deep.append(levels)
            return levels

        def size_of(path: Path) -> Size:
            least = None if region else 64  # Without a region, only the aspect ratio counts.
            size = load_frame(path, least, Reading(whole=True, levels=record_levels)).size
            return (region.width, region.height) if region and region.fits(size) else size

        sizes = self.map("Reading examples", size_of, self.labels)
        if not deep:
            return sizes, None
        # Floats, as in a card that is read back.
        black = float(min(levels.black for levels in deep))
        white = float(max(levels.white for levels in deep))
        return sizes, Levels(black, white)

    def map(self, task: str, work: Callable[[Path], T], paths: Collection[Path]) -> dict[Path, T]:
        """Run `work` on each readable picture. Raises if that leaves a class with none."""
        results = {}
        with progress.task(task, len(paths)) as advance:
            for path in paths:
                try:
                    results[path] = work(path)
                except UnreadablePhoto as error:
                    self.skipped.append(Skipped(error.path, error.reason))
                advance(1)
        lost = set(self.labels.values()) - {self.labels[path] for path in results}
        if lost:
            name = min(lost)
            cause = next(file for file in self.skipped if self.labels.get(Path(file.path)) == name)
            raise InputError(f"no example of {name!r} can be read ({cause.path}: {cause.reason})")
        return results


def layout_for_frames(layout: Layout, sizes: Collection[Size], one_class: bool) -> Layout:
    """Set `layout` to resize frames that are shaped like the examples, and to tile others."""
    if layout.aspects is None:
        return layout
    aspects = [width / height for width, height in sizes]
    usual = float(np.median(aspects))
    # Every tile of a good part is good, so long ones are tiled too. A defect's tiles are not.
    if one_class and not 1 / LONG_ASPECT <= usual <= LONG_ASPECT:
        return layout
    tallest, widest = np.clip([min(aspects), max(aspects)], usual / _STRETCH, usual * _STRETCH)
    return replace(layout, aspects=(float(tallest / _STRETCH), usual, float(widest * _STRETCH)))


def layout_for_example(layout: Layout, size: Size) -> Layout:
    """An example is cut as a frame is, unless it is itself a crop or about one tile."""
    if layout.region and not layout.region.fits(size):
        layout = replace(layout, region=None)
    width, height = (layout.region.width, layout.region.height) if layout.region else size
    if layout.tile and width <= _STRETCH * layout.tile[0] and height <= _STRETCH * layout.tile[1]:
        return replace(layout, tile=None, aspects=None)
    return layout
