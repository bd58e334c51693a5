from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running
from clipdiet.pipeline.search import search


def command(
    index: Annotated[Path, Argument(help="What `clipdiet index` wrote.")],
    text: Annotated[str | None, Argument(help="What to look for, in English.")] = None,
    image: Annotated[Path | None, Option(help="Look for photos like this one.")] = None,
    k: Annotated[int, Option("-k", help="How many photos.")] = 10,
    model: Annotated[
        str | None, Option(help="Embed the query with another model of the same space.")
    ] = None,
    backend: options.Backend = None,
    json: options.Json = False,
) -> None:
    """Find photos by a sentence or by an example."""
    with running(json):
        found = search(index, text, image=image, k=k, model=model, backend=backend)
    print_json(found) if json else tables.hits(found.hits)
