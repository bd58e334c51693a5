"""Validation data carved out of the training folders, for choosing a recipe."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from embeddings import WORK

from clipdiet.data.folders import Sample, read_folders, spread
from clipdiet.data.metrics import ranks, recall
from clipdiet.pipeline.evaluate import CLASS_PROMPT
from clipdiet.runtime.encoder import Vectors


def link(samples: list[Sample], folder: Path) -> Path:
    """A folder of these photos with their captions, and without their labels."""
    if not folder.exists():
        folder.mkdir(parents=True)
        for number, sample in enumerate(samples):
            (folder / f"{number}{sample.path.suffix}").symlink_to(sample.path.resolve())
            (folder / f"{number}.txt").write_text("\n".join(sample.captions), "utf-8")
    return folder


@dataclass(frozen=True)
class Holdout:
    """1,000 captioned photos, then about 570 of objects. `train` has none of them, and no label."""

    train: Path
    captioned: list[Sample]
    objects: list[Sample]

    @classmethod
    def carve(cls, data: Path, most: int) -> "Holdout":
        flickr, caltech, variety = (
            read_folders([data / name])[0]
            for name in ("flickr8k/train", "caltech101/train", "variety")
        )
        held = cls(WORK / f"train-{most}", flickr[::6], caltech[::4])
        del flickr[::6], caltech[::4]
        link(spread(flickr + caltech + variety, most), held.train)
        return held

    @property
    def paths(self) -> list[Path]:
        return [sample.path for sample in self.captioned + self.objects]

    @property
    def labels(self) -> list[str]:
        return sorted({str(sample.label) for sample in self.objects})

    @property
    def texts(self) -> list[str]:
        prompts = [CLASS_PROMPT.format(label.replace("_", " ")) for label in self.labels]
        return [text for sample in self.captioned for text in sample.captions] + prompts

    def score(self, photos: Vectors, texts: Vectors) -> tuple[float, float]:
        """Text-to-image R@5 and zero-shot top-1, from the vectors of `paths` and of `texts`."""
        count = len(self.captioned)
        owners = np.repeat(np.arange(count), [len(s.captions) for s in self.captioned])
        found = ranks(texts[: len(owners)], photos[:count], owners, np.arange(count))
        truth = np.searchsorted(self.labels, [sample.label for sample in self.objects])
        named = ranks(photos[count:], texts[len(owners) :], truth, np.arange(len(self.labels)))
        return recall(found).r5, recall(named).r1
