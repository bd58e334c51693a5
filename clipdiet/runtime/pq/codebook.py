"""A product-quantization codebook: a basis, a 4-bit layer to scan and an 8-bit layer to refine.

A vector x becomes the coordinates `encoder @ (x - mean)`. The scan layer quantizes some of them,
and the fine layer quantizes what is left. docs/index-format.md gives the files.

See Jégou, Douze and Schmid, "Product Quantization for Nearest Neighbor Search" (2011).
"""

import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clipdiet.errors import Damaged, InputError
from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.kernel import CORES, crc32, kernel_name, native
from clipdiet.runtime.pq import trellis
from clipdiet.runtime.pq.kmeans import nearest
from clipdiet.runtime.pq.lengths import Lengths, estimated_lengths, lengths_of
from clipdiet.storage import StrPath, replacing

Codes = NDArray[np.uint8]

CENTROIDS_FILE, TRANSFORMS_FILE = "codebook.u8", "codebook.bin"
MAX_DIM = 8192
MAX_CODE_BYTES = 256
ALIGNMENT = 64
# Two int16 vectors of this length cannot overflow an int32 dot product, rounding included.
ROW_LENGTH = 32000.0

_MAGIC = b"CDCODEBK"
_PLAIN, _SIGNED = 1, 2  # The format versions.
_HEADER = struct.Struct("<8s8I2f")
_CHUNK = 2048
# Not on the codebooks themselves, which have to stay fit for pickling.
_IN_KERNEL: "WeakKeyDictionary[Codebook, object]" = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix in int16, whose row i is `values[i] * scales[i]`.

    Integer rows make a query's scores the same on any CPU.
    """

    values: NDArray[np.int16]
    scales: NDArray[np.float32]

    @classmethod
    def round(cls, rows: NDArray[np.floating]) -> "Matrix":
        """Round real rows to int16, each with a scale of its own."""
        scales = (np.maximum(np.linalg.norm(rows, axis=1), 1e-20) / ROW_LENGTH).astype(np.float32)
        return cls(np.ascontiguousarray(np.rint(rows / scales[:, None]), np.int16), scales)

    @cached_property
    def real(self) -> Vectors:
        return self.values * self.scales[:, None]


@dataclass(frozen=True, eq=False)
class Layer:
    """One product quantizer over some of the codebook's axes.

    Subspace j holds the slots `bounds[j]` to `bounds[j + 1]`, and slot s is the axis `axes[s]`.
    """

    bounds: NDArray[np.uint32]
    axes: NDArray[np.uint32]
    steps: NDArray[np.float32]
    centroids: NDArray[np.uint8]
    """[slots, 16 or 256]. The real coordinate is `(centroids - 128) * steps`."""
    signed: bool = False
    """Whether the layer is trellis-coded."""

    @classmethod
    def round(cls, bounds: ArrayLike, axes: ArrayLike, centroids: NDArray[np.floating]) -> "Layer":
        """Round real centroids [slots, 16 or 256] to 8 bits, with a step for each slot."""
        steps = (np.abs(centroids).max(1, initial=1e-20) / 127).astype(np.float32)
        stored = np.ascontiguousarray(np.rint(centroids / steps[:, None]) + 128, np.uint8)
        return cls(np.asarray(bounds, np.uint32), np.asarray(axes, np.uint32), steps, stored)

    @property
    def subspaces(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def spans(self) -> list[slice]:
        """The slots of each subspace."""
        return [slice(start, stop) for start, stop in pairwise(self.bounds.tolist())]

    @cached_property
    def real(self) -> Vectors:
        """The centroids in real numbers, [slots, 16 or 256]."""
        return (self.centroids - np.float32(128)) * self.steps[:, None]

    def variances(self) -> NDArray[np.floating]:
        """Estimate the training data's variance in each slot from the centroids, [slots]."""
        # In d dimensions, centroids have (d + 2) / d times the variance of their points.
        sizes = np.diff(self.bounds).repeat(np.diff(self.bounds))
        return np.square(self.real).mean(1) * sizes / (sizes + 2)

    def assign(self, slots: Vectors) -> Codes:
        """Choose the best centroid of each subspace: float32 [n, slots] to uint8 [n, subspaces]."""
        if self.signed:
            points = [slots[:, span] for span in self.spans]
            return trellis.choose(points, [self.real[span].T for span in self.spans])
        chosen = np.empty((len(slots), self.subspaces), np.uint8)
        for j, span in enumerate(self.spans):
            chosen[:, j] = nearest(slots[:, span], self.real[span].T)
        return chosen

    def look_up(self, chosen: Codes) -> Vectors:
        """Join the chosen centroids: uint8 [n, subspaces] to float32 [n, slots]."""
        slots = np.empty((len(chosen), len(self.axes)), np.float32)
        for j, span in enumerate(self.spans):
            slots[:, span] = self.real[span].T.take(chosen[:, j], axis=0)
        return slots * self.signs(chosen).repeat(np.diff(self.bounds), 1) if self.signed else slots

    def signs(self, chosen: Codes) -> NDArray[np.int8]:
        """The sign, 1 or -1, with which each of the `chosen` centroids counts, [n, subspaces]."""
        return trellis.signs(chosen) if self.signed else np.ones(chosen.shape, np.int8)


