"""A kit's folder, which lies in the user's project. Writing it again keeps what is theirs."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from clipdiet.errors import InputError
from clipdiet.runtime.bundle import Ingredient
from clipdiet.storage import check_replaceable, digest, is_vacant, read_record, write_record

FORMAT_VERSION = 1
RECORD_FILE = "kit.json"


@dataclass(frozen=True, kw_only=True)
class KitRecord:
    """The contents of `kit.json`."""

    format: str = "clipdiet-kit"
    format_version: int = FORMAT_VERSION
    platform: str
    ingredients: tuple[Ingredient, ...]
    """What the model's weights were made from, with their terms."""
    files: dict[str, str]
    """The SHA-256 of every other file, as it was written."""


def earlier_kit(folder: Path, platform: str) -> dict[str, str]:
    """The files that a kit in `folder` was written with. Raises if it holds something else."""
    check_replaceable(folder)
    if is_vacant(folder):
        return {}
    try:
        record = read_record(folder / RECORD_FILE, KitRecord, "kit", FORMAT_VERSION)
    except InputError as error:
        raise InputError(f"{error}, so it will not be replaced. Choose another folder.") from error
    if record.platform != platform:
        raise InputError(f"{folder}: holds a kit for {record.platform}. Choose another folder.")
    return record.files


def write_record_of(folder: Path, platform: str, ingredients: tuple[Ingredient, ...]) -> KitRecord:
    """List the files of a new kit in its `kit.json`."""
    # Git on Windows would change the line ends of the model's text files, and so their checksums.
    (folder / ".gitattributes").write_text("* -text\n")
    files = {name: digest(folder / name).hex() for name in _names(folder)}
    record = KitRecord(platform=platform, ingredients=ingredients, files=files)
    write_record(folder / RECORD_FILE, record)
    return record


def keep_users_files(
    old: Path, written: dict[str, str], fresh: Path, record: KitRecord, model_folder: str
) -> list[str]:
    """Copy into `fresh` the files that the user has added to `old` or changed there.

    Returns the names of the changed ones. Raises where the new kit changes such a file too. The
    model's own files are always replaced, since a change to one of them is damage.
    """
    edited = []
    for name in _names(old):
        path = old / name
        if name == RECORD_FILE or (name in written and name.startswith(f"{model_folder}/")):
            continue
        if name in written or name in record.files:
            own = digest(path).hex()
            if own in (written.get(name), record.files.get(name)):
                continue
            if record.files.get(name) not in (None, written.get(name)):
                raise InputError(
                    f"{path}: is not as clipdiet wrote it, and the new kit has another version. "
                    "Move it away, and make your change again."
                )
            edited.append(name)
        (fresh / name).parent.mkdir(parents=True, exist_ok=True)
        (fresh / name).unlink(missing_ok=True)
        shutil.copy2(path, fresh / name, follow_symlinks=False)
    return edited


def _names(folder: Path) -> Iterator[str]:
    for path in sorted(folder.rglob("*")):
        if path.is_symlink() or not path.is_dir():
            yield path.relative_to(folder).as_posix()
