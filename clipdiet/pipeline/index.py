"""`clipdiet index`: build or refresh the gallery of a folder.

A gallery is an index with two things more: a catalogue of its files, and its own copy of the
towers, so that nothing done to the package or to the bundle can change its answers.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from clipdiet import progress
from clipdiet.data.folders import Listing, list_folder, spread
from clipdiet.data.prompts import generated_prompts
from clipdiet.errors import InputError
from clipdiet.pipeline.models import ModelSource, load_model
from clipdiet.quant.codebook import MIN_VECTORS, check_code_bytes, train_codebook
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.catalogue import CATALOGUE_FILE, Catalogue, Stamp
from clipdiet.runtime.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook
from clipdiet.runtime.encoder import Encoder, Skipped
from clipdiet.runtime.index import Index, creating, initialize
from clipdiet.runtime.kernel import kernel_name
from clipdiet.runtime.manifest import MANIFEST_FILE, TOKEN_FILES, Bundle
from clipdiet.runtime.model import Model
from clipdiet.storage import StrPath, is_vacant, locked, write_record

MODEL_FOLDER = "model"

_KEPT = "not found, but kept: its folder is empty or unreadable, as an unmounted drive's would be"
_BATCH = 256
_TRAINING_PHOTOS = 4000
_KEPT_FILES = (*TOKEN_FILES, CENTROIDS_FILE, TRANSFORMS_FILE, "tokenizer.bin")


@dataclass(frozen=True)
class Indexed:
    index: str
    photos: int
    added: int
    """New photos and changed ones."""
    removed: int
    skipped: tuple[Skipped, ...]
    code_bytes: int
    kernel: str


def index(
    folder: StrPath,
    output: StrPath,
    model: ModelSource | None = None,
    *,
    code_bytes: int | None = None,
    backend: Backend | None = None,
) -> Indexed:
    """Bring the gallery `output` up to date with the photos below `folder`.

    `model` is `starter` for a new gallery, and otherwise the one that built it. Photos that other
    folders have added to the gallery stay in it.
    """
    root, target = Path(folder).resolve(), Path(output)
    listing = list_folder(root if root.is_dir() else Path(folder))
    if code_bytes is not None:
        check_code_bytes(code_bytes)
    if is_vacant(target):
        encoder = load_model(model or "starter", backend)
        _create(target, encoder, _codebook(encoder, listing.photos, code_bytes))
    elif not (target / CATALOGUE_FILE).is_file():
        raise InputError(f"{target}: already holds something else, and will not be replaced")
    else:
        encoder = load_model(model, backend) if model else gallery_model(target, backend)
    with locked(target / "photos.lock", target), Index.open(target) as codes:
        codes.check_model(encoder)
        if code_bytes not in (None, codes.codebook.code_bytes):
            raise InputError(
                f"{target}: has {codes.codebook.code_bytes}-byte codes. "
                f"For {code_bytes} bytes, make a new index."
            )
        with Catalogue.open(target) as catalogue:
            added, removed, skipped = _refresh(root, listing, encoder, codes, catalogue)
        size = codes.codebook.code_bytes
        return Indexed(str(target), len(codes), added, removed, tuple(skipped), size, kernel_name())


def gallery_model(gallery: Path, backend: Backend | None = None) -> Encoder:
    """The model that built a gallery. A teacher is too large to copy, and is loaded by name."""
    with Index.open(gallery) as codes:
        space, by_teacher = codes.space, codes.space == codes.image_tower
    if by_teacher and space.startswith("local/"):
        raise InputError(f"{gallery}: was built by a local teacher. Name it: --model teacher:NAME")
    return load_model(f"teacher:{space}" if by_teacher else gallery / MODEL_FOLDER, backend)


def _codebook(encoder: Encoder, photos: Sequence[Path], code_bytes: int | None) -> Codebook:
    """The model's own if it has that size, and otherwise one trained on the folder."""
    first = (batch for batch in encoder.encode_batches(photos, size=1) if batch.positions)
    if next(first, None) is None:
        reason = next(encoder.encode_batches(photos[:1])).skipped[0]
        raise InputError(f"none of the photos can be read ({reason.path}: {reason.reason})")
    shipped = encoder if isinstance(encoder, Model) else Model.load("starter")
    fits = shipped.space == encoder.space and code_bytes in (None, shipped.codebook.code_bytes)
    # The starter's codebook knows only the directions that a student puts out, so a teacher's
    # gallery is better served by its own, given enough photos to train one.
    if fits and (shipped is encoder or len(photos) < 4 * MIN_VECTORS):
        return shipped.codebook
    if len(photos) < MIN_VECTORS:
        raise InputError(
            f"a codebook of that size has to be trained, which takes {MIN_VECTORS} photos, and "
            f"there are {len(photos)}. Use a bundle, and leave out --code-bytes."
        )
    vectors = encoder.encode_readable(spread(photos, _TRAINING_PHOTOS)).vectors
    return train_codebook(vectors, encoder.encode_texts(generated_prompts()), code_bytes or 64)