@dataclass(frozen=True, eq=False)
class Codebook:
    """Encodes vectors as codes of `code_bytes`, and decodes them.

    `encoder` is [axes, dim]. `decoder` is [axes + 1, dim], and its last row is the mean.
    """

    encoder: Matrix
    decoder: Matrix
    scan: Layer
    fine: Layer
    recorded_lengths: Lengths | None = None

    @cached_property
    def dim(self) -> int:
        return self.encoder.values.shape[1]

    @property
    def scan_bytes(self) -> int:
        return self.scan.subspaces // 2

    @property
    def code_bytes(self) -> int:
        return self.scan_bytes + self.fine.subspaces

    @property
    def layout(self) -> tuple[int, ...]:
        """What all generations of a codebook share, so that their segments are laid out alike."""
        return self.dim, self.scan.subspaces, len(self.scan.axes), self.fine.subspaces

    @cached_property
    def lengths(self) -> Lengths:
        """The shortest and the longest vector that `encode` accepts."""
        if self.recorded_lengths:
            return self.recorded_lengths
        variances = np.zeros(len(self.encoder.values))
        for layer in (self.scan, self.fine):
            variances[layer.axes] += layer.variances()
        return estimated_lengths(self.decoder.real, variances)

    def as_items(self, vectors: ArrayLike) -> Vectors:
        """As `as_vectors`, and raises for a vector whose length would ruin its code."""
        checked = as_vectors(vectors, self.dim)
        shortest, longest = self.lengths
        lengths = lengths_of(checked)
        unfit = np.flatnonzero((lengths < shortest) | (lengths > longest))
        if len(unfit):
            cure = "length 1" if shortest <= 1 <= longest < 2 else "the training vectors' length"
            raise InputError(
                f"vector {unfit[0]} has length {lengths[unfit[0]]:.3g}, but this codebook is for "
                f"lengths from {shortest:.3g} to {longest:.3g}. Scale the vectors to {cure}, "
                "or train a codebook on vectors like these."
            )
        return checked

    def project(self, vectors: Vectors) -> Vectors:
        """Change the basis: vectors [n, dim] to coordinates [n, axes]."""
        return (vectors - self.decoder.real[-1]) @ self.encoder.real.T

    def encode(self, vectors: ArrayLike) -> Codes:
        """Encode vectors [n, dim] as uint8 [n, code_bytes]."""
        return self.encode_items(self.as_items(vectors))

    def encode_items(self, checked: Vectors) -> Codes:
        """As `encode`, for vectors that this codebook or its first generation has accepted."""
        codes = np.empty((len(checked), self.code_bytes), np.uint8)

        def encode_chunk(start: int) -> None:
            rows = slice(start, start + _CHUNK)
            codes[rows] = self.quantize(self.project(checked[rows]))

        if len(checked) <= _CHUNK:
            encode_chunk(0)
        else:
            with ThreadPoolExecutor(CORES) as threads:
                list(threads.map(encode_chunk, range(0, len(checked), _CHUNK)))
        return codes

    def quantize(self, coordinates: Vectors) -> Codes:
        """Encode coordinates [n, axes] as uint8 [n, code_bytes]."""
        residual = np.array(coordinates, np.float32, order="C")
        if (kernel := kernel_name()) != "numpy":
            codes = np.empty((len(residual), self.code_bytes), np.uint8)
            native.quantize(self.in_kernel(), residual, codes, kernel)
            return codes
        coarse = self.scan.assign(residual[:, self.scan.axes])
        residual[:, self.scan.axes] -= self.scan.look_up(coarse)
        return np.hstack([pack_nibbles(coarse), self.fine.assign(residual[:, self.fine.axes])])

    def decode(self, codes: ArrayLike) -> Vectors:
        """Decode uint8 [n, code_bytes] to float32 [n, dim], whose dot products a search scores."""
        return self.restore(self.coordinates(self.as_codes(codes)))

    def restore(self, coordinates: Vectors) -> Vectors:
        """Undo `project`: coordinates [n, axes] to vectors [n, dim]."""
        return coordinates @ self.decoder.real[:-1] + self.decoder.real[-1]

    def coordinates(self, codes: Codes) -> Vectors:
        """Undo `quantize`: codes [n, code_bytes] to the sum of their centroids, [n, axes]."""
        summed = np.zeros((len(codes), len(self.encoder.values)), np.float32)
        summed[:, self.scan.axes] = self.scan.look_up(unpack_nibbles(codes[:, : self.scan_bytes]))
        summed[:, self.fine.axes] += self.fine.look_up(codes[:, self.scan_bytes :])
        return summed

    def as_codes(self, codes: ArrayLike) -> Codes:
        """Check that `codes` are uint8 [n, code_bytes]."""
        array = np.asarray(codes)
        if array.dtype != np.uint8 or array.shape[1:] != (self.code_bytes,):
            raise InputError(
                f"codes must be uint8 [n, {self.code_bytes}], not {array.dtype} {list(array.shape)}"
            )
        return array

    def in_kernel(self) -> object:
        """The C kernel's copy, which is made once and lives as long as this codebook does."""
        if self not in _IN_KERNEL:
            _IN_KERNEL[self] = native.codebook(*self.files)
        return _IN_KERNEL[self]

    @cached_property
    def files(self) -> tuple[bytes, bytes]:
        """The contents of codebook.u8 and of codebook.bin."""
        centroids = b"".join(aligned(layer.centroids.tobytes()) for layer in (self.scan, self.fine))
        sizes = self.scan.subspaces, len(self.scan.axes), self.fine.subspaces, len(self.fine.axes)
        axes = len(self.encoder.values)
        version = _SIGNED if self.fine.signed else _PLAIN
        checksum = zlib.crc32(centroids)
        lengths = self.recorded_lengths or (0, 0)
        header = _HEADER.pack(_MAGIC, version, self.dim, axes, *sizes, checksum, *lengths)
        arrays: list[NDArray] = []
        for matrix in (self.encoder, self.decoder):
            arrays += [matrix.values, matrix.scales]
        for layer in (self.scan, self.fine):
            arrays += [layer.bounds, layer.axes, layer.steps]
        body = b"".join(map(aligned, [header, *(array.tobytes() for array in arrays)]))
        return centroids, body + struct.pack("<I", zlib.crc32(body))

    @property
    def checksum(self) -> int:
        """A CRC-32 that covers both files."""
        return int.from_bytes(self.files[1][-4:], "little")

    def save(self, folder: StrPath) -> None:
        """Write codebook.u8 and codebook.bin into `folder`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in zip((CENTROIDS_FILE, TRANSFORMS_FILE), self.files, strict=True):
            with replacing(Path(folder, name)) as file:
                file.write(content)

    @classmethod
    def load(cls, folder: StrPath) -> "Codebook":
        """Load the codebook of a bundle, of an index, or of any folder that `save` wrote to."""
        names = (CENTROIDS_FILE, TRANSFORMS_FILE)
        try:
            with naming_codebook(folder):
                return cls.from_files(*(Path(folder, name).read_bytes() for name in names))
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error

    @classmethod
    def from_files(cls, centroids: bytes, transforms: bytes) -> "Codebook":
        """Parse the contents of codebook.u8 and codebook.bin. Damage raises ValueError."""
        codebook = _parse(centroids, transforms)
        codebook.__dict__["files"] = centroids, transforms  # Fills the cached property.
        return codebook


@contextmanager
def naming_codebook(folder: StrPath) -> Iterator[None]:
    """Turn the errors of `Codebook.from_files` into errors that name `folder`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
    except ValueError as error:
        raise Damaged(f"{folder}: the codebook is damaged ({error})") from error


