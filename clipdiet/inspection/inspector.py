"""Fit the head of an inspector: a defect score, a heat map, and class scores that obey its limit.

The defect score is the highest of three: the heat map's peak, raised if the frame is more like a
known defect than like a good part; the whole frame's distance from the good ones, which shows a
missing or a wrong part; and its nearness to a blank picture.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from clipdiet import progress
from clipdiet.data.folders import spread
from clipdiet.data.metrics import auroc
from clipdiet.export.formats.ports import output_ports
from clipdiet.inspection import synthetic
from clipdiet.inspection.conformal import CLASSES_RATE, FEWEST_TESTED, limit_for
from clipdiet.inspection.features import Extracted, FeatureExtractor, Patches
from clipdiet.inspection.few_shot import SCORES, ClassScores, Examples, class_scores, leave_out
from clipdiet.inspection.head import Reals
from clipdiet.inspection.patches import DEFECT, PatchBank, PatchExamples, add_peak, peaks
from clipdiet.quant.graph import Graph
from clipdiet.runtime.card import STEPS_TO_LIMIT, Inspection
from clipdiet.runtime.pixels import Pixels

# How many good tiles are seen in other light, and how many with a made-up defect.
_RECAPTURED, _DAMAGED = 16, 20
# The time goes by folds times patches. Up to about 20 examples, each is a fold of its own.
_FOLD_BUDGET, _FEWEST_FOLDS = 120_000, 5
# The weights to try for being more like a known defect, in typical peaks for a class's limit.
_MARGIN_WEIGHTS = 0, 0.5, 2, 8
# A whole frame is flagged at this multiple of its class's own limit.
_SLACK = 2
_BLANK_SLOPE = 8

Tiles = Callable[[int], Sequence[Pixels]]
"""Reads the tiles of the example at a position."""


@dataclass(frozen=True, eq=False)
class Inspector:
    head: Graph
    inspection: Inspection
    positions: list[int]
    """Of the examples in `inspection.examples`."""
    typical_heat: list[float]
    """For each good one, the median of its heat maps."""


@dataclass(frozen=True, eq=False)
class _Tested:
    """How an example did when it was left out."""

    heat: Reals
    """[tiles, rows, columns]"""
    class_scores: Reals
    """In multiples of the way from a class's mean to its limit, [tiles, classes]."""

    def score(self, good: int, margin_weight: float) -> Reals:
        margins = self.class_scores.max(1) - self.class_scores[:, good]
        return peaks(self.heat) + margin_weight * margins


def fit_inspector(
    examples: Examples,
    patches: Sequence[Patches],
    tiles: Tiles,
    good: int,
    extractor: FeatureExtractor,
    rate: float,
) -> Inspector:
    """Fit an inspector whose limit, which is 1, lets `rate` of good frames fail."""
    is_good = examples.classes == good
    positions = np.flatnonzero(is_good).tolist()
    recaptured = _variants(positions, tiles, synthetic.recaptured, _RECAPTURED, extractor)
    damaged = _variants(positions, tiles, synthetic.damaged, _DAMAGED * all(is_good), extractor)
    by_patch = PatchExamples(
        {i: patches[i] for i in positions},
        {i: own for i, own in enumerate(patches) if not is_good[i]},
        [(i, seen.patches[0] - patches[i][at].astype("f4")) for i, at, seen in recaptured],
    )
    rows = list(examples.features)
    for i, _, seen in recaptured:
        rows[i] = np.vstack([rows[i], seen.features])
    examples = replace(examples, features=rows)

    class_limit, class_rows = _held_out_classes(examples)
    heats, synthetic_peaks = _held_out_heat(by_patch, patches, examples.classes, damaged)
    tested = {i: _Tested(heat, class_rows[i][: len(heat)]) for i, heat in heats.items()}
    good_ones = [tested[i] for i in positions if i in tested]
    margin_weight = _margin_weight(good_ones, [tested[i] for i in by_patch.known], good)
    if good_ones:
        limit = limit_for([x.score(good, margin_weight).max() for x in good_ones], rate)
    else:
        limit = by_patch.guessed_limit()

    scores = class_scores(examples, class_limit, extractor.blanks)
    source = scores.head.add_input(extractor.patch_input, extractor.patch_affine)
    heat_map = PatchBank(by_patch).add_heat_map(scores.head, source, limit)
    defect = _add_defect_score(scores, heat_map, good, margin_weight / limit)
    _add_decision(scores, defect, good)
    head = replace(scores.head.graph, side_outputs={"defect": defect, "heatmap": heat_map})
    ports = output_ports(head)
    judged = [_judged(x, good, margin_weight, limit) for x in tested.values()]
    inspection = Inspection(
        limit=1.0,
        defect=ports[defect],
        heatmap=ports[heat_map],
        examples=tuple((int(examples.classes[i]), *x) for i, x in zip(tested, judged, strict=True)),
        synthetic=tuple(round(peak / limit, 3) for peak in synthetic_peaks),
    )
    typical = [float(np.median(x.heat)) / limit for x in good_ones]
    return Inspector(head, inspection, list(tested), typical)


Variant = tuple[int, int, Extracted]
"""An example's position, one of its tiles' positions, and the features of that tile, changed."""


