"""A classifier's card: the JSON in its file that gives its labels, settings and checksum."""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError

from clipdiet.errors import Damaged, InputError
from clipdiet.runtime.bundle import SUFFIXES, Format, Ingredient, Port
from clipdiet.runtime.pictures.depth import Levels
from clipdiet.runtime.pixels import Filter
from clipdiet.runtime.tiles import Layout
from clipdiet.storage import check_version, describe

FORMAT_VERSION = 3
STEPS_TO_LIMIT = 64
"""How many 8-bit steps a score takes from a perfect match to the limit that it was fitted with."""
HIGHEST_LIMIT = 254 / STEPS_TO_LIMIT
INEXACT_STEPS = 8
"""How far an output may be from the simulation's on average. Runtimes round differently."""
CARD_KEY = "clipdiet"
_NO_CHECKSUM = "00000000"
_CARD_START = b'{"format": "clipdiet-classifier"'


@dataclass(frozen=True)
class LeaveOneOut:
    """The result of leave-one-out validation on the examples, from which the limit was set."""

    examples: tuple[int, ...]
    """How many each class has, without near-copies."""
    confusion: tuple[tuple[int, ...], ...]
    """A row for each true class, and a column for each class and then for none."""
    false_alarm_rate: float
    """The share of frames like the examples that should be "none of these"."""
    tiles: int
    """How many tiles the median example has."""
    strict: bool
    """Whether a frame with too many tiles for the rate is refused. If not, it gets an estimate."""

    def needed(self, tiles: int = 1) -> int:
        """How many examples it takes to show the false-alarm rate on frames of `tiles`."""
        return examples_for_rate(self.false_alarm_rate, max(1, tiles / self.tiles))


@dataclass(frozen=True)
class Inspection:
    """An inspector's limit and further outputs, and the evidence for the limit.

    The lists hold the `defect` scores of pictures that it had not learnt from.
    """

    limit: Annotated[float, Field(gt=0, le=HIGHEST_LIMIT)]
    """A frame passes if its `defect` is at most this."""
    defect: Port
    heatmap: Port
    examples: tuple[tuple[int, int, float], ...]
    """For each example: its class, what it is called if it does not pass, and its score."""
    synthetic: tuple[float, ...]
    """The scores of good parts with made-up defects."""


@dataclass(frozen=True, kw_only=True)
class Card:
    """What an app has to know of a classifier. Its file carries it, as JSON."""

    format: str = "clipdiet-classifier"
    format_version: int = FORMAT_VERSION
    checksum: str = _NO_CHECKSUM
    """The CRC-32 of the file, in hexadecimal, taken while this field holds zeros."""
    labels: Annotated[tuple[str, ...], Field(min_length=1)]
    good: str | None = None
    image_size: Annotated[int, Field(gt=0, le=4096)]
    image_filter: Filter = "bicubic"
    output: Port
    layout: Layout
    levels: Levels | None = None
    """Black and white in frames of more than 8 bits. None if no example had more."""
    allowances: Annotated[tuple[int, ...], Field(min_length=1)] = (0,)
    """For frames of 1, 2, 3... tiles: by how many steps the limit is wider."""
    trial: LeaveOneOut | None = None
    """None for a classifier from label names."""
    inspection: Inspection | None = None
    """None unless it was learnt from examples with a good class."""
    baseline: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """What `drift` compares frames with: each trait's values for some of the examples."""
    golden: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Each output for the golden picture, in steps from its zero point."""
    image_tower: str
    ingredients: tuple[Ingredient, ...] = ()

    @property
    def ports(self) -> tuple[Port, ...]:
        """The file's outputs."""
        more = (self.inspection.defect, self.inspection.heatmap) if self.inspection else ()
        return self.output, *more

    @property
    def tested(self) -> int:
        """How many left-out examples the limit rests on. A class's only example is never one."""
        rows = self.trial.confusion if self.trial else ()
        return sum(rows[self.labels.index(self.good or "")] if self.inspection else map(sum, rows))

    def in_steps(self, outputs: Mapping[str, NDArray]) -> dict[str, NDArray[np.floating]]:
        """The file's outputs in whole steps from their zero points, whichever runtime gave them."""
        return {p.name: np.rint(p.steps(outputs[p.name]), dtype=np.float64) for p in self.ports}

    def allowance(self, tiles: int) -> int:
        return self.allowances[min(max(1, tiles), len(self.allowances)) - 1]

    def __post_init__(self) -> None:
        if self.good is not None and self.good not in self.labels:
            raise InputError(f"the good class {self.good!r} is not among {', '.join(self.labels)}")
        if self.inspection:
            count = len(self.labels)
            if not (self.good and self.trial):
                raise InputError("an inspector needs a good class and a trial")
            if not all(0 <= a < count and 0 <= b <= count for a, b, _ in self.inspection.examples):
                raise InputError("an example is of no class")
        if self.levels and not -math.inf < self.levels.black < self.levels.white < math.inf:
            raise InputError("the white level must be above the black level")

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def examples_for_rate(rate: float, chances: float = 1) -> int:
    """How many examples show a false-alarm `rate`, where a frame has so many `chances` of one.

    n examples support a rate of 1 / (n + 1) for each chance.
    """
    return math.ceil(chances / rate - 1 - 1e-6)


