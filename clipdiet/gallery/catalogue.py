"""`photos.sqlite`: which file each id of a gallery stands for, and the frames of its videos.

Paths are stored as bytes, because a file's name need not be valid text.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clipdiet.errors import Damaged, InputError, Skipped

CATALOGUE_FILE = "photos.sqlite"
FORMAT_VERSION = 3

_VERSION_2 = """
CREATE TABLE photos (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    path BLOB NOT NULL UNIQUE,
    size INTEGER NOT NULL,
    modified INTEGER NOT NULL,
    digest BLOB
);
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
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
"""
_TO_VERSION_3 = """
ALTER TABLE photos ADD COLUMN changed INTEGER;
ALTER TABLE photos ADD COLUMN parts INTEGER NOT NULL DEFAULT 0;
ALTER TABLE photos ADD COLUMN missing INTEGER NOT NULL DEFAULT 0;
ALTER TABLE photos ADD COLUMN taken TEXT;
ALTER TABLE videos ADD COLUMN damage TEXT;
CREATE INDEX photos_by_digest ON photos (digest);
CREATE INDEX photos_by_date ON photos (taken);
CREATE INDEX long_photos ON photos (parts) WHERE parts;
CREATE INDEX missing_photos ON photos (missing) WHERE missing;
DROP TABLE IF EXISTS damaged;
CREATE TABLE left_out (
    path BLOB PRIMARY KEY, size INTEGER, modified INTEGER, changed INTEGER, reason TEXT, twin BLOB
);
CREATE TABLE moves (folder BLOB PRIMARY KEY, files INTEGER NOT NULL);
"""
_WITHIN = "(path = :folder OR (path > :low AND path < :high))"
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_PAGE = 500


class Stamp(NamedTuple):
    """What tells that a file has changed, without reading it. Times are in nanoseconds."""

    size: int
    """In the catalogue, -1 for a file that has to be embedded, whatever its times are."""
    modified: int
    changed: int | None
    """The ctime, which no editor can keep. None for a file that format 2 indexed."""

    @classmethod
    def of(cls, path: str) -> "Stamp":
        facts = os.stat(path)
        return cls(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)


class File(NamedTuple):
    """A file as it was read."""

    path: str
    stamp: Stamp
    digest: bytes
    taken: datetime


class Entry(NamedTuple):
    """A file as the catalogue knows it."""

    id: int
    path: str
    stamp: Stamp
    digest: bytes | None
    parts: int
    """How many parts of a long picture have codes of their own."""
    missing: bool
    """Whether the last refresh looked for it in vain."""


class LeftOut(NamedTuple):
    """A file that is not read again while its stamp stays, and the gallery holds its `twin`."""

    path: str
    stamp: Stamp
    reason: str
    twin: str | None = None


class Catalogue:
    """An open catalogue. Each method that writes is one transaction, unless it says otherwise."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db, self._path = db, path
        self.version: int = db.execute("PRAGMA user_version").fetchone()[0]

    @classmethod
    def create(cls, folder: Path) -> None:
        with closing(sqlite3.connect(folder / CATALOGUE_FILE)) as db:
            script = f"{_VERSION_2} {_TO_VERSION_3} PRAGMA user_version = {FORMAT_VERSION};"
            db.executescript(f"BEGIN; {script} COMMIT;")

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Catalogue"]:
        """Open the catalogue of a gallery. Version 2 can be searched, and a writer upgrades it."""
        path = folder / CATALOGUE_FILE
        if not path.is_file():
            raise Damaged(f"{folder}: not a whole gallery (it has no {CATALOGUE_FILE})")
        try:
            with closing(sqlite3.connect(path, timeout=60)) as db:
                # What is forgotten is overwritten, and macOS flushes the drive's own cache.
                for setting in ("foreign_keys", "secure_delete", "fullfsync"):
                    db.execute(f"PRAGMA {setting} = ON")
                catalogue = cls(db, path)
                if catalogue.version > FORMAT_VERSION:
                    raise InputError(
                        f"{path}: has format version {catalogue.version}, and this clipdiet reads "
                        f"up to version {FORMAT_VERSION}. Upgrade clipdiet."
                    )
                if catalogue.version < 2:
                    raise Damaged(f"{path}: damaged (it has format version {catalogue.version})")
                yield catalogue
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE_CODES:
                raise Damaged(f"{path}: damaged ({error})") from error
            raise InputError(f"{path}: {error}") from error

    def upgrade(self) -> None:
        if self.version == 2:
            self._db.executescript(f"BEGIN; {_TO_VERSION_3} PRAGMA user_version = 3; COMMIT;")
            self.version = 3

    def check(self) -> None:
        """Read every table against its indexes, which hold a second copy of each id and path."""
        (finding,) = self._db.execute(
            "SELECT CAST(integrity_check AS BLOB) FROM pragma_integrity_check"
        ).fetchone()
        if finding != b"ok":
            cause = finding.decode(errors="replace").splitlines()[-1]
            raise Damaged(f"{self._path}: damaged ({cause})")

    @staticmethod
    def salvage(folder: Path) -> tuple[list[str], dict[str, Any]]:
        """The paths and the settings that can still be read from a damaged catalogue."""
        paths, settings = list[str](), dict[str, Any]()
        with suppress(InputError), Catalogue.open(folder) as catalogue:
            settings = catalogue.settings()
        with suppress(InputError), Catalogue.open(folder) as catalogue:
            for (path,) in catalogue._db.execute("SELECT CAST(path AS BLOB) FROM photos"):
                paths.append(os.fsdecode(path or b""))
        return paths, settings

    # Files

    def entry(self, key: int) -> Entry | None:
        """The file under an id. Raises Damaged where the table and its index disagree about it."""
        agreed = "id = (SELECT id FROM photos AS other WHERE other.path = photos.path)"
        if found := self._select(f"id = ? AND {agreed}", (key,)):
            return found[0]
        self.check()
        return None

    def find(self, paths: Sequence[str]) -> dict[str, Entry]:
        """The entries of up to 500 `paths`."""
        names = list(map(os.fsencode, paths))
        return {entry.path: entry for entry in self._select(f"path IN {_marks(names)}", names)}

    def entries(self, keys: NDArray[np.int64]) -> Iterator[Entry]:
        for start in range(0, len(keys), _PAGE):
            page = list(map(int, keys[start : start + _PAGE]))
            yield from self._select(f"id IN {_marks(page)}", page)

    def copies(self, digest: bytes, outside: str) -> list[Entry]:
        """Some of the files with these contents that lie outside a folder."""
        where = f"digest = :digest AND NOT {_WITHIN} LIMIT 100"
        return self._select(where, _scope(outside) | {"digest": digest})

    def ids(self, within: str | None = None) -> NDArray[np.int64]:
        """The ids of all files, or of those in a folder."""
        return self._ids(_WITHIN, _scope(within)) if within else self._ids("1")

    def unstamped_ids(self) -> NDArray[np.int64]:
        return self._ids("size < 0")

    def photo_ids(self) -> NDArray[np.int64]:
        return self._ids("id NOT IN (SELECT id FROM videos)")

    def missing_ids(self) -> NDArray[np.int64]:
        return self._ids("missing" if self.version > 2 else "0")

    def long_ids(self) -> NDArray[np.int64]:
        return self._ids("parts" if self.version > 2 else "0")

    def taken_between(self, start: datetime, end: datetime) -> NDArray[np.int64]:
        """The ids of the files that are known to be taken from `start` on, and before `end`."""
        if self.version == 2:
            return self._ids("0")
        return self._ids("taken >= ? AND taken < ?", (str(start), str(end)))

    def undated_ids(self) -> NDArray[np.int64]:
        return self._ids("taken ISNULL" if self.version > 2 else "1")

    def reserve(self, parts: dict[str, int]) -> list[Entry]:
        """Unstamp each path, and make room for so many parts. A new path gets an unused id."""
        with self._db:
            self._db.executemany(
                "INSERT INTO photos (path, size, modified, parts) VALUES (?, -1, -1, ?) "
                "ON CONFLICT (path) DO UPDATE SET size = -1, parts = max(parts, excluded.parts)",
                ((os.fsencode(path), count) for path, count in parts.items()),
            )
        found = self.find(list(parts))
        return [found[path] for path in parts]

    def expect(self, files: Iterable[tuple[str, bytes | None]]) -> None:
        """Enter paths, each with its digest if known, for the next refresh to embed."""
        with self._db:
            self._db.executemany(
                "INSERT OR IGNORE INTO photos (path, size, modified, digest) VALUES (?, -1, -1, ?)",
                ((os.fsencode(path), digest) for path, digest in files),
            )

    def stamp(self, files: Iterable[tuple[int, File, int]]) -> None:
        """Record that the codes under each id are those of its file, with so many parts."""
        with self._db:
            self._db.executemany(
                "UPDATE photos SET size = ?, modified = ?, changed = ?, digest = ?, parts = ?, "
                "taken = ?, missing = 0 WHERE id = ?",
                (
                    (*file.stamp, file.digest, parts, str(file.taken), key)
                    for key, file, parts in files
                ),
            )

    def unstamp(self, keys: Iterable[int]) -> None:
        self._each("UPDATE photos SET size = -1 WHERE id = ?", keys)

    def drop_parts(self) -> None:
        """Leave all long pictures to be embedded again."""
        with self._db:
            self._db.execute("UPDATE photos SET size = -1, parts = 0 WHERE parts")

    def mark_missing(self, keys: Iterable[int], missing: bool = True) -> None:
        self._each(f"UPDATE photos SET missing = {missing} WHERE id = ?", keys)

    def remove(self, keys: Iterable[int]) -> None:
        self._each("DELETE FROM photos WHERE id = ?", keys)

    # Moves

    def move(self, key: int, path: str, out_of: str | None) -> None:
        """Give an id its new path, and count the move if it was `out_of` another indexed folder.

        The next write commits it, so that a moved library does not take a commit a photo.
        """
        self._db.execute("UPDATE photos SET path = ? WHERE id = ?", (os.fsencode(path), key))
        if out_of:
            self._db.execute(
                "INSERT INTO moves VALUES (?, 1) ON CONFLICT DO UPDATE SET files = files + 1",
                (os.fsencode(out_of),),
            )

    def moves(self) -> dict[str, int]:
        """How many files have moved out of each folder."""
        rows = self._db.execute("SELECT folder, files FROM moves")
        return {os.fsdecode(folder): files for folder, files in rows}

    def end_move(self, folder: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM moves WHERE folder = ?", (os.fsencode(folder),))

    # Files that are left out

    def left_out(self, paths: Sequence[str]) -> dict[str, LeftOut]:
        """The notes on up to 500 `paths`."""
        names = list(map(os.fsencode, paths))
        rows = self._db.execute(f"SELECT * FROM left_out WHERE path IN {_marks(names)}", names)
        notes = (
            LeftOut(os.fsdecode(path), Stamp(*stamp), reason, twin and os.fsdecode(twin))
            for path, *stamp, reason, twin in rows
        )
        return {note.path: note for note in notes}

    def leave_out(self, notes: Iterable[LeftOut]) -> None:
        rows = (
            (os.fsencode(note.path), *note.stamp, note.reason, note.twin and os.fsencode(note.twin))
            for note in notes
        )
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO left_out VALUES (?, ?, ?, ?, ?, ?)", rows)

    def clear_left_out(self, stale: Callable[[str], bool], within: str | None = None) -> None:
        """Drop the notes on the files that are `stale`, of all or of those in a folder."""
        self._db.create_function("stale", 1, lambda path: stale(os.fsdecode(path)))
        where, scope = (_WITHIN, _scope(within)) if within else ("1", {})
        with self._db:
            self._db.execute(f"DELETE FROM left_out WHERE {where} AND stale(path)", scope)

    # Settings

    def settings(self) -> dict[str, Any]:
        return dict(self._db.execute("SELECT name, value FROM settings"))

    def set(self, **settings: float | bytes | str | None) -> None:
        """Store settings. None leaves one as it is."""
        given = [pair for pair in settings.items() if pair[1] is not None]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", given)

    # Videos

    def spool(self, stretches: Iterable[bytes]) -> None:
        """Hold a video's stretches in a temporary file, until all of it has been read."""
        self._db.executescript("DROP TABLE IF EXISTS spool; CREATE TEMP TABLE spool (content BLOB)")
        with self._db:
            self._db.executemany("INSERT INTO spool VALUES (?)", zip(stretches))

    def put_video(
        self, key: int, predictor: bytes, seconds: float, frames: int, damage: str | None
    ) -> None:
        """Store a video with the stretches that were spooled last."""
        with self._db as db:
            db.execute("DELETE FROM videos WHERE id = ?", (key,))
            db.execute("INSERT OR IGNORE INTO predictors (weights) VALUES (?)", (predictor,))
            db.execute(
                "INSERT INTO videos SELECT ?, id, ?, ?, ? FROM predictors WHERE weights = ?",
                (key, seconds, frames, damage, predictor),
            )
            db.execute("INSERT INTO stretches SELECT ?, content FROM spool ORDER BY rowid", (key,))

    def drop_frames(self, keys: Sequence[int]) -> None:
        """Leave these files to be embedded again, and drop the frames of those that are videos."""
        self.unstamp(keys)
        self._each("DELETE FROM videos WHERE id = ?", keys)

    def footage(self) -> tuple[int, int]:
        """The number of videos, and of their kept frames."""
        return self._db.execute("SELECT count(*), coalesce(sum(frames), 0) FROM videos").fetchone()

    def frames(self) -> dict[int, int]:
        """How many frames were kept of each video, by its id."""
        return dict(self._db.execute("SELECT id, frames FROM videos"))

    def damaged_videos(self, within: str) -> list[Skipped]:
        """The videos in a folder of which only a part could be read."""
        query = "SELECT path, damage FROM videos JOIN photos USING (id) WHERE damage NOTNULL AND "
        rows = self._db.execute(query + _WITHIN, _scope(within))
        return [Skipped(os.fsdecode(path), damage) for path, damage in sorted(rows)]

    def stretches(self) -> Iterator[tuple[bytes, int, bytes]]:
        """All stored frames, in order: a predictor's weights, a video's id and a stretch."""
        return self._db.execute(
            "SELECT weights, video, content FROM stretches JOIN videos ON videos.id = video "
            "JOIN predictors ON predictors.id = predictor ORDER BY video, stretches.rowid"
        )

    def seconds(self, key: int) -> float:
        query = "SELECT total(seconds) FROM videos WHERE id = ?"
        return self._db.execute(query, (key,)).fetchone()[0]

    def _select(self, where: str, values: Any) -> list[Entry]:
        newer = "changed, digest, parts, missing" if self.version > 2 else "NULL, digest, 0, 0"
        query = f"SELECT id, path, size, modified, {newer} FROM photos WHERE {where}"
        return [
            Entry(key, os.fsdecode(path), Stamp(size, modified, changed), *rest)
            for key, path, size, modified, changed, *rest in self._db.execute(query, values)
        ]

    def _ids(self, where: str, values: Any = ()) -> NDArray[np.int64]:
        rows = self._db.execute(f"SELECT id FROM photos WHERE {where}", values)
        return np.fromiter((key for (key,) in rows), np.int64)

    def _each(self, statement: str, keys: Iterable[int]) -> None:
        with self._db:
            self._db.executemany(statement, zip(map(int, keys)))


def _marks(values: Sequence[object]) -> str:
    return f"({','.join('?' * len(values))})"


def _scope(folder: str) -> dict[str, bytes]:
    """The values of `_WITHIN`: all paths in a folder sort between `folder/` and `folder0`."""
    low = os.fsencode(os.path.join(folder, ""))
    return {"folder": os.fsencode(folder), "low": low, "high": low[:-1] + bytes([low[-1] + 1])}
