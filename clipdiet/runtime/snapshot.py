"""An index at one moment. A snapshot never changes, so a search needs no lock."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clipdiet.runtime import kernel
from clipdiet.runtime.codebook import Codebook, Codes
from clipdiet.runtime.journal import JOURNAL_FILE, NO_SEGMENT, Journal, Listed, entry_type
from clipdiet.runtime.segment import Ids, Rows, Segment
from clipdiet.storage import replacing

Bitmap = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Part:
    """A segment, and a bit for each of its rows that has been removed or replaced."""

    segment: Segment
    dead: Bitmap | None = None
    dead_count: int = 0

    def __len__(self) -> int:
        return len(self.segment) - self.dead_count

    def alive(self, rows: Rows) -> NDArray[np.bool_]:
        if self.dead is None:
            return np.ones(len(rows), bool)
        return (self.dead[rows >> 3] >> (rows & 7)) & 1 == 0

    def find(self, ids: Ids) -> tuple[Rows, Rows]:
        """The places in `ids` of those that are alive here, and their rows."""
        found, rows = self.segment.find(ids)
        alive = self.alive(rows)
        return np.flatnonzero(found)[alive], rows[alive]

    def live_rows(self) -> Rows:
        rows = np.arange(len(self.segment))
        return rows[self.alive(rows)]

    def without(self, rows: Rows) -> "Part":
        rows = np.unique(rows[self.alive(rows)])
        if len(rows) == 0:
            return self
        dead = (
            np.zeros(-(-len(self.segment) // 8), np.uint8)
            if self.dead is None
            else self.dead.copy()
        )
        np.bitwise_or.at(dead, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        return Part(self.segment, dead, self.dead_count + len(rows))

    def only(self, ids: Ids) -> "Part":
        """`ids` are distinct."""
        skipped = np.ones(len(self.segment), bool)
        skipped[rows := self.find(ids)[1]] = False
        return Part(self.segment, np.packbits(skipped, bitorder="little"), len(skipped) - len(rows))

    def save_dead(self, path: Path) -> None:
        assert self.dead is not None
        body = self.dead.tobytes() + struct.pack("<I", self.dead_count)
        with replacing(path) as file:
            file.write(body + struct.pack("<I", zlib.crc32(body)))

    @classmethod
    def load(cls, folder: Path, listed: Listed, codebook: Codebook) -> "Part":
        segment = Segment.load(folder / listed.segment_file, codebook)
        if not listed.dead:
            return cls(segment)
        content, size = (folder / listed.dead_file).read_bytes(), -(-len(segment) // 8)
        if len(content) != size + 8 or content[-4:] != struct.pack("<I", zlib.crc32(content[:-4])):
            raise ValueError(f"{listed.dead_file} is cut short or fails its checksum")
        count = min(len(segment), int.from_bytes(content[size:-4], "little"))
        return cls(segment, np.frombuffer(content, np.uint8, size), count)


@dataclass(frozen=True, eq=False)
class Snapshot:
    codebook: Codebook
    journal: Journal
    header: bytes
    stored: dict[Listed, Part]
    """The segments as their files have them."""
    parts: tuple[Part, ...]
    """The same with the journal applied, and last the items that only the journal has."""

    @classmethod
    def load(cls, folder: Path, codebook: Codebook, before: "Snapshot | None" = None) -> "Snapshot":
        """Raises ValueError on damage. Segments that `before` has mapped are not opened again."""
        journal, header = Journal.read(folder)
        if journal.codebook_checksum != codebook.checksum:
            raise ValueError("its codebook is not the one that made its codes")
        known = before.stored if before else {}
        stored = {
            listed: known[listed] if listed in known else Part.load(folder, listed, codebook)
            for listed in journal.segments
        }
        entries = np.frombuffer(journal.entries, entry_type(codebook.code_bytes))
        parts, dropping = list(stored.values()), entries[entries["segment"] != NO_SEGMENT]
        for slot in np.unique(dropping["segment"]).tolist():
            rows = dropping["row"][dropping["segment"] == slot].astype(np.intp)
            if slot >= len(parts) or rows.max() >= len(parts[slot].segment):
                raise ValueError(f"{JOURNAL_FILE} names a row that does not exist")
            parts[slot] = parts[slot].without(rows)
        latest = entries[::-1][np.unique(entries["id"][::-1], return_index=True)[1]]
        latest = latest[latest["present"] != 0]
        tail = Part(Segment.build(codebook, latest["id"], latest["code"]))
        return cls(codebook, journal, header, stored, (*parts, tail))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @cached_property
    def plan(self) -> kernel.Plan:
        return kernel.Plan(self.codebook, self.parts)

    def only(self, ids: Ids) -> "Snapshot":
        return replace(self, parts=tuple(part.only(ids) for part in self.parts))

    def items(self) -> Iterator[tuple[Ids, Codes]]:
        """All ids and codes, a segment at a time."""
        for part in self.parts:
            rows = part.live_rows()
            yield part.segment.ids[rows], part.segment.codes(rows)
