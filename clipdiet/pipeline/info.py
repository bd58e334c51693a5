"""`clipdiet info`: what a stored thing holds, and whether all of it is whole."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipdiet.errors import Damaged, InputError
from clipdiet.gallery.gallery import NEXT_FOLDER, Gallery
from clipdiet.gallery.sources import Sources
from clipdiet.gallery.video.predictor import load_predictor
from clipdiet.inspection.limit import proof
from clipdiet.runtime.bundle import MANIFEST_FILE, Bundle, locate
from clipdiet.runtime.card import check_whole, format_of, read_card
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.index.index import Index
from clipdiet.runtime.index.journal import JOURNAL_FILE
from clipdiet.runtime.index.snapshot import load_codebook
from clipdiet.runtime.pq.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook
from clipdiet.storage import StrPath, read_json, restore

Facts = dict[str, Any]


@dataclass(frozen=True)
class Info:
    path: str
    kind: str
    """bundle, run, gallery, index, codebook, classifier or predictor."""
    bytes: int
    whole: bool
    damage: str | None
    """The first that was found."""
    holds: Facts
    """As much as could be read."""


def info(path: StrPath) -> Info:
    """Read all of something that clipdiet has stored, and check it."""
    place = locate(path)
    restore(place)
    kind, holds, damage = _kind(place), Facts(), None
    try:
        _READERS[kind](place, holds)
    except Damaged as error:
        damage = str(error)
    size = sum(file.stat().st_size for file in [place, *place.rglob("*")] if file.is_file())
    return Info(str(path), kind, size, damage is None, damage, holds)


def _kind(path: Path) -> str:
    def has(*patterns: str) -> bool:
        return any(any(path.glob(pattern)) for pattern in patterns)

    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if format_of(path):
        return "classifier"
    if path.is_file():
        return "predictor"
    if Gallery.is_at(path):
        return "gallery"
    if has("run.json"):
        return "run"
    if has(MANIFEST_FILE, "image.graph"):
        return "bundle"
    if has(JOURNAL_FILE, "*.segment", "index.lock"):
        return "index"
    if has(CENTROIDS_FILE, TRANSFORMS_FILE):
        return "codebook"
    raise _unknown(path)


def _unknown(path: Path) -> InputError:
    return InputError(f"{path}: not a bundle, run, gallery, index or classifier of clipdiet's")


def _bundle(folder: Path, holds: Facts) -> None:
    if not (folder / MANIFEST_FILE).exists():
        raise Damaged(f"{folder}: the bundle is damaged ({MANIFEST_FILE} is missing)")
    bundle = Bundle.open(folder)
    manifest = bundle.manifest
    holds |= {
        "format_version": manifest.format_version,
        "preset": manifest.origin.preset,
        "space": manifest.origin.space,
        "image_tower": manifest.image.fingerprint,
        "backbone": manifest.origin.backbone,
        "parameters": manifest.parameters,
        "dim": manifest.dim,
        "image_size": manifest.image_size,
        "formats": list(manifest.formats),
        "code_bytes": manifest.codebook and manifest.codebook.code_bytes,
        "terms": [f"{part.name}: {part.terms}" for part in manifest.origin.ingredients],
    }
    read_json(folder / MANIFEST_FILE)
    bundle.check()


def _run(folder: Path, holds: Facts) -> None:
    from clipdiet.runs.folder import Run

    run = Run.open(folder)
    holds["finished"] = run.finished
    if run.finished:
        read_json(folder / "result/result.json")
        result = run.result()
        holds |= {
            "photos": sum(vars(result.photos).values()),
            "stages": [*result.validation_losses],
        }
        _bundle(run.student_folder, holds)
        holds["format_version"] = result.format_version
        run.held_out_set()
    for checkpoint in [*folder.glob("result/*.pt"), *folder.glob("work/*.*pt")]:
        _check_archive(checkpoint)


def _check_archive(path: Path) -> None:
    """torch saves a zip archive, which has a checksum for each tensor."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise Damaged(f"{path}: damaged (wrong checksum)")
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise Damaged(f"{path}: damaged ({error})") from error


def _gallery(folder: Path, holds: Facts) -> None:
    with Gallery.open(folder) as gallery:
        catalogue = gallery.catalogue
        holds |= {"format_version": catalogue.version, **_index_facts(gallery.codes)}
        gallery.check()
        sources, (videos, frames) = Sources.read(folder), catalogue.footage()
        holds |= {
            "photos": len(gallery.codes),
            "videos": videos,
            "frames": frames,
            "missing": len(catalogue.missing_ids()),
            "waiting": len(catalogue.unstamped_ids()),
            "folders": list(sources.folders),
            "excluded": list(sources.excluded),
            "forgotten": list(sources.forgotten),
            "migrating": (folder / NEXT_FOLDER).exists(),
        }


def _index(folder: Path, holds: Facts) -> None:
    with Index.open(folder) as index:
        holds |= _index_facts(index)
        index.check()


def _index_facts(index: Index) -> Facts:
    model = {"space": index.space, "image_tower": index.image_tower}
    return {"items": len(index), **model, **_codebook_facts(index.codebook)}


def _codebook(folder: Path, holds: Facts) -> None:
    holds |= _codebook_facts(load_codebook(folder))


def _codebook_facts(codebook: Codebook) -> Facts:
    return {"dim": codebook.dim, "code_bytes": codebook.code_bytes}


def _classifier(file: Path, holds: Facts) -> None:
    card = read_card(file)
    holds |= {
        "format_version": card.format_version,
        "labels": list(card.labels),
        "good": card.good,
        "image_size": card.image_size,
        "image_tower": card.image_tower,
        "examples": card.trial and sum(card.trial.examples),
        "false_alarm_rate": card.trial and card.trial.false_alarm_rate,
        "limit": card.inspection and card.inspection.limit,
        "catches": card.inspection and str(proof(card)),
        "terms": [f"{x.role}, {x.name}: {x.terms}" for x in card.ingredients],
    }
    check_whole(file, card)
    if format_of(file) != "coreml":  # Only Apple's systems run that.
        Classifier.load(file)


def _predictor(file: Path, holds: Facts) -> None:
    try:
        load_predictor(file)
    except InputError as error:
        raise _unknown(file) from error


_READERS: dict[str, Callable[[Path, Facts], None]] = {
    "bundle": _bundle,
    "run": _run,
    "gallery": _gallery,
    "index": _index,
    "codebook": _codebook,
    "classifier": _classifier,
    "predictor": _predictor,
}
