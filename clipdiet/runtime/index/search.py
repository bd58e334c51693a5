"""Search segments: in C if the package was built with a compiler, and otherwise in NumPy."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.index import search_numpy
from clipdiet.runtime.index.ids import Ids
from clipdiet.runtime.index.segment import LiveSegment
from clipdiet.runtime.kernel import CORES, kernel_name, native
from clipdiet.runtime.pq.codebook import Codebook, as_vectors

# The C library's index_search.c has the same defaults.
_SCORED_IN_FULL, _PROBE, _FEWEST_SCANNED = 2048, 0.12, 1_200_000


file_stamp: Callable[[bytes], bytes | None] = getattr(native, "stamp", lambda path: None)
"""Bytes that change whenever the file does, or None if that cannot be told without reading it."""


class SearchPlan:
    """What a search of one snapshot needs, worked out once."""

    def __init__(self, codebook: Codebook, parts: Sequence[LiveSegment]) -> None:
        self.codebook = codebook
        self.parts = parts
        partitions = sum(part.segment.partitions for part in parts)
        partitioned = sum(len(part) for part in parts if part.segment.partitions)
        live = sum(map(len, parts))
        self._search_sizes = lru_cache(64)(partial(_search_sizes, live, partitions, partitioned))
        self.handle = None
        kernel = kernel_name()
        if kernel != "numpy":
            arrays = [(*part.segment.arrays, part.dead) for part in parts]
            self.handle = native.plan(codebook.in_kernel(), arrays, kernel)

    def search(
        self,
        queries: ArrayLike,
        k: int,
        shortlist: int | None,
        probe: float | None,
        threads: int | None,
    ) -> tuple[Vectors, Ids]:
        """The best `k` scores and ids of each query, as `Index.search` returns them."""
        shortlist, probes = self._search_sizes(k, shortlist, probe)
        if self.handle:
            # On a small gallery, checking the queries in NumPy would take a tenth of the time.
            # So they are checked and converted only if the kernel refuses them.
            threads = threads or CORES
            found = native.search(self.handle, queries, k, shortlist, probes, threads, np.empty)
            return found or self.search(self._checked(queries), k, shortlist, probe, threads)
        queries = self._checked(queries)
        scores = np.full((len(queries), k), -np.inf, np.float32)
        ids = np.full((len(queries), k), -1, np.int64)
        for row, query in enumerate(queries):
            best, found = search_numpy.search(
                self.codebook, self.parts, query, k, shortlist, probes
            )
            scores[row, : len(best)] = best
            ids[row, : len(best)] = found
        return scores, ids

    def _checked(self, queries: ArrayLike) -> Vectors:
        return as_vectors(queries, self.codebook.dim, "queries").astype(np.float32)  # Aligned.


def _search_sizes(
    live: int, partitions: int, partitioned: int, k: int, shortlist: int | None, probe: float | None
) -> tuple[int, int]:
    """The length of the shortlist, and the number of partitions to read."""
    if shortlist is None:
        usual = 80 + 8 * k + min(live // 200, 3800 + live // 4000)
        usual = min(usual, max(20 + 10 * k, live // 90))
        shortlist = live if live <= _SCORED_IN_FULL else usual
    shortlist = max(1, min(max(shortlist, k), live))
    if probe is None:
        probe = max(_PROBE, max(_FEWEST_SCANNED, 4 * shortlist) / max(1, partitioned))
    return shortlist, math.ceil(min(probe, 1) * partitions)
