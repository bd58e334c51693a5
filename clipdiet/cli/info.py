from typing import Annotated

from typer import Argument, Exit

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say


def command(
    path: Annotated[
        str, Argument(help="A bundle, starter, small, a run, an index or a classifier.")
    ],
    json: options.Json = False,
) -> None:
    """Say what a bundle, run, gallery or classifier holds, and whether it is whole."""
    with running(json):
        from clipdiet.pipeline.info import info

        found = info(path)
    if json:
        print_json(found)
    else:
        say(f"{found.path}: {found.kind}, {found.bytes / 1e6:.1f} MB")
        tables.table([row for name, fact in found.holds.items() for row in _rows(name, fact)])
        say(found.damage or "It is whole.")
    if not found.whole:
        raise Exit(1)


def _rows(name: str, fact: object) -> list[list[str]]:
    """A list takes a row for each item."""
    items = fact if isinstance(fact, list) else [] if fact is None else [fact]
    return [["" if i else name.replace("_", " "), str(item)] for i, item in enumerate(items)]
