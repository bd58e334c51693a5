from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say
from clipdiet.pipeline.index import index


def command(
    folder: Annotated[Path, Argument(help="A folder of photos.")],
    output: Annotated[Path, Option("--output", "-o", help="The index's folder.")],
    model: Annotated[
        str | None,
        Option(help="A bundle, starter or teacher. Default: the index's own, or starter."),
    ] = None,
    code_bytes: Annotated[int | None, Option(help="8, 16, 32, 64 or 128 bytes a photo.")] = None,
    backend: options.Backend = None,
    json: options.Json = False,
) -> None:
    """Build a searchable gallery of a folder, or bring one up to date."""
    with running(json):
        result = index(folder, output, model, code_bytes=code_bytes, backend=backend)
    if json:
        return print_json(result)
    tables.skipped(result.skipped)
    changes = f"{result.added} new or changed, {result.removed} removed"
    say(f"{result.index} holds {result.photos} photos ({changes}).")
