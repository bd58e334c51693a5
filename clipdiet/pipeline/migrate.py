"""Move a gallery to another model or codebook, by embedding its files again.

The new gallery grows inside the old one's folder, and takes its place when it is whole.
"""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from clipdiet.errors import InputError
from clipdiet.pipeline.gallery import LOCK_FILE, MODEL_FOLDER, Gallery
from clipdiet.pipeline.refresh import Refresh
from clipdiet.runtime.codebook import Codebook
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.manifest import MANIFEST_FILE, Bundle
from clipdiet.storage import check_replaceable, refuse_strays, replacing_folder

_NEXT = "next"
_OURS = re.compile(
    rf"\.?(codebook\.(u8|bin)|index\.(log|lock)|{LOCK_FILE}|(photos|updates)\.sqlite(-journal)?"
    rf"|[\d-]+\.(segment|dead)|\d+\.codebook/.*|{_NEXT}(\.clipdiet-partial)?/.*)(\.partial)?"
)


def migrate(
    old: Gallery,
    root: Path,
    encoder: Encoder,
    codebook: Callable[[], Codebook],
    request: str,
    prune: bool,
) -> Refresh:
    """The caller is the writer of `old`. Earlier work is taken up if it had the same `request`."""
    _check_replaceable(old)
    folder = old.folder / _NEXT
    if not _is_begun(folder, encoder, request):
        shutil.rmtree(folder, ignore_errors=True)
        Gallery.create(folder, encoder, codebook())
    with Gallery.writing(folder) as new:
        new.catalogue.set(**old.catalogue.settings() | {"request": request})
        if old.codes.updates != new.codes.updates:
            new.codes.updates = old.codes.updates
        with new.catalogue.db as db:
            db.executemany(
                "INSERT OR IGNORE INTO photos (path, size, modified, digest) VALUES (?, -1, -1, ?)",
                old.catalogue.db.execute("SELECT path, digest FROM photos"),
            )
        refresh = Refresh(new, encoder, prune).run(root, everything=True)
        left = db.execute("SELECT id, path FROM photos WHERE size < 0").fetchall()
        if left and not prune:
            raise InputError(
                f"{old.folder}: {len(left)} of its files cannot be read now, such as "
                f"{os.fsdecode(left[0][1])}, so it stays as it was. Bring them back and run this "
                "again, or add --prune to go on without them."
            )
        refresh.drop([key for key, _ in left])
    _check_replaceable(old)
    with replacing_folder(old.folder) as fresh:
        shutil.copytree(folder, fresh, dirs_exist_ok=True, copy_function=shutil.copyfile)
        shutil.copymode(old.folder, fresh)
    return refresh


def _is_begun(folder: Path, encoder: Encoder, request: str) -> bool:
    try:
        with Gallery.open(folder) as begun:
            return begun.is_of(encoder) and begun.catalogue.settings().get("request") == request
    except InputError:
        return False


def _check_replaceable(old: Gallery) -> None:
    check_replaceable(old.folder)
    names = [path.relative_to(old.folder).as_posix() for path in old.folder.rglob("*")]
    ours = [name for name in names if _OURS.fullmatch(name)]
    if (towers := old.folder / MODEL_FOLDER).exists():
        ours += [
            f"{MODEL_FOLDER}/{n}" for n in (MANIFEST_FILE, *Bundle.open(towers).manifest.files)
        ]
    refuse_strays(old.folder, ours)
    filed = np.fromiter((row[0] for row in old.catalogue.db.execute("SELECT id FROM photos")), int)
    if len(loose := np.setdiff1d(old.codes.ids(), filed)):
        raise InputError(
            f"{old.folder}: id {loose[0]} was added by a program, and has no file to embed again"
        )
