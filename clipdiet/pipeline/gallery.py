"""A gallery's folder: an index, a catalogue of its files, and its own copy of the towers.

With that copy, nothing done to the package or to the bundle can change its answers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from clipdiet.errors import InputError
from clipdiet.pipeline.models import load_model
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.catalogue import Catalogue
from clipdiet.runtime.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.index import Index, creating, initialize
from clipdiet.runtime.manifest import MANIFEST_FILE, TOKEN_FILES, Bundle
from clipdiet.runtime.model import Model
from clipdiet.storage import locked, write_record

MODEL_FOLDER, LOCK_FILE = "model", "photos.lock"

_KEPT_FILES = (*TOKEN_FILES, CENTROIDS_FILE, TRANSFORMS_FILE, "tokenizer.bin")


@dataclass(frozen=True)
class Gallery:
    folder: Path
    codes: Index
    catalogue: Catalogue

    @staticmethod
    def create(folder: Path, encoder: Encoder, codebook: Codebook) -> None:
        with creating(folder) as fresh:
            initialize(fresh, codebook, encoder)
            Catalogue.create(fresh)
            if isinstance(encoder, Model):
                _copy_towers(encoder.bundle, fresh / MODEL_FOLDER)

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Gallery"]:
        with Index.open(folder) as codes, Catalogue.open(folder) as catalogue:
            yield cls(folder, codes, catalogue)

    @classmethod
    @contextmanager
    def writing(cls, folder: Path) -> Iterator["Gallery"]:
        with locked(folder / LOCK_FILE, folder), cls.open(folder) as gallery:
            gallery.catalogue.upgrade()
            yield gallery

    def model(self, backend: Backend | None = None) -> Encoder:
        """The one that built it. A teacher is too large to copy, and is loaded by name."""
        if (space := self.codes.space) != self.codes.image_tower:
            return load_model(self.folder / MODEL_FOLDER, backend)
        if space.startswith("local/"):
            raise InputError(
                f"{self.folder}: was built by a local teacher. Name it: --model teacher:NAME"
            )
        return load_model(f"teacher:{space}")

    @property
    def by_teacher(self) -> bool:
        """Whether its vectors are a teacher's, in float or in INT8."""
        if self.codes.space == self.codes.image_tower:
            return True
        return Bundle.open(self.folder / MODEL_FOLDER).manifest.origin.preset == "full"

    def is_of(self, encoder: Encoder) -> bool:
        """Whether it has both of the towers of `encoder`."""
        if self.codes.image_tower != encoder.image_tower:
            return False
        return not isinstance(encoder, Model) or (
            Bundle.open(self.folder / MODEL_FOLDER).manifest.text == encoder.manifest.text
        )


def _copy_towers(bundle: Bundle, folder: Path) -> None:
    formats = tuple(kind for kind in bundle.manifest.formats if kind != "coreml")
    wanted = [name for name in _KEPT_FILES if name in bundle.manifest.files]
    wanted += [f"{tower}.{kind}" for tower in ("image", "text") for kind in formats]
    folder.mkdir()
    for name in wanted:
        (folder / name).write_bytes(bundle.read(name))
    files = {name: bundle.manifest.files[name] for name in wanted}
    write_record(folder / MANIFEST_FILE, replace(bundle.manifest, formats=formats, files=files))