def format_of(path: Path) -> Format | None:
    """The format that the suffix of `path` names, if any."""
    return next((kind for kind, suffix in SUFFIXES.items() if path.suffix.lower() == suffix), None)


def read_card(path: Path) -> Card:
    """Read the card of an exported classifier.

    The JSON is found by its first bytes, since a board has no parser for the formats' metadata.
    """
    if not path.exists():
        raise InputError(f"{path}: no such classifier")
    content = metadata_bytes(path)
    start = content.find(_CARD_START)
    if start < 0:
        raise InputError(f"{path}: not a classifier that `clipdiet classify --export` wrote")
    try:
        fields = json.JSONDecoder().raw_decode(content[start:].decode("latin-1"))[0]
        check_version(fields, path, "classifier", FORMAT_VERSION)
        return TypeAdapter(Card).validate_python(fields)
    except ValidationError as error:
        raise Damaged(f"{path}: damaged ({describe(error)})") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise Damaged(f"{path}: damaged (its card is not JSON)") from error


def metadata_bytes(path: Path) -> bytes:
    """The content of the file in which a classifier at `path` would have its metadata."""
    card_file = _card_file(path)
    return card_file.read_bytes() if format_of(path) and card_file.is_file() else b""


def write_checksum(path: Path) -> None:
    """Write a new classifier's checksum into its card."""
    card_file = _card_file(path)
    checksum = _checksum(path, _NO_CHECKSUM)
    card_file.write_bytes(_with_checksum(card_file.read_bytes(), _NO_CHECKSUM, checksum))


def check_whole(path: Path, card: Card) -> None:
    """Raise unless the file is as it was exported. Version 1 has no checksum."""
    if card.format_version > 1 and _checksum(path, card.checksum) != card.checksum:
        raise Damaged(f"{path}: damaged, or changed since it was exported (wrong checksum)")


def _card_file(path: Path) -> Path:
    return path / "Data/com.apple.CoreML/model.mlmodel" if format_of(path) == "coreml" else path


def _checksum(path: Path, stated: str) -> str:
    card_file = _card_file(path)
    checksum = zlib.crc32(_with_checksum(card_file.read_bytes(), stated, _NO_CHECKSUM))
    weights = card_file.with_name("weights") / "weight.bin"
    if format_of(path) == "coreml" and weights.exists():
        checksum = zlib.crc32(weights.read_bytes(), checksum)
    return f"{checksum:08x}"


def _with_checksum(content: bytes, old: str, new: str) -> bytes:
    return content.replace(f'"checksum": "{old}"'.encode(), f'"checksum": "{new}"'.encode(), 1)
