"""The photos and moments of a gallery that best match a query, each with its relevance."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby, islice
from operator import itemgetter

import numpy as np

from clipdiet.data.prompts import rival_prompts
from clipdiet.errors import Damaged
from clipdiet.gallery.catalogue import Entry
from clipdiet.gallery.gallery import Gallery
from clipdiet.gallery.long_pictures import IDS_A_PHOTO, place_of
from clipdiet.gallery.relevance import (
    CANDIDATES,
    as_fitted,
    example_evidence,
    relevance,
    text_evidence,
)
from clipdiet.gallery.scope import Scope
from clipdiet.gallery.video import predictor
from clipdiet.gallery.video.codec import FrameCoder, Stretch
from clipdiet.gallery.video.moments import best_moments
from clipdiet.runtime.encoder import Encoder, Vectors
from clipdiet.runtime.index.ids import Ids
from clipdiet.runtime.index.index import MAX_K, Index
from clipdiet.runtime.pixels import Photo

CAVEATS = {"unsure": "Not sure that anything matches.", "none": "Nothing matches well."}

_STRETCHES_AT_ONCE = 128


@dataclass(frozen=True)
class Hit:
    path: str
    score: float
    """The cosine, as the stored code estimates it."""
    relevance: float
    """From 0 to 1, on one scale for all queries."""
    start: float | None = None
    end: float | None = None
    time: float | None = None
    """In a video: the seconds that the scene lasts from and to, and its best frame's."""
    part: float | None = None
    """In a long picture: where the best part lies, from 0 for the left or top end to 1."""
    missing: bool | None = None
    """True if the file is not there now."""

    @property
    def span(self) -> str:
        times = (divmod(seconds, 60) for seconds in (self.start, self.end) if seconds is not None)
        return " to ".join(f"{minutes:.0f}:{seconds:04.1f}" for minutes, seconds in times)


@dataclass(frozen=True)
class _Match:
    hit: Hit
    entry: Entry
    decode: Callable[[], Vectors]
    """Gives the embedding that its code stands for."""


def find_hits(
    gallery: Gallery,
    encoder: Encoder,
    text: str | None,
    image: Photo | None,
    k: int,
    with_missing: bool,
    scope: Scope,
) -> tuple[tuple[Hit, ...], int]:
    """The best `k` hits, and how many files would be among them if they were not missing."""
    catalogue = gallery.catalogue
    among = scope.ids(catalogue)
    (query,) = (
        encoder.encode_texts([text or ""]) if image is None else encoder.encode_images([image])
    )
    wanted, hidden = max(k, CANDIDATES), 0
    matches = _matches(gallery, encoder, query, wanted, among)
    is_folder = cache(os.path.isdir)
    if not with_missing and any(_is_away(match.entry, is_folder) for match in matches):
        hidden = len({m.entry.id for m in matches[:k] if _is_away(m.entry, is_folder)})
        missing = catalogue.entries(catalogue.missing_ids())
        away = [entry.id for entry in missing if _is_away(entry, is_folder)]
        present = np.setdiff1d(catalogue.ids() if among is None else among, away)
        matches = _matches(gallery, encoder, query, wanted, present)
    if not matches or not len(best := _vectors(matches[:CANDIDATES])):
        return (), hidden

    items = max(1, _count_items(gallery, among))
    if image is None:
        rivals = encoder.encode_texts(rival_prompts()) if encoder.rivals is None else encoder.rivals
        evidence = text_evidence(query, best, rivals, items)
        evidence = as_fitted(evidence, encoder.score_scale, gallery.by_teacher)
    else:
        evidence = example_evidence(query, best, gallery.codes.codebook.decoder.real[-1], items)
    hits = [match.hit for match in matches[:k]]
    scores = np.array([hit.score for hit in hits])
    chances = relevance(evidence, scores, image is None, gallery.by_teacher)
    return tuple(map(_finished, hits, chances)), hidden


def _count_items(gallery: Gallery, among: Ids | None) -> int:
    """How many photos and frames of video were searched."""
    if among is None:
        return len(gallery.codes) + gallery.catalogue.footage()[1]
    frames = gallery.catalogue.frames()
    return len(among) + sum(frames[key] - 1 for key in np.intersect1d(among, list(frames)))


