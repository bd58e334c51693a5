"""`clipdiet classify`: its options."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, echo

from clipdiet.cli import options, verdicts
from clipdiet.cli.console import printable, running
from clipdiet.errors import InputError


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
            for line in verdicts.summary_lines(done, show_trial=bool(examples or export)):
                echo(printable(line), err=json or as_csv or streaming)
        if as_csv:
            verdicts.write_csv(verdicts.COLUMNS)
        print_results = verdicts.print_stream if streaming else verdicts.print_list
        tally = print_results(done, json, as_csv)
    if tally.errors:
        summary = f"{tally.errors} of {tally.frames} frames could not be judged"
        echo(printable(f"error: {summary} ({tally.first_error})"), err=True)
        raise Exit(1 if tally.errors < tally.frames else 2)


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
