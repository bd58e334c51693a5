"""A bundle's `manifest.json`, and access to its files that checks them against it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from clipdiet.errors import Damaged, InputError
from clipdiet.runtime.pixels import Filter
from clipdiet.runtime.score_scale import ScoreScale
from clipdiet.runtime.tokens import CLIP_TEXT, TextSpec, Vocabulary
from clipdiet.storage import StrPath, read_record

Format = Literal["onnx", "tflite", "coreml"]
Size = Annotated[int, Field(gt=0, le=2**20)]

FORMAT_VERSION = 3
# A reader of this version takes every model to have CLIP's tokenizer, text spec and filter.
CLIP_INPUTS_VERSION = 2
MANIFEST_FILE = "manifest.json"
TOKENIZER_FILE = "tokenizer.json"
TOKEN_TABLE_FILE = "tokens.i8"
TOKEN_ROWS_FILE = "token_rows.u16"
RIVALS_FILE = "rivals.f16"
WORDS_FILE = "words.txt"
TOKEN_FILES = (TOKENIZER_FILE, TOKEN_TABLE_FILE, TOKEN_ROWS_FILE, WORDS_FILE)
SUFFIXES: dict[Format, str] = {"onnx": ".onnx", "tflite": ".tflite", "coreml": ".mlpackage"}
# Where a runtime rounds a few results differently, all its rounding noise from there on is its own,
# and it is as far from the simulation as each is from the float student.
LOWEST_INEXACT_COSINE = 0.98
FEWEST_MEASURED = 40
STARTER, SMALL = (Path(__file__).parents[1] / name for name in ("starter", "small"))
IN_PACKAGE = {"tiny": STARTER, "small": SMALL}
"""The models that ship in the package, by their preset."""


@dataclass(frozen=True)
class Port:
    """An input or output of the ONNX and TFLite files. Real is (q - zero_point) * scale."""

    name: str
    dtype: Literal["uint8", "int8"]
    shape: tuple[Size, ...]
    scale: float
    zero_point: int

    def steps(self, output: NDArray) -> NDArray[np.float32]:
        """An output in steps from the zero point. Core ML's are real numbers, the others uint8."""
        values = output.astype(np.float32)
        return values - self.zero_point if output.dtype == np.uint8 else values / self.scale


@dataclass(frozen=True)
class Tower:
    """What the manifest says of the image tower or the text tower."""

    fingerprint: str
    inputs: Annotated[tuple[Port, ...], Field(min_length=1)]
    output: Port
    float_operators: tuple[str, ...] = ()
    multiplications: int = 0
    exact: bool = True
    """Whether onnxruntime and LiteRT give the simulation's very integers on a CPU."""


def lowest_cosine(kind: Format, exact: bool) -> float:
    """The least cosine between a file's embedding and the simulation's that passes verification."""
    if not exact:
        return LOWEST_INEXACT_COSINE
    # Core ML computes in float16 between its 8-bit values.
    return 0.99 if kind == "coreml" else 0.999


@dataclass(frozen=True)
class Finding:
    """One thing that was found out about a tower on a device."""

    device: str
    tower: str
    subject: str
    how: str
    """measured, emulated, estimated, compiled, or checked against a list."""
    passed: bool
    summary: str
    value: float | None = None


@dataclass(frozen=True)
class Ingredient:
    """Something that the weights were made from, and the terms that came with it."""

    role: str
    name: str
    terms: str


@dataclass(frozen=True)
class Origin:
    """Where a bundle's weights came from."""

    space: str
    """The teacher, which names the embedding space."""
    preset: str
    backbone: str
    ingredients: tuple[Ingredient, ...]

    @property
    def has_teachers_image_tower(self) -> bool:
        return self.preset in ("base", "full")

    @property
    def is_trained_on(self) -> bool:
        """Whether a warm start has changed it since it was first made."""
        return any(ingredient.role == "warm start" for ingredient in self.ingredients)


@dataclass(frozen=True)
class CodebookLayout:
    code_bytes: int
    scan_subspaces: int
    fine_subspaces: int


@dataclass(frozen=True)
class Recall:
    """Percentages of queries with a right answer among the first 1, 5 and 10."""

    r1: float
    r5: float
    r10: float


