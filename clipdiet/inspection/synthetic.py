"""Other pictures of a good part: as a camera may drift to show it, and with a made-up defect."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from clipdiet.runtime.pixels import Pixels

# Sizes are shares of the picture's side.
_BLUR = 0.002, 0.005
_SCRATCH_LENGTH, _SCRATCH_WIDTH = (0.2, 0.45), (0.008, 0.016)
_SPOT_RADIUS = 0.04, 0.09
_MARGIN = 0.2
_LIGHT = 1.15, 1.35
_OVERSAMPLING = 2


def recaptured(pixels: Pixels, turn: int) -> Pixels:
    """A [1, size, size, 3] picture, brighter or darker by turns, and out of focus on most."""
    rng = np.random.default_rng([0, turn])
    gain = rng.uniform(*_LIGHT) ** (-1 if turn % 3 == 2 else 1)
    picture = ImageEnhance.Brightness(Image.fromarray(pixels[0])).enhance(gain)
    if turn % 4 != 3:
        picture = picture.filter(ImageFilter.GaussianBlur(picture.width * rng.uniform(*_BLUR)))
    return np.asarray(picture)[None]


def damaged(pixels: Pixels, turn: int) -> Pixels:
    """The picture with a scratch, a stain or a misplaced piece, by turns."""
    rng = np.random.default_rng([1, turn])
    picture = pixels[0].astype(np.float32)
    side = len(picture)
    kind = ("scratch", "stain", "scratch", "piece")[turn % 4]
    mask = _mask(side, kind == "scratch", rng)
    if kind == "piece":
        shift = rng.integers(side // 5, side // 2, 2)
        fill = np.roll(np.rot90(picture), tuple(shift), (0, 1)) * rng.uniform(0.6, 0.85)
    else:
        level = np.average(picture.mean(2), weights=mask)
        darker = level > rng.uniform(40, 110) and (level > 190 or rng.random() < 0.7)
        depth = rng.uniform(0.35, 0.7)
        fill = (1 - depth) * picture + depth * (0 if darker else 230)
    blended = picture + mask[..., None] * (fill - picture)
    return np.rint(blended).astype(np.uint8)[None]


def _mask(side: int, is_line: bool, rng: np.random.Generator) -> NDArray[np.floating]:
    """A wandering line or a ragged spot, from 0 to 1, away from the picture's edges."""
    large = _OVERSAMPLING * side
    canvas = Image.new("L", (large, large))
    centre = complex(*rng.uniform(_MARGIN, 1 - _MARGIN, 2))
    if is_line:
        angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.3, 8).cumsum()
        path = np.exp(1j * angles).cumsum() * rng.uniform(*_SCRATCH_LENGTH) / len(angles)
        points = centre + path - path.mean()
    else:
        radii = rng.uniform(*_SPOT_RADIUS) * rng.uniform(0.6, 1.3, 10)
        points = centre + radii * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))
    corners = [(large * point.real, large * point.imag) for point in points]
    if is_line:
        width = max(1, round(large * rng.uniform(*_SCRATCH_WIDTH)))
        ImageDraw.Draw(canvas).line(corners, 255, width, "curve")
    else:
        ImageDraw.Draw(canvas).polygon(corners, 255)
    return np.asarray(canvas.reduce(_OVERSAMPLING), np.float32) / 255
