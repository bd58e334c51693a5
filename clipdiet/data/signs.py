"""Draw the demo's own domain: painted signs on walls and on the ground, each with its caption."""

import csv
from importlib.resources import files
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from clipdiet.data.prompts import with_article

_SIZE, _FINER = 224, 2
_COLOURS = {
    "red": (210, 30, 35),
    "orange": (245, 135, 20),
    "yellow": (245, 220, 30),
    "green": (30, 160, 60),
    "blue": (30, 80, 215),
    "purple": (130, 45, 170),
    "pink": (250, 140, 190),
    "white": (245, 245, 245),
    "black": (15, 15, 15),
}
# Each is one of scikit-image's grey textures, with the colours of its shadows and its lights.
_GROUNDS = {
    "on a brick wall": ("brick.png", "#4a1c10", "#f0b090"),
    "on the grass": ("grass.png", "#10280a", "#a8cc70"),
    "on gravel": ("gravel.png", "#282420", "#ddd6c8"),
}


def _around(radii: list[float]) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.c_[np.sin(angles), -np.cos(angles)] * np.c_[radii]


def _outlines() -> dict[str, np.ndarray]:
    """The corners of each shape, within the unit circle."""
    turn = np.linspace(0, 2 * np.pi, 60)
    heart = np.c_[np.sin(turn) ** 3, -np.cos(np.outer(turn, [1, 2, 3])) @ (0.8, -0.32, -0.12)]
    arm = np.array([(-0.3, -0.3), (-0.3, -1), (0.3, -1)])
    quarter = np.array([(0, 1), (-1, 0)])
    arrow = [(-1, -0.25), (0.2, -0.25), (0.2, -0.7), (1, 0), (0.2, 0.7), (0.2, 0.25), (-1, 0.25)]
    return {
        "circle": _around([0.9] * 60),
        "triangle": _around([1.1] * 3),
        "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * 0.75,
        "star": _around([1.1, 0.45] * 5),
        "heart": heart,
        "cross": np.vstack([arm @ np.linalg.matrix_power(quarter, n) for n in range(4)]),
        "arrow": np.array(arrow),
    }


def draw_signs(folder: Path, count: int) -> Path:
    """Fill `folder` with so many pictures and their `captions.csv`. They are always the same."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    outlines = _outlines()
    grounds = {place: _ground(*how) for place, how in _GROUNDS.items()}
    kinds = list(product(_COLOURS, outlines, grounds))
    rows = [("image", "caption")]
    for number in range(count):
        colour, shape, place = kinds[number % len(kinds)]
        name = f"{colour}-{shape}-{number}.jpg"
        _sign(grounds[place], outlines[shape], _COLOURS[colour], rng).save(
            folder / name, quality=90
        )
        rows.append((name, f"{with_article(colour)} {shape} {place}"))
    with (folder / "captions.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return folder


def _ground(name: str, dark: str, light: str) -> Image.Image:
    with (files("skimage") / "data" / name).open("rb") as file:
        return ImageOps.colorize(Image.open(file).convert("L"), dark, light)


def _sign(
    ground: Image.Image, outline: np.ndarray, colour: tuple[int, ...], rng: np.random.Generator
) -> Image.Image:
    side, fine = rng.uniform(0.35, 0.9) * ground.width, _FINER * _SIZE
    left, top = rng.uniform(0, ground.width - side, 2)
    picture = ground.resize((fine, fine), box=(left, top, left + side, top + side))
    angle, radius = rng.normal(0, 0.15), rng.uniform(0.16, 0.36)
    turn = np.array([(np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle))])
    corners = fine * (rng.uniform(radius, 1 - radius, 2) + radius * outline @ turn)
    shade = np.clip(np.add(colour, rng.normal(0, 10, 3)), 0, 255).astype(int)
    ImageDraw.Draw(picture).polygon([*corners.flat], tuple(shade.tolist()))
    return picture.reduce(_FINER)