def _parse(centroids: bytes, transforms: bytes) -> Codebook:
    checksum = crc32(memoryview(transforms)[:-4]).to_bytes(4, "little")
    intact = len(transforms) >= ALIGNMENT and transforms[-4:] == checksum
    if not intact or not transforms.startswith(_MAGIC):
        raise ValueError(f"{TRANSFORMS_FILE} is cut short or fails its checksum")
    header = _HEADER.unpack_from(transforms)
    _, version, dim, axes, *sizes, centroids_crc, shortest, longest = header
    if version not in (_PLAIN, _SIGNED):
        raise InputError(f"the codebook has format version {version}. Upgrade clipdiet.")
    if crc32(centroids) != centroids_crc:
        raise ValueError(f"{CENTROIDS_FILE} is cut short or fails its checksum")
    take = Sections(transforms, ALIGNMENT, TRANSFORMS_FILE)
    take_centroids = Sections(centroids, 0, CENTROIDS_FILE)

    def take_layer(subspaces: int, slots: int, centroid_count: int) -> Layer:
        bounds = take("<u4", subspaces + 1)
        own_axes = take("<u4", slots)
        steps = take("<f4", slots)
        rising = (np.diff(bounds.astype(np.int64)) > 0).all()
        if not rising or (bounds[0], bounds[-1]) != (0, slots) or (own_axes >= axes).any():
            raise ValueError(f"{TRANSFORMS_FILE} has an impossible layout")
        return Layer(bounds, own_axes, steps, take_centroids("u1", slots, centroid_count))

    encoder = Matrix(take("<i2", axes, dim), take("<f4", axes))
    decoder = Matrix(take("<i2", axes + 1, dim), take("<f4", axes + 1))
    scan = take_layer(sizes[0], sizes[1], 16)
    fine = replace(take_layer(sizes[2], sizes[3], 256), signed=version == _SIGNED)
    return Codebook(encoder, decoder, scan, fine, (shortest, longest) if longest else None)


