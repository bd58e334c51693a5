"""Which photos and texts meet in each step."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from clipdiet.distill.corpus import Corpus

Positions = NDArray[np.int64]

_FEWEST_STEPS = 4
_PHOTOS_FOR_TEXTS = 1024
_VALIDATION_TEXTS = 1500


@dataclass(frozen=True)
class Batch:
    """Positions in the corpus. Text i is a caption of photo i, for each i below `paired`."""

    photos: Positions
    texts: Positions
    paired: int = 0


@dataclass(frozen=True)
class Batches:
    """An epoch is one pass over the training photos, or over the texts if `by_text`."""

    corpus: Corpus
    size: int
    seed: int
    by_text: bool = False

    @property
    def _items(self) -> Positions:
        return self.corpus.training_texts if self.by_text else np.array(self.corpus.split.train)

    @cached_property
    def _per_pass(self) -> int:
        return math.ceil(len(self._items) / self.size)

    @property
    def steps(self) -> int:
        """Steps in an epoch. A small set is passed over several times."""
        return max(_FEWEST_STEPS, self._per_pass)

    def training(self, step: int) -> Batch:
        turn, number = divmod(step, self._per_pass)
        order = np.random.default_rng([self.seed, 0, turn]).permutation(self._items)
        chosen = order[number :: self._per_pass]
        rng = np.random.default_rng([self.seed, 1, step])
        if self.by_text:
            return Batch(rng.permutation(self.corpus.split.train)[:_PHOTOS_FOR_TEXTS], chosen)
        return self._around(chosen, rng.choice(self.corpus.training_texts, self.size), rng)

    @cached_property
    def validation(self) -> Batch:
        rng = np.random.default_rng(0)
        texts = rng.permutation(self.corpus.validation_texts)[:_VALIDATION_TEXTS]
        return self._around(np.array(self.corpus.split.validation), texts, rng)

    def _around(self, photos: Positions, others: Positions, rng: np.random.Generator) -> Batch:
        """A caption for each photo that has one, a text the teacher finds apt, and `others`."""
        captions, apt = self.corpus.captions, self.corpus.apt_texts
        captioned = [photo for photo in photos if len(captions[photo])]
        bare = [photo for photo in photos if not len(captions[photo])]
        own = [rng.choice(captions[photo]) for photo in captioned]
        near = [rng.choice(apt[photo]) for photo in (*photos, *bare)]
        rest = np.setdiff1d(np.concatenate([near, others]), own)
        return Batch(np.array(captioned + bare), np.array([*own, *rest]), len(own))
