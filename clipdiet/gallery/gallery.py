"""A gallery's folder: an index, a catalogue of its files, and its own copy of the towers.

With that copy, nothing done to the package or to the bundle can change its answers.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clipdiet.errors import Damaged, InputError
from clipdiet.gallery.catalogue import CATALOGUE_FILE, Catalogue, Entry, File
from clipdiet.gallery.long_pictures import part_ids
from clipdiet.gallery.sources import SOURCES_FILE, Sources
from clipdiet.gallery.video.codec import is_whole
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.bundle import MANIFEST_FILE, RIVALS_FILE, TOKEN_FILES, Bundle
from clipdiet.runtime.encoder import Encoder, Vectors
from clipdiet.runtime.index.folder import creating, initialize
from clipdiet.runtime.index.index import Index
from clipdiet.runtime.index.journal import JOURNAL_FILE
from clipdiet.runtime.index.updates import Updates
from clipdiet.runtime.model import Model
from clipdiet.runtime.pq.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook
from clipdiet.storage import (
    digest,
    is_being_replaced,
    is_vacant,
    locked,
    read_json,
    restore,
    write_record,
)
from clipdiet.teachers.load import load_model

MODEL_FOLDER, LOCK_FILE = "model", "photos.lock"
PARTS_FOLDER = "parts"
NEXT_FOLDER = "next"
"""Where a migration builds the gallery that will take this one's place."""

_KEPT_FILES = (*TOKEN_FILES, CENTROIDS_FILE, TRANSFORMS_FILE, RIVALS_FILE, "tokenizer.bin")


@dataclass
class Gallery:
    """An open gallery. A writer holds `writer_lock` around it."""

    folder: Path
    codes: Index
    catalogue: Catalogue
    _parts: Index | None = None

    @staticmethod
    def create(folder: Path, encoder: Encoder, codebook: Codebook) -> None:
        with creating(folder) as fresh:
            initialize(fresh, codebook, encoder)
            Catalogue.create(fresh)
            if isinstance(encoder, Model):
                copy_towers(encoder.bundle, fresh / MODEL_FOLDER)

    @staticmethod
    def is_at(folder: Path) -> bool:
        """Whether `folder` holds a gallery, whole or not."""
        if (folder / CATALOGUE_FILE).is_file():
            return True
        return (folder / SOURCES_FILE).is_file() and (folder / LOCK_FILE).is_file()

    @classmethod
    def check_target(cls, folder: Path) -> bool:
        """Raise unless `folder` is free or holds a gallery. Returns whether it is free."""
        restore(folder)
        is_free = is_vacant(folder)
        if not is_free and not cls.is_at(folder):
            raise InputError(f"{folder}: already holds something else, and will not be replaced")
        return is_free

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Gallery"]:
        with Index.open(folder) as codes:
            if not cls.is_at(folder):
                raise InputError(
                    f"{folder}: not made by `clipdiet index` (it has no {CATALOGUE_FILE})"
                )
            with Catalogue.open(folder) as catalogue:
                gallery = cls(folder, codes, catalogue)
                try:
                    yield gallery
                finally:
                    if gallery._parts is not None:
                        gallery._parts.close()

    @property
    def parts(self) -> Index | None:
        """The index of the parts of long pictures. There is none before the first of them."""
        if self._parts is None:
            folder, expected = self.folder / PARTS_FOLDER, len(self.catalogue.long_ids())
            if (folder / JOURNAL_FILE).exists():
                self._parts = Index.open(folder)
            elif expected:
                raise Damaged(f"{folder}: the index is damaged ({JOURNAL_FILE} is missing)")
        return self._parts

    def store(self, embedded: dict[File, Vectors], encoder: Encoder) -> None:
        """Put in photos, each with the embedding of the whole and then those of its parts."""
        counts = {file.path: len(views) - 1 for file, views in embedded.items()}
        if any(counts.values()) and self.parts is None:
            self._parts = Index.create(self.folder / PARTS_FOLDER, self.codes.codebook, encoder)
        entries = self.catalogue.reserve(counts)
        self.codes.add([e.id for e in entries], [views[0] for views in embedded.values()], encoder)
        if any(entry.parts for entry in entries) and self.parts is not None:
            self.parts.remove(part_ids((entry.id, entry.parts) for entry in entries))
            ids = part_ids((entry.id, counts[entry.path]) for entry in entries)
            self.parts.add(ids, np.concatenate([views[1:] for views in embedded.values()]), encoder)
        stamped = zip(entries, embedded, strict=True)
        self.catalogue.stamp((entry.id, file, counts[file.path]) for entry, file in stamped)

    def drop(self, entries: Sequence[Entry]) -> None:
        """Take files out. A kill halfway leaves them to be looked for again."""
        if keys := [entry.id for entry in entries]:
            self.catalogue.unstamp(keys)
            self.codes.remove(keys)
            if self.parts is not None:
                self.parts.remove(part_ids((entry.id, entry.parts) for entry in entries))
            self.catalogue.remove(keys)

    def model(self, backend: Backend | None = None) -> Encoder:
        return own_model(self.folder, self.codes.space, self.codes.image_tower, backend)

    def check(self) -> None:
        """Read all that it stores, and raise Damaged for the first thing that is."""
        self.codes.check()
        if self.parts is not None:
            self.parts.check()
        self.catalogue.check()
        Sources.read(self.folder)
        if self.codes.space != self.codes.image_tower:
            check_towers(self.folder / MODEL_FOLDER)
        if self.spoiled_videos():
            raise Damaged(f"{self.folder}: the frames of a video fail their checksum")

    def spoiled_videos(self) -> list[int]:
        """The ids of the videos whose stored frames fail their checksum."""
        stretches = self.catalogue.stretches()
        return sorted({video for _, video, content in stretches if not is_whole(content)})

    @property
    def by_teacher(self) -> bool:
        """Whether its vectors are a teacher's, in float or in INT8."""
        if self.codes.space == self.codes.image_tower:
            return True
        return Bundle.open(self.folder / MODEL_FOLDER).manifest.origin.has_teachers_image_tower

    def set_updates(self, updates: Updates | bool | None) -> None:
        """Turn codebook updates on or off. True keeps any settings, and None changes nothing."""
        if updates is True:
            self.codes.updates = self.codes.updates or Updates()
        elif updates is not None:
            self.codes.updates = updates or None

    def check_takes(self, encoder: Encoder, code_bytes: int) -> None:
        """Raise unless the photos of `encoder` can be added, with codes of this size."""
        self.codes.check_model(encoder)
        own = self.codes.codebook.code_bytes
        if own != code_bytes:
            raise InputError(
                f"{self.folder}: has {own}-byte codes. For {code_bytes}, add --migrate."
            )

    def is_of(self, encoder: Encoder, code_bytes: int | None = None) -> bool:
        """Whether it has both of the towers of `encoder`, and codes of any size that is given."""
        if code_bytes not in (None, self.codes.codebook.code_bytes):
            return False
        if self.codes.image_tower != encoder.image_tower:
            return False
        if not isinstance(encoder, Model):
            return True
        own = Bundle.open(self.folder / MODEL_FOLDER).manifest
        return (own.text, own.text_spec) == (encoder.manifest.text, encoder.manifest.text_spec)


