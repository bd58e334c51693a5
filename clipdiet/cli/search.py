from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say
from clipdiet.pipeline.search import search


def command(
    index: Annotated[Path, Argument(help="What `clipdiet index` wrote.")],
    text: Annotated[str | None, Argument(help="What to look for, in English.")] = None,
    image: Annotated[Path | None, Option(help="Look for photos like this one.")] = None,
    k: Annotated[int, Option("-k", help="How many hits.")] = 10,
    html: Annotated[Path | None, Option(help="Also write a contact sheet to this file.")] = None,
    model: Annotated[
        str | None, Option(help="Embed the query with another model of the same space.")
    ] = None,
    backend: options.Backend = None,
    json: options.Json = False,
) -> None:
    """Find photos, and moments in videos, by a sentence or by an example."""
    with running(json):
        found = search(index, text, image=image, k=k, model=model, backend=backend, html=html)
    if json:  # A photo has no times.
        return print_json(
            asdict(found, dict_factory=lambda f: {n: x for n, x in f if x is not None})
        )
    if not found.matches:
        say("Nothing matches well." + " These are the nearest:" * bool(found.hits))
    tables.hits(found.hits)
