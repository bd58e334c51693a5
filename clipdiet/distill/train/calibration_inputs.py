"""The photos and texts of a corpus on which a student's towers are calibrated."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from clipdiet.calibration.samples import CALIBRATION_PHOTOS, Batches, photo_batches
from clipdiet.data.disk_array import Positions
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.student.student import TextTower

_TEXTS = 2048


def photo_inputs(corpus: Corpus, seed: int) -> Batches:
    return photo_batches(corpus.pixels[_shuffled(corpus, seed)[0][:CALIBRATION_PHOTOS]])


def text_inputs(corpus: Corpus, tower: TextTower, seed: int) -> Batches:
    # A padded text costs as much as a photo.
    texts = _shuffled(corpus, seed)[1][: CALIBRATION_PHOTOS if tower.padded else _TEXTS]
    return tower.batches(corpus.ids[texts], corpus.lengths[texts])


def _shuffled(corpus: Corpus, seed: int) -> tuple[Positions, Positions]:
    """The training photos and the training texts, each in a random order."""
    rng = np.random.default_rng(seed)
    return rng.permutation(corpus.train), rng.permutation(corpus.training_texts)


def with_any_tokens(batches: Batches, tower: TextTower, seed: int) -> list[Mapping[str, Tensor]]:
    """Shuffle texts of all lengths together, and give every fourth random tokens for its words.

    The prompts are English, and the ranges have to hold the teacher's other languages too.
    """
    generator = torch.Generator().manual_seed(seed)
    tokens, mask = (torch.cat([batch[name] for batch in batches]) for name in ("tokens", "mask"))
    order = torch.randperm(len(tokens), generator=generator)
    tokens, mask = tokens[order], mask[order]
    # Neither the first token nor the last, which may be markers.
    is_word = (mask.roll(-1, 2) * mask).bool()
    is_word[:, :, 0] = False
    drawn = torch.randint(len(tower.table), is_word[::4].shape[:3], generator=generator)
    tokens[::4] = torch.where(is_word[::4], tower.table.detach()[drawn], tokens[::4])
    size = len(batches[0]["tokens"])
    return [
        {"tokens": x, "mask": m} for x, m in zip(tokens.split(size), mask.split(size), strict=True)
    ]
