"""A segment: an immutable run of an index's items, sorted by id, in one mapped file."""

import mmap
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clipdiet.runtime.index.ids import Ids
from clipdiet.runtime.index.journal import SegmentName, reporting_damage
from clipdiet.runtime.kernel import crc32
from clipdiet.runtime.pq.codebook import ALIGNMENT, Codebook, Codes, Sections, unpack_nibbles
from clipdiet.runtime.pq.kmeans import kmeans, nearest
from clipdiet.storage import replacing

Rows = NDArray[np.intp]
Bitmap = NDArray[np.uint8]

BLOCK = 32
# A segment of this many rows gets partitions, and is not merged with others again.
LARGE = 2**20

_MAGIC = b"CDSEGMNT"
_HEADER = struct.Struct("<8s4I")
_ROWS_A_PARTITION, _MOST_PARTITIONS = 2048, 1024
_CHUNK = 2**14


@dataclass(eq=False)
class MappedFile:
    """A segment's file, and whether its sections have passed their checksum."""

    path: Path
    sections: memoryview
    checksum: int
    verified: bool = False


@dataclass(frozen=True, eq=False)
class Segment:
    """The arrays of a segment.

    An item's row is its rank by id. Its position is where its scan code lies in `blocks`.
    """

    ids: Ids
    fine: Codes
    """[rows, fine bytes]"""
    blocks: Codes
    """[blocks, scan bytes, 32]: one SIMD load takes the same byte of 32 positions."""
    starts: NDArray[np.uint32]
    """Partition p holds the positions `starts[p]` to `starts[p + 1]`."""
    centroids: Codes
    """[scan slots, partitions], in the steps of the scan layer."""
    rows: NDArray[np.uint32]
    """The row at each position. Empty without partitions, where the two are the same."""
    file: MappedFile | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def partitions(self) -> int:
        return len(self.starts) - 1

    @property
    def arrays(self) -> tuple[NDArray, ...]:
        """All arrays, in the order of the file's sections."""
        return self.ids, self.fine, self.blocks, self.starts, self.centroids, self.rows

    @property
    def unverified(self) -> bool:
        return self.file is not None and not self.file.verified

    def verify(self, again: bool = False) -> None:
        """Raise Damaged unless the file passes its checksum. It is read once, or `again`."""
        file = self.file
        if file and (again or not file.verified):
            file.verified = crc32(file.sections) == file.checksum
            with reporting_damage(file.path.parent):
                if not file.verified:
                    raise ValueError(f"{file.path.name} fails its checksum")

    @classmethod
    def build(cls, codebook: Codebook, ids: Ids, codes: Codes) -> "Segment":
        """Lay out a segment in memory. `ids` must rise strictly."""
        scan, fine = codes[:, : codebook.scan_bytes], codes[:, codebook.scan_bytes :]
        starts = np.zeros(1, np.uint32)
        rows = np.empty(0, np.uint32)
        centroids = np.empty((len(codebook.scan.axes), 0), np.uint8)
        if len(ids) >= LARGE and codebook.scan_bytes:
            centroids, starts, rows = _partition(codebook, scan)
            scan = scan[rows]
        padded = np.pad(scan, ((0, -len(ids) % BLOCK), (0, 0)))
        blocks = padded.reshape(len(padded) // BLOCK, BLOCK, scan.shape[1]).swapaxes(1, 2)
        ids, fine, blocks, centroids = map(np.ascontiguousarray, (ids, fine, blocks, centroids))
        return cls(ids, fine, blocks, starts, centroids, rows)

    def find(self, ids: Ids) -> tuple[NDArray[np.bool_], Rows]:
        """Which of `ids` are here, and the rows of those."""
        rows = np.searchsorted(self.ids, ids)
        found = rows < len(self)
        found[found] = self.ids[rows[found]] == ids[found]
        return found, rows[found]

    def codes(self, rows: Rows) -> Codes:
        """The whole codes of `rows`, [n, code_bytes]."""
        positions = rows
        if self.partitions:
            inverse = np.empty(len(self), np.intp)
            inverse[self.rows] = np.arange(len(self))
            positions = inverse[rows]
        return np.hstack([self.scan_codes(positions), self.fine[rows]])

    def scan_codes(self, positions: Rows) -> Codes:
        """The scan layer's bytes at `positions`, [n, scan bytes]."""
        return self.blocks[positions // BLOCK, :, positions % BLOCK]

    def save(self, path: Path) -> None:
        """Write the file: a header, and then each array at a multiple of 64 bytes."""
        sections: list[memoryview | bytes] = []
        for array in self.arrays:
            content = array.reshape(-1).view(np.uint8).data
            sections += [content, bytes(-len(content) % ALIGNMENT)]
        checksum = 0
        for section in sections:
            checksum = zlib.crc32(section, checksum)
        with replacing(path) as file:
            header = _HEADER.pack(_MAGIC, len(self), self.partitions, checksum, 0)[:-4]
            file.write((header + struct.pack("<I", zlib.crc32(header))).ljust(ALIGNMENT, b"\0"))
            for section in sections:
                file.write(section)

    @classmethod
    def load(cls, path: Path, codebook: Codebook) -> "Segment":
        """Map the file, and check its header. Call `verify` before trusting the arrays."""
        content = _map_file(path)
        if len(content) < ALIGNMENT:
            raise ValueError(f"{path.name} is cut short")
        magic, count, partitions, checksum, header_checksum = _HEADER.unpack_from(content)
        intact = zlib.crc32(content[: _HEADER.size - 4]) == header_checksum
        if magic != _MAGIC or not intact or any(content[_HEADER.size : ALIGNMENT]):
            raise ValueError(f"{path.name} has a wrong header")
        take = Sections(content, ALIGNMENT, path.name)
        segment = cls(
            take("<i8", count),
            take("u1", count, codebook.fine.subspaces),
            take("u1", -(-count // BLOCK), codebook.scan_bytes, BLOCK),
            take("<u4", partitions + 1),
            take("u1", len(codebook.scan.axes), partitions),
            take("<u4", count if partitions else 0),
            MappedFile(path, content[ALIGNMENT:], checksum),
        )
        starts = segment.starts
        in_order = starts[-1] == len(segment.rows) and (starts[:-1] <= starts[1:]).all()
        possible = partitions <= (0xFFFF if codebook.scan_bytes else 0)
        if take.offset != len(content) or not in_order or not possible:
            raise ValueError(f"{path.name} is cut short, or not laid out as its header says")
        return segment


@dataclass(frozen=True, eq=False)
class LiveSegment:
    """A segment, and a bit for each of its rows that has been removed or replaced."""

    segment: Segment
    dead: Bitmap | None = None
    dead_count: int = 0

    def __len__(self) -> int:
        return len(self.segment) - self.dead_count

    def alive(self, rows: Rows) -> NDArray[np.bool_]:
        """For each of `rows`, whether it has been neither removed nor replaced."""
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

    def items(self) -> tuple[Ids, Codes]:
        """The ids and the codes of the live rows."""
        rows = self.live_rows()
        return self.segment.ids[rows], self.segment.codes(rows)

    def without(self, rows: Rows) -> "LiveSegment":
        """A copy in which `rows` are dead too."""
        rows = np.unique(rows[self.alive(rows)])
        if len(rows) == 0:
            return self
        if self.dead is None:
            dead = np.zeros(-(-len(self.segment) // 8), np.uint8)
        else:
            dead = self.dead.copy()
        np.bitwise_or.at(dead, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        return LiveSegment(self.segment, dead, self.dead_count + len(rows))

    def only(self, ids: Ids) -> "LiveSegment":
        """A copy in which all rows are dead but those of `ids`, which must be distinct."""
        _, rows = self.find(ids)
        dead = np.ones(len(self.segment), bool)
        dead[rows] = False
        bitmap = np.packbits(dead, bitorder="little")
        return LiveSegment(self.segment, bitmap, len(dead) - len(rows))

    def save_dead(self, path: Path) -> None:
        """Write the bitmap of dead rows, with its count and its checksum."""
        assert self.dead is not None
        body = self.dead.tobytes() + struct.pack("<I", self.dead_count)
        with replacing(path) as file:
            file.write(body + struct.pack("<I", zlib.crc32(body)))

    @classmethod
    def load(
        cls, folder: Path, listed: SegmentName, codebook: Codebook, mapped: Segment | None = None
    ) -> "LiveSegment":
        """Load a segment and its dead rows. A segment that is `mapped` is not opened again."""
        with reporting_damage(folder):
            segment = mapped or Segment.load(folder / listed.segment_file, codebook)
            if not listed.dead:
                return cls(segment)
            content = (folder / listed.dead_file).read_bytes()
            size = -(-len(segment) // 8)
            checksum = struct.pack("<I", zlib.crc32(content[:-4]))
            if len(content) != size + 8 or content[-4:] != checksum:
                raise ValueError(f"{listed.dead_file} is cut short or fails its checksum")
        count = min(len(segment), int.from_bytes(content[size:-4], "little"))
        return cls(segment, np.frombuffer(content, np.uint8, size), count)


def _map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except ValueError as error:
            raise ValueError(f"{path.name} is empty") from error


def _partition(
    codebook: Codebook, scan: Codes
) -> tuple[Codes, NDArray[np.uint32], NDArray[np.uint32]]:
    """Cluster the scan codes as an inverted file does. Returns a `Segment`'s last three arrays.

    The codes lie in the queries' metric, so the partitions do too.
    """
    layer = codebook.scan
    count = max(1, min(_MOST_PARTITIONS, len(scan) // _ROWS_A_PARTITION))

    def points(codes: Codes) -> NDArray[np.float32]:
        return layer.look_up(unpack_nibbles(codes))

    sample = np.random.default_rng(0).choice(len(scan), min(len(scan), 48 * count), replace=False)
    centroids = kmeans(points(scan[sample]), count, iterations=8, seed=0)
    chunks = (scan[start : start + _CHUNK] for start in range(0, len(scan), _CHUNK))
    cells = np.concatenate(
        [nearest(points(chunk), centroids).astype(np.uint16) for chunk in chunks]
    )
    starts = np.concatenate([[0], np.bincount(cells, minlength=count).cumsum()])
    stored = np.clip(np.rint(centroids.T / layer.steps[:, None]) + 128, 0, 255).astype(np.uint8)
    return stored, starts.astype(np.uint32), np.argsort(cells, kind="stable").astype(np.uint32)
