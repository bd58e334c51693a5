"""`clipdiet classify`: its options, and its verdicts as a table, CSV or JSON."""

import csv
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, echo

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, printable, running, say
from clipdiet.errors import InputError

if TYPE_CHECKING:
    from clipdiet.pipeline.classify import Classification
    from clipdiet.runtime.card import Card
    from clipdiet.runtime.classifier import Verdict

_NONE = "(none of these)"
_COLUMNS = (
    *("path", "status", "label", "score", "x", "y", "width", "height", "tiles", "error"),
    *("defect", "box"),
)
_WIDEST_TABLE = 12


def command(
    inputs: Annotated[
        list[Path] | None, Argument(help="Pictures and folders, or - for paths on stdin.")
    ] = None,
    examples: Annotated[
        Path | None, Option(help="A folder with a subfolder a class, or of good parts alone.")
    ] = None,
    labels: Annotated[
        str | None, Option(help="Names, as a,b. For everyday objects: parts need --examples.")
    ] = None,
    classifier: Annotated[Path | None, Option(help="A file that --export wrote.")] = None,
    false_alarm_rate: Annotated[
        float | None,
        Option(help="The share of good frames to reject: 0.05. Without a good class, 0.02."),
    ] = None,
    limit: options.Limit = None,
    good: Annotated[
        str | None, Option(help="The class that every tile of a good frame has. Default: good.")
    ] = None,
    roi: Annotated[str | None, Option(help="The region to judge: X,Y,WIDTH,HEIGHT.")] = None,
    tile: Annotated[
        str | None, Option(help="SIDE or WIDTHxHEIGHT in pixels, auto (the default) or none.")
    ] = None,
    overlap: Annotated[float | None, Option(help="Of neighbouring tiles. Default: 0.5.")] = None,
    watch: Annotated[bool, Option("--watch", help="Go on judging new pictures.")] = False,
    settle: Annotated[
        float, Option(help="Seconds that a watched file must stay the same before it is read.")
    ] = 0.25,
    heatmaps: Annotated[
        Path | None, Option(help="A folder for pictures of where each frame differs.")
    ] = None,
    export: Annotated[
        list[Path] | None,
        Option(help="Write NAME.onnx, NAME.tflite or NAME.mlpackage, or all three for NAME."),
    ] = None,
    model: Annotated[
        str | None,
        Option(help="A bundle, starter, small or teacher:NAME. Default: small with a good class."),
    ] = None,
    backbone: Annotated[str | None, Option(help="A timm model, in place of --model.")] = None,
    size: Annotated[
        int | None, Option(help="The model's input, in pixels. Default: one that suits the tiles.")
    ] = None,
    device: Annotated[
        str | None, Option(help="One of `clipdiet devices`: take the best model that fits it.")
    ] = None,
    backend: options.Backend = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    json: Annotated[
        bool, Option("--json", help="Print one JSON object; with - or --watch, one a line.")
    ] = False,
) -> None:
    """Sort pictures by a few examples a class, or by label names, or flag what is not good."""
    given = inputs or []
    piped = Path("-") in given
    with running(json):
        from clipdiet.pipeline.classify import classify

        if json and as_csv:
            raise InputError("choose one of --json and --csv")
        if piped and (watch or given[1:]):
            raise InputError("- reads paths from stdin, and takes no other input and no --watch")
        if not (given or examples or export):
            raise InputError("give pictures or folders to classify, or - for paths on stdin")
        named = tile in ("auto", "none")
        tiling: Any = (
            tile if named else _parse_numbers(tile, "--tile", "SIDE or WIDTHxHEIGHT", 1, 2)
        )
        done = classify(
            _stdin_paths() if piped else given,
            labels=labels,
            examples=examples,
            classifier=classifier,
            model=model,
            backbone=backbone,
            size=size,
            device=device,
            backend=backend,
            limit=limit,
            false_alarm_rate=false_alarm_rate,
            good=good,
            region=_parse_numbers(roi, "--roi", "X,Y,WIDTH,HEIGHT", 4),
            tile=tiling,
            overlap=overlap,
            watch=watch,
            settle=settle,
            heatmaps=heatmaps,
            export=export or [],
        )
        streaming = not isinstance(done.results, list)
        if streaming or not json:
            for line in _summary_lines(done, show_trial=bool(examples or export)):
                echo(printable(line), err=json or as_csv or streaming)
        if as_csv:
            _write_csv(_COLUMNS)
        print_results = _print_stream if streaming else _print_list
        tally = print_results(done, json, as_csv)
    if tally.errors:
        summary = f"{tally.errors} of {tally.frames} frames could not be judged"
        echo(printable(f"error: {summary} ({tally.first_error})"), err=True)
        raise Exit(1 if tally.errors < tally.frames else 2)


