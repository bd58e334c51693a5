"""What a folder's captions or class folders let a model be asked, and how it is scored."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from clipdiet.data.folders import Sample
from clipdiet.data.metrics import (
    NameSearch,
    Positions,
    ranks,
    recall,
    recall_both_ways,
    search_by_name,
)
from clipdiet.data.prompts import subjects
from clipdiet.runtime.bundle import Recall
from clipdiet.runtime.encoder import Vectors

CLASS_PROMPT = "a photo of a {}."


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Percentages, or None where the data cannot give them."""

    text_to_image: Recall | None = None
    image_to_text: Recall | None = None
    top1: float | None = None
    by_name: NameSearch | None = None


@dataclass(frozen=True, eq=False)
class Questions:
    """The texts to embed for some photos, with the right answers."""

    sentences: list[str]
    """The captions, or a prompt for each class."""
    captioned: bool
    answers: Positions
    """The photo of each caption, or the class of each photo."""
    names: dict[str, Positions]
    """Bare names, each with the photos that show it."""

    @classmethod
    def from_captions(cls, samples: Sequence[Sample]) -> "Questions":
        """A photo shows an everyday thing if half of its captions name that."""
        things = {name + end: name for name in subjects()["things"] for end in ("es", "s", "")}
        shown: dict[str, list[int]] = defaultdict(list)
        for row, sample in enumerate(samples):
            named = Counter(name for text in sample.captions for name in _named(text, things))
            for name, count in named.items():
                if 2 * count >= len(sample.captions):
                    shown[name].append(row)
        captions = [text for sample in samples for text in sample.captions]
        owners = np.repeat(np.arange(len(samples)), [len(s.captions) for s in samples])
        return cls(captions, True, owners, {name: np.array(shown[name]) for name in sorted(shown)})

    @classmethod
    def from_labels(cls, labels: Sequence[str], classes: Sequence[str]) -> "Questions":
        """`labels` has one of `classes` for each photo."""
        places = {label: at for at, label in enumerate(classes)}
        truth = np.array([places[label] for label in labels])
        names = [label.replace("_", " ") for label in classes]
        shown = {names[at]: np.flatnonzero(truth == at) for at in np.unique(truth)}
        return cls([CLASS_PROMPT.format(name) for name in names], False, truth, shown)

    def embed(self, encode: Callable[[list[str]], Vectors]) -> Vectors:
        """The vectors that `score` takes."""
        return encode([*self.sentences, *self.names])

    def score(self, photos: Vectors, texts: Vectors) -> Scores:
        sentences, names = np.split(texts, [len(self.sentences)])
        by_name = search_by_name(names, photos, [*self.names.values()]) if self.names else None
        if self.captioned:
            there, back = recall_both_ways(photos, sentences, self.answers)
            return Scores(text_to_image=there, image_to_text=back, by_name=by_name)
        found = ranks(photos, sentences, self.answers, np.arange(len(sentences)))
        return Scores(top1=recall(found).r1, by_name=by_name)


def _named(caption: str, things: dict[str, str]) -> set[str]:
    """The things of one or two words that a caption has. A hot dog is no dog."""
    words = re.findall("[a-z]+", caption.lower())
    found = set()
    while words:
        length = 2 if " ".join(words[:2]) in things else 1
        found.add(things.get(" ".join(words[:length]), ""))
        del words[:length]
    return found - {""}
