"""The patch head: each patch's distance from the nearest patch of a good part.

This is the method of PatchCore (Roth et al., 2021, arXiv:2106.08265) and AnomalyDINO (Damm et al.,
2024, arXiv:2405.14529), with a learnt distance. It shrinks the directions in which good patches
differ from their nearest others, and those in which light and focus move them. It stretches those
in which known defects differ.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from clipdiet.data.folders import spread
from clipdiet.inspection.features import Patches
from clipdiet.inspection.head import CENTRED, HeadBuilder, Reals
from clipdiet.quant.graph import WEIGHT_LIMIT, Affine
from clipdiet.runtime.card import STEPS_TO_LIMIT

DEFECT = Affine(1 / STEPS_TO_LIMIT, 0)

# The most patches in the bank, the most that it is chosen from, and the most in a covariance.
_BANK, _MOST_LEARNT, _MOST_PAIRS = 6144, 40_000, 3000
# The covariance's ridge, as a share of its mean eigenvalue.
_RIDGE = 0.3
# How far known defects stretch the distance, and the share of their patches that show them.
_STRETCH, _DEFECTIVE = 0.5, 0.04
_MOST_KNOWN = 60
# A new good part peaks at about this multiple of a change of light, in a bank of one part.
_GUESS = 14
_ROUNDING_VARIANCE = 1 / 6
# The typical and the largest size of a whitened feature, in 8-bit steps.
_TYPICAL_STEPS, _MOST_STEPS = 24, 100
# Squares are counted in this unit. None is half way between two, so all runtimes round alike.
_SQUARE_UNIT = 64
# The bank is searched in parts, which bounds the memory, and an NPU pools 32 channels at once.
_PART, _LANES = 1024, 32
# A defect is seldom in one patch alone, and noise often is.
_SMOOTHING = np.outer([1, 2, 1], [1, 2, 1]) / 32 + np.diag([0, 0.5, 0])
# The rows' own peaks count for this share of a map's peak, so that a larger defect scores higher.
_EXTENT = 1 / 3

Owners = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class _Differences:
    """Vectors between patches, [n, channels], and the examples that each involves, [n, 1 or 2]."""

    vectors: Reals
    owners: Owners

    def without(self, out: Sequence[int]) -> Reals:
        return self.vectors[~np.isin(self.owners, out).any(1)]


@dataclass(frozen=True, eq=False)
class PatchExamples:
    """The patches of the examples, each under its example's position."""

    good: Mapping[int, Patches]
    known: Mapping[int, Patches]
    """Those of the other classes."""
    recaptured: Sequence[tuple[int, Reals]]
    """How a change of light and focus moved the patches of a good tile, [patches, channels]."""

    def good_patches(self, most: int, out: Sequence[int] = ()) -> tuple[list[Reals], Owners]:
        """Good tiles with about `most` patches in all, and the example that each is of."""
        kept = [i for i in self.good if i not in out]
        # Place by place, each from another example on, so that a sample covers the whole frame.
        tiles = [
            (i, self.good[i][place])
            for place in range(max(len(self.good[i]) for i in kept))
            for i in np.roll(kept, -place).tolist()
            if place < len(self.good[i])
        ]
        tiles = spread(tiles, max(2, most // len(tiles[0][1])))
        return [tile.astype(np.float32) for _, tile in tiles], np.array([i for i, _ in tiles])

    @cached_property
    def _sample(self) -> tuple[Reals, Owners]:
        tiles, owners = self.good_patches(_BANK)
        return np.vstack(tiles), owners.repeat(len(tiles[0]))

    @cached_property
    def centre(self) -> Reals:
        return self._sample[0].mean(0)

    @cached_property
    def _neighbours(self) -> _Differences:
        """From good patches to the nearest of another example."""
        x, owners = self._sample[0] - self.centre, self._sample[1]
        asked = np.random.default_rng(0).permutation(len(x))[:_MOST_PAIRS]
        distances = np.square(x).sum(1) - 2 * x[asked] @ x.T
        distances[owners[asked, None] == owners] = np.inf
        nearest = distances.argmin(1)
        pairs = np.stack([owners[asked], owners[nearest]], 1)
        apart = pairs[:, 0] != pairs[:, 1]
        return _Differences((x[asked] - x[nearest])[apart], pairs[apart])

    @cached_property
    def _changes(self) -> _Differences:
        vectors = np.vstack([moved for _, moved in self.recaptured])
        owners = np.repeat([i for i, _ in self.recaptured], len(self.recaptured[0][1]))
        kept = np.random.default_rng(0).permutation(len(vectors))[:_MOST_PAIRS]
        return _Differences(vectors[kept], owners[kept, None])

    @cached_property
    def _defects(self) -> _Differences:
        """From the oddest patches of each known defect to the nearest good ones."""
        whitening = self._whitening(())
        good = self._sample[0] - self.centre
        bank = good @ whitening
        vectors, owners = [good[:0]], []
        for i, tiles in spread(list(self.known.items()), _MOST_KNOWN):
            x = np.vstack(spread(list(tiles), 16)) - self.centre
            distances, nearest = _nearest(x @ whitening, bank)
            oddest = np.argsort(-distances)[: math.ceil(_DEFECTIVE * tiles.shape[1])]
            vectors.append(x[oddest] - good[nearest[oddest]])
            owners += [i] * len(oddest)
        return _Differences(np.vstack(vectors), np.array(owners, int)[:, None])

    def _whitening(self, out: Sequence[int]) -> Reals:
        both = _shape(self._neighbours.without(out)) + _shape(self._changes.without(out))
        return _power(len(both) * both / max(1, np.trace(both)), _RIDGE, -0.5)

    def metric(self, out: Sequence[int]) -> Reals:
        """The matrix that whitens centred patches, learnt without the examples `out`."""
        matrix = self._whitening(out)
        if len(known := self._defects.without(out) @ matrix):
            known /= np.linalg.norm(known, axis=1, keepdims=True) + 1e-9
            matrix = matrix @ _power(_STRETCH * len(matrix) * _shape(known), 1, 0.5)
        return matrix

    def guessed_limit(self) -> float:
        """A limit for a single good part, from how far light and focus move its patches."""
        matrix = self.metric(())
        moved = np.square(self._changes.vectors @ matrix).sum(1).mean()
        return _GUESS * float(moved + np.square(matrix).sum() * _ROUNDING_VARIANCE)


def _shape(vectors: Reals) -> Reals:
    """The covariance of `vectors` about 0, with a trace of 1 unless all are 0."""
    covariance = vectors.T @ vectors
    return covariance / max(float(np.trace(covariance)), 1e-9)


def _power(covariance: Reals, ridge: float, power: float) -> Reals:
    variances, axes = np.linalg.eigh(covariance)
    return ((axes * (variances.clip(0) + ridge) ** power) @ axes.T).astype(np.float32)


def _nearest(x: Reals, bank: Reals) -> tuple[Reals, Owners]:
    """Each row's squared distance from the nearest of `bank`, and which that is."""
    distances = np.square(bank).sum(1) - 2 * x @ bank.T
    return distances.min(1) + np.square(x).sum(1), distances.argmin(1)


class PatchBank:
    """Whitened good patches, in the head's own integers, and the distance from them."""

    def __init__(self, examples: PatchExamples, out: Sequence[int] = ()) -> None:
        """Learn from all examples but those `out`."""
        self._centre = examples.centre
        self._tiles, _ = examples.good_patches(_MOST_LEARNT, out)
        matrix = examples.metric(out)
        sample = (np.vstack(spread(self._tiles, 8)) - self._centre) @ matrix
        largest = np.quantile(np.abs(sample), 0.999)
        self._gain = 1 / max(sample.std() / _TYPICAL_STEPS, largest / _MOST_STEPS, 1e-3)
        self._matrix = self._gain * matrix

    def _whitened(self, patches: Reals | Patches) -> Reals:
        return np.rint((patches - self._centre) @ self._matrix).clip(-128, 127)

    @cached_property
    def _bank(self) -> Reals:
        return _chosen(list(map(self._whitened, self._tiles)))

    def heat(self, tiles: Patches) -> Reals:
        """Each tile's heat map as the head would compute it, [tiles, rows, columns]."""
        side = math.isqrt(tiles.shape[1])
        found = []
        for x in map(self._whitened, tiles):
            squares = np.square(x)
            lost = squares - _SQUARE_UNIT * np.rint(squares / _SQUARE_UNIT)
            heat = (_nearest(x, self._bank)[0] - lost.sum(1)).clip(1).reshape(side, side)
            windows = sliding_window_view(np.pad(heat, 1), (3, 3))
            found.append((windows * _SMOOTHING).sum((2, 3)))
        return np.array(found) / self._gain**2

    def add_heat_map(self, head: HeadBuilder, patches: str, limit: float) -> str:
        """Add the layers of the heat map, in which a peak of `limit` comes out as 1."""
        offset = (head.affines[patches].zero_point - self._centre) @ self._matrix
        x = head.linear(patches, self._matrix.T, offset, CENTRED)
        bank = _chosen([head.values(x, tile.astype(np.uint8)) for tile in self._tiles])
        bank = np.resize(bank, (_LANES * math.ceil(len(bank) / _LANES), bank.shape[1]))
        norms = _add_norms(head, x)
        both = head.concat([x, norms])

        # |x - b|^2 is linear in x and |x|^2. It is negated, since only the maximum can be pooled.
        # Its range is twice the map's, so that one patch alone can reach the top of that.
        negated = Affine(2 * DEFECT.scale, 255)
        factor = head.storable(both, np.array(4 / negated.scale / limit / self._gain**2), negated)
        nearest = []
        for start in range(0, len(bank), _PART):
            halves = bank[start : start + _PART] / 2
            of_norms = np.full((len(halves), head.shapes[norms][2]), -WEIGHT_LIMIT)
            weights, factors = np.hstack([halves, of_norms]), np.full(len(halves), factor)
            bias = -factors * np.square(halves).sum(1)
            nearest.append(head.highest(head.conv(both, weights, factors, bias, negated), _LANES))
        return head.filtered(head.highest(head.concat(nearest)), -2 * _SMOOTHING, DEFECT)


def peaks(heat: Reals) -> Reals:
    """Sum each of the maps `heat` up in one number, as `add_peak` does."""
    rows = heat.max(2)
    return (1 - _EXTENT) * rows.max(1) + _EXTENT * rows.mean(1)


def add_peak(head: HeadBuilder, heat_map: str, affine: Affine) -> str:
    """Add the layers that sum a heat map up in one number, counted from the bottom of `affine`."""
    rows = head.node("max", [heat_map], shape=(head.shapes[heat_map][0], 1, 1))
    both = head.concat([head.pooled("max", rows), head.pooled("mean", rows)])
    return head.linear(both, np.array([[1 - _EXTENT, _EXTENT]]), -affine.zero_point, affine)


def _add_norms(head: HeadBuilder, x: str) -> str:
    """Add channels whose sum, times `4 * WEIGHT_LIMIT`, is each patch's squared length.

    One channel of 8 bits would be far too coarse. Each of these rounds at another place, so that
    their sum is as fine as one step.
    """
    channels = head.shapes[x][2]
    count = 8 * math.ceil(channels / 32)
    squares = head.node("mul", [x, x], Affine(CENTRED.scale**2 * _SQUARE_UNIT, 0))
    shares = head.storable(
        squares, np.full(count, _SQUARE_UNIT / 4 / WEIGHT_LIMIT / count), CENTRED
    )
    offsets = (np.arange(count) + 0.5) / count - 0.5
    return head.conv(squares, np.ones((count, channels)), shares, offsets, CENTRED)


def _chosen(tiles: Sequence[Reals]) -> Reals:
    """The bank: all patches if it has room, or else those of each tile that are newest to it.

    They are rounded to the even numbers that a layer's weights can stand for.
    """
    bank = tiles[0]
    for done, tile in enumerate(tiles[1:], 1):
        room = (_BANK - len(bank)) // (len(tiles) - done)
        newest = np.argsort(-_nearest(tile, bank)[0])[:room] if room < len(tile) else slice(None)
        bank = np.vstack([bank, tile[newest]])
    return 2 * np.rint(bank / 2).clip(-WEIGHT_LIMIT, WEIGHT_LIMIT)
