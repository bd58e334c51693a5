"""A classifier for a microcontroller: its TFLite file as a C array, and an example that runs it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from clipdiet.devices import micro
from clipdiet.devices.profile import Profile
from clipdiet.errors import InputError
from clipdiet.export.formats import file_format
from clipdiet.export.packaged import can_write_tflite
from clipdiet.inspection.checks import golden_pixels
from clipdiet.inspection.embedded_graph import read_graph
from clipdiet.kits import templates
from clipdiet.kits.model import KitModel
from clipdiet.runtime.card import Card, read_card

# An array of more is of no use on a microcontroller, and takes a compiler minutes.
_MOST_BYTES = 32 << 20
_BYTES_A_LINE = 24
# Room for the interpreter's own records, beside the tensors that a compiler counts.
_SPARE_ARENA = 64 << 10
_UNMEASURED_ARENA = 4 << 20
# The resolver's methods are the operators' names in title case, but for these.
_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUSTOM": "EthosU"}


def write_micro(folder: Path, model: KitModel, profile: Profile | None) -> list[str]:
    """Write the array and the example into `folder`. Returns a note if that cannot be done."""
    assert model.classifier
    card = read_card(model.classifier)
    try:
        content, arena, source = _tflite(model, card, profile)
    except InputError as error:
        return [f"Left out the TFLite Micro example: {error}"]
    from clipdiet.export.formats.tflite_file import operator_names

    methods = [
        _METHODS.get(name, name.title().replace("_", "")) for name in operator_names(content)
    ]
    templates.copy(
        "micro",
        folder,
        SIZE=card.image_size,
        FILTER=f"CD_{card.image_filter.upper()}",
        CLASSES=len(card.labels),
        BYTES=len(content),
        ARENA=arena,
        ARENA_SOURCE=source,
        OPERATOR_COUNT=len(methods),
        OPERATORS=", ".join(f"(resolver).Add{method}()" for method in methods),
        ALLOWANCE=_allowance(card),
    )
    (folder / "classifier.c").write_text(_source(content, card))
    return []


def _tflite(model: KitModel, card: Card, profile: Profile | None) -> tuple[bytes, int, str]:
    """The file's content, the bytes of arena that it needs, and how those are known."""
    assert model.classifier
    if not can_write_tflite():
        raise InputError('it needs the tflite extra: pip install ".[tflite]"')
    if profile and profile.vela and model.compiled:
        (kilobytes,) = (found.value or 0 for found in model.findings if found.subject == "SRAM")
        arena = round(1024 * kilobytes) + _SPARE_ARENA
        return model.compiled.read_bytes(), arena, "vela's figure, and room for the interpreter"
    graph = read_graph(model.classifier, card)
    if graph.wide or graph.float_operators or graph.topology.weight_bytes > _MOST_BYTES:
        raise InputError(
            "without an NPU it cannot run this model. Add --device ethos-u85, or learn the "
            "classifier with --model starter."
        )
    with TemporaryDirectory() as scratch:
        file_format("tflite").write(graph, path := Path(scratch, "classifier.tflite"))
        if not micro.is_installed():
            return path.read_bytes(), _UNMEASURED_ARENA, "a guess: see arena_used_bytes()"
        found = micro.run(path, {"pixels": golden_pixels(card)})
        if isinstance(found, str):
            raise InputError(f"it cannot run this model ({found})")
        return path.read_bytes(), found[1] + _SPARE_ARENA, "measured on x86-64, and some to spare"


def _allowance(card: Card) -> str:
    """A C expression for what a frame of one tile adds to score `i`."""
    steps = card.allowance(1)
    if card.inspection and card.good:
        return f"i == {card.labels.index(card.good)} ? {steps} : 0"
    return f"i == CLASSIFIER_CLASSES && scores[i] == {card.output.zero_point} ? {-steps} : 0"


def _source(content: bytes, card: Card) -> str:
    starts = range(0, len(content), _BYTES_A_LINE)
    rows = ",\n".join(",".join(map(str, content[at : at + _BYTES_A_LINE])) for at in starts)
    labels = ", ".join(map(templates.c_string, card.labels))
    return (
        '#include "classifier.h"\n\n'
        f"const char *const classifier_labels[] = {{{labels}}};\n\n"
        f"__attribute__((aligned(16))) const unsigned char classifier_model[] = {{\n{rows}}};\n"
    )
