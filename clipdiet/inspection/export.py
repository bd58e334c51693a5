"""Export a classifier as one file in each format, and verify each against the integer graph."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from clipdiet import progress
from clipdiet.errors import CheckFailed, InputError
from clipdiet.export.formats import (
    default_formats,
    default_notes,
    file_format,
)
from clipdiet.inspection.checks import Checks, ExportedFile
from clipdiet.inspection.embedded_graph import GRAPH_KEY, packed
from clipdiet.quant.graph import Graph
from clipdiet.runtime.bundle import SUFFIXES, Format
from clipdiet.runtime.card import CARD_KEY, Card, format_of, read_card, write_checksum
from clipdiet.runtime.pixels import Pixels
from clipdiet.storage import check_replaceable, refuse_strays, replacing, replacing_folder

_WRONG_CARD = "its labels and settings are not the classifier's"
_PACKAGE_FILES = (
    "Manifest.json",
    "Data/com.apple.CoreML/model.mlmodel",
    "Data/com.apple.CoreML/weights/weight.bin",
)


def targets(paths: Iterable[Path]) -> dict[Path, Format]:
    """The files to write for `paths`, with their formats. A bare name means the default formats.

    Raises if a path holds something other than a classifier, or if a format's extra is missing.
    """
    files: dict[Path, Format] = {}
    for path in paths:
        if kind := format_of(path):
            files[path] = kind
        elif path.is_dir() or path.suffix[1:].isalpha():
            raise InputError(
                f"{path}: name a file that ends in {', '.join(SUFFIXES.values())}, "
                "or one with no suffix for all three"
            )
        else:
            files |= {path.with_name(path.name + SUFFIXES[k]): k for k in default_formats()}
    for path in filter(Path.exists, files):
        try:
            read_card(path)
        except InputError as error:
            raise InputError(f"{path}: is not a classifier, and will not be replaced") from error
        if path.is_dir():
            check_replaceable(path)
            refuse_strays(path, _PACKAGE_FILES)
    for kind in files.values():
        file_format(kind)
    return files


def target_notes(paths: Iterable[Path]) -> tuple[str, ...]:
    """Notes on the formats that `targets` leaves out."""
    return () if all(map(format_of, paths)) else default_notes()


def export_classifier(
    graph: Graph, card: Card, files: dict[Path, Format], examples: Sequence[Pixels]
) -> tuple[ExportedFile, ...]:
    """Write `graph` and `card` to `files`.

    Nothing is put in place until every file has been read back, and run on `examples` and on some
    generated pictures.
    """
    checks = Checks.of(graph, card, examples)
    golden = {name: tuple(x.astype(int).ravel().tolist()) for name, x in checks.expected[0].items()}
    text = replace(card, golden=golden, checksum=Card.checksum).to_json()
    graph = replace(graph, metadata={CARD_KEY: text, GRAPH_KEY: packed(graph)})
    with TemporaryDirectory() as scratch, progress.task("Exporting", len(files)) as advance:
        verified = {}
        for kind in dict.fromkeys(files.values()):
            path = Path(scratch, "classifier" + SUFFIXES[kind])
            file_format(kind).write(graph, path)
            faults = [] if read_card(path).to_json() == text else [_WRONG_CARD]
            write_checksum(path)
            verified[kind], found = checks.run(kind, path)
            if faults := faults + found:
                raise CheckFailed(f"verification of the {kind} classifier failed: {faults[0]}")
            advance(1)
        for path, kind in files.items():
            _copy_into_place(Path(verified[kind].file), path)
    return tuple(replace(verified[kind], file=str(path)) for path, kind in files.items())


def _copy_into_place(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        with replacing_folder(path) as folder:
            shutil.copytree(source, folder, dirs_exist_ok=True)
    else:
        with replacing(path) as file:
            file.write(source.read_bytes())