def _create(target: Path, encoder: Encoder, codebook: Codebook) -> None:
    with creating(target) as fresh:
        initialize(fresh, codebook, encoder)
        Catalogue.create(fresh)
        if isinstance(encoder, Model):
            _copy_towers(encoder.bundle, fresh / MODEL_FOLDER)


def _copy_towers(bundle: Bundle, folder: Path) -> None:
    formats = tuple(kind for kind in bundle.manifest.formats if kind != "coreml")
    wanted = [name for name in _KEPT_FILES if name in bundle.manifest.files]
    wanted += [f"{tower}.{kind}" for tower in ("image", "text") for kind in formats]
    folder.mkdir()
    for name in wanted:
        (folder / name).write_bytes(bundle.read(name))
    files = {name: bundle.manifest.files[name] for name in wanted}
    write_record(folder / MANIFEST_FILE, replace(bundle.manifest, formats=formats, files=files))


def _refresh(
    root: Path, listing: Listing, encoder: Encoder, codes: Index, catalogue: Catalogue
) -> tuple[int, int, list[Skipped]]:
    """An id is reserved before its vector is added, and stamped after, so a kill loses nothing."""
    known, skipped = catalogue.all(), list(listing.unreadable)
    changed: list[tuple[str, Stamp]] = []
    for path in map(str, listing.photos):
        try:
            facts = os.stat(path)
        except OSError as error:
            skipped.append(Skipped(path, error.strerror or "cannot be read"))
            continue
        stamp = Stamp(facts.st_size, facts.st_mtime_ns)
        if path not in known or known[path][1] != stamp:
            changed.append((path, stamp))

    added = 0
    with progress.task("Indexing", len(changed)) as advance:
        for batch in encoder.encode_batches((path for path, _ in changed), _BATCH):
            read = [changed[position] for position in batch.positions]
            ids = catalogue.reserve(path for path, _ in read)
            codes.add(ids, batch.vectors, encoder)
            catalogue.stamp(zip(ids, (stamp for _, stamp in read), strict=True))
            added, skipped = added + len(read), skipped + batch.skipped
            advance(len(read) + len(batch.skipped))

    listed, prefix = set(map(str, listing.photos)), os.path.join(root, "")
    absent = [path for path in known if path.startswith(prefix) and path not in listed]
    names_in = cache(lambda folder: set(os.listdir(folder)))
    deleted = {path: _is_deleted(Path(path), names_in) for path in absent}
    gone = [known[path][0] for path in absent if deleted[path]]
    skipped += [Skipped(path, _KEPT) for path in absent if not deleted[path]]
    catalogue.stamp((key, Stamp(-1, -1)) for key in gone)
    codes.remove(np.array(gone, np.int64))
    catalogue.remove(gone)
    return added, len(gone), skipped


def _is_deleted(path: Path, names_in: Callable[[Path], set[str]]) -> bool:
    """Whether a file is surely gone, and not on a drive that is unmounted or cannot be read."""
    child = path
    for parent in path.parents:
        try:
            names = names_in(parent)
        except (FileNotFoundError, NotADirectoryError):
            child = parent
        except OSError:
            return False
        else:
            # An empty folder may be a mount point. A name that is there may be a dangling link.
            return bool(names) and child.name not in names
    return False
