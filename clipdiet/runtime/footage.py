"""Which frames of a video are kept, and which runs of them answer a query."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from clipdiet.runtime.codebook import Codebook
from clipdiet.runtime.encoder import Encoder, Vectors
from clipdiet.runtime.pixels import load_pixels
from clipdiet.runtime.residuals import LONGEST, LONGEST_WAIT, Stretch
from clipdiet.runtime.video import Video

RATE = 2.0
"""Frames a second that are looked at."""

# Cosines: with the last kept frame, with the first of the run, and with the frame just before.
_DUPLICATE, _ALIKE, _CUT = 0.99, 0.9, 0.7


@dataclass(frozen=True, eq=False)
class Frame:
    tenths: int
    vector: Vectors
    opens: bool
    """Whether a run of like frames starts with it."""
    cut: bool


@dataclass(frozen=True, order=True)
class Moment:
    """A run of like frames, by the one that scores best. Times are in seconds."""

    score: float
    video: int
    start: float
    time: float
    end: float | None = field(compare=False)
    """None for the video's last run."""
    coordinates: Vectors = field(compare=False)


def kept_frames(video: Video, encoder: Encoder, rate: float = RATE) -> Iterator[Frame]:
    """All but the near-duplicates."""
    kept = first = before = np.zeros(encoder.dim, np.float32)
    last = 0
    for tenths, picture in video.sample(rate):
        (vector,) = encoder.encode_pixels(load_pixels(picture, encoder.image_size)[None])
        if vector @ kept < _DUPLICATE:
            cut = bool(vector @ before < _CUT)
            opens = cut or bool(vector @ first < _ALIKE)
            kept, first, last = vector, vector if opens else first, max(last, tenths)
            yield Frame(last, vector, opens, cut)
        before = vector


def stretches(frames: Iterable[Frame], codebook: Codebook) -> Iterator[Stretch]:
    def joined() -> Stretch:
        tenths, vectors, opens, cuts = map(
            np.array, zip(*(vars(f).values() for f in held), strict=True)
        )
        return Stretch(tenths, opens, codebook.project(vectors), cuts)

    held: list[Frame] = []
    for frame in frames:
        if held and (len(held) == LONGEST or frame.tenths - held[-1].tenths > LONGEST_WAIT):
            yield joined()
            held.clear()
        held.append(frame)
    if held:
        yield joined()


def best_moments(
    decoded: Iterable[tuple[int, Stretch]], codebook: Codebook, query: Vectors, k: int
) -> list[Moment]:
    """`decoded` has each video's id with its stretches, in order."""
    weights = codebook.decoder.real @ query
    videos = groupby(decoded, itemgetter(0))
    runs = (run for video, own in videos for run in _runs(video, map(itemgetter(1), own), weights))
    return heapq.nlargest(k, runs)


def _runs(video: int, own: Iterable[Stretch], weights: Vectors) -> Iterator[Moment]:
    run = None
    for stretch in own:
        scores, times = stretch.coordinates @ weights[:-1] + weights[-1], stretch.tenths / 10
        for rows in np.split(np.arange(len(times)), 1 + np.flatnonzero(stretch.opens[1:])):
            start, best = float(times[rows[0]]), rows[scores[rows].argmax()]
            if run and stretch.opens[rows[0]]:
                yield replace(run, end=start)
                run = None
            if run is None or scores[best] > run.score:
                frame = stretch.coordinates[best].copy()
                start = run.start if run else start
                run = Moment(float(scores[best]), video, start, float(times[best]), None, frame)
    if run:
        yield run
