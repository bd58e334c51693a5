"""A device as one TOML file: its format, its operators, its budgets and its compiler."""

import os
import tomllib
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import (
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.dataclasses import dataclass

from clipdiet.errors import InputError
from clipdiet.quant.ops import NumberType, Operator, operators_in
from clipdiet.runtime.bundle import Format
from clipdiet.storage import StrPath, describe, read_text

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
_SHIPPED = Path(__file__).with_name("profiles")
_BY_FORMAT = {"onnx": "x86", "tflite": "android-cpu", "coreml": "apple-neural-engine"}
Positive = Annotated[float, Field(gt=0)]
Word = Annotated[str, Field(pattern=r"^\w[\w-]*$")]


@dataclass(frozen=True, config=_STRICT)
class Operators:
    """The graph's operators that the device runs in each type.

    In a file, "all" in a list stands for every operator that a graph may have in that type.
    """

    int8: tuple[Operator, ...]
    int16: tuple[Operator, ...] = ()
    float: tuple[Operator, ...] = ()

    @field_validator("int8", "int16", "float", mode="before")
    @classmethod
    def _spell_out(cls, names: Any, info: ValidationInfo) -> Any:
        if not isinstance(names, list) or "all" not in names:
            return names
        every = operators_in(cast(NumberType, info.field_name))
        return [*every, *(name for name in names if name not in ("all", *every))]


@dataclass(frozen=True, config=_STRICT)
class Budget:
    """The limits that each tower is held to."""

    megabytes: Positive | None = None
    milliseconds: Positive | None = None
    sram_kilobytes: Positive | None = None


@dataclass(frozen=True, config=_STRICT)
class Vela:
    """The Ethos-U that vela compiles for, by the names in its Arm/vela.ini."""

    accelerator: Word
    system: Word
    memory: Word


@dataclass(frozen=True, config=_STRICT)
class Qnn:
    """The Hexagon that the QNN execution provider compiles for."""

    htp_arch: int
    soc_model: int


@dataclass(frozen=True, config=_STRICT)
class Rknn:
    """The Rockchip NPU that rknn-toolkit2 compiles for, by its `target_platform`."""

    platform: Word


@dataclass(frozen=True, config=_STRICT, kw_only=True)
class Profile:
    """What a device runs, and what it allows."""

    name: Word
    """The name of its file."""
    description: str
    format: Format
    source: str
    """Where the operators' list comes from."""
    operators: Operators
    budget: Budget = field(default_factory=Budget)
    gigamacs: Positive | None = None
    """Multiplications a second, in billions, as `clipdiet bench` measured them there."""
    vela: Vela | None = None
    qnn: Qnn | None = None
    rknn: Rknn | None = None

    def __post_init__(self) -> None:
        for compiler, needed in ((self.vela, "tflite"), (self.qnn, "onnx"), (self.rknn, "onnx")):
            if compiler and self.format != needed:
                raise ValueError(f"this compiler needs the format {needed}")

    @property
    def has_compiler(self) -> bool:
        return bool(self.vela or self.qnn or self.rknn)

    @property
    def float_fallback(self) -> tuple[str, ...]:
        """The operators that run in float where the device has no integer kernel for them.

        Only an ONNX file allows that, since it spells each operator in float.
        """
        return self.operators.float if self.format == "onnx" else ()

    @property
    def takes_16_bits(self) -> tuple[str, ...]:
        """The operators whose values calibration may give 16 bits."""
        # Nearly every such value is a convolution's, so a fallback without one is of no use.
        fallback = self.float_fallback if "conv" in self.float_fallback else ()
        return (*self.operators.int16, *fallback)


def profile_files() -> dict[str, Path]:
    """The shipped profiles, and over them those in the folder `$CLIPDIET_DEVICES`."""
    folders = _SHIPPED, Path(os.environ.get("CLIPDIET_DEVICES") or _SHIPPED)
    return {path.stem.lower(): path for f in folders for path in sorted(f.glob("*.toml"))}


def load_profile(device: StrPath | Profile) -> Profile:
    """Read and check a profile, given by its name or its file."""
    if isinstance(device, Profile):
        return device
    known = profile_files()
    path = known.get(str(device).lower(), Path(device))
    if not path.is_file():
        raise InputError(
            f"there is no device {str(device)!r}. Choose from {', '.join(known)}, or name a "
            "profile's TOML file. `clipdiet bench --save-profile` writes one."
        )
    try:
        fields = tomllib.loads(read_text(path))
        return TypeAdapter(Profile).validate_python({"name": path.stem.lower(), **fields})
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML ({error})") from error
    except ValidationError as error:
        raise InputError(
            f"{path}: {describe(error)}. {_SHIPPED / 'ethos-u55.toml'} shows a whole profile."
        ) from error


def measured_fields(kind: Format) -> dict[str, Any]:
    """The fields that a measured device's profile takes from the shipped one for its format."""
    base = load_profile(_BY_FORMAT[kind])
    operators = {f"operators.{name}": list(listed) for name, listed in vars(base.operators).items()}
    return {"format": kind, "source": base.source, **operators}
