"""A run's photos and sentences in SQLite, which sorts them and drops repeats on disk."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from clipdiet.data.disk_array import DiskArray, Positions
from clipdiet.data.sentences import Sentence
from clipdiet.data.split import Split

# `side` is a SplitName, and `kind` a TextKind.
_SCHEMA = """
CREATE TABLE photos (row INTEGER PRIMARY KEY, digest BLOB UNIQUE, general INTEGER);
CREATE TABLE captions (digest BLOB, text TEXT, PRIMARY KEY (digest, text)) WITHOUT ROWID;
CREATE TABLE pool (text TEXT PRIMARY KEY, kind INTEGER, side INTEGER) WITHOUT ROWID;
CREATE TABLE texts (position INTEGER PRIMARY KEY, text TEXT UNIQUE, kind INTEGER, side INTEGER);
CREATE TABLE twins (text TEXT PRIMARY KEY, twin TEXT) WITHOUT ROWID;
"""


class TextKind(IntEnum):
    CAPTION = 0
    SENTENCE = 1
    """One of the user's, which belongs to no photo."""
    PROMPT = 2
    """One that clipdiet generates."""
    VARIANT = 3
    """A rewording of a caption or of a sentence."""


class SplitName(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    HELD_OUT = 2


@dataclass(frozen=True)
class CorpusDatabase:
    """Photos go by their row in the corpus's arrays, and texts by their position in them."""

    path: Path

    @contextmanager
    def adding_photos(self) -> Iterator[Callable[[int, bytes, bool, Iterable[str]], bool]]:
        """Yield `add(row, digest, is_general, captions)`, which says whether the photo is new.

        A copy of an earlier photo gets no row, and its captions join that photo's.
        """
        with self._open() as db:

            def add(row: int, digest: bytes, is_general: bool, captions: Iterable[str]) -> bool:
                photo = (row, digest, is_general)
                inserted = db.execute("INSERT OR IGNORE INTO photos VALUES (?, ?, ?)", photo)
                db.executemany(
                    "INSERT OR IGNORE INTO captions VALUES (?, CAST(? AS TEXT))",
                    [(digest, text.encode(errors="replace")) for text in captions],
                )
                return bool(inserted.rowcount)

            yield add

    def photo_rows(self, general: bool) -> Positions:
        """The rows of the general photos or of the user's own, in the order of their digests."""
        return self._numbers("SELECT row FROM photos WHERE general = ? ORDER BY digest", general)

    def count_photos(self, with_general: bool) -> tuple[int, int]:
        """The number of photos, and of those among them that have a caption."""
        count = "SELECT count(*) FROM photos WHERE (? OR NOT general)"
        (photos,) = self._numbers(count, with_general)
        (captioned,) = self._numbers(
            f"{count} AND digest IN (SELECT digest FROM captions)", with_general
        )
        return int(photos), int(captioned)

    def digests(self, rows: Iterable[int]) -> list[bytes]:
        return self._each("SELECT digest FROM photos WHERE row = ?", map(int, rows))

    @contextmanager
    def adding_texts(self, splits: Sequence[Split]) -> Iterator["TextPool"]:
        """Yield the pool of texts, which starts with the captions of the photos in `splits`."""
        with self._open() as db:
            yield TextPool(db, splits)

    def texts(self, positions: Iterable[int]) -> list[str]:
        return self._each("SELECT text FROM texts WHERE position = ?", map(int, positions))

    def twins(self, texts: Iterable[str]) -> list[str]:
        """For each text, the one whose embedding it is taught: its twin, or else itself."""
        return self._each("SELECT coalesce(max(twin), ?1) FROM twins WHERE text = ?1", texts)

    def positions(self, texts: Iterable[str]) -> Positions:
        """The position of each text, or -1 for one that is not there."""
        query = "SELECT coalesce(max(position), -1) FROM texts WHERE text = ?"
        return np.array(self._each(query, texts), np.int64)

    def of_kind(self, kind: TextKind, side: SplitName = SplitName.TRAIN) -> Positions:
        """The positions of the texts of one kind, in one part of the split."""
        query = "SELECT position FROM texts WHERE kind = ? AND side = ?"
        return self._numbers(query, kind, side)

    def without_twins(self, kind: TextKind) -> Positions:
        """The positions of the training texts of one kind that have an embedding of their own."""
        query = "SELECT position FROM texts WHERE kind = ? AND side = ?"
        return self._numbers(
            f"{query} AND text NOT IN (SELECT text FROM twins)", kind, SplitName.TRAIN
        )

    def validation_texts(self) -> Positions:
        return self._numbers("SELECT position FROM texts WHERE side = ?", SplitName.VALIDATION)

    def count_texts(self) -> int:
        return int(self._numbers("SELECT count(*) FROM texts")[0])

    def count_training_texts(self) -> int:
        return int(self._numbers("SELECT count(*) FROM texts WHERE side = ?", SplitName.TRAIN)[0])

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        new = not self.path.exists()
        try:
            with closing(sqlite3.connect(self.path)) as db, db:
                if new:
                    db.executescript(_SCHEMA)
                yield db
        except sqlite3.OperationalError as error:
            raise OSError(None, str(error), str(self.path)) from error

    def _numbers(self, query: str, *arguments: object) -> Positions:
        with self._open() as db:
            return np.fromiter((row[0] for row in db.execute(query, arguments)), np.int64)

    def _each(self, query: str, keys: Iterable[object]) -> list:
        with self._open() as db:
            return [db.execute(query, (key,)).fetchone()[0] for key in keys]


class TextPool:
    """A corpus's distinct texts while they are gathered. A text keeps its first kind and split."""

    def __init__(self, db: sqlite3.Connection, splits: Sequence[Split]) -> None:
        self._db = db
        db.execute("CREATE TEMP TABLE splits (row INTEGER PRIMARY KEY, side INTEGER)")
        for split in splits:
            for name, rows in zip(SplitName, vars(split).values(), strict=True):
                db.executemany("INSERT INTO splits VALUES (?, ?)", ((int(r), name) for r in rows))
        db.execute(
            "CREATE TEMP VIEW captioned AS SELECT row, digest, text, side "
            "FROM captions JOIN photos USING (digest) JOIN splits USING (row)"
        )
        db.execute(
            "INSERT INTO pool SELECT text, ?, min(side) FROM captioned GROUP BY text",
            [TextKind.CAPTION],
        )

    def reserved_captions(self) -> Iterator[str]:
        """The captions of the validation photos and the held-out photos."""
        return (text for (text,) in self._db.execute("SELECT text FROM captioned WHERE side"))

    def add(self, sentence: Sentence, kind: TextKind, side: SplitName) -> None:
        row = sentence.text, kind, side
        is_new = self._db.execute("INSERT OR IGNORE INTO pool VALUES (?, ?, ?)", row).rowcount
        if is_new and sentence.twin:
            self._db.execute("INSERT INTO twins VALUES (?, ?)", (sentence.text, sentence.twin))

    def add_variants(self, variant: Callable[[str], str | None]) -> None:
        """Add any `variant` of each training caption and sentence. A caption's is a caption too."""
        self._db.create_function("variant", 1, variant, deterministic=True)
        self._db.execute(
            "CREATE TEMP TABLE variants AS SELECT text, variant(text) AS new FROM pool "
            f"WHERE side = {SplitName.TRAIN:d} AND kind != {TextKind.PROMPT:d} "
            "AND text NOT IN (SELECT text FROM twins) AND new NOT NULL"
        )
        self._db.execute(
            "INSERT OR IGNORE INTO pool SELECT new, ?, ? FROM variants",
            [TextKind.VARIANT, SplitName.TRAIN],
        )
        self._db.execute(
            "INSERT OR IGNORE INTO captions SELECT digest, new "
            "FROM captioned JOIN variants USING (text) WHERE NOT side"
        )

    def finish(self, captions: DiskArray, caption_ends: DiskArray) -> None:
        """Give each text its position, and write the positions of each photo's captions."""
        # Sentences that begin alike lie together, where the teacher computes that beginning once.
        self._db.execute(
            "INSERT INTO texts SELECT row_number() OVER (ORDER BY side, lower(text), text) - 1, * "
            "FROM pool"
        )
        self._db.execute(
            "CREATE TEMP TABLE links AS SELECT row, position FROM captioned JOIN texts USING (text)"
        )
        self._copy("SELECT position FROM links ORDER BY row, position", captions)
        caption_ends.append(0)
        self._copy(
            "SELECT sum(count(position)) OVER (ORDER BY row) "
            "FROM photos LEFT JOIN links USING (row) GROUP BY row ORDER BY row",
            caption_ends,
        )

    def _copy(self, query: str, array: DiskArray) -> None:
        found = self._db.execute(query)
        while part := found.fetchmany(65_536):
            array.append(part)
