"""Arguments that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

from clipdiet.runtime.backends import Backend as BackendName

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Data = Annotated[
    list[Path], Argument(help="Folders of photos, with or without captions, or shards.")
]
General = Annotated[
    list[Path] | None, Option(help="Old or general photos to replay. May be given many times.")
]
ModelName = Annotated[str, Option(help="A bundle, starter, small, teacher or teacher:NAME.")]
Backend = Annotated[BackendName | None, Option(help="The runtime. ONNX if the bundle has it.")]
Folders = Annotated[list[Path], Argument(help="Folders of photos.")]
Formats = Annotated[
    str | None, Option("--format", help="Of onnx,tflite,coreml. Default: the device's, or all.")
]
Device = Annotated[str | None, Option(help="A name from `clipdiet devices`, or a profile's file.")]
Limit = Annotated[
    float | None, Option(help="The highest defect score that passes. It is 1 as learnt.")
]
Floor = Annotated[float, Option(help="The least mean cosine with the float student.")]
BundleOut = Annotated[Path, Option("--output", "-o", help="The bundle's folder.")]

Start = Annotated[
    str, Option("--from", help="Start from a bundle, a run, starter, small or none (the backbone).")
]
Texts = Annotated[Path | None, Option(help="A file of queries like your users', one a line.")]
ManyTexts = Annotated[
    list[Path] | None,
    Option(help="Queries, one a line, or a table of translations. May be given many times."),
]
RecipeFile = Annotated[Path | None, Option("--recipe", help="A TOML file of training settings.")]
Preset = Annotated[
    Literal["tiny", "small", "base", "full"] | None,
    Option(help="The model's size. tiny by default."),
]
Teacher = Annotated[
    str | None,
    Option(help="ARCHITECTURE/TAG of open_clip, a Hugging Face repository, or a folder."),
]
Languages = Annotated[
    str | None, Option(help="For base and full: keep only these, such as en,de,zh.")
]
Backbone = Annotated[str | None, Option(help="A timm model, with --from none.")]
Seed = Annotated[int | None, Option(help="The seed of all that is random in training.")]


class TrainingData(NamedTuple):
    """The options of `build` and `distill` that say what else a run learns from."""

    general: General = None
    start: Start = "starter"
    texts: ManyTexts = None


class TrainingSettings(NamedTuple):
    """The options of `build` and `distill` that make the recipe. The others override the file."""

    preset: Preset = None
    recipe: RecipeFile = None
    teacher: Teacher = None
    languages: Languages = None
    backbone: Backbone = None
    seed: Seed = None


def training_arguments(sources: TrainingData, settings: TrainingSettings) -> dict[str, Any]:
    """The keyword arguments that `pipeline.build` and `pipeline.distill` share."""
    from clipdiet.distill.recipe import load_recipe

    overrides = settings._asdict()
    if settings.languages is not None:
        overrides["languages"] = settings.languages.lower().replace(",", " ").split()
    recipe = load_recipe(overrides.pop("recipe"), **overrides)
    return sources._asdict() | {"general": sources.general or (), "recipe": recipe}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a `TrainingData` or `TrainingSettings` parameter as an option."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation in (TrainingData, TrainingSettings):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]

    @wraps(command)
    def flat(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(*(given.pop(field) for field in group._fields))
        command(**given)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
