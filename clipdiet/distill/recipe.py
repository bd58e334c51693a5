"""What a run does, as a dataclass that a TOML file overrides field by field."""

import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from clipdiet.data.captions import read_text
from clipdiet.errors import InputError
from clipdiet.runtime.manifest import Ingredient
from clipdiet.storage import StrPath, describe

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
Weight = Annotated[float, Field(ge=0)]


@dataclass(frozen=True, config=_STRICT)
class Stage:
    epochs: Annotated[int, Field(ge=0)]
    batch_size: Annotated[int, Field(ge=2)]
    learning_rate: Annotated[float, Field(gt=0)]


@dataclass(frozen=True, config=_STRICT)
class Losses:
    match: Weight = 3.0
    ranking: Weight = 1.0
    pairs: Weight = 1.0
    temperature: Annotated[float, Field(gt=0)] = 0.02


@dataclass(frozen=True, config=_STRICT)
class Recipe:
    """`teacher`, `backbone` and `image_size` default to those of the starting model."""

    teacher: str | None = None
    backbone: str | None = None
    image_size: Annotated[int, Field(ge=32, le=1024)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    weight_decay: Weight = 0.01
    warm_up: Annotated[float, Field(ge=0, le=1)] = 0.08
    patience: Annotated[int, Field(ge=1)] = 3
    vocabulary_words: Annotated[int, Field(ge=0)] = 40_000
    losses: Losses = Losses()
    text: Stage = Stage(epochs=5, batch_size=192, learning_rate=2e-2)
    head: Stage = Stage(epochs=14, batch_size=384, learning_rate=9e-4)
    tune: Stage = Stage(epochs=3, batch_size=64, learning_rate=1e-3)
    int8: Stage = Stage(epochs=2, batch_size=64, learning_rate=3e-4)
    credits: tuple[Ingredient, ...] = ()


def load_recipe(path: StrPath | None = None, **overrides: Any) -> Recipe:
    """The default recipe, changed by the file at `path` and then by `overrides` other than None."""
    fields = asdict(Recipe())
    try:
        changes = tomllib.loads(read_text(Path(path))) if path else {}
        changes |= {name: value for name, value in overrides.items() if value is not None}
        for name, value in changes.items():
            both_tables = isinstance(value, dict) and isinstance(fields.get(name), dict)
            fields[name] = fields[name] | value if both_tables else value
        return TypeAdapter(Recipe).validate_python(fields)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML ({error})") from error
    except ValidationError as error:
        raise InputError(f"{path or 'recipe'}: {describe(error)}") from error
