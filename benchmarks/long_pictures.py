"""How well a caption finds a panorama or a long screenshot that its photo is a part of.

    python benchmarks/long_pictures.py DATA [--split train] [--model teacher]

200 of 1,000 Flickr8k photos are joined into long pictures, and the other 800 stay as they are.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from clipdiet.data.folders import read_folders, spread
from clipdiet.gallery import long_pictures
from clipdiet.gallery.gallery import Gallery
from clipdiet.gallery.query import find_hits
from clipdiet.gallery.scope import Scope
from clipdiet.pipeline.index import index
from clipdiet.teachers.load import load_model

JOINED = 200
# Photos in a row, the axis that they are joined on, and the share of a photo left blank after each.
SHAPES = {"alone": (1, 1, 0), "2:1": (2, 1, 0), "4:1": (4, 1, 0), "screenshot": (10, 0, 0.3)}


def remembering(encode, key_of):
    """Every row of the table asks the same questions of mostly the same photos."""
    known = {}

    def encode_new(items):
        keys = list(map(key_of, items))
        if new := [i for i, key in enumerate(keys) if key not in known]:
            batch = items[new] if isinstance(items, np.ndarray) else [items[i] for i in new]
            known.update(zip([keys[i] for i in new], encode(batch), strict=True))
        return np.array([known[key] for key in keys])

    return encode_new


def write_library(samples, folder, count, axis, gap):
    """Returns the file that each photo went into."""
    homes = [folder / f"long-{i // count}.png" for i in range(JOINED)]
    for start in range(0, JOINED, count):
        photos = [np.asarray(Image.open(s.path).convert("RGB")) for s in samples[start:][:count]]
        blank = np.full_like(photos[0], 255).take(range(round(gap * 224)), axis)
        joined = np.concatenate([piece for photo in photos for piece in (photo, blank)], axis)
        Image.fromarray(joined).save(homes[start], compress_level=1)
    for sample in samples[JOINED:]:
        homes.append(folder / sample.path.name)
        homes[-1].symlink_to(sample.path.resolve())
    return homes


def recall(gallery, model, samples, homes):
    found = [
        str(home)
        in [hit.path for hit in find_hits(gallery, model, text, None, 5, False, Scope())[0]]
        for sample, home in zip(samples, homes, strict=True)
        for text in sample.captions[:2]
    ]
    return 100 * np.mean(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", default="starter")
    arguments = parser.parse_args()
    samples = spread(read_folders([arguments.data / "flickr8k" / arguments.split])[0], 1000)
    model, usual = load_model(arguments.model), long_pictures.LONG_FROM
    model.encode_pixels = remembering(model.encode_pixels, lambda pixels: hash(pixels.tobytes()))
    model.encode_texts = remembering(model.encode_texts, str)
    print("| Pictures | Parts | R@5 of the joined photos | R@5 of 200 others |")
    for name, shape in SHAPES.items():
        for parts in [False] if name == "alone" else [False, True]:
            long_pictures.LONG_FROM = usual if parts else np.inf
            with tempfile.TemporaryDirectory() as scratch:
                (folder := Path(scratch).resolve() / "photos").mkdir()
                homes = write_library(samples, folder, *shape)
                index(folder, folder.with_name("gallery"), model)
                with Gallery.open(folder.with_name("gallery")) as gallery:
                    halves = slice(JOINED), slice(JOINED, 2 * JOINED)
                    figures = [recall(gallery, model, samples[h], homes[h]) for h in halves]
            print(f"| {name} | {parts} | {figures[0]:.1f} | {figures[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
