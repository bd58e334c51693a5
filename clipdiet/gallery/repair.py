"""Find damage in a gallery, and leave what it has spoiled to be embedded again from the photos.

Each step can be killed: the damage is then found again, or its files are already marked.
"""

import os
import shutil
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clipdiet.data.walk import Walk, is_media
from clipdiet.errors import Damaged, InputError
from clipdiet.gallery.catalogue import CATALOGUE_FILE, Catalogue
from clipdiet.gallery.embedding import PhotoEmbedder
from clipdiet.gallery.gallery import (
    MODEL_FOLDER,
    PARTS_FOLDER,
    Gallery,
    check_towers,
    copy_towers,
    own_model,
)
from clipdiet.gallery.sources import Sources
from clipdiet.runtime.bundle import Bundle
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.index.folder import initialize
from clipdiet.runtime.index.index import Index
from clipdiet.runtime.index.journal import Journal
from clipdiet.runtime.index.snapshot import load_codebook
from clipdiet.runtime.model import Model
from clipdiet.runtime.pq.codebook import Codebook
from clipdiet.storage import replacing, replacing_folder


class Repair:
    """Makes one gallery whole. The caller holds its lock.

    `given` is the model that the user named, and `choose_codebook` makes one for a model.
    """

    def __init__(
        self,
        folder: Path,
        given: Encoder | None,
        choose_codebook: Callable[[PhotoEmbedder], Codebook],
    ) -> None:
        self._folder = folder
        self._given = given
        self._choose_codebook = choose_codebook
        self._found: list[str] = []

    def run(self) -> list[str]:
        """Returns what was damaged. The gallery is then whole, and of the newest format."""
        self._mend_towers()
        try:
            with Catalogue.open(self._folder) as catalogue:
                catalogue.check()
                catalogue.upgrade()
        except Damaged as damage:
            self._found.append(str(damage))
            self._rebuild_catalogue()
        with Catalogue.open(self._folder) as catalogue:
            self._mend_index(catalogue)
            self._mend_parts(catalogue)
        with Gallery.open(self._folder) as gallery:
            if spoiled := gallery.spoiled_videos():
                self._found.append(f"{self._folder}: the frames of a video fail their checksum")
                gallery.catalogue.drop_frames(spoiled)
            if gallery.catalogue.settings().get("repairing"):
                _unstamp_codeless(gallery)
                gallery.catalogue.set(repairing=0)
        return self._found

    def _journal(self) -> Journal | None:
        try:
            return Journal.read(self._folder)[0]
        except Damaged:
            return None

    def _mend_towers(self) -> None:
        """Copy damaged towers again from the model that built the gallery, if that is at hand."""
        towers, journal = self._folder / MODEL_FOLDER, self._journal()
        by_teacher = journal.space == journal.image_tower if journal else not towers.exists()
        if by_teacher:
            return
        try:
            check_towers(towers)
        except InputError as damage:
            source = self._bundle_that_built(journal)
            if source is None:
                raise Damaged(
                    f"{damage}. Name the model that built the gallery with --model, or delete the "
                    "gallery and index again."
                ) from damage
            self._found.append(str(damage))
            with replacing_folder(towers) as fresh:
                copy_towers(source, fresh)

    def _bundle_that_built(self, journal: Journal | None) -> Bundle | None:
        """The given model, or else one of the package, unless `journal` names another tower."""
        given, tower = self._given, journal and journal.image_tower
        if given is None:
            return Bundle.in_package(lambda manifest: manifest.image.fingerprint == tower)
        if isinstance(given, Model) and tower in (None, given.image_tower):
            return given.bundle
        return None

    def _mend_index(self, catalogue: Catalogue) -> None:
        try:
            with Index.open(self._folder) as codes:
                codes.check()
            return
        except Damaged as damage:
            self._found.append(str(damage))
        catalogue.set(repairing=1)
        codebook, is_same = self._codebook()
        if not is_same:  # Frames are coded with it too.
            catalogue.drop_frames(catalogue.ids().tolist())
        if is_same and self._journal():
            codebook.save(self._folder)
            Index.repair(self._folder).close()
        else:
            self._empty_index(codebook)

    def _mend_parts(self, catalogue: Catalogue) -> None:
        """Drop a damaged index of parts. Long pictures are few, so all are embedded again."""
        try:
            with Gallery.open(self._folder) as gallery:
                if gallery.parts is not None:
                    gallery.parts.check()
        except Damaged as damage:
            self._found.append(str(damage))
            catalogue.drop_parts()
        if not len(catalogue.long_ids()):
            shutil.rmtree(self._folder / PARTS_FOLDER, ignore_errors=True)

    def _rebuild_catalogue(self) -> None:
        """Start a new catalogue of every file that can be found, since no id can be trusted."""
        salvaged, settings = Catalogue.salvage(self._folder)
        sources = Sources.read(self._folder)
        walked = (Walk(sources.exclusions).media(Path(top)) for top in sources.folders)
        paths = chain(chain.from_iterable(chain.from_iterable(walked)), salvaged)
        with TemporaryDirectory() as scratch:
            Catalogue.create(Path(scratch))
            with Catalogue.open(Path(scratch)) as catalogue:
                catalogue.set(**{name: settings.get(name) for name in ("fps", "predictor")})
                catalogue.expect((p, None) for p in paths if is_media(p) and os.path.isfile(p))
            self._empty_index(self._codebook()[0])
            (self._folder / f"{CATALOGUE_FILE}-journal").unlink(missing_ok=True)
            with replacing(self._folder / CATALOGUE_FILE) as file:
                file.write(Path(scratch, CATALOGUE_FILE).read_bytes())

    def _codebook(self) -> tuple[Codebook, bool]:
        """The gallery's codebook or else one in its place, and whether it made the stored codes."""
        journal = self._journal()
        try:
            codebook = load_codebook(self._folder)
        except Damaged:
            codebook = self._choose_codebook(PhotoEmbedder(self._model()))
            return codebook, bool(journal and journal.codebook_checksum == codebook.checksum)
        return codebook, not journal or journal.codebook_checksum == codebook.checksum

    def _model(self) -> Encoder:
        if (self._folder / MODEL_FOLDER).exists():
            return Model.load(self._folder / MODEL_FOLDER)
        journal = self._journal()
        if self._given and (not journal or journal.image_tower == self._given.image_tower):
            return self._given
        if journal:
            return own_model(self._folder, journal.space, journal.image_tower)
        raise Damaged(f"{self._found[-1]}. Name the teacher that built it with --model.")

    def _empty_index(self, codebook: Codebook) -> None:
        initialize(self._folder, codebook, self._model())
        with Index.repair(self._folder) as codes:
            codes.compact()  # It deletes the old segments.


def _unstamp_codeless(gallery: Gallery) -> None:
    gallery.catalogue.unstamp(np.setdiff1d(gallery.catalogue.photo_ids(), gallery.codes.ids()))
