"""What `classify` prints: how the classifier was tested, and its verdicts in three forms."""

import csv
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from typing import TYPE_CHECKING, Any

from typer import echo

from clipdiet.cli import tables
from clipdiet.cli.console import print_json, printable, say

if TYPE_CHECKING:
    from clipdiet.pipeline.classify import Classification
    from clipdiet.runtime.card import Card
    from clipdiet.runtime.classifier import Verdict

_NONE = "(none of these)"
COLUMNS = (
    *("path", "status", "label", "score", "x", "y", "width", "height", "tiles", "error"),
    *("defect", "box"),
)
_WIDEST_TABLE = 12


@dataclass
class Tally:
    """Counts the frames and the errors, for the exit status."""

    frames: int = 0
    errors: int = 0
    first_error: str | None = None

    def add(self, result: "Verdict") -> None:
        self.frames += 1
        if result.status == "error":
            self.errors += 1
            self.first_error = self.first_error or f"{result.path}: {result.error}"


def print_list(done: "Classification", json: bool, as_csv: bool) -> Tally:
    """Print all verdicts at once."""
    tally = Tally()
    for result in done.results:
        tally.add(result)
    if json:
        print_json(_json_report(done))
    elif as_csv:
        for result in done.results:
            write_csv(_csv_row(result))
    elif tally.frames:
        tables.table([list(map(printable, _table_row(result))) for result in done.results])
    return tally


def print_stream(done: "Classification", json: bool, as_csv: bool) -> Tally:
    """Print each verdict as it comes, until the frames end or Ctrl-C is pressed."""
    from clipdiet.inspection.limit import tile_notes

    tally = Tally()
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
                write_csv(_csv_row(result))
            else:
                say("   ".join(_table_row(result)).strip())
    return tally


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


def write_csv(cells: Any) -> None:
    def inert(text: str) -> str:
        """A spreadsheet runs a cell that starts like a formula, even a quoted one."""
        text = printable(text)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    # Quoted, so that a spreadsheet that splits at semicolons finds no formula within a name.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([inert(cell) if isinstance(cell, str) else cell for cell in cells])
    sys.stdout.flush()


def summary_lines(done: "Classification", show_trial: bool) -> Iterator[str]:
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
