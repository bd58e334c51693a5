"""The few-shot head: the nearest class mean, if it is within a limit.

Distances are Mahalanobis distances of low rank: the directions in which examples of one class
differ are shrunk first. They are computed in the head's own integers, so the exported file gives
the same ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipdiet import progress
from clipdiet.data.folders import spread
from clipdiet.inspection.head import CENTRED, Balls, Features, HeadBuilder, Reals
from clipdiet.quant.graph import Affine
from clipdiet.runtime.card import STEPS_TO_LIMIT
from clipdiet.runtime.pixels import Pixels

SCORES = Affine(1 / 8, 255 - STEPS_TO_LIMIT)

# The rank of the within-class covariance, and its ridge as a share of the mean eigenvalue.
_RANK, _SHRINKAGE = 32, 0.2
# The most rows of a Gram matrix, and the most tiles that are learnt from.
_MOST_ROWS, _MOST_LEARNT = 384, 1000
# The embedding's weight in a distance. Each pooled feature map has 1.
_EMBEDDING_WEIGHT = 2.0
# The typical and the largest size of a centred feature, in 8-bit steps.
_TYPICAL_STEPS, _MOST_STEPS = 16, 110
# The time goes by folds times rows. Up to 80 examples, each is a fold of its own.
_FOLD_BUDGET, _FEWEST_FOLDS = 6400, 10
# A class's variance is shrunk toward the pooled one, which counts as so many examples.
_PRIOR_EXAMPLES = 3
_RADIUS_POWER = 0.25
# Near-copies are within the first share of the usual distance, or within the second and alike in
# `fine_detail`, where unrelated pictures are 2 apart.
_COPY_SHARES, _COPY_DETAIL, _UNRELATED_DETAIL = (0.12, 0.5), 0.15, 1.5
# Below this much a channel, a squared distance is lost in the rounding of the squares.
_ROUNDING_FLOOR = 3


@dataclass(frozen=True, eq=False)
class Examples:
    """The features and the classes of the example pictures."""

    features: Sequence[Features]
    """[tiles, channels] for each example."""
    classes: NDArray[np.integer]
    """Each example's class. Every class from 0 up has one."""
    widths: Sequence[int]
    """The channels of each part of the features. The last part is the embedding."""

    def only(self, kept: Sequence[int] | NDArray[np.integer]) -> "Examples":
        return Examples([self.features[i] for i in kept], self.classes[kept], self.widths)

    @cached_property
    def rows(self) -> tuple[Features, NDArray[np.integer]]:
        """The tiles to learn from, and their classes. Past a thousand, more add nothing."""
        classes = self.classes.repeat(list(map(len, self.features)))
        labels = range(classes.max() + 1)
        most = max(10, _MOST_LEARNT // len(labels))
        kept = []
        for label in labels:
            kept += spread(list(np.flatnonzero(classes == label)), most)
        return np.vstack(self.features)[kept], classes[kept]


def fine_detail(pixels: Pixels) -> Reals:
    """A picture's fine detail, as a unit vector. Noise, light and a small shift leave it alike."""
    small = Image.fromarray(pixels[0]).convert("F").resize((34, 34), Image.Resampling.BILINEAR)
    detail = np.diff(np.diff(np.asarray(small), axis=0), axis=1).ravel()
    return detail / max(float(np.linalg.norm(detail)), 1e-6)


def distinct(examples: Examples, details: Reals) -> list[int]:
    """The positions of the examples that are not near-copies of an earlier one of their class.

    `details` has each example's `fine_detail`. A copy that stays in while its original is left out
    would make new parts seem nearer than they are.
    """
    kept: list[int] = []
    for label in np.unique(examples.classes):
        positions = np.flatnonzero(examples.classes == label).tolist()
        first_of_equals = {examples.features[i].tobytes(): i for i in reversed(positions)}
        members = np.sort(list(first_of_equals.values()))
        x = np.array([examples.features[i].mean(0) for i in members.tolist()], np.float32)
        x = (x - x.mean(0)) * _gains(x.var(0), examples.widths)
        kept += members[_originals(x, details[members])].tolist()
    return sorted(kept)


def _originals(x: Reals, details: Reals) -> NDArray[np.bool_]:
    """For each row, whether no earlier original is close to it, in `x` and in `details`."""
    near, fairly_near = np.multiply(_COPY_SHARES, _usual_distance(x))
    # Parts in a fixture all have the same detail, and then it tells nothing.
    alike = _COPY_DETAIL if _usual_distance(details) > _UNRELATED_DETAIL else -1
    original = np.ones(len(x), bool)
    for start in range(0, len(x), _MOST_ROWS):
        rows = slice(start, start + _MOST_ROWS)
        same_detail = _squared_distances(details[rows], details) < alike
        close = _squared_distances(x[rows], x) < np.where(same_detail, fairly_near, near)
        for row, neighbours in enumerate(close, start):
            original[row] = not (neighbours & original)[:row].any()
    return original


def _usual_distance(x: Reals) -> float:
    """The first quartile of the squared distances between rows.

    It is low, so that a few variants of one part do not pass for copies of a few parts.
    """
    sample = x[:: 1 + len(x) // _MOST_ROWS]
    pairs = _squared_distances(sample, sample)[np.triu_indices(len(sample), 1)]
    return float(np.quantile(pairs, 0.25)) if len(pairs) else 0.0


def _squared_distances(a: Reals, b: Reals) -> Reals:
    return np.square(a).sum(1)[:, None] - 2 * a @ b.T + np.square(b).sum(1)


def _gains(variances: Reals, widths: Sequence[int]) -> Reals:
    """A gain for each channel, which weighs the parts equally and half whitens each part."""
    gains = []
    for part in np.split(variances + 0.1, np.cumsum(widths)[:-1]):  # Rounding adds about 0.1.
        weights = 1 / (part + part.mean())
        gains.append(weights / (part @ weights))
    gains[-1] *= _EMBEDDING_WEIGHT
    return np.sqrt(np.concatenate(gains))


class _Metric:
    """The learnt distance: the head as far as its whitened features, and each class's mean."""

    def __init__(self, examples: Examples) -> None:
        features, classes = examples.rows
        labels = range(classes.max() + 1)
        x = features.astype(np.float32)
        centre = x.mean(0)
        x -= centre
        class_means = np.array([x[classes == label].mean(0) for label in labels])
        within = x - class_means[classes]
        gains = _eight_bit_gains(x, within, examples.widths)
        within = within * gains
        freedom = len(x) - len(labels)

        self.head = HeadBuilder.on_features(len(centre))
        value = self.head.centred("features", centre, gains)
        if freedom:
            value = _shrink_variation(self.head, value, x * gains, within, freedom)
        self.output = self.head.with_squares(value)
        self.radii = _class_radii(within, classes, freedom)
        self.rows = self.values(features)
        self.groups = [self.rows[classes == label] for label in labels]
        self.balls = Balls.around(self.groups)

    def values(self, features: Features) -> Reals:
        """The whitened features and their squares, [rows, 2 * channels]."""
        return self.head.values(self.output, features)

    def distances(self, features: Features) -> Reals:
        """The squared distance of each row from each class, [rows, classes]."""
        distances = self.balls.distances(self.values(features))
        return np.maximum(distances, _ROUNDING_FLOOR * features.shape[1]) / self.radii


def _eight_bit_gains(x: Reals, within: Reals, widths: Sequence[int]) -> Reals:
    """`_gains` for the centred features `x`, scaled so that the results fit in 8 bits."""
    total = x.var(0)
    # Eight bits must hold the way between two classes as well as the spread within one.
    gains = _gains(within.var(0) + 0.02 * total, widths)
    gains *= _TYPICAL_STEPS / np.sqrt(np.mean(gains**2 * (total + 0.1)))
    return np.minimum(gains, _MOST_STEPS / np.maximum(np.abs(x).max(0), 1))


def _class_radii(within: Reals, classes: NDArray[np.integer], freedom: int) -> Reals:
    """Each class's limit relative to the common one. A varied class gets a wider limit."""
    squares = np.square(within).sum(1) + 1
    pooled = squares.sum() / max(1, freedom)
    sums = np.bincount(classes, squares) + _PRIOR_EXAMPLES * pooled
    variances = sums / (np.bincount(classes) - 1 + _PRIOR_EXAMPLES)
    return (variances / pooled) ** _RADIUS_POWER


def _shrink_variation(head: HeadBuilder, value: str, x: Reals, within: Reals, freedom: int) -> str:
    """Add layers that shrink `value` along the principal axes of the within-class variation.

    `x` is `value` for each example, and `within` is the same less its class's mean.
    """
    within = within[:: 1 + len(x) // _MOST_ROWS]
    rank = min(freedom, _RANK)
    eigenvalues, eigenvectors = np.linalg.eigh(within @ within.T)
    ridge = _SHRINKAGE * eigenvalues.sum() / rank + 1
    eigenvalues = np.maximum(eigenvalues[-rank:], 1)
    axes = (eigenvectors[:, -rank:] / np.sqrt(eigenvalues)).T @ within
    steps = np.maximum(np.abs(x @ axes.T).max(0) / 64, 1)
    projection = head.linear(value, axes / steps[:, None], 0, CENTRED)
    shrink = np.sqrt(ridge / (eigenvalues + ridge)) - 1
    correction = head.linear(projection, axes.T * shrink * steps, 0, CENTRED)
    return head.node("add", [value, correction])


@dataclass(frozen=True, eq=False)
class HeldOut:
    """How each example was classified when it was left out. A class's only example never is."""

    positions: NDArray[np.integer]
    nearest: NDArray[np.integer]
    """The class that each example was nearest to."""
    distances: Reals
    """How far each example's worst tile was from the class nearest to that tile."""
    by_tile: Sequence[Reals]
    """Each example's distances from all classes, [tiles, classes]."""


def leave_out(examples: Examples) -> HeldOut:
    """Cross-validate: learn without each example in turn, or in folds if there are many."""
    classes = examples.classes
    tested = np.flatnonzero(np.bincount(classes)[classes] > 1)
    tested = tested[np.argsort(classes[tested], kind="stable")]
    folds = min(len(tested), max(_FEWEST_FOLDS, _FOLD_BUDGET // len(examples.rows[0])))
    by_example: dict[int, Reals] = {}
    with progress.task("Leaving examples out", folds) as advance:
        for fold in range(folds):
            out = tested[fold::folds]
            metric = _Metric(examples.only(np.setdiff1d(np.arange(len(classes)), out)))
            tiles = [examples.features[i] for i in out]
            ends = np.cumsum(list(map(len, tiles)))[:-1]
            found = np.split(metric.distances(np.vstack(tiles)), ends)
            by_example.update(zip(out.tolist(), found, strict=True))
            advance(1)
    by_tile = [by_example[i] for i in tested.tolist()]
    nearest = np.array([x.mean(0).argmin() for x in by_tile], int)
    return HeldOut(tested, nearest, np.array([x.min(1).max() for x in by_tile]), by_tile)


@dataclass(frozen=True)
class ClassScores:
    """A head whose last value scores each class and then "none of these"."""

    head: HeadBuilder
    scores: str
    blanks: str | None
    """The scores of the blank pictures that lie near a class, if any do."""


def class_scores(examples: Examples, limit: float | None, blanks: Features) -> ClassScores:
    """Build the head. A class's score falls to 0 at the distance `limit`.

    Without a `limit`, a class reaches about as far as the mean of its nearest neighbour.
    """
    metric = _Metric(examples)
    head = metric.head
    if limit is None:
        centres = metric.balls.centres
        apart = np.sort(_squared_distances(centres, centres), axis=1)[:, 1:2]
        farthest = 128**2 * centres.shape[1]
        usual = float(np.median(apart)) if apart.size else farthest
        limit = max(usual, _ROUNDING_FLOOR * centres.shape[1])
    class_balls = Balls.around(metric.groups, limit * metric.radii)
    classes = head.nearness(metric.output, class_balls, STEPS_TO_LIMIT, SCORES)
    zero = head.linear(classes, np.zeros((1, len(metric.groups))), 0, SCORES)
    balls = _blank_balls(metric, blanks, 256 / STEPS_TO_LIMIT * limit)
    blank = head.nearness(metric.output, balls, 4 * STEPS_TO_LIMIT, SCORES) if balls else None
    return ClassScores(head, head.with_none(classes, [zero, blank] if blank else [zero]), blank)


def _blank_balls(metric: _Metric, blanks: Features, reach: float) -> Balls | None:
    """A ball around each blank picture within `reach` of a class, as it is of a smooth part's.

    The ball's limit is half the distance to the nearest example.
    """
    rows = metric.values(blanks)
    limits = Balls.around(list(rows[:, None])).distances(metric.rows).min(0) / 2
    close = metric.balls.distances(rows).min(1) < reach
    close &= limits > _ROUNDING_FLOOR * blanks.shape[1]
    return Balls.around(list(rows[close, None]), limits[close]) if close.any() else None
