"""`clipdiet devices`: list the profiles, or check a bundle on them."""

from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running


def command(
    bundle: Annotated[
        str | None, Argument(help="A bundle, a run, starter, small or a classifier.")
    ] = None,
    device: Annotated[list[str] | None, Option(help="Only this one. May be repeated.")] = None,
    json: options.Json = False,
) -> None:
    """List the device profiles, or say how a bundle or a classifier fits each."""
    with running(json):
        from clipdiet.pipeline.devices import devices

        found = devices(bundle, device or ())
    if json:
        return print_json(found)
    if bundle:
        return tables.findings(found.findings)
    tables.table([[p.name, p.format, p.description] for p in found.profiles])
