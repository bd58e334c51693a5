"""Drawn pictures of surfaces and parts, no two alike."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

KINDS = ("grain", "spots", "streaks")


def surface(kind, seed, size=(160, 160)):
    rng, (width, height) = np.random.default_rng([seed, KINDS.index(kind)]), size
    cells = {"grain": (3, 3), "spots": (14, 14), "streaks": (40, 2)}[kind]
    coarse = rng.normal(0, 1, (height // cells[1], width // cells[0])).astype(np.float32)
    smooth = np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))
    shades = rng.uniform(110, 140) + rng.uniform(20, 28) * smooth + rng.normal(0, 2, smooth.shape)
    return Image.fromarray(np.clip(shades, 0, 255).astype(np.uint8))


def washer(seed, cracked=False):
    """A part in a fixture: from one to the next, only the light and the sensor's noise change."""
    rng, picture = np.random.default_rng(seed), Image.new("L", (200, 200), 40)
    pen = ImageDraw.Draw(picture)
    pen.ellipse((30, 30, 170, 170), fill=180)
    pen.ellipse((75, 75, 125, 125), fill=40)
    if cracked:
        pen.line((120, 100, 168, 112), fill=60, width=2)
    shades = np.asarray(picture.filter(ImageFilter.GaussianBlur(1))) * rng.uniform(0.97, 1.03)
    return Image.fromarray((shades + rng.normal(0, 2, shades.shape)).astype(np.uint8))


def save(folder, pictures):
    folder.mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number:03}.png", compress_level=1)
    return folder


def class_folders(folder, count=8, names=KINDS):
    for kind, name in zip(KINDS, names, strict=False):
        save(folder / name, [surface(kind, seed) for seed in range(count)])
    return folder
