"""`clipdiet search`: the photos and videos of a gallery that match a sentence or another photo."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from clipdiet.data.prompts import rival_prompts
from clipdiet.errors import InputError
from clipdiet.pipeline.gallery import Gallery
from clipdiet.pipeline.models import ModelSource, load_model
from clipdiet.pipeline.sheet import Hit, check_sheet, write_sheet
from clipdiet.runtime import predictor
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.footage import best_moments
from clipdiet.runtime.kernel import kernel_name
from clipdiet.runtime.pixels import Photo
from clipdiet.runtime.relevance import CANDIDATES, example_evidence, relevance, text_evidence
from clipdiet.runtime.residuals import FrameCoder, Stretch
from clipdiet.storage import StrPath, restore

_STRETCHES_AT_ONCE = 128


@dataclass(frozen=True)
class Found:
    hits: tuple[Hit, ...]
    matches: bool
    """Whether the first hit is more likely right than not."""
    kernel: str


def search(
    gallery: StrPath,
    text: str | None = None,
    *,
    image: Photo | None = None,
    k: int = 10,
    model: ModelSource | None = None,
    backend: Backend | None = None,
    html: StrPath | None = None,
) -> Found:
    """The best `k` photos and runs of video for `text` or for `image`. `html` gets a contact sheet.

    The query is embedded by the gallery's own towers, or by any `model` of the same space.
    """
    if (text is None) == (image is None):
        raise InputError("search needs either a text or --image, and not both")
    if text is not None and not text.strip():
        raise InputError("the text to search for is empty")
    if k < 1:
        raise InputError(f"k must be 1 or more, not {k}")
    if html:
        check_sheet(Path(html), k)
    folder, given = Path(gallery), load_model(model, backend) if model else None
    hits = None
    while hits is None:  # A migration may swap the folder while it is being read.
        restore(folder)
        before = _identity(folder)
        try:
            with Gallery.open(folder) as opened:
                hits = _hits(opened, given or opened.model(backend), text, image, k)
        except (InputError, OSError):
            restore(folder)
            if _identity(folder) == before:
                raise
        hits = hits if _identity(folder) == before else None
    found = Found(hits, bool(hits) and hits[0].relevance >= 0.5, kernel_name())
    if html:
        write_sheet(Path(html), text, image, found.hits, found.matches)
    return found


def _identity(folder: Path) -> int | None:
    try:
        return os.stat(folder).st_ino
    except OSError:
        return None


def _hits(
    gallery: Gallery, encoder: Encoder, text: str | None, image: Photo | None, k: int
) -> tuple[Hit, ...]:
    codes, catalogue, wanted = gallery.codes, gallery.catalogue, max(k, CANDIDATES)
    codebook, frames = codes.codebook, catalogue.footage()[1]
    (query,) = (
        encoder.encode_texts([text or ""]) if image is None else encoder.encode_images([image])
    )
    (scores,), (ids,) = codes.search(query, min(wanted, max(1, len(codes))), encoder)
    hits = [
        Hit(path, float(score), 0)
        for key, score in zip(ids.tolist(), scores, strict=True)
        if (path := catalogue.path(key))
    ]
    runs = best_moments(_decoded(gallery), codebook, query, wanted) if frames else []
    for run in runs:
        if path := catalogue.path(run.video):
            end = run.end or max(run.time, round(catalogue.seconds(run.video), 1))
            hits.append(Hit(path, run.score, 0, run.start, end, run.time))
    stills = [codebook.restore(run.coordinates) for run in runs[:CANDIDATES]]

    best = np.vstack([codes.vectors(ids[:CANDIDATES]), *stills])
    if not hits or not len(best := best[np.isfinite(best[:, 0])]):  # Some may just have gone.
        return ()
    best, items = best[np.argsort(-best @ query)[:CANDIDATES]], max(1, len(codes) + frames)
    if image is None:
        evidence = text_evidence(query, best, encoder.encode_texts(rival_prompts()), items)
    else:
        evidence = example_evidence(query, best, codebook.decoder.real[-1], items)
    hits = sorted(hits, key=lambda hit: -hit.score)[:k]
    scores = np.array([hit.score for hit in hits])
    chances = relevance(evidence, scores, image is None, gallery.by_teacher)
    return tuple(
        replace(hit, score=round(hit.score, 5), relevance=round(float(chance), 3))
        for hit, chance in zip(hits, chances, strict=True)
    )


def _decoded(gallery: Gallery) -> Iterator[tuple[int, Stretch]]:
    for weights, rows in groupby(gallery.catalogue.stretches(), itemgetter(0)):
        try:
            coder = FrameCoder(gallery.codes.codebook, predictor.from_bytes(weights))
            while batch := list(islice(rows, _STRETCHES_AT_ONCE)):
                _, videos, stored = zip(*batch, strict=True)
                yield from zip(videos, coder.decode(stored), strict=True)
        except ValueError as error:
            raise InputError(f"{gallery.folder}: the index is damaged ({error})") from error
