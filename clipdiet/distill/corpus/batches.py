"""Which photos and texts meet in each step."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from clipdiet.data.disk_array import Positions
from clipdiet.distill.corpus.corpus import NEAREST_TEXTS, Corpus
from clipdiet.distill.corpus.database import TextKind

_FEWEST_STEPS = 4
_PHOTOS_FOR_TEXTS = 512
_VALIDATION_TEXTS = 300
_NEAREST_SHARE = 0.25
_CAPTIONS = 3


@dataclass(frozen=True)
class Batch:
    """Rows of the corpus. The first texts are captions, and `owners` are their photos' places."""

    photos: Positions
    texts: Positions
    owners: Positions


@dataclass(frozen=True)
class Batches:
    """A stage's batches, each of which follows from the seed and its step's number.

    An epoch has as many photos as there are to train on, or as many texts if `by_text`.
    """

    corpus: Corpus
    size: int
    seed: int
    domain_share: float
    by_text: bool = False
    prompt_share: float = 0
    """With `by_text`, a share of prompts to add, in place of the texts nearest to the photos."""
    _orders: dict[tuple[int, int], Positions] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """The number of steps in an epoch. A small set is passed over several times."""
        count = self.corpus.training_texts if self.by_text else len(self.corpus.train)
        return max(_FEWEST_STEPS, math.ceil(count / self.size))

    def training(self, step: int) -> Batch:
        """The batch of training step number `step`."""
        corpus = self.corpus
        rng = np.random.default_rng([self.seed, 1, step])
        photos = self._photos(step, _PHOTOS_FOR_TEXTS if self.by_text else self.size)
        if not self.by_text:
            views = photos + corpus.photos * rng.integers(corpus.views, size=len(photos))
            others = rng.integers(corpus.training_texts, size=self.size // 4)
            return self._with_texts(views, others, rng)
        if self.prompt_share:  # Each name is in only a few texts, and those are short.
            count = round(self.prompt_share * self.size)
            more = self._prompts[self._draw(3, len(self._prompts), step, count)]
        else:  # What some photo shows is what users will ask for.
            shown = rng.permutation(photos)[: round(_NEAREST_SHARE * self.size)]
            more = self._nearest_texts(shown, rng)
        texts = np.union1d(self._draw(2, corpus.training_texts, step, self.size), more)
        return Batch(photos, texts, np.empty(0, np.int64))

    @cached_property
    def _prompts(self) -> Positions:
        return self.corpus.database.of_kind(TextKind.PROMPT)

    @cached_property
    def validation(self) -> Batch:
        """The one batch of all validation photos, with their captions and some other texts."""
        corpus = self.corpus
        rng = np.random.default_rng(0)
        photos = np.concatenate([corpus.split.validation, corpus.general.validation])
        texts = rng.permutation(corpus.validation_texts)[:_VALIDATION_TEXTS]
        return self._with_texts(photos, texts, rng)

    def _photos(self, step: int, size: int) -> Positions:
        """Beside general data, the user's own photos are held to their share of a batch."""
        own, general = self._own_photos, self.corpus.general.train
        count = min(len(own), max(1, round(self.domain_share * size)) if len(general) else size)
        drawn = _each_once(own[self._draw(0, len(own), step, count)])
        return np.concatenate([drawn, general[self._draw(1, len(general), step, size - count)]])

    @cached_property
    def _own_photos(self) -> Positions:
        """The user's training photos. Those with captions teach more, and come twice if few."""
        train, ends = self.corpus.split.train, self.corpus.caption_ends
        captioned = train[ends[train + 1] > ends[train]]
        return np.concatenate([train, captioned]) if 2 * len(captioned) < len(train) else train

    def _draw(self, kind: int, total: int, step: int, count: int) -> Positions:
        """The next `count` of `total` numbers, which come in a new order in each pass."""
        count = min(count, total)
        turns, places = np.divmod(step * count + np.arange(count), max(1, total))
        drawn = np.empty(count, np.int64)
        for turn in np.unique(turns).tolist():
            if (kind, turn) not in self._orders:
                rng = np.random.default_rng([self.seed, 0, kind, turn])
                self._orders[kind, turn] = rng.permutation(total)
                self._orders.pop((kind, turn - 2), None)
            drawn[turns == turn] = self._orders[kind, turn][places[turns == turn]]
        return _each_once(drawn)

    def _nearest_texts(self, photos: Positions, rng: np.random.Generator) -> Positions:
        """For each of `photos`, one of the texts that the teacher puts nearest to it."""
        return self.corpus.nearest_texts[photos, rng.integers(NEAREST_TEXTS, size=len(photos))]

    def _with_texts(self, views: Positions, others: Positions, rng: np.random.Generator) -> Batch:
        """A batch of `views`, their captions or else their nearest texts, and `others`."""
        corpus = self.corpus
        photos = views % corpus.photos
        captions = [
            rng.permutation(texts)[: 0 if mixed else _CAPTIONS]
            for texts, mixed in zip(corpus.captions_of(photos), corpus.mixed[views], strict=True)
        ]
        counts = np.array([len(texts) for texts in captions])
        near = self._nearest_texts(photos.repeat(2 * (counts == 0)), rng)
        own = np.concatenate(captions)
        texts = np.concatenate([own, np.setdiff1d(np.concatenate([near, others]), own)])
        return Batch(views, texts, np.arange(len(views)).repeat(counts))


def _each_once(positions: Positions) -> Positions:
    return positions[np.sort(np.unique(positions, return_index=True)[1])]
