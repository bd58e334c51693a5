"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from clipdiet.runtime.backends import Backend as BackendName

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Data = Annotated[
    list[Path], Argument(help="Folders of photos, with or without captions, or shards.")
]
General = Annotated[
    list[Path] | None, Option(help="Old or general photos to replay. May be given many times.")
]
ModelName = Annotated[str, Option(help="A bundle, starter, teacher or teacher:NAME.")]
Backend = Annotated[BackendName | None, Option(help="The runtime. ONNX if the bundle has it.")]
Folders = Annotated[list[Path], Argument(help="Folders of photos.")]
Formats = Annotated[
    str | None, Option("--format", help="Of onnx,tflite,coreml. Default: the device's, or all.")
]
Device = Annotated[str | None, Option(help="A name from `clipdiet devices`, or a profile's file.")]
Floor = Annotated[float, Option(help="The least mean cosine with the float student.")]
BundleOut = Annotated[Path, Option("--output", "-o", help="The bundle's folder.")]

Start = Annotated[
    str, Option("--from", help="Start from a bundle, a run, starter, or none (the backbone).")
]
Texts = Annotated[Path | None, Option(help="A file of queries like your users', one a line.")]
RecipeFile = Annotated[Path | None, Option("--recipe", help="A TOML file of training settings.")]
Preset = Annotated[
    Literal["tiny", "small", "full"] | None, Option(help="The student's size. tiny by default.")
]
Teacher = Annotated[str | None, Option(help="An open_clip model, as ARCHITECTURE/TAG.")]
Backbone = Annotated[str | None, Option(help="A timm model, with --from none.")]
Seed = Annotated[int | None, Option(help="The seed of all that is random in training.")]
