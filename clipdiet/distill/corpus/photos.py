"""Decode a run's photos, embed them with the teacher, and split them."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product, tee
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from clipdiet import progress
from clipdiet.cluster import RowWork
from clipdiet.data.disk_array import DiskArray, Positions, chunks
from clipdiet.data.shards import Record, Source
from clipdiet.data.split import SIGNATURE_SIZE, NearDuplicates, Split, edge_signature, split
from clipdiet.distill.corpus.augment import recaptured, view
from clipdiet.distill.corpus.corpus import CorpusFiles
from clipdiet.distill.corpus.layer_features import LayerRecorder
from clipdiet.distill.recipe import Recipe
from clipdiet.errors import InputError, Skipped, UnreadablePhoto
from clipdiet.runtime.pixels import Filter, Pixels, load_many, load_pixels
from clipdiet.teachers.cache import TeacherCache
from clipdiet.teachers.teacher import Teacher

MOST_SKIPPED = 10_000

# Photos are compared pair by pair within a sample of this size, and only its photos are reserved.
_GROUPED = 20_000
_CHUNK = 32


def photo_cache(
    teacher: Teacher, recorder: LayerRecorder | None = None, image_filter: Filter = "bicubic"
) -> TeacherCache:
    """The cache whose rows are a photo's embedding, and then any layer features of `recorder`."""
    name = teacher.space if image_filter == "bicubic" else f"{teacher.space}|{image_filter}"
    if recorder is None:
        return TeacherCache(name, teacher.dim)
    return TeacherCache(f"{name}|{recorder.cache_name}", teacher.dim + math.prod(recorder.shape))


