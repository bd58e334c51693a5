from typing import Annotated

from typer import Argument

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running


def command(
    run: Annotated[str, Argument(help="A finished run, a bundle, starter or small.")],
    output: options.BundleOut,
    formats: options.Formats = None,
    device: options.Device = None,
    floor: options.Floor = 0.98,
    json: options.Json = False,
) -> None:
    """Write a student as a bundle, and verify it."""
    with running(json):
        from clipdiet.pipeline.export import export

        exported = export(run, output, formats, device=device, floor=floor)
    if json:
        return print_json(exported)
    tables.exported(exported)
