"""The chance that a search has found what was asked for, as a logistic model of its best hits.

Some photos are near to all texts, and a large gallery has something near to any, so a cosine
alone says little.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.score_scale import CLIP_SCALE, STUDENT_SCALE, ScoreScale

CANDIDATES = 20
"""How many of the best hits are looked at."""

# A larger gallery counts as one of this size: more photos are no reason to doubt a good hit.
_MOST_ITEMS = 4000

SearchVerdict = Literal["match", "unsure", "none"]


@dataclass(frozen=True)
class Evidence:
    fit: float
    """How well the query suits the best of the hits."""
    per_score: float
    """How much `fit` falls for each unit by which a hit's score is lower."""
    items: int
    """The gallery's photos and frames, up to `_MOST_ITEMS`."""


@dataclass(frozen=True)
class RelevanceModel:
    """The log-odds of a match are `per_fit * fit + per_size * log(items) + bias`."""

    per_fit: float
    per_size: float
    bias: float
    none_below: float
    """A chance that few searches fall below when their first hit is right."""

    def chance(self, fit: NDArray, items: NDArray | int) -> NDArray:
        odds = self.per_fit * fit + self.per_size * np.log(items) + self.bias
        return (1 + np.tanh(odds / 2)) / 2


# By whether the query is a text, and whether the gallery's vectors are a teacher's. They come from
# `benchmarks/relevance.py --fit`.
MODELS = {
    (True, False): RelevanceModel(1.29, -0.32, -1.97, 0.2),
    (False, False): RelevanceModel(6.14, -0.18, -3.01, 0.15),
    (True, True): RelevanceModel(1.71, -0.46, -2.38, 0.17),
    (False, True): RelevanceModel(7.88, -0.24, -2.79, 0.16),
}


def text_evidence(query: Vectors, hits: Vectors, rivals: Vectors, items: int) -> Evidence:
    """The standard score of the query among `rivals`, other queries, at the hit that it suits best.

    `hits` are the best of a gallery's `items`. A picture that is unlike a photo has scores that
    lie close together for all texts, so a small lead counts for more there.
    """
    others = hits @ rivals.T  # [hits, rivals]
    spreads = others.std(1) + 1e-6
    fits = (hits @ query - others.mean(1)) / spreads
    return Evidence(float(fits.max()), float(1 / spreads.mean()), min(items, _MOST_ITEMS))


def as_fitted(evidence: Evidence, scale: ScoreScale, of_teacher: bool) -> Evidence:
    """A text's evidence from a model of `scale`, in the units of the one that `MODELS` fit."""
    # A threshold lies between present things, which stand out further in a better model, and
    # absent ones, which do not.
    factor = scale.lead_over(CLIP_SCALE if of_teacher else STUDENT_SCALE) ** 0.5
    return Evidence(evidence.fit / factor, evidence.per_score / factor, evidence.items)


def example_evidence(query: Vectors, hits: Vectors, mean: Vectors, items: int) -> Evidence:
    """The best cosine of the query and a hit, about the `mean` of photos."""
    cosines = unit(hits - mean) @ unit(query - mean)
    return Evidence(float(cosines.max()), 1, min(items, _MOST_ITEMS))


def relevance(evidence: Evidence, scores: NDArray, by_text: bool, of_teacher: bool) -> NDArray:
    """For each of `scores`, best first: the chance of a match if it were the best."""
    fits = evidence.fit - evidence.per_score * (scores[0] - scores)
    return MODELS[by_text, of_teacher].chance(fits, evidence.items)


def verdict(chance: float, by_text: bool, of_teacher: bool) -> SearchVerdict:
    """What to tell the user, given the relevance of the first hit."""
    if chance < MODELS[by_text, of_teacher].none_below:
        return "none"
    return "unsure" if chance < 0.5 else "match"
