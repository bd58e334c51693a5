"""Judge a classifier on labelled frames: a subfolder of good ones, and one for each defect."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clipdiet import progress
from clipdiet.data.folders import list_folder
from clipdiet.data.metrics import auroc
from clipdiet.errors import InputError, Skipped
from clipdiet.inspection.fit import GOOD_NAMES
from clipdiet.inspection.masks import MASK_FOLDERS, PixelCounts
from clipdiet.runtime.classifier import Classifier, Verdict


@dataclass(frozen=True)
class Kind:
    """How the frames of one subfolder did."""

    name: str
    good: bool
    frames: int
    passed: int | None
    """For a defect, these are its escapes. None if the classifier has no good class."""
    named: int | None
    """How many got their own label. None if the classifier has no such class."""


@dataclass(frozen=True)
class Point:
    """The percentages of good frames that fail and of bad ones that pass, at one limit."""

    limit: float
    scrap_rate: float
    escape_rate: float


@dataclass(frozen=True)
class Judgement:
    """What `eval` measured of a classifier. Figures are percentages, or None for lack of frames."""

    frames: int
    limit: float
    auroc: float | None
    pixel_auroc: float | None
    scrap_rate: float | None
    """Of the good frames, those that did not pass."""
    escape_rate: float | None
    """Of the bad frames, those that passed."""
    accuracy: float | None
    """Of the frames of the classifier's own classes, those that got their label."""
    kinds: tuple[Kind, ...]
    curve: tuple[Point, ...]
    skipped: tuple[Skipped, ...]
    page: str | None = None


@dataclass(frozen=True)
class Judged:
    """A frame's subfolder, and its verdict without the tiles."""

    path: Path
    kind: str
    good: bool
    label: str | None
    defect: float


def judge(
    folder: Path, classifier: Classifier, masks: Path | None
) -> tuple[Judgement, list[Judged]]:
    """Classify the frames below `folder`, and measure. `masks` is found beside it by default."""
    frames, skipped = _labelled(folder, masks)
    labels = {_folded(label): label for label in classifier.card.labels}
    good = _good_kinds(set(frames.values()), classifier, labels)
    pixels = PixelCounts.open(folder, masks, classifier)
    rows = []
    with progress.task("Classifying", len(frames)) as advance:
        for path, kind in frames.items():
            verdict, picture = classifier.inspect(path)
            if picture and verdict.defect is not None:
                rows.append(Judged(path, kind, kind in good, verdict.label, verdict.defect))
                skipped += _count(pixels, verdict, picture.size, path, kind in good)
            else:
                skipped.append(Skipped(str(path), str(verdict.error)))
            advance(1)
    if not rows:
        raise InputError(
            f"{folder}: no frame can be judged ({skipped[0].path}: {skipped[0].reason})"
        )
    kinds = [_kind(name, rows, classifier, labels) for name in sorted({row.kind for row in rows})]
    sides = [[row.defect for row in rows if row.good == side] for side in (True, False)]
    has_both = all(sides)
    passed = [(kind.good, kind.frames, kind.passed) for kind in kinds if kind.passed is not None]
    judgement = Judgement(
        frames=len(rows),
        limit=classifier.limit,
        auroc=round(100 * auroc(*sides), 2) if has_both else None,
        pixel_auroc=pixels.auroc() if pixels else None,
        scrap_rate=_percent([(n - k, n) for is_good, n, k in passed if is_good]),
        escape_rate=_percent([(k, n) for is_good, n, k in passed if not is_good]),
        accuracy=_percent([(x.named, x.frames) for x in kinds if x.named is not None]),
        kinds=tuple(kinds),
        curve=_curve(*sides) if has_both else (),
        skipped=tuple(skipped),
    )
    return judgement, rows


def _count(
    pixels: PixelCounts | None, verdict: Verdict, size: tuple[int, int], path: Path, good: bool
) -> list[Skipped]:
    try:
        if pixels:
            pixels.add(path, verdict, size, good)
    except InputError as error:
        return [Skipped(str(path), f"left out of the pixel AUROC ({error})")]
    return []


def _labelled(folder: Path, masks: Path | None) -> tuple[dict[Path, str], list[Skipped]]:
    """Each frame's subfolder, and what is in none."""
    listing = list_folder(folder)
    frames, skipped = {}, list(listing.unreadable)
    for path in listing.photos:
        kind, *rest = path.relative_to(folder).parts
        if not rest:
            skipped.append(Skipped(str(path), "not in a class folder"))
        elif masks and path.absolute().is_relative_to(masks.absolute()):
            continue
        elif kind.casefold() not in MASK_FOLDERS:
            frames[path] = kind
    if not frames:
        raise InputError(f"{folder}: needs a subfolder of good frames, and one for each defect")
    return frames, skipped


def _folded(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _good_kinds(kinds: set[str], classifier: Classifier, labels: dict[str, str]) -> set[str]:
    """The subfolders of good frames. Raises if the folder's names say nothing to the classifier."""
    good, listed = classifier.card.good, ", ".join(sorted(kinds))
    if good is None:
        if labels.keys().isdisjoint(map(_folded, kinds)):
            raise InputError(f"none of {listed} is among the classes {', '.join(labels.values())}")
        return set()
    names = {_folded(good), *(name for name in GOOD_NAMES if name not in labels)}
    found = {kind for kind in kinds if _folded(kind) in names}
    if not found:
        raise InputError(f"the good frames go in a subfolder named {good}, and there are {listed}")
    return found


def _kind(
    name: str, rows: Sequence[Judged], classifier: Classifier, labels: dict[str, str]
) -> Kind:
    own, good = [row for row in rows if row.kind == name], classifier.card.good
    label = good if own[0].good else name if name in labels.values() else labels.get(_folded(name))
    passed, named = (
        None if wanted is None else sum(row.label == wanted for row in own)
        for wanted in (good, label)
    )
    return Kind(name, own[0].good, len(own), passed, named)


def _percent(counts: Sequence[tuple[int, int]]) -> float | None:
    """Of pairs of a part and its whole."""
    whole = sum(total for _, total in counts)
    return round(100 * sum(part for part, _ in counts) / whole, 2) if whole else None


def _curve(good: Sequence[float], bad: Sequence[float]) -> tuple[Point, ...]:
    limits = np.union1d(good, bad)
    passed = [100 * np.searchsorted(np.sort(x), limits, "right") / len(x) for x in (good, bad)]
    rates = np.round([100 - passed[0], passed[1]], 2).tolist()
    return tuple(map(Point, limits.tolist(), *rates))
