"""The stages of a warm start that must not forget.

Each is held to the starting model on the replay set, and is then taken back as far as needed to
keep the drift within the recipe's. The drift is how far the old data's scores have moved. The
hubness correction and the weights' grids stay as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from clipdiet.calibration.quantize import requantize
from clipdiet.calibration.samples import CALIBRATION_PHOTOS, Batches, photo_batches
from clipdiet.data.disk_array import Positions, some
from clipdiet.distill.continual.head import adapt_head, with_one
from clipdiet.distill.continual.replay import ReplaySet, largest_step, price
from clipdiet.distill.recipe import Stage
from clipdiet.distill.train.embedders import Embedder, PhotoEmbedder, Precomputed, TextEmbedder
from clipdiet.distill.train.stages import Schedule, Stages
from clipdiet.distill.train.trainer import Curve, Distiller
from clipdiet.runtime.pixels import Pixels

# The recipe's learning rates are those for towers that know nothing yet.
_RATES = {"image": 0.3, "text": 0.05, "tune": 0.3}
# The image tower's share of the drift, where the text tower trains after it.
_IMAGE_SHARE = 0.85
# A stage is left out once this share of the allowed drift is spent.
_NEARLY_ALL = 0.95


@dataclass
class ContinualStages(Stages):
    """Trains a warm start, and replays old data so that it keeps its answers to them."""

    earlier: Sequence[Pixels]
    """Photos that the run of the starting model kept."""

    def __post_init__(self) -> None:
        recipe = self.recipe
        start = self.student.unrounded()
        start.text.network.int8 = not self.plan.train_text
        slower: dict[str, Any] = {
            name: _slower(getattr(recipe, name), share) for name, share in _RATES.items()
        }
        # Dropout would count as drift.
        self.recipe = replace(recipe, **slower, dropout=0, drop_path=0)
        self.replay = ReplaySet.gather(
            self.corpus,
            start,
            self.earlier,
            self.plan.train_text,
            self.folder / "memory",
            recipe.seed,
            self.cluster,
        )

    def schedule(self) -> Schedule:
        new_ranges = not self.plan.keep_ranges
        return [
            (self.adapt, bool(self.recipe.head.epochs)),
            (self.image, new_ranges),
            (self.text, self.plan.train_text),
            (self.tune, new_ranges),
            (self.retext, self.plan.train_text),
            (self.calibrate, True),
        ]

    def adapt(self) -> Curve:
        """Fit the image tower's head to the new photos, as far as the allowed drift lets it."""
        student, replay = self.student.eval(), self.replay
        self._cache_later_inputs(self._cache, student.image)
        self._cache_later_inputs(replay.cache, replay.start.image)
        features = self._cache.features(student.image)
        texts = self._cache.texts(student.text)
        old_features = replay.cache.features(replay.start.image)
        targets = replay.targets()

        def spent(head: Tensor) -> float:
            def photos(rows: Positions) -> Tensor:
                return F.normalize(with_one(torch.from_numpy(old_features[rows])) @ head)

            return replay.drift({**targets, "photos": photos}, targets) / self._limit("adapt")

        def solve() -> Curve:
            old = torch.from_numpy(old_features[replay.training_pictures])
            return adapt_head(student.image, self.corpus, features, texts, old, spent, self.recipe)

        return self.cluster.update(student, solve)

    def _limit(self, stage: str) -> float:
        """The drift that is allowed by the end of `stage`."""
        shared = self.plan.train_text and stage in ("adapt", "image")
        return self.recipe.drift * (_IMAGE_SHARE if shared else 1)

    def _run(self, name: str, distiller: Distiller, title: str) -> Curve | None:
        """Train with replay, and then take back as much of the change as the drift demands.

        The head gains most for its drift, so the later stages get only what it has left.
        """
        targets = self.replay.targets()
        embedders = {role: self._on_old_data(role, distiller.embedder(role)) for role in targets}

        def spent() -> float:
            return self.replay.drift(embedders, targets) / self._limit(name)

        spent_before = self.cluster.first(spent)
        if spent_before > _NEARLY_ALL:
            return None
        for role, embedder in embedders.items():
            if not isinstance(embedder, Precomputed):
                distiller.replay(role, embedder, targets[role], partial(self.replay.draw, role))
        before = {p: p.detach().clone() for p in distiller.parameters() if p.requires_grad}
        curve = super()._run(name, distiller, title)
        gain = curve.validation[0] - min(curve.validation) if curve else 0
        after = {p: p.detach().clone() for p in before}

        @torch.no_grad()
        def move(share: float) -> None:
            for parameter, first in before.items():
                parameter.copy_(first.lerp(after[parameter], share))

        def allowed(share: float) -> bool:
            move(share)
            spent_now = spent()
            return spent_now <= 1 and price(spent_now) - price(spent_before) <= share * gain

        move(self.cluster.first(lambda: largest_step(allowed)))
        return curve

    def _on_old_data(self, role: str, embedder: object) -> Embedder:
        """An embedder with the weights of `embedder` that reads the replay set, not the corpus."""
        cache = self.replay.cache
        image, text = self.student.image, self.student.text
        if isinstance(embedder, PhotoEmbedder):
            rows = cache.photos(image, embedder.cut)
            return PhotoEmbedder(image, embedder.cut, rows, embedder.head, None)
        if isinstance(embedder, TextEmbedder):
            return TextEmbedder(text, cache.corpus)
        return Precomputed(cache.vectors(image) if role == "photos" else cache.texts(text))

    def _quantize(self, tower: str, batches: Batches) -> None:
        old = self.replay.corpus
        if tower == "image":
            count = min(CALIBRATION_PHOTOS, 2 * len(self.corpus.train))
            replayed = photo_batches(old.pixels[some(self.replay.training_pictures, count)])
        else:
            rows = slice(CALIBRATION_PHOTOS)
            replayed = self.student.text.batches(old.ids[rows], old.lengths[rows])
        start = self.replay.start.networks[tower]
        requantize(self.student.networks[tower], start, batches, replayed, self.plan.keep_ranges)


def _slower(stage: Stage, share: float) -> Stage:
    text_rate = stage.text_learning_rate and share * stage.text_learning_rate
    return replace(stage, learning_rate=share * stage.learning_rate, text_learning_rate=text_rate)
