"""What a classifier is to learn: its examples, and how they and its frames are read and cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from clipdiet.data.folders import spread
from clipdiet.errors import InputError
from clipdiet.inspection.baseline import Traits, mean_traits, picture_traits
from clipdiet.inspection.conformal import check_enough
from clipdiet.inspection.example_folder import ExampleFolder, layout_for_example, layout_for_frames
from clipdiet.inspection.features import Extracted, FeatureExtractor
from clipdiet.inspection.few_shot import fine_detail
from clipdiet.inspection.fit import good_class
from clipdiet.inspection.head import Reals
from clipdiet.runtime.classifier import frame_reading
from clipdiet.runtime.pictures.depth import Levels
from clipdiet.runtime.pixels import Filter, Pixels, load_frame
from clipdiet.runtime.tiles import Layout, cut
from clipdiet.storage import StrPath

_MOST_TILES_IN_ALL = 20_000


@dataclass(frozen=True, eq=False)
class EmbeddedExample:
    path: Path
    extracted: Extracted
    """With a row for each tile."""
    detail: Reals
    """The `fine_detail` of its middle tile."""
    traits: Traits
    is_crop: bool
    """Whether it is too small to hold the region of interest, and was taken whole."""


@dataclass(frozen=True, eq=False)
class Task:
    source: ExampleFolder
    paths: list[Path]
    """The examples that can be read."""
    names: list[str]
    good: str | None
    asked_rate: float | None
    layout: Layout
    levels: Levels | None

    @classmethod
    def open(cls, folder: StrPath, good: str | None, rate: float | None, layout: Layout) -> "Task":
        """Read `folder`, which has a subfolder of pictures for each class, or good parts alone."""
        source = ExampleFolder.open(Path(folder))
        names = sorted(set(source.labels.values()))
        one_class = len(names) == 1
        good = good_class(names, good or (names[0] if one_class else None))
        check_enough(sum(good in (None, x) for x in source.labels.values()), bool(good), rate)
        sizes, levels = source.measure(layout.region)
        layout = layout_for_frames(layout, sizes.values(), one_class)
        return cls(source, list(sizes), names, good, rate, layout, levels)

    def tile_side(self) -> float:
        """The side of a square that has as many pixels as a usual tile."""
        pictures = map(self._read, spread(self.paths, 3))
        tiles = [layout.boxes(picture.size)[0] for picture, layout in pictures]
        return float(np.median([tile.width * tile.height for tile in tiles])) ** 0.5

    def tiles(self, path: Path, size: int, image_filter: Filter) -> list[Pixels]:
        """An example's tiles, as a tower takes them."""
        picture, layout = self._read(path)
        return list(cut(picture, layout.boxes(picture.size), size, image_filter))

    def some_tiles(self, most: int, size: int, image_filter: Filter) -> Iterator[Pixels]:
        """Up to `most` tiles, evenly from the examples."""
        paths = spread(self.paths, most)
        for path in paths:
            yield from spread(self.tiles(path, size, image_filter), most // len(paths))

    def embed(self, extractor: FeatureExtractor) -> list[EmbeddedExample]:
        """Cut each example into tiles, and extract their features."""
        tiles_so_far = 0

        def embed_one(path: Path) -> EmbeddedExample:
            nonlocal tiles_so_far
            picture, layout = self._read(path)
            boxes = layout.boxes(picture.size)
            tiles_so_far += len(boxes)
            if tiles_so_far > _MOST_TILES_IN_ALL:
                most = f"{_MOST_TILES_IN_ALL:,}"
                raise InputError(f"{self.source.folder}: more than {most} examples, counting tiles")
            tiles = list(cut(picture, boxes, extractor.tower.size, extractor.tower.image_filter))
            return EmbeddedExample(
                path,
                extractor.extract(tiles),
                fine_detail(tiles[len(tiles) // 2]),
                mean_traits([picture_traits(tile) for tile in tiles]),
                is_crop=layout.region != self.layout.region,
            )

        return list(self.source.map("Embedding examples", embed_one, self.paths).values())

    def _read(self, path: Path) -> tuple[Image.Image, Layout]:
        picture = load_frame(path, reading=frame_reading(self.levels))
        return picture, layout_for_example(self.layout, picture.size)
