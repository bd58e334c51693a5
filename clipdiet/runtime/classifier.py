"""Run an exported classifier on frames. Its file scores each class, and then "none of these".

An inspector's file also puts out a defect score and a heat map.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipdiet.errors import Damaged, InputError, UnreadablePhoto
from clipdiet.runtime.backends import Accelerator, Runner, open_coreml, open_onnx, open_tflite
from clipdiet.runtime.card import STEPS_TO_LIMIT, Card, check_whole, format_of, read_card
from clipdiet.runtime.heat import Heat, hot_box
from clipdiet.runtime.pictures.depth import SIXTEEN_BITS, Levels, Samples, full_range
from clipdiet.runtime.pixels import Photo, Reading, load_frame
from clipdiet.runtime.tiles import Box, Layout, cut
from clipdiet.storage import StrPath


@dataclass(frozen=True)
class Tile:
    """One part of a frame, with its own label and score."""

    box: Box
    label: str | None
    score: float
    defect: float
    heat: Heat | None = field(compare=False, repr=False)
    """An inspector's heat map of it, on the scale of `defect` for a frame of one tile."""


@dataclass(frozen=True)
class Verdict:
    """The result for one frame.

    "None of these" and an error both have no label: `status` tells them apart.
    """

    path: str | None
    status: Literal["match", "none", "error"]
    label: str | None = None
    score: float | None = None
    """From 0 to 1: the best class's share of a softmax over the classes and none."""
    tile: Box | None = None
    """The tile that decided, which gave the label and the score."""
    tiles: tuple[Tile, ...] = ()
    error: str | None = None
    read: bool = True
    """Whether the frame could be decoded."""
    defect: float | None = None
    """How far the frame is from a good one. It passes up to the classifier's `limit`."""
    box: Box | None = None
    """Where it differs most. Without a heat map, that is the tile that decided."""


