"""Frames for the tests of classifiers, and what a classifier makes of them."""

import numpy as np
from PIL import Image, ImageDraw

from tests.surfaces import KINDS, surface

NEW = [surface(kind, seed) for kind in KINDS for seed in range(100, 110)]
TRUTH = np.repeat(KINDS, 10)
SPOT = 110, 45
NOISE = np.random.default_rng(1).integers(0, 256, (300, 300, 3), np.uint8)
BLANKS = [*(Image.new("L", (320, 240), grey) for grey in (0, 125, 255)), Image.fromarray(NOISE)]


def labels(classifier, frames):
    results = list(classifier.classify_all(frames))
    assert not any(result.error for result in results)
    return np.array([result.label for result in results])


def share(classifier, frames, label):
    return np.mean(labels(classifier, frames) == label)


def marked(seed, depth=0.8):
    """A good part with a dark spot at SPOT."""
    picture = surface("grain", 200 + seed)
    mask = Image.new("L", picture.size)
    ImageDraw.Draw(mask).circle(SPOT, 8, round(255 * depth))
    picture.paste(0, mask=mask)
    return picture


def strip(seed, odd_at=None):
    picture = surface("grain", seed, (1280, 160))
    if odd_at is not None:
        picture.paste(surface("streaks", seed), (odd_at, 0))
    return picture
