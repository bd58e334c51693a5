from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say
from clipdiet.gallery.query import CAVEATS
from clipdiet.pipeline.search import search


def command(
    index: Annotated[Path, Argument(help="What `clipdiet index` wrote.")],
    words: Annotated[list[str] | None, Argument(help="What to look for, in English.")] = None,
    image: Annotated[Path | None, Option(help="Look for photos like this one.")] = None,
    k: Annotated[int, Option("-k", help="How many hits.")] = 10,
    within: Annotated[
        list[Path] | None, Option("--in", help="Only in this folder. May be given many times.")
    ] = None,
    after: Annotated[
        str | None, Option(help="Only what was taken from this date on: 2024, 2024-06, 2024-06-30.")
    ] = None,
    before: Annotated[str | None, Option(help="Only what was taken before this date.")] = None,
    html: Annotated[Path | None, Option(help="Also write a contact sheet to this file.")] = None,
    model: Annotated[
        str | None, Option(help="Embed the query with another model of the same space.")
    ] = None,
    missing: Annotated[
        bool, Option("--missing", help="Also find the files of drives that are not mounted.")
    ] = False,
    backend: options.Backend = None,
    json: options.Json = False,
) -> None:
    """Find photos, and moments in videos, by a sentence or by an example."""
    text = " ".join(words) if words else None
    with running(json):
        found = search(
            index,
            text,
            image=image,
            k=k,
            model=model,
            backend=backend,
            html=html,
            missing=missing,
            within=within or (),
            after=after,
            before=before,
        )
    if json:  # A photo has no times.
        return print_json(
            asdict(found, dict_factory=lambda f: {n: x for n, x in f if x is not None})
        )
    if found.verdict != "match":
        say(CAVEATS[found.verdict] + " These are the nearest:" * bool(found.hits))
    tables.hits(found.hits)
    if found.hidden:
        say(f"{found.hidden} more are deleted or on a drive that is away. --missing lists them.")