class Classifier:
    """Classifies frames tile by tile. It keeps no state, so threads may share it."""

    def __init__(self, card: Card, run: Runner) -> None:
        self.card = card
        self._run = run
        self.fallback = run.fallback
        """None unless an accelerator was asked for, and does not do all the work."""

    @classmethod
    def load(
        cls, file: StrPath, threads: int | None = None, accelerator: Accelerator | None = None
    ) -> "Classifier":
        """Load an exported `.onnx`, `.tflite` or `.mlpackage`, and check that it runs."""
        path = Path(file)
        card = read_card(path)
        check_whole(path, card)
        try:
            run = _open(path, threads, accelerator)
            black = np.zeros((1, card.image_size, card.image_size, 3), np.uint8)
            shapes = {name: output.shape for name, output in run.run({"pixels": black}).items()}
        except InputError:
            raise
        except Exception as error:  # The runtimes' errors share no base.
            reason = str(error).strip().partition("\n")[0]
            raise Damaged(f"{path}: damaged ({reason})") from error
        stated = {port.name: port.shape for port in card.ports}
        if shapes != stated or card.output.shape != (1, len(card.labels) + 1):
            raise Damaged(f"{path}: damaged (its scores do not match its labels)")
        return cls(card, run)

    @property
    def limit(self) -> float:
        """The highest `defect` that passes."""
        return self.card.inspection.limit if self.card.inspection else 1.0

    def using(self, layout: Layout | None = None, good: str | None = None) -> "Classifier":
        """The same classifier, with another layout or good class."""
        card = self.card
        if card.inspection and good not in (None, card.good):
            raise InputError(
                f"it compares frames with its good class, {card.good!r}. For {good!r}, learn it "
                "again from the examples."
            )
        return self.with_card(replace(card, layout=layout or card.layout, good=good or card.good))

    def with_card(self, card: Card) -> "Classifier":
        """The same file, with other settings."""
        return Classifier(card, self._run)

    def classify(self, frame: Photo) -> Verdict:
        """Classify one frame. A bad frame does not raise: its verdict has the status `error`."""
        return self.inspect(frame)[0]

    def inspect(self, frame: Photo) -> tuple[Verdict, Image.Image | None]:
        """As `classify`, and with the picture that was judged, unless there is an error."""
        card = self.card
        path = os.fspath(frame) if isinstance(frame, str | os.PathLike) else None
        try:
            picture = read_frame(frame, card)
            boxes = card.layout.boxes(picture.size)
            allowance = self._allowance(len(boxes))
        except UnreadablePhoto as error:
            return Verdict(path, "error", error=error.reason, read=False), None
        except InputError as error:
            return Verdict(path, "error", error=str(error)), None
        outputs = list(map(self.outputs, cut(picture, boxes, card.image_size, card.image_filter)))
        steps = np.concatenate([found[card.output.name] for found in outputs])
        heats: list[Heat | None] = [None] * len(boxes)
        if card.inspection and card.good:
            defects = np.array([found["defect"].item() for found in outputs]) - allowance
            steps[:, card.labels.index(card.good)] = self.limit * STEPS_TO_LIMIT - defects
            heats = [np.atleast_2d(x["heatmap"][0]).astype("f4") / STEPS_TO_LIMIT for x in outputs]
            ranks = defects
        else:
            steps[steps[:, -1] == 0, -1] -= allowance
            ranks, defects = self._margins(steps)
        tiles = self._label_tiles(boxes, steps, defects.clip(0) / STEPS_TO_LIMIT, heats)
        # Far from every example, scores saturate: the middle one of equals is nearest the cause.
        equals = np.flatnonzero(ranks == ranks.max())
        return _verdict(path, tiles, tiles[equals[len(equals) // 2]]), picture

    def classify_all(self, frames: Iterable[Photo]) -> Iterator[Verdict]:
        """Classify frames lazily: each verdict comes before the next frame is asked for."""
        return map(self.classify, frames)

    def outputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[np.floating]]:
        """Run the file on a tile, uint8 [1, size, size, 3]. Outputs are in steps from zero."""
        return self.card.in_steps(self._run.run({"pixels": pixels}))

    def _label_tiles(
        self, boxes: list[Box], steps: NDArray, defects: NDArray, heats: list[Heat | None]
    ) -> tuple[Tile, ...]:
        """Give each tile its label and its softmax score. `steps` is [tiles, classes + 1]."""
        odds = np.exp((steps - steps.max(1, keepdims=True)) * self.card.output.scale)
        shares = odds[:, :-1].max(1) / odds.sum(1)
        labels = (*self.card.labels, None)
        rows = zip(boxes, steps.argmax(1), shares, defects.tolist(), heats, strict=True)
        return tuple(
            Tile(box, labels[best], float(f"{share:.4g}"), defect, heat)
            for box, best, share, defect, heat in rows
        )

    def _allowance(self, tiles: int) -> int:
        """By how many steps the limit is wider, since each tile is a chance of a false alarm."""
        trial = self.card.trial
        if trial and trial.strict and trial.needed(tiles) > self.card.tested:
            raise InputError(
                f"a false-alarm rate of {trial.false_alarm_rate:g} on frames of {tiles} tiles "
                f"needs {trial.needed(tiles)} examples like these, or {trial.needed()} whole "
                f"frames, and there are {self.card.tested}"
            )
        return self.card.allowance(tiles)

    def _margins(self, steps: NDArray[np.floating]) -> tuple[NDArray, NDArray]:
        """For class scores alone: each tile's claim to decide, and its defect score in steps.

        The tile that decides is least like the good class, or else like the commonest class.
        """
        card = self.card
        classes = steps[:, :-1]
        unknown = steps[:, -1] - classes.max(1)
        if card.good is None and card.trial is None:
            # A name is of something in the frame, and need not be true of all of it.
            return -unknown, STEPS_TO_LIMIT + unknown
        usual = card.labels.index(card.good) if card.good else classes.sum(0).argmax()
        others = np.delete(steps, usual, axis=1).max(1)
        # On a tie the first score wins, so a tile that is judged otherwise must come first.
        margins = others - steps[:, usual] + 0.5 * (steps.argmax(1) != usual)
        return margins, STEPS_TO_LIMIT + (margins if card.good else unknown)


def _verdict(path: str | None, tiles: tuple[Tile, ...], worst: Tile) -> Verdict:
    status: Literal["match", "none"] = "none" if worst.label is None else "match"
    box = worst.box if worst.heat is None else hot_box(worst.heat, worst.box)
    return Verdict(
        path, status, worst.label, worst.score, worst.box, tiles, defect=worst.defect, box=box
    )


def _open(path: Path, threads: int | None, accelerator: Accelerator | None) -> Runner:
    kind = format_of(path)
    if kind == "coreml":
        return open_coreml(path, accelerator)
    opener = open_onnx if kind == "onnx" else open_tflite
    return opener(path.read_bytes(), threads, accelerator)


def read_frame(frame: Photo, card: Card) -> Image.Image:
    """Decode a frame as the examples of the classifier with this `card` were."""
    path = frame if isinstance(frame, str | os.PathLike) else ""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError("not a file")  # Opening a pipe would stop the line.
    return load_frame(frame, reading=_reading(card))


def frame_reading(levels: Levels | None) -> Reading:
    """How examples and frames are read: whole, and all on one scale, however dark or bright."""
    return Reading(
        whole=True, levels=lambda samples: samples.levels or levels or full_range(samples.values)
    )


def _reading(card: Card) -> Reading:
    if card.format_version == 1:
        return Reading(whole=True, levels=_version_1_levels, as_stored=True)
    # Label names have no examples to compare with, so each picture is taken as a viewer shows it.
    return frame_reading(card.levels) if card.trial else Reading(whole=True)


def _version_1_levels(samples: Samples) -> Levels:
    """The scale that the examples of a version 1 classifier were read on."""
    if samples.values.dtype.kind != "f":
        return Levels(0, 255) if samples.values.dtype == np.uint8 else SIXTEEN_BITS
    peak = float(np.nan_to_num(samples.values).max())
    return Levels(0, 1 if peak <= 1 else max(255, peak))
