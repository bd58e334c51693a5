"""The model's part of a kit: only those files of a bundle or a classifier that an app reads."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clipdiet.data.prompts import rival_prompts
from clipdiet.devices.profile import Profile
from clipdiet.errors import InputError
from clipdiet.export.bundle import Contents, load_as_onnx, record, write_bundle
from clipdiet.export.device_fit import examine, require_fit
from clipdiet.export.targets import fit_device
from clipdiet.export.tokenizer_table import TOKENIZER_TABLE_FILE, obstacle
from clipdiet.export.verify import verify
from clipdiet.inspection.checks import golden_pixels
from clipdiet.inspection.embedded_graph import read_graph
from clipdiet.inspection.export import export_classifier
from clipdiet.runtime.bundle import (
    MANIFEST_FILE,
    RIVALS_FILE,
    SUFFIXES,
    TOKEN_ROWS_FILE,
    TOKEN_TABLE_FILE,
    WORDS_FILE,
    Bundle,
    Finding,
    Format,
    Ingredient,
)
from clipdiet.runtime.card import check_whole, format_of, read_card
from clipdiet.runtime.pixels import load_pixels
from clipdiet.runtime.pq.codebook import CENTROIDS_FILE, TRANSFORMS_FILE
from clipdiet.storage import digest, write_record

CLASSIFIER = "classifier"

_GOLDEN_PIXELS, _HALVED = "golden/pixels.u8", "golden/halved.u8"
_READ_BY_C = {
    *(TOKENIZER_TABLE_FILE, TOKEN_TABLE_FILE, TOKEN_ROWS_FILE, WORDS_FILE, RIVALS_FILE),
    *(CENTROIDS_FILE, TRANSFORMS_FILE, _GOLDEN_PIXELS, "golden/expected.json"),
}


@dataclass(frozen=True)
class KitModel:
    """What was put into a kit's folder for the model."""

    kind: Format
    ingredients: tuple[Ingredient, ...]
    findings: tuple[Finding, ...]
    classifier: Path | None = None
    """Its file there. None for a bundle."""
    compiled: Path | None = None
    """The classifier's file as the device's compiler made it."""


def write_towers(
    source: Bundle, kind: Format, profile: Profile | None, folder: Path, scratch: Path
) -> KitModel:
    """Write a bundle into `scratch` and verify it, and move what C reads of it to `folder`."""
    contents = Contents.read(source)
    if reason := obstacle(contents.vocabulary):
        raise InputError(f"{source.folder}: a kit's C library cannot follow {reason}")
    if contents.rivals is None:  # Python embeds them at each search.
        rivals = load_as_onnx(contents, scratch).encode_texts(rival_prompts())
        contents = replace(contents, rivals=rivals)
    whole = write_bundle(scratch / "whole", contents, [kind])
    verify(whole.folder).require()
    findings = fit_device(whole.folder, contents, profile, (), ()) if profile else ()
    others = tuple(set(SUFFIXES) - {kind})
    figures = [row for row in source.manifest.figures if not row.model.startswith(others)]
    manifest = record(whole, figures, findings)

    tops = {"image" + SUFFIXES[kind], "text" + SUFFIXES[kind], profile.name if profile else ""}
    files = {
        name: checksum
        for name, checksum in manifest.files.items()
        if name in _READ_BY_C or name.partition("/")[0] in tops
    }
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(whole.folder / name, folder / name)
    size = manifest.image_size
    pixels = np.fromfile(folder / _GOLDEN_PIXELS, np.uint8).reshape(size, size, 3)
    load_pixels(pixels, (size + 1) // 2, manifest.image_filter).tofile(folder / _HALVED)
    files[_HALVED] = digest(folder / _HALVED).hex()
    write_record(folder / MANIFEST_FILE, replace(manifest, files=files))
    return KitModel(kind, manifest.origin.ingredients, findings)


def write_classifier(source: Path, kind: Format, profile: Profile | None, folder: Path) -> KitModel:
    """Put a classifier into `folder` in the format `kind`, with its golden picture beside it."""
    card = read_card(source)
    check_whole(source, card)
    file = folder / (CLASSIFIER + SUFFIXES[kind])
    folder.mkdir(parents=True, exist_ok=True)
    if format_of(source) != kind:
        export_classifier(read_graph(source, card), card, {file: kind}, ())
    elif source.is_dir():
        shutil.copytree(source, file)
    else:
        shutil.copyfile(source, file)
    pixels = golden_pixels(card)
    pixels.tofile(f"{file}.golden")
    if profile is None:
        return KitModel(kind, card.ingredients, (), file)

    graphs = {CLASSIFIER: read_graph(source, card)}
    found = examine(
        folder, graphs, {CLASSIFIER: [{"pixels": pixels}]}, profile, folder / profile.name
    )
    cure = "`clipdiet classify --examples --device` makes one that does"
    findings = require_fit(found, "the classifier", cure)
    compiled = next((folder / profile.name).glob(f"{CLASSIFIER}.*"), None)
    if compiled:  # C finds it by the checksum, so it never takes another classifier's.
        compiled = compiled.rename(compiled.with_stem(read_card(file).checksum))
    return KitModel(kind, card.ingredients, findings, file, compiled)
