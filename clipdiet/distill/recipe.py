"""What a run does, as a dataclass that a TOML file overrides field by field."""

import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from clipdiet.cluster import Precision
from clipdiet.distill.presets import PresetName
from clipdiet.errors import InputError
from clipdiet.runtime.bundle import Ingredient
from clipdiet.storage import StrPath, describe, read_text

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Chance = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]


@dataclass(frozen=True, config=_STRICT)
class Stage:
    """The settings of one stage of training. With no epochs, the stage is left out."""

    epochs: Weight
    batch_size: Annotated[int, Field(ge=2)]
    learning_rate: Rate
    text_learning_rate: Rate | None = None
    depth: Share = 1.0
    """How much of the image tower trains, counted from its output. The rest runs only once."""
    keep_weights: bool = False
    """Whether layers keep their weights, so that only biases, norms, tokens and ranges train."""


@dataclass(frozen=True, config=_STRICT)
class Losses:
    """The weight of each function in `train/losses.py`, and two settings that they share."""

    match: Weight = 1.5
    text_match: Weight = 4.5
    visible_match: Weight = 8.0
    """Only a new text tower has this loss."""
    prototypes: Weight = 0.5
    """Only a new image tower has this one."""
    ranking: Weight = 1.0
    pairs: Weight = 2.0
    relation: Weight = 0.0
    hard_negatives: Weight = 1.0
    features: Weight = 0.0
    attention: Weight = 0.0
    alignment: Weight = 0.0
    codebook: Weight = 0.0
    temperature: Rate = 0.02
    label_smoothing: Chance = 0.0

    def __post_init__(self) -> None:
        if not (self.match or self.ranking):
            raise ValueError("match or ranking must be above 0, or nothing follows the teacher")

    @property
    def need_layer_features(self) -> bool:
        return bool(self.features or self.attention)


@dataclass(frozen=True, config=_STRICT)
class Augment:
    """How many other views of each photo and wordings of each text to make, and how."""

    copies: Annotated[int, Field(ge=0, le=100)] = 0
    """Views as another camera would take them. They need no teacher."""
    views: Annotated[int, Field(ge=0, le=100)] = 0
    mirror: Share = 0.5
    rand_augment: Annotated[int, Field(ge=0, le=10)] = 2
    magnitude: Annotated[int, Field(ge=0, le=30)] = 9
    mixup: Share = 0.0
    rewordings: Share = 0.0
    synonyms: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    deletion: Annotated[float, Field(ge=0, le=0.5)] = 0.1


@dataclass(frozen=True, config=_STRICT)
class Recipe:
    """All settings of a run.

    `preset`, `teacher`, `backbone` and `image_size` default to those of the starting model.
    """

    preset: PresetName | None = None
    teacher: str | None = None
    languages: tuple[str, ...] = ()
    """ISO 639-1 codes, to which `base` and `full` trim the vocabulary. With none, all stays."""
    backbone: str | None = None
    backbone_depth: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a new student's backbone that is kept."""
    classifier: str | None = None
    """A new student's second teacher. The preset's by default."""
    image_size: Annotated[int, Field(ge=32, le=1024)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    precision: Precision = "auto"
    weight_decay: Weight = 0.01
    warm_up: Share = 0.08
    patience: Annotated[int, Field(ge=1)] = 3
    dropout: Chance = 0.2
    drop_path: Chance = 0.0
    balance: Share = 0.9
    """The strength of the hubness correction."""
    domain_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of a batch that the user's own photos take, beside general ones."""
    continual: bool = True
    """Whether a warm start is held to what it knew. Otherwise it is plainly fine-tuned."""
    drift: Rate = 0.18
    """How far the scores of old photos may move, against their spread for one query."""
    vocabulary_words: Count = 40_000
    nouns: Count = 30_000
    hint_layers: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1)] = (3, 6, 9)
    """The teacher's layers that the feature and attention losses compare with."""
    losses: Losses = Losses()
    augment: Augment = Augment()
    head: Stage = Stage(epochs=8, batch_size=384, learning_rate=1.5e-3)
    image: Stage = Stage(epochs=3, batch_size=192, learning_rate=5e-4, depth=0.5)
    text: Stage = Stage(epochs=4, batch_size=256, learning_rate=0.012)
    tune: Stage = Stage(
        epochs=3, batch_size=192, learning_rate=2e-4, text_learning_rate=8e-4, depth=0
    )
    retext: Stage = Stage(epochs=0, batch_size=192, learning_rate=4e-4)
    sentences: Stage = Stage(epochs=8, batch_size=256, learning_rate=0.012)
    """The one stage in float that `base` has."""
    int8: Stage = Stage(epochs=1, batch_size=64, learning_rate=1e-4)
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