@dataclass
class _Tally:
    """Counts the frames and the errors, for the exit status."""

    frames: int = 0
    errors: int = 0
    first_error: str | None = None

    def add(self, result: "Verdict") -> None:
        self.frames += 1
        if result.status == "error":
            self.errors += 1
            self.first_error = self.first_error or f"{result.path}: {result.error}"


def _print_list(done: "Classification", json: bool, as_csv: bool) -> _Tally:
    """Print all verdicts at once."""
    tally = _Tally()
    for result in done.results:
        tally.add(result)
    if json:
        print_json(_json_report(done))
    elif as_csv:
        for result in done.results:
            _write_csv(_csv_row(result))
    elif tally.frames:
        tables.table([list(map(printable, _table_row(result))) for result in done.results])
    return tally


def _print_stream(done: "Classification", json: bool, as_csv: bool) -> _Tally:
    """Print each verdict as it comes, until the frames end or Ctrl-C is pressed."""
    from clipdiet.inspection.limit import tile_notes

    tally = _Tally()
    warned = False
    with suppress(KeyboardInterrupt):
        for result in done.results:
            tally.add(result)
            if not warned:
                for note in tile_notes(done.classifier.card, len(result.tiles)):
                    echo(note, err=True)
                    warned = True
            if json:
                print_json(_json_row(result))
            elif as_csv:
                _write_csv(_csv_row(result))
            else:
                say("   ".join(_table_row(result)).strip())
    return tally


def _stdin_paths() -> Iterator[str]:
    for line in sys.stdin.buffer:
        if name := line.rstrip(b"\r\n"):
            yield os.fsdecode(name)


def _parse_numbers(text: str | None, option: str, form: str, *counts: int) -> Any:
    """Parse an option's value of one of `counts` whole numbers. One is an int, more a tuple."""
    if text is None:
        return None
    parts = re.split(r"\s*[,xX]\s*", text.strip())
    if len(parts) not in counts or not all(re.fullmatch("[0-9]{1,9}", part) for part in parts):
        raise InputError(f"{option} is {form} in pixels, not {text!r}")
    return tuple(map(int, parts)) if parts[1:] else int(parts[0])


def _json_row(result: "Verdict") -> dict[str, Any]:
    row = {name: getattr(result, name) for name in ("path", "status", "label", "score", "defect")}
    row["box"] = result.box and asdict(result.box)
    if result.tile is None:
        return row | {"error": result.error}
    row["tile"] = asdict(result.tile)
    if result.tiles[1:]:
        row["tiles"] = [
            asdict(tile.box) | {"label": tile.label, "score": tile.score, "defect": tile.defect}
            for tile in result.tiles
        ]
    return row


def _json_report(done: "Classification") -> dict[str, Any]:
    card = done.classifier.card
    return {
        "results": list(map(_json_row, done.results)),
        "labels": card.labels,
        "limit": done.classifier.limit,
        "proof": done.proof and asdict(done.proof),
        "findings": list(map(asdict, done.findings)),
        "leave_one_out": card.trial and asdict(card.trial),
        "notes": done.notes,
        "skipped": list(map(asdict, done.skipped)),
        "exported": list(map(asdict, done.exported)),
    }