class PhotoWriter:
    """Writes the photos of a corpus, a step at a time."""

    def __init__(
        self,
        files: CorpusFiles,
        teacher: Teacher,
        recorder: LayerRecorder | None,
        image_filter: Filter = "bicubic",
    ) -> None:
        self.image_filter: Filter = image_filter
        self.files, self.teacher, self.recorder = files, teacher, recorder
        folder = files.pixels.path.parent
        self.signatures = DiskArray(folder / "signatures", "f4", (SIGNATURE_SIZE,))
        size = teacher.image_size
        if files.pixels.shape[0] == size:
            self.teacher_pixels = files.pixels
            self.other_sizes = []
        else:
            self.teacher_pixels = DiskArray(folder / "teacher_pixels", "u1", (size, size, 3))
            self.other_sizes = [files.pixels.shape[0]]

    def decode(self, sources: Sequence[Source]) -> list[Skipped]:
        """Store the pixels and captions of the user's source, and then of the general one."""
        skipped = [entry for source in sources for entry in source.skipped]
        with self.files.database.adding_photos() as add:
            for number, source in enumerate(sources):
                for record, pixels, *resized in self._decoded(_records(source, skipped)):
                    if isinstance(pixels, UnreadablePhoto):
                        _note(skipped, Skipped(record.name, pixels.reason))
                        continue
                    digest = hashlib.sha256(record.content).digest()
                    if add(len(self.teacher_pixels), digest, number > 0, record.captions):
                        self._append(pixels, resized, mixed=False)
                        self.signatures.append(edge_signature(pixels))
                if not len(self.teacher_pixels):
                    first = skipped[0]
                    raise InputError(
                        f"none of the photos can be read ({first.path}: {first.reason})"
                    )
        return skipped

    def run_teacher(self, rows: Positions) -> NDArray[np.float32]:
        """For each of `rows`, the teacher's embedding, and then any layer features, flattened."""
        pixels = self.teacher_pixels[rows]
        if self.recorder is None:
            return self.teacher.encode_pixels(pixels)
        with self.recorder.recording() as layers:
            vectors = self.teacher.encode_pixels(pixels)
        return np.hstack([vectors, torch.stack(layers, 1).flatten(1).cpu().numpy()])

    def embed(self, run_teacher: RowWork) -> None:
        """Write the targets of the rows that have none yet, from the cache or by `run_teacher`."""
        cache = photo_cache(self.teacher, self.recorder, self.image_filter)
        rows = np.arange(len(self.files.photo_targets), len(self.teacher_pixels))
        with progress.task("Teacher: photos", len(rows)) as advance:
            for part in chunks(rows, _CHUNK * self.teacher.cluster.size):
                outputs = cache.fetch(self._keys(part), lambda at, x=part: run_teacher(x[at]))  # type: ignore[misc]
                self.files.photo_targets.append(outputs[:, : self.teacher.dim])
                self.files.layer_features.append(outputs[:, self.teacher.dim :])
                advance(len(part))

    def split(self) -> tuple[Split, Split]:
        """Split the user's photos, and the general ones.

        A photo is left out of training if it nearly repeats one that either split reserves.
        """
        splits, reserved = [], []
        # Each has means of its own. Beside general photos, all from one camera would look alike.
        for general in (False, True):
            rows = self.files.database.photo_rows(general)
            sample = rows[:_GROUPED]
            if not len(sample):
                splits.append(Split(rows, rows, rows))
                continue
            duplicates = self._duplicates(sample)
            dealt = split(duplicates.groups(), self.files.database.digests(sample))
            train = np.concatenate([sample[dealt.train], rows[_GROUPED:]])
            validation, held_out = sample[dealt.validation], sample[dealt.held_out]
            splits.append(Split(train, validation, held_out))
            reserved.append(self._duplicates(np.concatenate([validation, held_out]), duplicates))
        own, others = (replace(x, train=self._unlike(x.train, reserved)) for x in splits)
        return own, others

    def add_views(self, train: Positions, recipe: Recipe) -> None:
        """Append the augmented views of the photos `train`. Only those are mixed into others.

        The rows of the other photos repeat them unchanged, and are never drawn.
        """
        photos = len(self.signatures)
        trained = np.isin(np.arange(photos), train)
        with progress.task("Augmenting", recipe.augment.views * photos) as advance:
            for number in range(recipe.augment.views):
                for row in range(photos):
                    pixels, mixed = self.teacher_pixels[row], False
                    if trained[row]:
                        seed = self._seed(row, f"{recipe.seed} {number}")
                        other = self.teacher_pixels[train[int.from_bytes(seed) % len(train)]]
                        pixels, mixed = view(pixels, other, seed, recipe.augment)
                    resized = [load_pixels(Image.fromarray(pixels), n) for n in self.other_sizes]
                    self._append(pixels, resized, mixed)
                    advance(1)

    def add_copies(self, recipe: Recipe) -> None:
        """Append recaptured copies of all photos. Each has the target of its original."""
        files, photos = self.files, len(self.signatures)
        # Layer features lie on a grid, which a mirror would turn over.
        mirror = 0 if self.recorder else recipe.augment.mirror
        with progress.task("Copying photos", recipe.augment.copies * photos) as advance:
            for number, part in product(range(recipe.augment.copies), chunks(photos, _CHUNK)):
                for row, pixels in zip(part, self.teacher_pixels[part], strict=True):
                    seed = self._seed(row, f"{recipe.seed} copy {number}")
                    files.pixels.append(recaptured(pixels, files.pixels.shape[0], seed, mirror))
                files.mixed.append(np.zeros(len(part)))
                files.photo_targets.append(files.photo_targets[part])
                if self.recorder:
                    files.layer_features.append(files.layer_features[part])
                advance(len(part))

    def _seed(self, row: int, salt: str) -> bytes:
        (digest,) = self.files.database.digests([row])
        return hashlib.sha256(digest + salt.encode()).digest()

    def remove_scratch_files(self) -> None:
        self.signatures.path.unlink()
        if self.other_sizes:
            self.teacher_pixels.path.unlink()

    def _decoded(self, records: Iterator[Record]) -> Iterator[tuple[Any, ...]]:
        """Each record, with its pixels at the teacher's size and at any other."""
        sizes = [self.teacher.image_size, *self.other_sizes]
        records, *copies = tee(records, 1 + len(sizes))
        decoded = [
            load_many((record.content for record in copy), size, self.image_filter)
            for copy, size in zip(copies, sizes, strict=True)
        ]
        return zip(records, *decoded, strict=True)

    def _append(self, pixels: Pixels, resized: list[Pixels], mixed: bool) -> None:
        self.teacher_pixels.append(pixels)
        self.files.pixels.append(resized)
        self.files.mixed.append(mixed)

    def _keys(self, rows: Positions) -> list[bytes]:
        """A photo's key in the cache is its file's digest, and a changed view's its pixels'."""
        originals = rows % len(self.signatures)
        keys = [b"p" + digest for digest in self.files.database.digests(originals)]
        for i in np.flatnonzero(rows != originals):
            changed, original = self.teacher_pixels[[rows[i], originals[i]]]
            if not np.array_equal(changed, original):
                keys[i] = b"v" + hashlib.sha256(changed).digest()
        return keys

    def _duplicates(self, rows: Positions, like: NearDuplicates | None = None) -> NearDuplicates:
        embeddings = self.files.photo_targets.unit(rows)
        return NearDuplicates.of(embeddings, self.signatures[rows], like, self.teacher.score_scale)

    def _unlike(self, rows: Positions, reserved: Sequence[NearDuplicates]) -> Positions:
        """Those of `rows` that are near-duplicates of no reserved photo."""
        kept = [rows[:0]]
        for part in chunks(rows, 4096):
            links = [self._duplicates(part, photos).links(photos) for photos in reserved]
            kept.append(part[~np.hstack(links).any(1)])
        return np.concatenate(kept)


def _records(source: Source, skipped: list[Skipped]) -> Iterator[Record]:
    with progress.task("Reading photos", len(source)) as advance:
        for file in source.files():
            for record in file:
                if isinstance(record, Skipped):
                    _note(skipped, record)
                else:
                    yield record
            advance(1)


def _note(skipped: list[Skipped], entry: Skipped) -> None:
    if len(skipped) < MOST_SKIPPED:
        skipped.append(entry)
