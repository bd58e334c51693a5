"""Place an inspector's heat map, which has a number for each patch of a tile, on the frame."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipdiet.runtime.tiles import Box

Heat = NDArray[np.floating]
"""[rows, columns]"""


def hot_box(heat: Heat, tile: Box) -> Box:
    """The box around the peak and those joined patches that stand out half as far or more."""
    usual = np.median(heat)
    hot = heat >= (usual + heat.max()) / 2
    region = np.zeros_like(hot)
    region.flat[heat.argmax()] = True
    while ((grown := _dilated(region) & hot) != region).any():
        region = grown
    down, across = np.nonzero(region)
    rows, columns = heat.shape
    left, right = (int(x * tile.width // columns) for x in (across.min(), across.max() + 1))
    top, bottom = (int(y * tile.height // rows) for y in (down.min(), down.max() + 1))
    return Box(tile.x + left, tile.y + top, max(1, right - left), max(1, bottom - top))


def _dilated(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    padded = np.pad(mask, 1)
    tall = padded[:-2] | padded[1:-1] | padded[2:]
    return tall[:, :-2] | tall[:, 1:-1] | tall[:, 2:]


def frame_heat(tiles: list[tuple[Box, Heat]], size: tuple[int, int], scale: float = 1) -> Heat:
    """The heat at each pixel of a frame that is `size` once it is scaled by `scale`.

    Where tiles overlap the hotter counts, and outside them it is 0.
    """
    canvas = np.zeros(size[::-1], np.float32)
    for box, heat in tiles:
        left, right = (round(scale * x) for x in (box.x, box.x + box.width))
        top, bottom = (round(scale * y) for y in (box.y, box.y + box.height))
        part = canvas[top:bottom, left:right]
        if part.size:
            picture = Image.fromarray(heat.astype(np.float32))
            smooth = picture.resize(part.shape[::-1], Image.Resampling.BILINEAR)
            np.maximum(part, np.asarray(smooth), out=part)
    return canvas
