"""`clipdiet eval`: its options, and what it prints."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say
from clipdiet.data.questions import Scores
from clipdiet.pipeline.evaluate import evaluate


def command(
    data: Annotated[Path, Argument(help="A folder with captions, or with a subfolder a class.")],
    model: options.ModelName = "starter",
    backend: options.Backend = None,
    teacher: Annotated[
        str | None, Option(help="own, or its name: also try each tower with the teacher's other.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Measure recall on captions or zero-shot top-1 on class folders, and search by a name."""
    with running(json):
        result = evaluate(data, model, backend=backend, teacher=teacher)
    if json:
        return print_json(result)
    tables.skipped(result.skipped)
    if result.top1 is None:
        say(f"On {result.photos} photos and {result.captions} captions:")
        header = ["Text to image R@1/5/10", "Image to text"]
    else:
        say(f"On {result.photos} photos of {result.classes} classes:")
        header = ["Zero-shot top-1"]
    if result.by_name:
        header += [f"By {result.by_name.names} bare names: first hit", "R-precision"]
    rows = {model: result} | {_ROWS[name]: own for name, own in result.with_teacher.items()}
    tables.table([["", *header], *([name, *_cells(scores)] for name, scores in rows.items())])


_ROWS = {
    "teacher": "the teacher",
    "image tower": "its image tower, with the teacher's texts",
    "text tower": "its text tower, with the teacher's photos",
}


def _cells(scores: Scores) -> list[str]:
    recalls = [tables.recall(way) for way in (scores.text_to_image, scores.image_to_text) if way]
    by_name = (scores.by_name.first, scores.by_name.precision) if scores.by_name else ()
    return recalls + [f"{x:.1f}" for x in (scores.top1, *by_name) if x is not None]
