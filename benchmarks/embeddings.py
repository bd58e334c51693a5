"""The teacher's embeddings of the benchmark data, and synthetic galleries drawn like them."""

import argparse
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from clipdiet.data.folders import read_folders, spread
from clipdiet.data.prompts import generated_prompts
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.pixels import load_pixels
from clipdiet.storage import digest

WORK = Path("build/benchmarks")


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    return parser


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{len(names)} x {names[0]}" if names else platform.machine()


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


@dataclass(frozen=True)
class Embeddings:
    """`photos`, `captions`, `prompts` and `words` are for training, the rest for measuring."""

    photos: Vectors
    captions: Vectors
    prompts: Vectors
    words: Vectors
    test_photos: Vectors
    test_captions: Vectors
    owners: np.ndarray
    objects: Vectors
    labels: Vectors

    @property
    def wide_queries(self) -> Vectors:
        """Captions, label prompts and single words."""
        return np.vstack([self.captions, self.prompts, self.words])


def embeddings(data: Path) -> Embeddings:
    """Computed once, and then read from `WORK`."""
    file = WORK / "embeddings.npz"
    if not file.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        np.savez(file, **_compute(data))
    return Embeddings(**np.load(file))


def teacher_photos(teacher, paths: list[Path]) -> Vectors:
    """The teacher's embeddings, through its cache."""
    from clipdiet.distill.corpus.photos import photo_cache

    def batch(paths: list[Path]) -> np.ndarray:
        def embed(at: list[int]) -> np.ndarray:
            pixels = [load_pixels(paths[i], teacher.image_size) for i in at]
            return teacher.encode_pixels(np.stack(pixels))

        return photo_cache(teacher).fetch([b"p" + digest(path) for path in paths], embed)

    parts = [batch(paths[i : i + 32]) for i in range(0, len(paths), 32)]
    return unit(np.vstack(parts, dtype=np.float32))


def teacher_texts(teacher, sentences: list[str]) -> Vectors:
    from clipdiet.teachers.cache import cached_texts

    return unit(cached_texts(teacher, sentences).astype(np.float32))


def _compute(data: Path) -> dict[str, np.ndarray]:
    from clipdiet.teachers.clip_tokenizer import whole_words
    from clipdiet.teachers.load import load_teacher

    teacher = load_teacher()
    train = read_folders(data / name for name in ("flickr8k/train", "caltech101/train", "variety"))[
        0
    ]
    test, objects = (read_folders([data / name / "test"])[0] for name in ("flickr8k", "caltech101"))

    def photos(samples: list) -> Vectors:
        return teacher_photos(teacher, [sample.path for sample in samples])

    texts = partial(teacher_texts, teacher)
    names = sorted({sample.label.replace("_", " ") for sample in objects})
    return {
        "photos": photos(train),
        "captions": texts([text for sample in train for text in sample.captions]),
        "prompts": texts(generated_prompts()),
        "words": texts(spread(list(whole_words()), 2000)),
        "test_photos": photos(test),
        "test_captions": texts([text for s in test for text in s.captions]),
        "owners": np.array([row for row, sample in enumerate(test) for _ in sample.captions]),
        "objects": photos(objects),
        "labels": texts([f"a photo of a {name}." for name in names]),
    }


def synthetic(real: Vectors, count: int, seed: int, chunk: int = 50_000) -> Iterator[Vectors]:
    """Unit vectors with the mean and covariance of `real`, and some of its clusters.

    Each is 0.6 of a real vector and 0.8 of a Gaussian draw, both about the mean.
    """
    rng, mean = np.random.default_rng(seed), real.mean(0)
    root = 0.8 * np.linalg.cholesky(np.cov(real.T) + 1e-9 * np.eye(len(mean))).T.astype(np.float32)
    anchors = mean + 0.6 * (real - mean)
    for start in range(0, count, chunk):
        size = min(chunk, count - start)
        # After the product, uniform noise of unit variance is as Gaussian, and quicker to draw.
        noise = (rng.random((size, len(mean)), np.float32) - 0.5) @ (root * np.float32(12**0.5))
        yield unit(noise + anchors[rng.integers(len(real), size=size)])
