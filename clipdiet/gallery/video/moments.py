"""Which frames of a video are kept, and which scenes answer a query.

A scene is a series of like frames, and makes one hit.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from clipdiet.gallery.video.codec import LONGEST, LONGEST_WAIT, Stretch
from clipdiet.gallery.video.reader import Video
from clipdiet.runtime.encoder import Encoder, Vectors
from clipdiet.runtime.pixels import DECODE_MARGIN, squash
from clipdiet.runtime.pq.codebook import Codebook
from clipdiet.runtime.score_scale import STUDENT_SCALE

RATE = 2.0
"""Frames a second that are looked at."""

# At STUDENT_SCALE, cosines with the last kept frame, the scene's first, and the one just before.
_DUPLICATE, _ALIKE, _CUT = 0.99, 0.9, 0.7
# The cosine that a smeared frame mostly keeps with its own scene, and seldom has with another.
_SAME_SCENE = 0.75
# Frames that are held back to see whether the scene is the same once the picture is clean again.
_LONGEST_SMEAR = 30


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame that is kept, with its embedding."""

    tenths: int
    """Its time, in tenths of a second."""
    vector: Vectors
    opens: bool
    """Whether a scene starts with it."""
    cut: bool
    """Whether it is so unlike the frame before that predicting it is of no use."""


@dataclass(frozen=True, order=True)
class Moment:
    """A scene, by the frame that scores best. Times are in seconds."""

    score: float
    video: int
    start: float
    time: float
    end: float | None = field(compare=False)
    """None for the video's last scene."""
    coordinates: Vectors = field(compare=False)


@dataclass(frozen=True, eq=False)
class _Look:
    """A frame that was looked at."""

    tenths: int
    vector: Vectors
    smeared: bool


def kept_frames(video: Video, encoder: Encoder, rate: float = RATE) -> Iterator[Frame]:
    """The frames to store: all that are looked at but the near-duplicates.

    A frame that damage has smeared starts a scene only if it shows something new.
    """
    duplicate, alike, cut_below, same_scene = (
        encoder.score_scale.cosine(tuned, on=STUDENT_SCALE)
        for tuned in (_DUPLICATE, _ALIKE, _CUT, _SAME_SCENE)
    )
    kept = first = before = np.zeros(encoder.dim, np.float32)
    opened_smeared = after_smear = False
    for look, recovered in _with_recovery(_looks(video, encoder, rate)):
        vector = look.vector
        cut = bool(vector @ before < cut_below)
        if look.smeared:
            resumes = recovered is not None and recovered @ first >= same_scene
            opens = not first.any() or (vector @ first < same_scene and not resumes)
        elif after_smear and opened_smeared and vector @ before >= same_scene:
            opens, first, opened_smeared = False, vector, False
        else:
            opens = (cut and not after_smear) or vector @ first < alike
        if vector @ kept < duplicate:
            if opens:
                first, opened_smeared = vector, look.smeared
            kept = vector
            yield Frame(look.tenths, vector, bool(opens), cut)
        before, after_smear = vector, look.smeared


def _looks(video: Video, encoder: Encoder, rate: float) -> Iterator[_Look]:
    for tenths, picture in video.sample(rate, encoder.image_size + DECODE_MARGIN):
        pixels = squash(picture, encoder.image_size, encoder.image_filter)
        (vector,) = encoder.encode_pixels(pixels[None])
        yield _Look(tenths, vector, video.smeared)


def _with_recovery(looks: Iterable[_Look]) -> Iterator[tuple[_Look, Vectors | None]]:
    """Each look, with the vector of the next clean one if that comes soon."""
    waiting = deque[_Look]()
    for look in looks:
        waiting.append(look)
        while waiting and (not look.smeared or len(waiting) > _LONGEST_SMEAR):
            yield waiting.popleft(), None if look.smeared else look.vector
    for look in waiting:
        yield look, None


def stretches(frames: Iterable[Frame], codebook: Codebook) -> Iterator[Stretch]:
    """Group kept frames into stretches, the units that are coded and stored."""
    held: list[Frame] = []
    for frame in frames:
        if held and (len(held) == LONGEST or frame.tenths - held[-1].tenths > LONGEST_WAIT):
            yield _stretch(held, codebook)
            held = []
        held.append(frame)
    if held:
        yield _stretch(held, codebook)


def _stretch(frames: list[Frame], codebook: Codebook) -> Stretch:
    return Stretch(
        tenths=np.array([frame.tenths for frame in frames]),
        opens=np.array([frame.opens for frame in frames]),
        coordinates=codebook.project(np.array([frame.vector for frame in frames])),
        keys=np.array([frame.cut for frame in frames]),
    )


def best_moments(
    decoded: Iterable[tuple[int, Stretch]], codebook: Codebook, query: Vectors, k: int
) -> list[Moment]:
    """The `k` scenes that best match `query`. `decoded` has video ids and stretches, in order."""
    weights = codebook.decoder.real @ query
    scenes = (
        scene
        for video, rows in groupby(decoded, itemgetter(0))
        for scene in _scenes(video, (stretch for _, stretch in rows), weights)
    )
    return heapq.nlargest(k, scenes)


def _scenes(video: int, own: Iterable[Stretch], weights: Vectors) -> Iterator[Moment]:
    """Score each scene of one video. A scene may go on from one stretch into the next."""
    scene = None
    for stretch in own:
        scores = stretch.coordinates @ weights[:-1] + weights[-1]
        times = stretch.tenths / 10
        for rows in np.split(np.arange(len(times)), 1 + np.flatnonzero(stretch.opens[1:])):
            start = float(times[rows[0]])
            best = rows[scores[rows].argmax()]
            if scene and stretch.opens[rows[0]]:
                yield replace(scene, end=start)
                scene = None
            if scene is None or scores[best] > scene.score:
                frame = stretch.coordinates[best].copy()
                start = scene.start if scene else start
                scene = Moment(float(scores[best]), video, start, float(times[best]), None, frame)
    if scene:
        yield scene
