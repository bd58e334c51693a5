"""`clipdiet verify`: check a bundle's files, or a classifier's."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, printable, running, say


def command(
    bundle: Annotated[str, Argument(help="A bundle, starter, small or a classifier.")],
    data: Annotated[
        Path | None, Option(help="Also check on this folder's photos and captions.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Read each file of a bundle or a classifier back, and check it against the integer graph."""
    with running(json):
        from clipdiet.pipeline.verify import verify

        checked = verify(bundle, data)
    if json:
        print_json(checked)
    elif checked.files:
        tables.skipped(checked.skipped)
        tables.verification(checked)
    if not checked.ok:
        echo(f"error: {printable(checked.summary)}", err=True)
        raise Exit(1)
    if not json:
        say("Every scale and weight is the integer graph's.")
