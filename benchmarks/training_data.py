"""What the package's models are trained on, and the validation data that is carved out of it."""

import gzip
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from embeddings import WORK
from rendered import render
from timm.data import ImageNetInfo

from clipdiet.data.folders import Sample, read_folders, spread
from clipdiet.data.metrics import agreement, ranks, recall, top_k
from clipdiet.data.questions import CLASS_PROMPT
from clipdiet.distill.corpus.names import class_names, common_names, other_names
from clipdiet.runtime.encoder import Vectors

PHOTOS = ("flickr8k/train", "caltech101/train", "variety", "general")
RENDERED = 720
FLICKR30K = 145_000
"""So many of the sentences, from the first on, are Flickr30k's."""


def photo_folders(data: Path) -> list[Path]:
    """All the training photos, and the screenshots and documents that are drawn for it."""
    shown = sorted((data / "general/places").glob("*.webp"))
    return [*(data / name for name in PHOTOS), render(WORK / "rendered", RENDERED, shown)]


def write_texts(data: Path, file: Path, flickr: int, others: int, nouns: int) -> Path:
    """So many sentences of Flickr30k and of the others, and the labels that are no taught name."""
    sentences = gzip.decompress((data / "sentences.txt.gz").read_bytes()).decode().splitlines()
    names = {*common_names(), *other_names(nouns)}
    labels = [x for x in (data / "labels.txt").read_text("utf-8").splitlines() if x not in names]
    # Longer ones, and those with digits, are mostly models of cars and aircraft.
    plain = [label for label in labels if re.fullmatch("[a-z]+( [a-z]+)?", label)]
    chosen = spread(sentences[:FLICKR30K], flickr) + spread(sentences[FLICKR30K:], others)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(chosen + plain), "utf-8")
    return file


def link(samples: list[Sample], folder: Path) -> Path:
    """A folder of these photos with their captions, and without their labels."""
    if not folder.exists():
        folder.mkdir(parents=True)
        for number, sample in enumerate(samples):
            (folder / f"{number}{sample.path.suffix}").symlink_to(sample.path.resolve())
            (folder / f"{number}.txt").write_text("\n".join(sample.captions), "utf-8")
    return folder


@dataclass(frozen=True)
class Validation:
    """Photos of four domains, out of the training folders. `train` has none, and no label."""

    train: Path
    flickr: list[Sample]
    caltech: list[Sample]
    imagenet: list[Sample]
    general: list[Sample]

    HEADER = ("Flickr R@5", "Caltech top-1", "ImageNet top-1", "Overlap on `general`")

    @classmethod
    def carve(cls, data: Path, most: int) -> "Validation":
        names = "flickr8k/train", "caltech101/train", "variety/objects", "general"
        domains = [read_folders([data / name])[0] for name in names]
        steps = 6, 4, 2, 27
        held = [samples[::step] for samples, step in zip(domains, steps, strict=True)]
        for samples, step in zip(domains, steps, strict=True):
            del samples[::step]
        rest = [sample for samples in domains for sample in samples]
        return cls(link(spread(rest, most), WORK / f"train-{most}"), *held)

    @property
    def paths(self) -> list[Path]:
        return [s.path for s in (*self.flickr, *self.caltech, *self.imagenet, *self.general)]

    @property
    def text_groups(self) -> list[list[str]]:
        """The captions, the prompts of Caltech's and ImageNet's classes, and bare names."""
        captions = [text for sample in self.flickr for text in sample.captions]
        caltech = sorted({str(sample.label).replace("_", " ") for sample in self.caltech})
        imagenet = [class_names()[synset] for synset in ImageNetInfo().label_names()]
        prompts = (list(map(CLASS_PROMPT.format, names)) for names in (caltech, imagenet))
        return [captions, *prompts, common_names()[:300]]

    @property
    def texts(self) -> list[str]:
        return [text for group in self.text_groups for text in group]

    def score(
        self, photos: Vectors, texts: Vectors, teacher: tuple[Vectors, Vectors]
    ) -> list[float]:
        """The figures of `HEADER`, from the vectors of `paths` and `texts`, and the teacher's."""
        (flickr, caltech, imagenet, general), (captions, *prompts, bare) = self._parts(
            photos, texts
        )
        owners = np.repeat(np.arange(len(flickr)), [len(s.captions) for s in self.flickr])
        figures = [recall(ranks(captions, flickr, owners, np.arange(len(flickr)))).r5]
        labels = [str(sample.label).replace("_", " ") for sample in self.caltech]
        synsets = [sample.path.name.partition("_")[0] for sample in self.imagenet]
        truths = (
            np.unique(labels, return_inverse=True)[1],
            np.searchsorted(ImageNetInfo().label_names(), synsets),
        )
        for found, names, truth in zip((caltech, imagenet), prompts, truths, strict=True):
            figures.append(recall(ranks(found, names, truth, np.arange(len(names)))).r1)
        (*_, their_photos), (*_, their_names) = self._parts(*teacher)
        same = agreement(top_k(bare, general, 5), top_k(their_names, their_photos, 5))
        return [*figures, 100 * float(same.mean())]

    def _parts(self, photos: Vectors, texts: Vectors) -> tuple[list[Vectors], list[Vectors]]:
        counts = [len(x) for x in (self.flickr, self.caltech, self.imagenet)]
        lengths = [len(group) for group in self.text_groups[:-1]]
        return np.split(photos, np.cumsum(counts)), np.split(texts, np.cumsum(lengths))