class Sections:
    """Reads successive arrays, each at a multiple of 64 bytes, without copying."""

    def __init__(self, buffer: bytes | memoryview, offset: int, name: str) -> None:
        self.buffer, self.offset, self.name = buffer, offset, name

    def __call__(self, dtype: str, *shape: int) -> NDArray:
        try:
            array: NDArray = np.ndarray(shape, dtype, self.buffer, self.offset)
        except TypeError as error:
            raise ValueError(f"{self.name} is cut short") from error
        self.offset += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return array


def aligned(content: bytes) -> bytes:
    """Pad `content` with zeros to a multiple of 64 bytes."""
    return content + bytes(-len(content) % ALIGNMENT)


def pack_nibbles(chosen: Codes) -> Codes:
    """Pack 4-bit codes: subspace 2j into the low half of byte j, and 2j + 1 into the high half."""
    return chosen[:, 0::2] | (chosen[:, 1::2] << np.uint8(4))


def unpack_nibbles(packed: Codes) -> Codes:
    """Undo `pack_nibbles`: [n, bytes] to [n, 2 * bytes]."""
    return np.stack([packed & 15, packed >> 4], axis=2).reshape(len(packed), 2 * packed.shape[1])


def as_vectors(vectors: ArrayLike, dim: int | None = None, name: str = "vectors") -> Vectors:
    """Check and convert to finite, contiguous float32 [n, dim]. One vector is a batch of one."""
    array = np.asarray(vectors)
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} must be real numbers, not {array.dtype}")
    if array.ndim == 1:
        array = array[None] if array.size else array.reshape(0, dim or 0)
    if array.ndim != 2 or dim not in (None, array.shape[1]):
        raise InputError(f"{name} must have the shape [n, {dim or 'dim'}], not {list(array.shape)}")
    # One pass and no temporary: NaN and infinity both survive a sum of squares.
    array = np.ascontiguousarray(array, np.float32)
    if not np.vdot(array, array) < 1e37:
        raise InputError(f"{name} hold NaN, infinity or numbers too large for float32 to square")
    return array
