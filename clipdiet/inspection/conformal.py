"""Set the limit beyond which a frame is flagged, from the scores of examples that were left out.

With many examples this is conformal prediction. See Angelopoulos and Bates, "A Gentle Introduction
to Conformal Prediction and Distribution-Free Uncertainty Quantification" (2021). With few, that
would let the one oddest example set the limit, so it comes from a robust fit to all of them.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from clipdiet.errors import InputError
from clipdiet.runtime.card import STEPS_TO_LIMIT, examples_for_rate
from clipdiet.runtime.tiles import MOST_TILES

GOOD_PARTS_RATE, CLASSES_RATE = 0.05, 0.02
FEWEST_TESTED = 3

# With so many examples beyond the limit, no single one decides it.
_ROBUST_RANK = 3
# The deviation of the scores' logarithms on most parts, and how many examples that counts as.
_USUAL_DEVIATION, _USUAL_WEIGHT = 0.17, 6
# So many deviations above the median, an example counts as no odder.
_FENCE = 2.5
# The scale of the logistic tail, in deviations. At 0.55 it would have just that deviation.
_TAIL = 0.62
# Beyond one in twenty, rare kinds of good part make the tail heavier.
_HEAVIER = 0.1
# How far the oddest example may raise the logarithm of a limit for one in twenty.
_MOST_RAISED = 0.14
# Below so many examples, leaving one out already raises the scores much, and the reach shrinks.
_FEW = 10
_FARTHEST = 4


def examples_needed(rate: float) -> int:
    """How many examples it takes to set a limit for a false-alarm rate."""
    return max(FEWEST_TESTED, examples_for_rate(rate))


def check_enough(count: int, has_good: bool, asked_rate: float | None, copies: int = 0) -> None:
    """Raise if `count` examples are too few. `copies` are near-copies that were not counted."""
    if asked_rate and count < examples_needed(asked_rate):
        which = "good examples" if has_good else "examples in classes of two or more"
        without_copies = f", without {copies} near-copies" if copies else ""
        raise InputError(
            f"a false-alarm rate of {asked_rate:g} needs at least {examples_needed(asked_rate)} "
            f"different {which}, and there are {count}{without_copies}. "
            "n examples support a rate of 1/(n+1)."
        )


def limit_for(scores: ArrayLike, rate: float) -> float:
    """The score that `rate` of new parts exceed, from the positive `scores` of left-out ones.

    They exceed the k-th largest of n with a chance of k / (n + 1), whatever the distribution.
    """
    logs = np.sort(np.log(np.maximum(scores, 1e-9)))
    rank = int(rate * (len(logs) + 1) + 1e-9)
    if rank >= _ROBUST_RANK:
        return math.exp(logs[-rank])
    median, deviation = _robust_spread(logs)
    fenced = np.minimum(logs, median + _FENCE * deviation)
    deviation = _shrunk(float(np.square(fenced - fenced.mean()).sum()), len(logs))
    odds = math.log(1 / rate - 1)
    reach = _TAIL * odds * (1 + _HEAVIER * max(0, odds - 3)) * (1 + 1 / len(logs))
    fitted = fenced.mean() + reach * deviation * min(1, len(logs) / _FEW) ** 0.5
    # What several examples have in common is a kind of good part, however far out.
    shared = logs[-max(2, rank + 1)] if len(logs) > 2 * rank + 4 else fitted
    conformal = min(logs[-max(1, rank)], fitted + _MOST_RAISED * max(1, odds - 2))
    return math.exp(max(fitted, shared, conformal))


def far_out(scores: ArrayLike) -> float:
    """The score beyond which an example is unlike the others, and worth a second look."""
    median, deviation = _robust_spread(np.log(np.maximum(scores, 1e-9)))
    return math.exp(median + _FARTHEST * deviation)


def _robust_spread(logs: np.ndarray) -> tuple[float, float]:
    """The median, and a deviation from the median distance to it."""
    median = float(np.median(logs))
    deviation = 1.4826 * float(np.median(np.abs(logs - median)))
    return median, _shrunk(deviation**2 * (len(logs) - 1), len(logs))


def _shrunk(squares: float, count: int) -> float:
    return math.sqrt((squares + _USUAL_WEIGHT * _USUAL_DEVIATION**2) / (count - 1 + _USUAL_WEIGHT))


def rate_at(scores: ArrayLike, limit: float) -> float:
    """About how many of new parts exceed `limit`, up to a half."""
    rates = np.geomspace(0.5, 1e-4, 75)
    rate = next((rate for rate in rates if limit_for(scores, rate) >= limit), rates[-1])
    return float(f"{rate:.2g}")


def allowances(scores: ArrayLike, rate: float, example_tiles: int, limit: float) -> tuple[int, ...]:
    """The Bonferroni correction for frames of 1, 2, 3... tiles, in steps of the score."""
    shares = np.minimum(1, example_tiles / np.arange(1, MOST_TILES + 1))
    limits = np.maximum.accumulate([limit_for(scores, rate * share) for share in shares])
    steps = np.ceil(STEPS_TO_LIMIT * limit * (limits / limits[0] - 1) - 1e-9)
    # The last score stands for every greater distance too, so it must stay a rejection.
    most = 254 - STEPS_TO_LIMIT * max(1, limit)
    return tuple(np.minimum(steps, most).astype(int).tolist())


def confusion(classes: int, verdicts: Iterable[tuple[int, int]]) -> tuple[tuple[int, ...], ...]:
    """Count pairs of a true class and a given one. The last column is "none of these"."""
    counts = np.zeros((classes, classes + 1), int)
    for own, named in verdicts:
        counts[own, named] += 1
    return tuple(map(tuple, counts.tolist()))
