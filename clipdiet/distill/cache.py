"""The teacher's outputs on disk, keyed by content, teacher and preprocessing.

One SQLite file a teacher. Each batch is a transaction, so a killed pass resumes where it stopped
and several runs can share the file. It holds digests and vectors: no photo, sentence or path.
"""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from clipdiet import progress
from clipdiet.errors import InputError
from clipdiet.runtime.pixels import PREPROCESSING

_FORMAT_VERSION = 1


def cache_folder() -> Path:
    """`$CLIPDIET_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("CLIPDIET_CACHE") or platformdirs.user_cache_dir("clipdiet"))


class Cache:
    """The vectors of one embedding space."""

    def __init__(self, space: str, dim: int) -> None:
        name = hashlib.sha256(f"{_FORMAT_VERSION}|{space}|{PREPROCESSING}".encode()).hexdigest()
        self.path = cache_folder() / f"teacher-{name[:16]}.sqlite"
        self.dim = dim

    def fetch(
        self,
        keys: Sequence[bytes],
        compute: Callable[[list[int]], NDArray[np.float32]],
        batch_size: int,
        description: str,
    ) -> NDArray[np.float32]:
        """Unit vectors [len(keys), dim]. `compute` is given the positions of missing keys."""
        vectors = np.empty((len(keys), self.dim), np.float32)
        missing: dict[bytes, list[int]] = {}
        with self._connect() as db:
            for position, key in enumerate(keys):
                row = db.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone()
                if row is None:
                    missing.setdefault(key, []).append(position)
                else:
                    vectors[position] = np.frombuffer(row[0], "<f2")
            pending = list(missing)
            with progress.task(description, len(pending)) as advance:
                for start in range(0, len(pending), batch_size):
                    batch = pending[start : start + batch_size]
                    # Rounded before use, so that a cold cache and a warm one give the same run.
                    computed = compute([missing[key][0] for key in batch]).astype("<f2")
                    with db:
                        for key, vector in zip(batch, computed, strict=True):
                            vectors[missing[key]] = vector
                            db.execute(
                                "INSERT OR IGNORE INTO vectors VALUES (?, ?)",
                                (key, vector.tobytes()),
                            )
                    advance(len(batch))
        vectors /= np.sqrt(np.einsum("nd,nd->n", vectors, vectors))[:, None]
        return vectors

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as db:
                db.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
                yield db
        except sqlite3.Error as error:
            raise InputError(
                f"{self.path}: the teacher cache cannot be used ({error}). It is safe to delete."
            ) from error
