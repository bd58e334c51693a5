"""Notice when frames as a whole have moved from a classifier's examples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from clipdiet.data.folders import spread
from clipdiet.data.metrics import auroc
from clipdiet.runtime.pixels import Pixels

DIFFERENCE = "difference"
"""The trait that the network sees: a frame's typical heat, or else its defect score."""

_MOST_KEPT = 100
# A trait has moved if its ranks are so many standard errors off, and its median this far.
_ERRORS, _LEAST_RATIO = 3.0, 1.1

Traits = dict[str, float]


@dataclass(frozen=True)
class Shift:
    """One trait's median in the examples and in the frames."""

    trait: str
    examples: float
    frames: float
    moved: bool


def picture_traits(pixels: Pixels) -> Traits:
    """The brightness, contrast and sharpness of a tile, [1, size, size, 3]."""
    grey = np.asarray(Image.fromarray(pixels[0]).convert("F"))
    brightness, deviation = float(grey.mean()) + 1, float(grey.std()) + 1
    curvature = sum(float(np.abs(np.diff(grey, 2, axis)).mean()) for axis in (0, 1))
    return {
        "brightness": brightness,
        "contrast": deviation / brightness,
        "sharpness": (curvature + 0.01) / deviation,
    }


def mean_traits(tiles: Sequence[Traits]) -> Traits:
    return {name: float(np.mean([tile[name] for tile in tiles])) for name in tiles[0]}


def baseline(examples: Sequence[Traits], differences: Iterable[float]) -> dict[str, tuple]:
    """What a card keeps of its examples' traits."""
    values = {name: [example[name] for example in examples] for name in examples[0]}
    values[DIFFERENCE] = list(differences)
    return {
        name: tuple(float(f"{x:.4g}") for x in spread(sorted(own), _MOST_KEPT))
        for name, own in values.items()
        if own
    }


def shifts(examples: Mapping[str, Sequence[float]], frames: Sequence[Traits]) -> list[Shift]:
    """Compare each trait by the Mann-Whitney test, which a minority of bad parts hardly moves."""
    found = []
    for trait, old in examples.items():
        new = [frame[trait] for frame in frames]
        error = ((len(old) + len(new) + 1) / (12 * len(old) * len(new))) ** 0.5
        before, now = float(np.median(old)), float(np.median(new))
        is_sure = abs(auroc(old, new) - 0.5) >= min(0.5, _ERRORS * error)
        # Frames may well be nearer to the examples than those were to each other.
        lowest = 0 if trait == DIFFERENCE else before / _LEAST_RATIO
        is_large = not lowest <= now <= before * _LEAST_RATIO
        found.append(Shift(trait, round(before, 3), round(now, 3), is_sure and is_large))
    return found