def own_model(folder: Path, space: str, tower: str, backend: Backend | None = None) -> Encoder:
    """The model that built a gallery. A teacher is too large to copy, and is loaded by name."""
    if space != tower:
        return load_model(folder / MODEL_FOLDER, backend)
    if space.startswith("local/"):
        raise InputError(f"{folder}: was built by a local teacher. Name it: --model teacher:NAME")
    return load_model(f"teacher:{space}")


@contextmanager
def writer_lock(folder: Path) -> Iterator[None]:
    """Be the only writer of a gallery."""
    before = identity(folder)
    with locked(folder / LOCK_FILE, folder):
        # A migration lets go of this lock just before it swaps the folder.
        if is_being_replaced(folder) or identity(folder) != before:
            raise InputError(f"{folder}: another process is writing to it")
        yield


def identity(folder: Path) -> int | None:
    """The folder's inode, which changes when a migration swaps it."""
    try:
        return os.stat(folder).st_ino
    except OSError:
        return None


def check_towers(folder: Path) -> None:
    Bundle.open(folder).check()
    read_json(folder / MANIFEST_FILE)


def copy_towers(bundle: Bundle, folder: Path) -> None:
    """Write what a search needs of `bundle` into `folder`, as a bundle of its own."""
    formats = tuple(kind for kind in bundle.manifest.formats if kind != "coreml")
    wanted = [name for name in _KEPT_FILES if name in bundle.manifest.files]
    # Writing TFLite needs an extra, which may be installed only later. ONNX is for a quick start.
    stored = ["graph" if k == "tflite" and bundle.is_written_on_demand(k) else k for k in formats]
    wanted += [f"{tower}.{kind}" for tower in ("image", "text") for kind in stored]
    folder.mkdir(exist_ok=True)
    for name in wanted:
        (folder / name).write_bytes(bundle.read(name))
    files = {name: digest(folder / name).hex() for name in wanted}
    write_record(folder / MANIFEST_FILE, replace(bundle.manifest, formats=formats, files=files))
