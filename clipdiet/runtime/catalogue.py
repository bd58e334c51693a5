"""Which file each id of a gallery stands for, and the frames of those that are videos."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipdiet.errors import InputError

CATALOGUE_FILE = "photos.sqlite"

# Script n takes the format from version n to n + 1. Paths are stored as bytes, because a file's
# name need not be valid text. A size of -1 marks a file whose vectors may not be in the index.
_MIGRATIONS = (
    """
    CREATE TABLE photos (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        path BLOB NOT NULL UNIQUE,
        size INTEGER NOT NULL,
        modified INTEGER NOT NULL
    );
    """,
    """
    ALTER TABLE photos ADD COLUMN digest BLOB;
    CREATE TABLE predictors (id INTEGER PRIMARY KEY, weights BLOB NOT NULL UNIQUE);
    CREATE TABLE videos (
        id INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE,
        predictor INTEGER NOT NULL REFERENCES predictors,
        seconds REAL NOT NULL,
        frames INTEGER NOT NULL
    );
    CREATE TABLE stretches (
        video INTEGER NOT NULL REFERENCES videos ON DELETE CASCADE,
        content BLOB NOT NULL
    );
    CREATE INDEX stretches_by_video ON stretches (video);
    CREATE TABLE damaged (path BLOB PRIMARY KEY, size INTEGER, modified INTEGER, reason TEXT);
    CREATE TABLE settings (name TEXT PRIMARY KEY, value);
    """,
)
FORMAT_VERSION = len(_MIGRATIONS)


@dataclass(frozen=True)
class File:
    path: str
    size: int
    modified: int
    """In nanoseconds."""
    digest: bytes


class Catalogue:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.version: int = db.execute("PRAGMA user_version").fetchone()[0]

    @classmethod
    def create(cls, folder: Path) -> None:
        with closing(sqlite3.connect(folder / CATALOGUE_FILE)) as db:
            cls(db).upgrade()

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Catalogue"]:
        """Any version can be searched. A writer calls `upgrade` first."""
        path = folder / CATALOGUE_FILE
        if not path.is_file():
            raise InputError(f"{folder}: not made by `clipdiet index` (it has no {CATALOGUE_FILE})")
        try:
            with closing(sqlite3.connect(path, timeout=60)) as db:
                db.execute("PRAGMA foreign_keys = ON")
                if not 0 < (catalogue := cls(db)).version <= FORMAT_VERSION:
                    raise InputError(
                        f"{path}: has format version {catalogue.version}, and this clipdiet reads "
                        f"1 to {FORMAT_VERSION}"
                    )
                yield catalogue
        except sqlite3.Error as error:
            raise InputError(f"{path}: {error}") from error

    def upgrade(self) -> None:
        for script in _MIGRATIONS[self.version :]:
            self.version += 1
            self.db.executescript(f"BEGIN; {script} PRAGMA user_version = {self.version}; COMMIT;")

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

    def stamp(self, files: Iterable[tuple[int, File]]) -> None:
        """Record that the vectors under each id are those of its file."""
        rows = [(os.fsencode(f.path), f.size, f.modified, f.digest, key) for key, f in files]
        with self.db:
            self.db.executemany(
                "UPDATE photos SET path = ?, size = ?, modified = ?, digest = ? WHERE id = ?", rows
            )

    def unstamp(self, keys: Iterable[int]) -> None:
        with self.db:
            self.db.executemany("UPDATE photos SET size = -1 WHERE id = ?", zip(keys))

    def remove(self, keys: Iterable[int]) -> None:
        with self.db:
            self.db.executemany("DELETE FROM photos WHERE id = ?", zip(keys))

    def settings(self) -> dict[str, Any]:
        return dict(self.db.execute("SELECT name, value FROM settings"))

    def set(self, **settings: float | bytes | str | None) -> None:
        """None leaves a setting as it is."""
        given = [pair for pair in settings.items() if pair[1] is not None]
        with self.db:
            self.db.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", given)

    def spool(self, stretches: Iterable[bytes]) -> None:
        """Hold a video's stretches in a temporary file, until it is known to be whole."""
        self.db.executescript("DROP TABLE IF EXISTS spool; CREATE TEMP TABLE spool (content BLOB)")
        with self.db:
            self.db.executemany("INSERT INTO spool VALUES (?)", zip(stretches))

    def put_video(self, key: int, predictor: bytes, seconds: float, frames: int) -> None:
        """With the stretches that were spooled last."""
        with self.db as db:
            db.execute("DELETE FROM videos WHERE id = ?", (key,))
            db.execute("INSERT OR IGNORE INTO predictors (weights) VALUES (?)", (predictor,))
            db.execute(
                "INSERT INTO videos SELECT ?, id, ?, ? FROM predictors WHERE weights = ?",
                (key, seconds, frames, predictor),
            )
            db.execute("INSERT INTO stretches SELECT ?, content FROM spool ORDER BY rowid", (key,))

    def note_damage(self, file: File, reason: str) -> None:
        """Finding it may take as long as indexing, so the file is left alone until it changes."""
        row = os.fsencode(file.path), file.size, file.modified, reason
        with self.db:
            self.db.execute("INSERT OR REPLACE INTO damaged VALUES (?, ?, ?, ?)", row)

    def footage(self) -> tuple[int, int]:
        """The number of videos, and of their kept frames."""
        if self.version < 2:
            return 0, 0
        return self.db.execute("SELECT count(*), coalesce(sum(frames), 0) FROM videos").fetchone()

    def stretches(self) -> Iterator[tuple[bytes, int, bytes]]:
        """Each with its predictor and its video, in order."""
        return self.db.execute(
            "SELECT weights, video, content FROM stretches JOIN videos ON videos.id = video "
            "JOIN predictors ON predictors.id = predictor ORDER BY video, stretches.rowid"
        )

    def seconds(self, key: int) -> float:
        query = "SELECT total(seconds) FROM videos WHERE id = ?"
        return self.db.execute(query, (key,)).fetchone()[0]
