"""`clipdiet index`: build or refresh the gallery of a folder."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clipdiet.data.walk import Exclusions
from clipdiet.errors import InputError, Skipped
from clipdiet.gallery.codebooks import choose_codebook
from clipdiet.gallery.embedding import PhotoEmbedder
from clipdiet.gallery.forget import Rules, apply_rules
from clipdiet.gallery.gallery import Gallery, writer_lock
from clipdiet.gallery.migrate import migrate_gallery
from clipdiet.gallery.refresh import Changes, Refresh
from clipdiet.gallery.repair import Repair
from clipdiet.gallery.sources import Sources, check_source, resolve_source
from clipdiet.gallery.video.predictor import load_predictor
from clipdiet.gallery.video.reader import check_rate
from clipdiet.quant.pq.train import MIN_VECTORS, check_code_bytes
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.index.updates import CodebookFit, Updates
from clipdiet.runtime.kernel import kernel_name
from clipdiet.storage import StrPath
from clipdiet.teachers.load import ModelSource, load_model


@dataclass(frozen=True)
class Indexed:
    index: str
    photos: int
    videos: int
    frames: int
    """Those that are kept of the videos."""
    added: int
    """New files and changed ones."""
    moved: int
    removed: int
    skipped: tuple[Skipped, ...]
    """Pictures and videos that could not be read or found."""
    code_bytes: int
    drift: CodebookFit
    kernel: str
    missing: int
    """The files that it keeps though they were not found. They are no hits."""
    reread: int
    """Unchanged files that an older clipdiet had indexed."""
    damaged: tuple[Skipped, ...]
    """Videos of which only a part could be read. That part is indexed."""
    passed_over: tuple[Skipped, ...]
    """What is left out on purpose: bins, exclusions, links upward, and second files of a shot."""
    repaired: tuple[str, ...]
    """The damage that was found in the gallery itself, and mended."""


def index(
    folder: StrPath | None,
    output: StrPath,
    model: ModelSource | None = None,
    *,
    code_bytes: int | None = None,
    backend: Backend | None = None,
    prune: bool = False,
    migrate: bool = False,
    retrain: bool = False,
    updates: Updates | bool | None = None,
    fps: float | None = None,
    predictor: StrPath | None = None,
    exclude: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    forget: StrPath | Iterable[StrPath] = (),
) -> Indexed:
    """Bring the gallery `output` up to date with the photos and videos below `folder`, or one file.

    `model` is `starter` for a new gallery, and otherwise the one that built it. Files that other
    folders have added stay. `migrate` moves the gallery to `model` and `code_bytes`, and `retrain`
    to a codebook trained on `folder`. `updates`, `fps` and `predictor` last until they are changed.

    What matches a pattern of `exclude` is left out until `include` takes the pattern back. What
    lies in `forget` is erased, and left out until it is named as `folder`. These need no `folder`.
    """
    target = Path(output)
    root = None if folder is None else resolve_source(Path(folder))
    rules = Rules.parse(root, exclude, include, forget)
    new = Gallery.check_target(target)
    if root is None and (new or migrate or retrain or not rules):
        raise InputError(
            f"{target}: no such gallery" if new and rules else "name a folder to index"
        )
    exclusions = rules.applied(Sources() if new else Sources.read(target)).exclusions
    if folder is not None and (new or not prune):
        check_source(Path(folder), exclusions if new else Exclusions())
    if code_bytes is not None:
        check_code_bytes(code_bytes)
    if fps is not None:
        check_rate(fps)
    weights = None if predictor is None else load_predictor(predictor).to_bytes()
    given = PhotoEmbedder(load_model(model or "starter", backend)) if model or new else None
    codebook = partial(choose_codebook, root=root or target, exclusions=exclusions)

    existed = target.exists()
    if given and new:
        first = codebook(given, code_bytes=code_bytes, retrain=retrain)
        Gallery.create(target, given.encoder, first)
    with ExitStack() as held:
        held.enter_context(writer_lock(target))
        spare = partial(codebook, code_bytes=code_bytes)
        repaired = Repair(target, given.encoder if given else None, spare).run()
        gallery = held.enter_context(Gallery.open(target))
        size = code_bytes or gallery.codes.codebook.code_bytes
        embedder = (given or PhotoEmbedder(gallery.model(backend))) if root else None
        moving = retrain and not new
        if embedder and not moving:
            moving = migrate and not gallery.is_of(embedder.encoder, size)
            if not moving:
                gallery.check_takes(embedder.encoder, size)
        erased = apply_rules(gallery, rules)
        gallery.catalogue.set(fps=fps, predictor=weights)
        gallery.set_updates(updates)

        changes = Changes()
        if root and embedder and moving:
            trained = partial(codebook, embedder, code_bytes=size, retrain=retrain)
            request = f"{size} {retrain}"
            changes = migrate_gallery(gallery, root, embedder, trained, request, prune, held.close)
        elif root and embedder:
            changes = Refresh(gallery, embedder, prune).run(root)
    if new and not changes.added:
        shutil.rmtree(target.resolve())
        if existed:
            target.resolve().mkdir()
        cause = "".join(f" ({file.path}: {file.reason})" for file in changes.skipped[:1])
        raise InputError(f"none of the photos can be read{cause}")
    return _summary(target, root, changes, erased, repaired)


def _summary(
    target: Path, root: Path | None, changes: Changes, erased: int, repaired: list[str]
) -> Indexed:
    with Gallery.open(target) as gallery:
        codes, catalogue = gallery.codes, gallery.catalogue
        videos, frames = catalogue.footage()
        return Indexed(
            index=str(target),
            photos=len(codes),
            videos=videos,
            frames=frames,
            added=changes.added,
            moved=changes.moved,
            removed=changes.removed + erased,
            skipped=tuple(changes.skipped),
            code_bytes=codes.codebook.code_bytes,
            drift=codes.drift(changes.latest if len(changes.latest) >= MIN_VECTORS else None),
            kernel=kernel_name(),
            missing=len(catalogue.missing_ids()),
            reread=changes.reread,
            damaged=tuple(catalogue.damaged_videos(str(root)) if root else ()),
            passed_over=tuple(changes.passed_over),
            repaired=tuple(repaired),
        )
