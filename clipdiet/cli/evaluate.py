"""`clipdiet eval`: its options, and what it prints."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, printable, running, say
from clipdiet.data.questions import Scores
from clipdiet.errors import InputError

if TYPE_CHECKING:
    from clipdiet.inspection.judge import Judgement


def command(
    data: Annotated[Path, Argument(help="A folder with captions, or with a subfolder a class.")],
    model: Annotated[
        str | None, Option(help="A bundle, starter (default), small, teacher or teacher:NAME.")
    ] = None,
    backend: options.Backend = None,
    teacher: Annotated[
        str | None, Option(help="own, or its name: also try each tower with the teacher's other.")
    ] = None,
    classifier: Annotated[Path | None, Option(help="Judge this file, and not a model.")] = None,
    masks: Annotated[
        Path | None, Option(help="Masks of the defects. Default: `masks`, in or beside DATA.")
    ] = None,
    limit: options.Limit = None,
    false_alarm_rate: Annotated[float | None, Option(help="Take the limit for this rate.")] = None,
    html: Annotated[
        Path | None, Option(help="The classifier's page. Default: beside it, as NAME.eval.html.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Measure a model's recall, zero-shot top-1 and search by a name, or judge a classifier."""
    settings: dict[str, Any] = dict(masks=masks, limit=limit, false_alarm_rate=false_alarm_rate)
    with running(json):
        from clipdiet.pipeline.evaluate import evaluate, evaluate_classifier

        if classifier:
            if model or backend or teacher:
                raise InputError("--classifier takes no --model, --backend or --teacher")
            page = html or classifier.parent / f"{classifier.stem}.eval.html"
            judged = evaluate_classifier(data, classifier, html=page, **settings)
            return print_json(judged) if json else _print_judgement(judged)
        if html or any(value is not None for value in settings.values()):
            raise InputError("--masks, --limit, --false-alarm-rate and --html go with --classifier")
        model = model or "starter"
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


def _print_judgement(found: "Judgement") -> None:
    from clipdiet.inspection import page

    tables.skipped(found.skipped)
    say(f"On {found.frames} frames, at a limit of {found.limit:.3g}:")
    tables.table(page.figures(found))
    say()
    tables.table([list(map(printable, row)) for row in page.kinds(found)])
    say(f"The page is {found.page}.")


_ROWS = {
    "teacher": "the teacher",
    "image tower": "its image tower, with the teacher's texts",
    "text tower": "its text tower, with the teacher's photos",
}


def _cells(scores: Scores) -> list[str]:
    recalls = [tables.recall(way) for way in (scores.text_to_image, scores.image_to_text) if way]
    by_name = (scores.by_name.first, scores.by_name.precision) if scores.by_name else ()
    return recalls + [f"{x:.1f}" for x in (scores.top1, *by_name) if x is not None]