def _finished(hit: Hit, chance: float) -> Hit:
    missing = None if os.path.exists(hit.path) else True
    return replace(
        hit, score=round(hit.score, 5), relevance=round(float(chance), 3), missing=missing
    )


def _is_away(entry: Entry, is_folder: Callable[[str], bool]) -> bool:
    """Whether the last refresh missed the file, and it has not come back since."""
    if entry.missing and is_folder(os.path.dirname(entry.path)):
        with suppress(OSError):
            return os.path.getsize(entry.path) != entry.stamp.size
    return entry.missing


def _matches(
    gallery: Gallery, encoder: Encoder, query: Vectors, wanted: int, among: Ids | None
) -> list[_Match]:
    """The best photos and scenes of video, of all files or of those `among`, best first."""
    best_of = partial(_photos, gallery, encoder, query, wanted, among)
    photos = best_of(gallery.codes, 1)
    if gallery.parts is not None:
        for key, part in best_of(gallery.parts, IDS_A_PHOTO).items():
            if key not in photos or part.hit.score > photos[key].hit.score:
                photos[key] = part
    matches = list(photos.values())
    if gallery.catalogue.footage()[1]:
        matches += _moments(gallery, query, wanted, among)
    return sorted(matches, key=lambda match: -match.hit.score)[:wanted]


def _photos(
    gallery: Gallery,
    encoder: Encoder,
    query: Vectors,
    wanted: int,
    among: Ids | None,
    index: Index,
    ids_a_photo: int,
) -> dict[int, _Match]:
    """The best photos of one index by their ids, each by the best of its codes."""
    allowed = among
    if among is not None and ids_a_photo > 1:
        allowed = index.ids()
        allowed = allowed[np.isin(allowed // ids_a_photo, among)]
    most = min(MAX_K, max(1, len(index)))
    asked, entry_of = min(wanted, most), cache(gallery.catalogue.entry)
    while True:
        (scores,), (ids,) = index.search(query, asked, encoder, allowed=allowed)
        matches: dict[int, _Match] = {}
        for code, score in zip(ids[ids >= 0].tolist(), scores.tolist(), strict=False):
            key, part = divmod(code, ids_a_photo)
            if key not in matches and (entry := entry_of(key)):
                is_part = ids_a_photo > 1 and entry.parts
                place = round(place_of(part, entry.parts), 3) if is_part else None
                hit = Hit(entry.path, score, 0, part=place)
                matches[key] = _Match(hit, entry, partial(index.vectors, [code]))
        if len(matches) >= wanted or asked == most or ids[-1] < 0:
            return matches
        asked = min(most, 4 * asked)


def _moments(gallery: Gallery, query: Vectors, wanted: int, among: Ids | None) -> Iterator[_Match]:
    catalogue = gallery.catalogue
    for scene in best_moments(_decoded(gallery, among), gallery.codes.codebook, query, wanted):
        if entry := catalogue.entry(scene.video):
            end = scene.end or max(scene.time, round(catalogue.seconds(scene.video), 1))
            hit = Hit(entry.path, scene.score, 0, scene.start, end, scene.time)
            yield _Match(hit, entry, partial(gallery.codes.codebook.restore, scene.coordinates))


def _decoded(gallery: Gallery, among: Ids | None) -> Iterator[tuple[int, Stretch]]:
    videos = list(gallery.catalogue.frames())
    wanted = set(videos if among is None else np.intersect1d(among, videos).tolist())
    present = (row for row in gallery.catalogue.stretches() if row[1] in wanted)
    for weights, rows in groupby(present, itemgetter(0)):
        try:
            coder = FrameCoder(gallery.codes.codebook, predictor.from_bytes(weights))
            while batch := list(islice(rows, _STRETCHES_AT_ONCE)):
                _, keys, stored = zip(*batch, strict=True)
                yield from zip(keys, coder.decode(stored), strict=True)
        except ValueError as error:
            raise Damaged(f"{gallery.folder}: the index is damaged ({error})") from error


def _vectors(matches: list[_Match]) -> Vectors:
    """What the matches' codes stand for, without any that a writer has just removed."""
    vectors = np.vstack([match.decode() for match in matches])
    return vectors[np.isfinite(vectors[:, 0])]
