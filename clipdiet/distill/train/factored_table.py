"""A token table while it trains: a projection of the teacher's rows, and a correction for each.

A corpus shows only some of a large vocabulary's tokens. The projection carries what is learnt of
those over to the others, in all of the teacher's languages.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.student.student import TextTower
from clipdiet.distill.train.embedders import TextEmbedder
from clipdiet.distill.train.init_tokens import token_counts

# The projection's weights are stored so much larger, which makes their steps small.
_GAIN = 16.0


class FactoredTable(TextEmbedder):
    """Runs and trains the text tower, with this in place of its own table."""

    teacher_rows: Tensor

    def __init__(
        self, tower: TextTower, teacher_rows: Tensor, corpus: Corpus, dropout: float
    ) -> None:
        """`teacher_rows` has one row, of unit variance, for each of the tower's.

        `dropout` is how often a token goes without its correction, and has the projection alone.
        """
        super().__init__(tower, corpus)
        assert tower.rows is not None
        self.rows, self.dropout = tower.rows, dropout
        tower.table.requires_grad_(False)
        self.register_buffer("teacher_rows", teacher_rows, persistent=False)
        seen = np.unique(self.rows[np.flatnonzero(token_counts(corpus, len(self.rows)))])
        # Only the rows that the corpus uses have a correction. The others have the first, of 0.
        self.corrections = np.zeros(len(tower.table), np.int64)
        self.corrections[seen] = 1 + np.arange(len(seen))
        width = tower.table.shape[1]
        self.weight = nn.Parameter(torch.zeros(width, teacher_rows.shape[1]))
        self.table = nn.Parameter(torch.zeros(1 + len(seen), width))

    def embed(self, ids: NDArray[np.int32]) -> Tensor:
        rows, places = np.unique(self.rows[ids], return_inverse=True)
        projected, corrections = self._parts(rows.astype(np.int64))
        if self.training:
            corrections = corrections * (torch.rand_like(corrections[:, :1]) >= self.dropout)
        return F.embedding(torch.tensor(places, device=self.device), projected + corrections)

    @torch.no_grad()
    def fold(self) -> None:
        """Put the trained rows into the tower's own table."""
        projected, corrections = self._parts(np.arange(len(self.tower.table)))
        self.tower.table.copy_(projected + corrections).requires_grad_(True)

    def _parts(self, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        at, own = (torch.tensor(x, device=self.device) for x in (rows, self.corrections[rows]))
        projected = self.tower.table[at] + F.linear(self.teacher_rows[at], self.weight) / _GAIN
        return projected, F.embedding(own, self.table, padding_idx=0)
