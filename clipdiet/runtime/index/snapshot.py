"""An index at one moment. A snapshot never changes, so a search needs no lock."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clipdiet.errors import Damaged
from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.index.ids import Ids
from clipdiet.runtime.index.journal import (
    JOURNAL_FILE,
    NO_SEGMENT,
    Journal,
    SegmentName,
    codebook_folder,
    reporting_damage,
)
from clipdiet.runtime.index.search import SearchPlan
from clipdiet.runtime.index.segment import LiveSegment, Segment
from clipdiet.runtime.kernel import CORES
from clipdiet.runtime.pq.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook, naming_codebook

_ROWS_FOR_THREADS = 2**21


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The journal of an index, with the codebooks and the segments that it names."""

    codebooks: dict[int, Codebook]
    """The codebook of each generation that is in use."""
    journal: Journal
    header: bytes
    stored: dict[SegmentName, LiveSegment]
    """The segments as their files have them."""
    parts: tuple[LiveSegment, ...]
    """The same with the journal applied, and last the items that only the journal has."""

    @classmethod
    def load(cls, folder: Path, codebook: Codebook, before: "Snapshot | None" = None) -> "Snapshot":
        """Read what is committed, without opening again what the snapshot `before` holds.

        Everything is checked but the segments' sections, which `verify` reads.
        """
        journal, header = Journal.read(folder)
        journal.check_codebook(folder, codebook.checksum)
        codebooks = {0: codebook} | (before._codebooks_valid_for(journal) if before else {})
        for generation in set(journal.generations) - codebooks.keys():
            codebooks[generation] = load_generation(folder, generation, codebook)
        stored = _load_segments(folder, journal, codebook, before.stored if before else {})
        entries = journal.parse_entries(folder, codebook.code_bytes)
        parts = _drop_rows(list(stored.values()), entries, folder)
        return cls(codebooks, journal, header, stored, (*parts, _tail(entries, codebook)))

    def _codebooks_valid_for(self, journal: Journal) -> dict[int, Codebook]:
        """A rebuilt index has other numbers, and other codebooks under the same names."""
        numbers = {listed.number for listed in self.stored}
        same = [listed.generation for listed in journal.segments if listed.number in numbers]
        if journal.number == self.journal.number:
            same.append(journal.generation)
        return {generation: self.codebooks[generation] for generation in same}

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def verify(self) -> None:
        """Raise Damaged unless every segment passes its checksum. Each is read only once."""
        unverified = [part.segment for part in self.parts if part.segment.unverified]
        if sum(map(len, unverified)) < _ROWS_FOR_THREADS:
            for segment in unverified:
                segment.verify()
        else:
            with ThreadPoolExecutor(CORES) as threads:
                list(threads.map(Segment.verify, unverified))

    @property
    def codebook(self) -> Codebook:
        """The codebook that new vectors are coded with."""
        return self.codebooks[self.journal.generation]

    @cached_property
    def _plans(self) -> list[SearchPlan]:
        parts: dict[int, list[LiveSegment]] = {}
        for generation, part in zip(self.journal.generations, self.parts, strict=True):
            parts.setdefault(generation, []).append(part)
        return [SearchPlan(self.codebooks[generation], own) for generation, own in parts.items()]

    def search(
        self,
        queries: ArrayLike,
        k: int,
        shortlist: int | None,
        probe: float | None,
        threads: int | None,
    ) -> tuple[Vectors, Ids]:
        """Search each generation, and merge by score: all estimate the same dot product."""
        best = self._plans[0].search(queries, k, shortlist, probe, threads)
        for plan in self._plans[1:]:
            found = plan.search(queries, k, shortlist, probe, threads)
            scores = np.hstack([best[0], found[0]])
            ids = np.hstack([best[1], found[1]])
            order = np.lexsort((ids, -scores))[:, :k]
            best = np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)
        return best

    def only(self, ids: Ids) -> "Snapshot":
        """The same snapshot, restricted to the distinct `ids`."""
        return replace(self, parts=tuple(part.only(ids) for part in self.parts))

    def contains(self, ids: Ids) -> NDArray[np.bool_]:
        present = np.zeros(len(ids), bool)
        for part in self.parts:
            present[part.find(ids)[0]] = True
        return present

    def vectors(self, ids: Ids) -> Vectors:
        """Decode the codes of `ids`, each by its own generation. A missing id gets NaN."""
        decoded = np.full((len(ids), self.codebook.dim), np.nan, np.float32)
        for generation, part in zip(self.journal.generations, self.parts, strict=True):
            places, rows = part.find(ids)
            if len(rows):
                decoded[places] = self.codebooks[generation].decode(part.segment.codes(rows))
        return decoded


def _load_segments(
    folder: Path, journal: Journal, codebook: Codebook, known: dict[SegmentName, LiveSegment]
) -> dict[SegmentName, LiveSegment]:
    mapped = {listed.number: part.segment for listed, part in known.items()}
    stored = {}
    for listed in journal.segments:
        if listed in known:
            stored[listed] = known[listed]
        else:
            stored[listed] = LiveSegment.load(folder, listed, codebook, mapped.get(listed.number))
    return stored


def _drop_rows(parts: list[LiveSegment], entries: NDArray, folder: Path) -> list[LiveSegment]:
    """Mark as dead the rows that the journal's `entries` remove or replace."""
    dropping = entries[entries["segment"] != NO_SEGMENT]
    for slot in np.unique(dropping["segment"]).tolist():
        rows = dropping["row"][dropping["segment"] == slot].astype(np.intp)
        if slot >= len(parts) or rows.max() >= len(parts[slot].segment):
            raise Damaged(f"{folder / JOURNAL_FILE}: damaged (it names a row that is not there)")
        parts[slot] = parts[slot].without(rows)
    return parts


def _tail(entries: NDArray, codebook: Codebook) -> LiveSegment:
    """The items that only the journal has. Of several entries for an id, the last counts."""
    newest_first = entries[::-1]
    _, first_of_each = np.unique(newest_first["id"], return_index=True)
    latest = newest_first[first_of_each]
    latest = latest[latest["present"] != 0]
    return LiveSegment(Segment.build(codebook, latest["id"], latest["code"]))


def load_codebook(folder: Path, generation: int = 0) -> Codebook:
    """Load one generation of the codebook of the index in `folder`."""
    own = codebook_folder(folder, generation)
    with reporting_damage(folder):
        files = [(own / name).read_bytes() for name in (CENTROIDS_FILE, TRANSFORMS_FILE)]
    with naming_codebook(own):
        return Codebook.from_files(*files)


def load_generation(folder: Path, generation: int, first: Codebook) -> Codebook:
    """As `load_codebook`, and raise Damaged unless it is laid out as the `first` one is."""
    codebook = load_codebook(folder, generation)
    if codebook.layout != first.layout:
        own = codebook_folder(folder, generation)
        raise Damaged(f"{own}: damaged (it is not a generation of the index's codebook)")
    return codebook
