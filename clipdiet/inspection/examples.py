"""Make a classifier from example pictures: an inspector if a class is the good one, or a sorter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clipdiet.inspection import conformal
from clipdiet.inspection.baseline import baseline
from clipdiet.inspection.features import FeatureExtractor
from clipdiet.inspection.few_shot import Examples, class_scores, distinct, leave_out
from clipdiet.inspection.fit import FittedClassifier, attach_head
from clipdiet.inspection.inspector import fit_inspector
from clipdiet.inspection.limit import tried
from clipdiet.inspection.task import EmbeddedExample, Task
from clipdiet.inspection.tower import ImageTower
from clipdiet.quant.graph import Graph
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.card import LeaveOneOut
from clipdiet.runtime.tiles import LONG_ASPECT

_MOST_OUTLIER_NOTES = 10
_CHECK_INPUTS = 12


def from_examples(task: Task, tower: ImageTower, backend: Backend | None) -> FittedClassifier:
    """Fit a classifier on `tower`."""
    extractor = FeatureExtractor(tower, "patches" if task.good else "layers", backend)
    everyone = task.embed(extractor)
    classes = np.array([task.names.index(task.source.labels[x.path]) for x in everyone])
    examples = Examples([x.extracted.features for x in everyone], classes, extractor.widths)

    kept = distinct(examples, np.array([example.detail for example in everyone]))
    copies = len(everyone) - len(kept)
    lesson = _Lesson(task, extractor, examples.only(kept), [everyone[i] for i in kept])
    counts = np.bincount(lesson.examples.classes)
    counted = counts[task.names.index(task.good)] if task.good else counts[counts > 1].sum()
    conformal.check_enough(int(counted), bool(task.good), task.asked_rate, copies)
    fitted = lesson.inspector() if task.good else lesson.sorter()

    notes = [f"{copies} examples are near-copies of others, and were set aside."] if copies else []
    notes += [f"Check: {note}" for note in fitted.notes[:_MOST_OUTLIER_NOTES]]
    notes += _reading_notes(everyone, task)
    readable = replace(task, paths=[example.path for example in everyone])
    return replace(
        fitted,
        notes=tuple(notes),
        skipped=tuple(dict.fromkeys(task.source.skipped)),
        check_inputs=lambda: list(
            readable.some_tiles(_CHECK_INPUTS, tower.size, tower.image_filter)
        ),
    )


@dataclass(frozen=True, eq=False)
class _Lesson:
    """The examples that count. Each way to fit them names in its notes those to look at again."""

    task: Task
    extractor: FeatureExtractor
    examples: Examples
    embedded: Sequence[EmbeddedExample]

    def inspector(self) -> FittedClassifier:
        task, tower, classes = self.task, self.extractor.tower, self.examples.classes
        good = task.names.index(task.good or "")
        good_ones = [x for x, own in zip(self.embedded, classes, strict=True) if own == good]
        trial = self._trial(conformal.GOOD_PARTS_RATE, good_ones)
        found = fit_inspector(
            self.examples,
            [example.extracted.patches for example in self.embedded],
            lambda at: task.tiles(self.embedded[at].path, tower.size, tower.image_filter),
            good,
            self.extractor,
            trial.false_alarm_rate,
        )
        fitted = self._attach(
            found.head,
            trial=trial,
            inspection=found.inspection,
            baseline=baseline([example.traits for example in good_ones], found.typical_heat),
        )
        rows = dict(zip(found.positions, found.inspection.examples, strict=True))
        scores = {at: score for at, (own, _, score) in rows.items() if own == good}
        classifier = fitted.classifier.with_card(tried(fitted.classifier.card))
        return replace(fitted, classifier=classifier, notes=tuple(self._outliers(scores, {})))

    def sorter(self) -> FittedClassifier:
        held_out = leave_out(self.examples)
        trial = self._trial(conformal.CLASSES_RATE, self.embedded)
        distances, rate, count = held_out.distances, trial.false_alarm_rate, len(self.task.names)
        limit = None
        allowances: tuple[int, ...] = (0,)
        if len(distances) >= conformal.FEWEST_TESTED:
            limit = conformal.limit_for(distances, rate)
            allowances = conformal.allowances(distances, rate, trial.tiles, 1)
        named = np.where(distances > (limit or np.inf), count, held_out.nearest)
        verdicts = zip(self.examples.classes[held_out.positions], named, strict=True)
        fitted = self._attach(
            class_scores(self.examples, limit, self.extractor.blanks).head.graph,
            trial=replace(trial, confusion=conformal.confusion(count, verdicts)),
            allowances=allowances,
            baseline=baseline(
                [x.traits for x in self.embedded], distances / limit if limit else ()
            ),
        )
        positions = held_out.positions.tolist()
        scores, nearest = (
            dict(zip(positions, x, strict=True)) for x in (distances, held_out.nearest)
        )
        return replace(fitted, notes=tuple(self._outliers(scores, nearest)))

    def _trial(self, usual_rate: float, rated: Sequence[EmbeddedExample]) -> LeaveOneOut:
        """The trial, as yet without its confusion. The rate is for frames like those `rated`."""
        counts = tuple(np.bincount(self.examples.classes).tolist())
        tiles = int(np.median([len(example.extracted.features) for example in rated]))
        asked = self.task.asked_rate
        return LeaveOneOut(counts, (), asked or usual_rate, tiles, strict=asked is not None)

    def _attach(self, head: Graph, **card_fields: Any) -> FittedClassifier:
        task = self.task
        settings = {"good": task.good, "layout": task.layout, "levels": task.levels}
        return attach_head(
            self.extractor, head, labels=tuple(task.names), **settings, **card_fields
        )

    def _outliers(self, scores: dict[int, float], nearest: dict[int, int]) -> Iterator[str]:
        """Name the examples that are far out or misfiled. The defect of a "good" one would pass."""
        if len(scores) < conformal.FEWEST_TESTED:
            return
        usual, far = np.median([*scores.values()]), conformal.far_out([*scores.values()])
        for at in sorted(scores, key=lambda at: -scores[at]):
            path, own = self.embedded[at].path, self.examples.classes[at]
            if nearest.get(at, own) != own:
                yield f"{path} looks more like {self.task.names[nearest[at]]}."
            elif scores[at] > far:
                yield f"{path} is {scores[at] / usual:.1f} times as far out as most examples."


def _reading_notes(embedded: Sequence[EmbeddedExample], task: Task) -> Iterator[str]:
    """Say how the examples were scaled and cut, where the user may not expect it."""
    layout = task.layout
    if task.levels:
        yield f"Going by the examples, {task.levels.white:g} is white in deep frames."
    if crops := sum(example.is_crop for example in embedded):
        yield f"{crops} examples do not hold the region, so they are taken as crops."
    tiled = any(len(example.extracted.features) > 1 for example in embedded)
    long = layout.aspects and not 1 / LONG_ASPECT <= layout.aspects[1] <= LONG_ASPECT
    if tiled and task.names[1:]:
        yield "Examples were cut into tiles, and every tile counts as its example's class."
    elif long and not layout.tile:
        yield (
            "The examples are long, so they and the frames are squashed and lose small marks. "
            "Crop each example about square around its defect: frames are then cut into tiles."
        )