@dataclass(frozen=True)
class Figures:
    """How one model did on held-out photos. The recalls need captions."""

    model: str
    photos: int
    queries: int
    k: int
    """10, unless there are fewer than 40 photos."""
    overlap: float
    """The share of the teacher's first `k` photos for a query that are among this model's."""
    text_to_image: Recall | None = None
    image_to_text: Recall | None = None
    name_overlap: float | None = None
    """As `overlap`, for the bare names of things that the photos show."""

    @property
    def is_telling(self) -> bool:
        """Whether there were enough photos for the figures to be more than chance."""
        return self.photos >= FEWEST_MEASURED


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `manifest.json`. docs/bundle.md describes each field."""

    format: str = "clipdiet-bundle"
    format_version: int = FORMAT_VERSION
    origin: Origin
    dim: Size
    image_size: Annotated[int, Field(gt=0, le=4096)]
    image_filter: Filter = "bicubic"
    preprocessing: str
    parameters: int
    formats: tuple[Format, ...]
    image: Tower
    text: Tower
    text_spec: TextSpec = CLIP_TEXT
    score_scale: ScoreScale | None = None
    codebook: CodebookLayout | None = None
    figures: tuple[Figures, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    files: dict[str, str]
    """The SHA-256 of every other file."""

    def __post_init__(self) -> None:
        pixels = (1, self.image_size, self.image_size, 3)
        embedding = (1, self.dim)
        stated = self.image.inputs[0].shape, self.image.output.shape, self.text.output.shape
        if stated != (pixels, embedding, embedding):
            raise ValueError("dim and image_size do not agree with the towers' shapes")
        if any(port.shape[:2] != (1, self.text_spec.length) for port in self.text.inputs):
            raise ValueError("text_spec does not agree with the text tower's shapes")
        if self.text_spec.pad_id < 0:
            raise ValueError("text_spec has a negative pad_id")


def locate(source: StrPath) -> Path:
    """The folder that `source` names: its own, or that of a model in the package.

    A bundle or a run of the user's that is called `small` comes before the package's.
    """
    if source == "starter":
        return STARTER
    own = Path(source)
    is_taken = any((own / name).exists() for name in (MANIFEST_FILE, "run.json"))
    return SMALL if source == "small" and not is_taken else own


@dataclass(frozen=True)
class Bundle:
    """A folder that holds an exported model."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, source: StrPath) -> "Bundle":
        """Read the manifest of `source`, which is a bundle's folder, `starter` or `small`."""
        folder = locate(source)
        manifest = read_record(folder / MANIFEST_FILE, Manifest, "bundle", FORMAT_VERSION, oldest=2)
        for name in manifest.files:
            strictest = PureWindowsPath(name)  # It splits at both kinds of slash.
            if strictest.anchor or ".." in strictest.parts or "\0" in name:
                raise InputError(f"{folder / MANIFEST_FILE}: {name!r} lies outside the bundle")
        return cls(folder, manifest)

    @classmethod
    def in_package(cls, wanted: Callable[[Manifest], bool]) -> "Bundle | None":
        """The first model of the package whose manifest is `wanted`."""
        return next((x for x in map(cls.open, IN_PACKAGE.values()) if wanted(x.manifest)), None)

    def is_written_on_demand(self, kind: str) -> bool:
        """Whether the towers of this format are stored only as graphs, as in the package."""
        files = self.manifest.files
        is_offered = kind in ("onnx", "tflite") and kind in self.manifest.formats
        return is_offered and f"image.{kind}" not in files and "image.graph" in files

    def read(self, name: str) -> bytes:
        """Read one file, and raise Damaged unless it has the manifest's checksum."""
        tower, _, kind = name.partition(".")
        if tower in ("image", "text") and self.is_written_on_demand(kind):
            from clipdiet.export.packaged import tower_file

            return tower_file(self.read(f"{tower}.graph"), tower, kind)
        path = self.folder / name
        if name not in self.manifest.files or not path.is_file():
            raise Damaged(f"{self.folder}: the bundle is damaged ({name} is missing)")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name]:
            raise Damaged(f"{self.folder}: the bundle is damaged ({name} fails its checksum)")
        return content

    def read_vocabulary(self) -> Vocabulary:
        """Read the tokenizer, with the way that the text tower takes its ids."""
        words = self.read(WORDS_FILE).decode() if WORDS_FILE in self.manifest.files else ""
        return Vocabulary(self.read(TOKENIZER_FILE).decode(), self.manifest.text_spec, words)

    def read_rivals(self) -> NDArray[np.float32] | None:
        """Read the embeddings of the queries that a search weighs its own against, if any."""
        if RIVALS_FILE not in self.manifest.files:
            return None
        stored = np.frombuffer(self.read(RIVALS_FILE), "<f2")
        return stored.reshape(-1, self.manifest.dim).astype(np.float32)

    def check(self) -> None:
        """Raise Damaged if any file is missing or has changed."""
        for name in self.manifest.files:
            self.read(name)
