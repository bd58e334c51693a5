"""Which file each id of a gallery stands for."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from clipdiet.errors import InputError

CATALOGUE_FILE = "photos.sqlite"
FORMAT_VERSION = 1

# Paths are stored as bytes, because a file's name need not be valid text.
_SCHEMA = f"""
CREATE TABLE photos (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    path BLOB NOT NULL UNIQUE,
    size INTEGER NOT NULL,
    modified INTEGER NOT NULL
);
PRAGMA user_version = {FORMAT_VERSION};
"""


@dataclass(frozen=True)
class Stamp:
    """What tells that a file has changed: its size, and its time in nanoseconds."""

    size: int
    modified: int


class Catalogue:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    @staticmethod
    def create(folder: Path) -> None:
        with closing(sqlite3.connect(folder / CATALOGUE_FILE)) as db:
            db.executescript(_SCHEMA)

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Catalogue"]:
        path = folder / CATALOGUE_FILE
        if not path.is_file():
            raise InputError(f"{folder}: not made by `clipdiet index` (it has no {CATALOGUE_FILE})")
        try:
            with closing(sqlite3.connect(path, timeout=60)) as db:
                if (version := db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT_VERSION:
                    raise InputError(f"{path}: has format version {version}, not {FORMAT_VERSION}")
                yield cls(db)
        except sqlite3.Error as error:
            raise InputError(f"{path}: {error}") from error

    def all(self) -> dict[str, tuple[int, Stamp]]:
        rows = self.db.execute("SELECT path, id, size, modified FROM photos")
        return {os.fsdecode(path): (key, Stamp(*stamp)) for path, key, *stamp in rows}

    def path(self, key: int) -> str | None:
        row = self.db.execute("SELECT path FROM photos WHERE id = ?", (key,)).fetchone()
        return os.fsdecode(row[0]) if row else None

    def reserve(self, paths: Iterable[str]) -> list[int]:
        """The ids of `paths`. A new path gets an id never used before, and counts as changed."""
        upsert = (
            "INSERT INTO photos (path, size, modified) VALUES (?, -1, -1) "
            "ON CONFLICT (path) DO UPDATE SET size = -1"
        )
        names = [(os.fsencode(path),) for path in paths]
        with self.db:
            self.db.executemany(upsert, names)
        return [
            self.db.execute("SELECT id FROM photos WHERE path = ?", n).fetchone()[0] for n in names
        ]

    def stamp(self, stamps: Iterable[tuple[int, Stamp]]) -> None:
        rows = [(stamp.size, stamp.modified, key) for key, stamp in stamps]
        with self.db:
            self.db.executemany("UPDATE photos SET size = ?, modified = ? WHERE id = ?", rows)

    def remove(self, keys: Iterable[int]) -> None:
        with self.db:
            self.db.executemany("DELETE FROM photos WHERE id = ?", [(key,) for key in keys])
