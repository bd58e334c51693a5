"""The three formats behind one interface. Each format's packages load only when it is used."""

from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from clipdiet.errors import InputError, MissingExtra
from clipdiet.export.formats.ports import output_port
from clipdiet.export.formats.readback import ReadBack
from clipdiet.quant.graph import Graph
from clipdiet.runtime.backends import Feed, Runner, open_onnx, open_tflite
from clipdiet.runtime.bundle import SUFFIXES, Format
from clipdiet.runtime.encoder import Vectors, unit

ALL_FORMATS = tuple(SUFFIXES)

_NO_CORE_ML = (
    'Core ML needs coremltools, which pip install ".[build]" brings only on macOS and x86-64 '
    "Linux, with Python 3.13 or older"
)


class FileFormat(Protocol):
    """What each of the modules `*_file.py` offers."""

    def write(self, graph: Graph, path: Path) -> None: ...
    def read(self, path: Path) -> ReadBack: ...


def file_format(name: Format) -> FileFormat:
    """Import the module that writes and reads this format."""
    try:
        return cast(FileFormat, import_module(f"clipdiet.export.formats.{name}_file"))
    except ImportError as error:
        if name == "coreml":
            raise MissingExtra(f"{_NO_CORE_ML} ({error})") from error
        raise


def default_formats() -> tuple[Format, ...]:
    """All three, or the other two where Core ML cannot be written."""
    try:
        file_format("coreml")
    except MissingExtra:
        return tuple(name for name in ALL_FORMATS if name != "coreml")
    return ALL_FORMATS


def default_notes() -> tuple[str, ...]:
    """What to tell a user who named no format, if one is left out."""
    return () if "coreml" in default_formats() else (f"Left out Core ML. {_NO_CORE_ML}.",)


def as_formats(names: Iterable[str]) -> tuple[Format, ...]:
    """Check the names of formats, given as a list or as one string with commas."""
    wanted = {
        name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)
    }
    if not wanted or not wanted <= set(ALL_FORMATS):
        unknown = ", ".join(map(repr, sorted(wanted - set(ALL_FORMATS))))
        raise InputError(f"unknown format {unknown}: choose from {', '.join(ALL_FORMATS)}")
    return tuple(name for name in ALL_FORMATS if name in wanted)


def runtime_name(name: Format) -> str:
    """What runs this format's files here."""
    if name == "coreml":
        from clipdiet.export.formats.coreml_replay import NATIVE

        return "Core ML" if NATIVE else "Core ML replay"
    return {"onnx": "onnxruntime", "tflite": "LiteRT"}[name]


def open_file(name: Format, path: Path) -> Runner:
    """Open a file as an app would or, for Core ML away from macOS, for a replay."""
    if name == "coreml":
        from clipdiet.export.formats import coreml_replay

        return coreml_replay.runner(path)
    return (open_tflite if name == "tflite" else open_onnx)(path.read_bytes())


def runner(name: Format, path: Path, graph: Graph) -> Callable[[Iterable[Feed]], Vectors]:
    """Run a file as an app would. The result maps inputs to outputs, in steps from zero."""
    run, port = open_file(name, path), output_port(graph)
    return lambda feeds: np.concatenate([port.steps(run(feed)) for feed in feeds])


def embedder(name: Format, path: Path, graph: Graph) -> Callable[[Iterable[Feed]], Vectors]:
    """Run a file as an app would. The result maps inputs to unit vectors."""
    run = runner(name, path, graph)
    return lambda feeds: unit(run(feeds))
