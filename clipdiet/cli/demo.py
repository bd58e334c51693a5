from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say


def command(
    data: Annotated[Path | None, Argument(help="Your photos. Default: drawn signs.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="Where it all goes.")] = Path(
        "clipdiet-demo"
    ),
    query: Annotated[list[str] | None, Option(help="A search. May be given many times.")] = None,
    json: options.Json = False,
) -> None:
    """The tour: adapt the starter, export and verify three formats, index, and search."""
    with running(json):
        from clipdiet.pipeline.demo import demo

        tour = demo(data, output, query or ())
    if json:
        return print_json(tour)
    tables.skipped(tour.built.skipped)
    tables.exported(tour.built)
    say(f"Indexed {tour.indexed.photos} photos at {tour.indexed.code_bytes} bytes each.")
    for text, hits in tour.searches.items():
        say()
        say(f'clipdiet search {tour.indexed.index} "{text}"')
        tables.hits(hits)