def _table_row(result: "Verdict") -> list[str]:
    if result.status == "error":
        return ["ERROR", "", str(result.path), str(result.error), ""]
    tile = f"tile {result.tile} of {len(result.tiles)}" if result.tiles[1:] else ""
    defect = f"defect {result.defect:.2f} at {result.box}"
    return [result.label or _NONE, f"{result.score:.3f}", str(result.path), defect, tile]


def _csv_row(result: "Verdict") -> list[Any]:
    tile = (*astuple(result.tile), len(result.tiles)) if result.tile else (None,) * 5
    verdict = result.path, result.status, result.label, result.score
    return [*verdict, *tile, result.error, result.defect, result.box and str(result.box)]


def _write_csv(cells: Any) -> None:
    def inert(text: str) -> str:
        """A spreadsheet runs a cell that starts like a formula, even a quoted one."""
        text = printable(text)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    # Quoted, so that a spreadsheet that splits at semicolons finds no formula within a name.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([inert(cell) if isinstance(cell, str) else cell for cell in cells])
    sys.stdout.flush()


def _summary_lines(done: "Classification", show_trial: bool) -> Iterator[str]:
    """What was skipped, learnt and exported."""
    for file in done.skipped:
        yield f"Skipped {file.path}: {file.reason}"
    if show_trial:
        yield from _trial_lines(done)
    for found in done.findings:
        yield f"On {found.device}, {found.subject} ({found.how}): {found.summary}."
    yield from done.notes
    for made in done.exported:
        same = f"decides {made.agreeing} of {made.inputs} checks as the simulation does"
        scores = f"scores {made.mean_steps:g} steps off" if made.mean_steps else "equal scores"
        size = f"{made.bytes / 1e6:.1f} MB"
        yield f"Wrote {made.file}, {size}. In {made.runtime} it {same}, with {scores}."


def _trial_lines(done: "Classification") -> Iterator[str]:
    """How the examples did when they were left out, and what the limit is for."""
    card = done.classifier.card
    trial = card.trial
    if not trial:
        return
    right = [row[i] for i, row in enumerate(trial.confusion)]
    rate = f"{100 * trial.false_alarm_rate:g}% false alarms a frame"
    if done.proof and card.good:
        catches = f"catches {done.proof}. The limit is {done.classifier.limit:.3g}"
        if card.tested:
            passes = f"passes {right[card.labels.index(card.good)]} of {card.tested} good parts"
            yield f"Of pictures that were left out, it {passes} and {catches}, for {rate}."
        else:
            yield f"It {catches}."
        if done.proof.is_blind:
            yield "That is too few defects to trust its verdicts, or to export it."
    elif card.tested:
        yield (
            f"Left out in turn, {sum(right)} of {card.tested} examples got their own class. "
            f"The limit is set for {rate}."
        )
    if card.labels[1:] and any(map(any, trial.confusion)):
        yield from _confusion_lines(card)


def _confusion_lines(card: "Card") -> Iterator[str]:
    """A confusion matrix or, for many classes, only the mistakes."""
    trial = card.trial
    assert trial
    names = [printable(name) for name in (*card.labels, _NONE)]
    if len(names) > _WIDEST_TABLE:
        for i, row in enumerate(trial.confusion):
            if wrong := [f"{n} as {names[j]}" for j, n in enumerate(row) if n and j != i]:
                yield f"  {names[i]}: {', '.join(wrong)}"
        return
    rows = [["", *names]]
    rows += [[names[i], *map(str, counts)] for i, counts in enumerate(trial.confusion)]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        padded = (cell.rjust(width + 2) for cell, width in zip(cells, widths, strict=True))
        yield f"  {name:<{name_width}}" + "".join(padded)
