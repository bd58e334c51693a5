"""Retrieval and classification figures, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clipdiet.runtime.bundle import Recall
from clipdiet.runtime.encoder import Vectors

Positions = NDArray[np.int64]


def _scores(queries: Vectors, gallery: Vectors) -> Iterator[tuple[slice, Vectors]]:
    step = max(1, 2**24 // len(gallery))
    for start in range(0, len(queries), step):
        yield slice(start, start + step), queries[start : start + step] @ gallery.T


def top_k(queries: Vectors, gallery: Vectors, k: int) -> Positions:
    """Exact search: the positions of each query's best `k`, best first, [queries, k at most]."""
    k = min(k, len(gallery))
    found = np.empty((len(queries), k), np.int64)
    for rows, scores in _scores(queries, gallery):
        best = np.argpartition(scores, -k, axis=1)[:, -k:]
        order = np.argsort(-np.take_along_axis(scores, best, 1), axis=1, kind="stable")
        found[rows] = np.take_along_axis(best, order, 1)
    return found


def ranks(
    queries: Vectors, gallery: Vectors, query_keys: Positions, gallery_keys: Positions
) -> Positions:
    """How many wrong answers come before each query's first right one. A tie counts against.

    An answer is right if its key equals the query's.
    """
    found = np.empty(len(queries), np.int64)
    for rows, scores in _scores(queries, gallery):
        right = query_keys[rows, None] == gallery_keys
        best = scores.max(1, where=right, initial=-np.inf, keepdims=True)
        found[rows] = ((scores >= best) & ~right).sum(1)
    return found


def recall(found: Positions) -> Recall:
    """Recall at 1, 5 and 10, in percent, from the result of `ranks`."""
    return Recall(*(round(100 * float(np.mean(found < k)), 2) for k in (1, 5, 10)))


def recall_both_ways(
    photos: Vectors, captions: Vectors, owners: Positions
) -> tuple[Recall, Recall]:
    """Recall from text to image, and from image to text. Caption i is of photo `owners[i]`."""
    captioned = np.unique(owners)
    return (
        recall(ranks(captions, photos, owners, np.arange(len(photos)))),
        recall(ranks(photos[captioned], captions, captioned, owners)),
    )


@dataclass(frozen=True)
class NameSearch:
    """How well a bare name, such as "dog", finds the photos that show it. In percent."""

    names: int
    first: float
    """The names whose first hit shows them."""
    precision: float
    """R-precision: for a name that n photos show, the share of those among its first n hits."""


def search_by_name(names: Vectors, photos: Vectors, shown_in: Sequence[Positions]) -> NameSearch:
    """Measure the search of `photos` by `names`, each of which the photos `shown_in` show."""
    found = top_k(names, photos, max(map(len, shown_in)))
    right = [np.isin(hits[: len(own)], own) for hits, own in zip(found, shown_in, strict=True)]
    first, precision = np.mean([(hits[0], hits.mean()) for hits in right], axis=0)
    return NameSearch(len(names), round(100 * float(first), 2), round(100 * float(precision), 2))


def agreement(found: Positions, truth: Positions) -> NDArray[np.bool_]:
    """Which entries of each row of `truth` are in that row of `found`. Its mean is the overlap."""
    return np.asarray((truth[:, :, None] == found[:, None, :]).any(2))


def auroc(negatives: ArrayLike, positives: ArrayLike) -> float:
    """The chance that a positive scores above a negative, where a tie counts half."""
    values = np.union1d(negatives, positives)
    sides = (np.searchsorted(values, side) for side in (negatives, positives))
    return auroc_of_counts(*(np.bincount(side, minlength=len(values)) for side in sides))


def auroc_of_counts(negatives: NDArray[np.integer], positives: NDArray[np.integer]) -> float:
    """`auroc`, from how many of each have each score, in rising order."""
    below = np.cumsum(negatives) - negatives / 2
    return float(below @ positives / negatives.sum() / positives.sum())