def _variants(
    positions: Sequence[int],
    tiles: Tiles,
    change: Callable[[Pixels, int], Pixels],
    count: int,
    extractor: FeatureExtractor,
) -> list[Variant]:
    """So many changed tiles, evenly from the examples at `positions`."""
    chosen = spread(positions, count) if count else []
    variants = []
    with progress.task("Varying examples", count) as advance:
        for first, i in enumerate(chosen):
            own = tiles(i)
            for turn in range(first, count, len(chosen)):
                at = int(np.random.default_rng(turn).integers(len(own)))
                variants.append((i, at, extractor.extract([change(own[at], turn)])))
                advance(1)
    return variants


def _held_out_classes(examples: Examples) -> tuple[float | None, list[Reals]]:
    """The classes' limit, and each example's class scores. One that cannot be left out has 1s."""
    held_out = leave_out(examples)
    classes = examples.classes.max() + 1
    rows: list[Reals] = [np.ones((len(own), classes)) for own in examples.features]
    if len(held_out.distances) < FEWEST_TESTED:
        return None, rows
    limit = limit_for(held_out.distances, CLASSES_RATE)
    lowest = SCORES.limits[0] / STEPS_TO_LIMIT
    for i, distances in zip(held_out.positions, held_out.by_tile, strict=True):
        rows[i] = np.maximum(1 - distances / limit, lowest)
    return limit, rows


def _held_out_heat(
    examples: PatchExamples,
    patches: Sequence[Patches],
    classes: NDArray[np.integer],
    damaged: Sequence[Variant],
) -> tuple[dict[int, Reals], list[float]]:
    """Cross-validate: each example's heat maps, and the peaks of the `damaged` tiles."""
    alone = [*examples.good] if len(examples.good) == 1 else []
    order = [i for i in np.argsort(classes, kind="stable").tolist() if i not in alone]
    count = sum(own.shape[0] * own.shape[1] for own in examples.good.values())
    folds = max(1, min(len(order), 25, max(_FEWEST_FOLDS, _FOLD_BUDGET // count)))
    heats: dict[int, Reals] = {}
    found: list[float] = []
    with progress.task("Testing the inspector", folds) as advance:
        for fold in range(folds):
            out = order[fold::folds]
            bank = PatchBank(examples, out)
            heats |= {i: bank.heat(patches[i]) for i in out}
            found += [peaks(bank.heat(x.patches)).item() for i, _, x in damaged if i in out + alone]
            advance(1)
    return dict(sorted(heats.items())), found


def _margin_weight(good_ones: Sequence[_Tested], known: Sequence[_Tested], good: int) -> float:
    """The weight that best tells the known defects from the good parts. Of equals, the highest."""
    if not (good_ones and known):
        return 0
    typical = float(np.median([peaks(x.heat).max() for x in good_ones]))

    def separation(weight: float) -> float:
        return auroc(*([x.score(good, weight).max() for x in side] for side in (good_ones, known)))

    return max((typical * weight for weight in reversed(_MARGIN_WEIGHTS)), key=separation)


def _judged(example: _Tested, good: int, margin_weight: float, limit: float) -> tuple[int, float]:
    """What the head calls an example that does not pass, and its defect score."""
    whole = (1 - example.class_scores[:, good]) / _SLACK
    defects = np.maximum(example.score(good, margin_weight) / limit, whole)
    names = np.append(example.class_scores[defects.argmax()], 0)
    names[good] = -np.inf
    return int(names.argmax()), round(float(defects.max()), 3)


def _add_defect_score(scores: ClassScores, heat_map: str, good: int, margin_weight: float) -> str:
    """Add the highest of the three scores that the module's docstring names."""
    head = scores.head
    classes = head.shapes[scores.scores][2] - 1
    best = head.highest(head.linear(scores.scores, np.eye(classes, classes + 1), 0, SCORES))
    peak = add_peak(head, heat_map, SCORES)
    own = head.linear(scores.scores, np.eye(classes + 1)[[good]], 0, SCORES)
    parts = [peak, best, own]
    rows = [[1, margin_weight, -margin_weight, 0], [0, 0, -1 / _SLACK, 0]]
    offsets = [SCORES.zero_point, STEPS_TO_LIMIT / _SLACK]
    if scores.blanks:
        parts.append(head.highest(scores.blanks))
        rows.append([0, 0, -_BLANK_SLOPE, _BLANK_SLOPE])
        offsets.append(STEPS_TO_LIMIT)
    matrix = np.array(rows, float)[:, : len(parts)]
    return head.highest(head.linear(head.concat(parts), matrix, offsets, DEFECT))


def _add_decision(scores: ClassScores, defect: str, good: int) -> None:
    """Add the final scores. The good one is the limit less `defect`, and the best other is 0."""
    head = scores.head
    count = head.shapes[scores.scores][2]
    others = head.linear(scores.scores, np.delete(np.eye(count), good, 0), 0, SCORES)
    shifted = head.linear(defect, np.ones(1), -SCORES.zero_point, SCORES)
    parts = head.concat([scores.scores, head.highest(others), shifted])
    matrix = np.hstack([np.eye(count), np.tile([-1, 0], (count, 1))])
    matrix[good] = -np.eye(count + 2)[-1]
    # Of equal scores the first wins, and a frame at the limit passes.
    offsets = -(np.arange(count) < good).astype(float)
    offsets[good] = STEPS_TO_LIMIT - SCORES.zero_point
    head.linear(parts, matrix, offsets, SCORES)
