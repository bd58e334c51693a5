"""Write a bundle's files, and the manifest that makes them a bundle."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from clipdiet import progress
from clipdiet.errors import InputError
from clipdiet.export.formats import file_format
from clipdiet.export.formats.ports import input_ports, output_port
from clipdiet.export.golden import write_golden
from clipdiet.export.search_onnx import LOOKUP_FILE, write_lookup
from clipdiet.export.tokenizer_kinds import is_clips_own, to_definition
from clipdiet.export.tokenizer_table import TOKENIZER_TABLE_FILE, obstacle, tokenizer_table
from clipdiet.quant.towers import Towers
from clipdiet.runtime.bundle import (
    CLIP_INPUTS_VERSION,
    FORMAT_VERSION,
    MANIFEST_FILE,
    RIVALS_FILE,
    SUFFIXES,
    TOKENIZER_FILE,
    WORDS_FILE,
    Bundle,
    CodebookLayout,
    Figures,
    Finding,
    Format,
    Manifest,
    Origin,
    Tower,
)
from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import PREPROCESSING, Filter
from clipdiet.runtime.pq.codebook import Codebook
from clipdiet.runtime.score_scale import ScoreScale
from clipdiet.runtime.tokens import Vocabulary
from clipdiet.storage import check_replaceable, digest, is_vacant, refuse_strays, write_record


@dataclass(frozen=True, eq=False)
class Contents:
    """All that a bundle is written from. Only `load_as_onnx` leaves out the codebook."""

    towers: Towers
    vocabulary: Vocabulary
    origin: Origin
    codebook: Codebook | None = None
    notes: tuple[str, ...] = ()
    image_filter: Filter = "bicubic"
    score_scale: ScoreScale | None = None
    rivals: Vectors | None = None
    """The text tower's embeddings of the queries that a search weighs its own against."""

    @classmethod
    def read(cls, bundle: Bundle) -> "Contents":
        """Read back what `bundle` was written from."""
        bundle.check()
        if "image.graph" not in bundle.manifest.files:
            raise InputError(f"{bundle.folder}: holds towers to run, but not their integer graphs")
        manifest = bundle.manifest
        return cls(
            Towers.load(bundle.folder),
            bundle.read_vocabulary(),
            manifest.origin,
            Codebook.load(bundle.folder),
            manifest.notes,
            manifest.image_filter,
            manifest.score_scale,
            bundle.read_rivals(),
        )


def check_target(folder: Path) -> None:
    """Raise unless `folder` is free, or holds a bundle and nothing else."""
    check_replaceable(folder)
    if is_vacant(folder):
        return
    try:
        files = Bundle.open(folder).manifest.files
    except InputError as error:
        raise InputError(f"{error}, so it will not be replaced. Choose another folder.") from error
    refuse_strays(folder, [MANIFEST_FILE, *files])


def write_bundle(folder: Path, contents: Contents, formats: Sequence[Format]) -> Bundle:
    """Fill the empty `folder`. The manifest comes last, so a part never looks like a bundle."""
    towers = contents.towers
    vocabulary = contents.vocabulary
    codebook = contents.codebook
    folder.mkdir(exist_ok=True)
    towers.save(folder)
    definition = to_definition(json.loads(vocabulary.definition))
    (folder / TOKENIZER_FILE).write_bytes(definition.encode())
    if vocabulary.words:
        (folder / WORDS_FILE).write_bytes(vocabulary.words.encode())
    if contents.rivals is not None:
        (folder / RIVALS_FILE).write_bytes(contents.rivals.astype("<f2").tobytes())
    with progress.task("Writing " + ", ".join(formats), 2 * len(formats)) as advance:
        for kind in formats:
            for tower, graph in towers.graphs.items():
                file_format(kind).write(graph, folder / (tower + SUFFIXES[kind]))
                advance(1)
    layout = None
    notes = contents.notes
    if codebook:
        codebook.save(folder)
        layout = CodebookLayout(
            codebook.code_bytes, codebook.scan.subspaces, codebook.fine.subspaces
        )
        if reason := obstacle(vocabulary):
            note = f"The C library and the web page cannot follow {reason}: no tokenizer.bin."
            notes = tuple(dict.fromkeys([*notes, note]))
        else:
            table = tokenizer_table(vocabulary, towers.token_table.shape[1])
            (folder / TOKENIZER_TABLE_FILE).write_bytes(table)
        write_golden(folder / "golden", towers, vocabulary.tokenizer(), contents.image_filter)
        if "onnx" in formats:
            write_lookup(codebook, folder / LOOKUP_FILE)
    image = _describe(towers, "image")
    has_clips_inputs = is_clips_own(vocabulary) and contents.image_filter == "bicubic"
    manifest = Manifest(
        format_version=CLIP_INPUTS_VERSION if has_clips_inputs else FORMAT_VERSION,
        origin=contents.origin,
        dim=image.output.shape[1],
        image_size=image.inputs[0].shape[1],
        image_filter=contents.image_filter,
        preprocessing=PREPROCESSING,
        parameters=towers.parameters,
        formats=tuple(formats),
        image=image,
        text=_describe(towers, "text"),
        text_spec=vocabulary.spec,
        score_scale=contents.score_scale,
        codebook=layout,
        notes=notes,
        files=_checksums(folder),
    )
    write_record(folder / MANIFEST_FILE, manifest)
    return Bundle(folder, manifest)


def _describe(towers: Towers, name: str) -> Tower:
    """A tower's entry in the manifest."""
    graph = towers.graphs[name]
    return Tower(
        towers.fingerprint(name),
        input_ports(graph),
        output_port(graph),
        graph.float_operators,
        graph.topology.multiplications,
        graph.exact,
    )


def _checksums(folder: Path) -> dict[str, str]:
    paths = sorted(p for p in folder.rglob("*") if p.is_file() and p != folder / MANIFEST_FILE)
    return {path.relative_to(folder).as_posix(): digest(path).hex() for path in paths}


def load_as_onnx(contents: Contents, scratch: Path) -> Model:
    """Write the towers as ONNX files and load those, so that what is measured is what ships."""
    with TemporaryDirectory(dir=scratch) as folder:
        return Model(write_bundle(Path(folder), replace(contents, codebook=None), ["onnx"]), "onnx")


def record(bundle: Bundle, figures: Sequence[Figures], findings: Sequence[Finding]) -> Manifest:
    """Add to the manifest what was measured, and the files that a device's compiler has made."""
    files = _checksums(bundle.folder) if findings else bundle.manifest.files
    manifest = replace(bundle.manifest, figures=(*figures,), findings=(*findings,), files=files)
    write_record(bundle.folder / MANIFEST_FILE, manifest)
    return manifest
