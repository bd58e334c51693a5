"""Other views of a photo, and other wordings of a sentence.

The methods are RandAugment (Cubuk et al., 2019, arXiv:1909.13719), MixUp (Zhang et al., 2017,
arXiv:1710.09412), and two of EDA's (Wei and Zou, 2019, arXiv:1901.11196).
"""

import io

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torchvision.transforms import RandAugment

from clipdiet.data import wordnet
from clipdiet.distill.recipe import Augment
from clipdiet.runtime.pixels import Pixels


def view(photo: Pixels, other: Pixels, seed: bytes, how: Augment) -> tuple[Pixels, bool]:
    """A view of the whole frame, never a crop, and whether `other` was mixed into it."""
    rng = np.random.default_rng(list(seed))
    if rng.random() < how.mirror:
        photo = photo[:, ::-1]
    if how.rand_augment:
        torch.manual_seed(int(rng.integers(2**62)))
        change = _WholeFrame(how.rand_augment, how.magnitude)
        photo = np.asarray(change(Image.fromarray(photo)))
    mixed = rng.random() < how.mixup
    if mixed:
        share = rng.uniform(0.5, 0.9)
        photo = np.rint(share * photo + (1 - share) * other).astype(np.uint8)
    return photo, mixed


def recaptured(photo: Pixels, size: int, seed: bytes, mirror: float) -> Pixels:
    """The photo at `size`, through another camera's exposure, compression and scaler."""
    rng = np.random.default_rng(list(seed))
    image = Image.fromarray(photo[:, ::-1] if rng.random() < mirror else photo)
    if rng.random() < 0.7:
        image = ImageEnhance.Brightness(image).enhance(np.exp(rng.uniform(-0.4, 0.3)))
    side = round(len(photo) * np.exp(rng.uniform(-0.3, 0.5)))
    image = image.resize((side, side), Image.Resampling.BICUBIC)
    if rng.random() < 0.5:
        image.save(compressed := io.BytesIO(), "JPEG", quality=int(rng.integers(25, 90)))
        image = Image.open(compressed)
    if rng.random() < 0.5:
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    # A board's scaler does not smooth first, and so keeps the grain and the edges of a large photo.
    image = ImageEnhance.Sharpness(image).enhance(rng.uniform(1, 3))
    return unsmoothed_bilinear(image, size)


def unsmoothed_bilinear(image: Image.Image, size: int) -> Pixels:
    """Resize as OpenCV and most hardware do: each pixel from the four nearest, at any scale."""
    whole = 0, 0, *image.size
    scaled = image.transform((size, size), Image.Transform.EXTENT, whole, Image.Resampling.BILINEAR)
    return np.asarray(scaled)


class _WholeFrame(RandAugment):
    """RandAugment without shifts, shears and turns, which push part of the picture out of view."""

    def _augmentation_space(self, num_bins: int, image_size: tuple[int, int]) -> dict:
        space = super()._augmentation_space(num_bins, image_size)
        return {op: x for op, x in space.items() if not op.startswith(("Trans", "Shear", "Rotate"))}


def reword(text: str, seed: bytes, how: Augment) -> str:
    """Replace some words by synonyms, and delete some. One always stays."""
    rng = np.random.default_rng(list(seed))
    words = text.split()
    kept = []
    for word, chance in zip(words, rng.random(len(words)), strict=True):
        if chance < how.synonyms and (others := wordnet.synonyms().get(word.lower())):
            kept.append(others[rng.integers(len(others))])
        elif chance < 1 - how.deletion:
            kept.append(word)
    return " ".join(kept or words[:1])
