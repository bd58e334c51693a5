"""Check an exported classifier: read it back, and hold it to the integer graph that it carries."""

from pathlib import Path

from clipdiet.data.folders import spread
from clipdiet.errors import Damaged, InputError, Skipped
from clipdiet.export.verify import FileCheck, Verification
from clipdiet.inspection.checks import Checks
from clipdiet.inspection.embedded_graph import read_graph
from clipdiet.inspection.frames import list_frames
from clipdiet.runtime.card import Card, format_of, read_card
from clipdiet.runtime.classifier import read_frame
from clipdiet.runtime.pixels import Pixels
from clipdiet.runtime.tiles import cut

_MOST_FRAMES = 12


def verify_classifier(path: Path, data: Path | None) -> Verification:
    """Run the file at `path` on generated pictures, and on some of the frames in `data`."""
    try:
        card = read_card(path)
        graph = read_graph(path, card)
    except Damaged as error:
        return Verification(False, (), (str(error),))
    tiles, skipped = _tiles(data, card) if data else ([], [])
    kind = format_of(path)
    assert kind
    made, faults = Checks.of(graph, card, tiles).run(kind, path)
    check = FileCheck(path.name, made.runtime, made.inputs, None, made.mean_steps)
    named = tuple(f"{path.name}: {fault}" for fault in faults)
    return Verification(not faults, (check,), named, tuple(skipped))


def _tiles(data: Path, card: Card) -> tuple[list[Pixels], list[Skipped]]:
    """The middle tile of each of a few frames."""
    listed = list_frames([data])
    tiles: list[Pixels] = []
    skipped = [frame for frame in listed if isinstance(frame, Skipped)]
    for frame in spread([frame for frame in listed if isinstance(frame, Path)], _MOST_FRAMES):
        try:
            picture = read_frame(frame, card)
            boxes = card.layout.boxes(picture.size)
            tiles += cut(picture, [boxes[len(boxes) // 2]], card.image_size, card.image_filter)
        except InputError as error:
            skipped.append(Skipped(str(frame), getattr(error, "reason", str(error))))
    if not tiles:
        raise InputError(f"{data}: none of the frames can be read")
    return tiles, skipped
