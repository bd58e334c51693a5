from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say

if TYPE_CHECKING:
    from clipdiet.pipeline.kit import Kit


def command(
    model: Annotated[
        str,
        Argument(help="A run, a bundle, starter or small. For a kit, a classifier too."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The bundle's or the kit's folder.")],
    platform: Annotated[
        Literal["android", "ios", "c"] | None,
        Option("--for", case_sensitive=False, help="Write a kit to drop into an app's project."),
    ] = None,
    formats: options.Formats = None,
    device: options.Device = None,
    floor: options.Floor = 0.98,
    json: options.Json = False,
) -> None:
    """Write a model as a bundle, or as a kit for an app, and verify it."""
    if platform:
        with running(json):
            from clipdiet.pipeline.kit import export_kit

            kit = export_kit(model, output, platform, formats, device=device, floor=floor)
        return print_json(kit) if json else _print(kit)
    with running(json):
        from clipdiet.pipeline.export import export

        exported = export(model, output, formats, device=device, floor=floor)
    return print_json(exported) if json else tables.exported(exported)


def _print(kit: "Kit") -> None:
    tables.findings(kit.findings)
    for note in kit.notes:
        say(note)
    sizes = f"{kit.bytes / 1e6:.1f} MB, of which the model is {kit.model_bytes / 1e6:.1f}"
    say(f"Wrote {kit.kit}, a kit for {kit.platform} with {kit.format} files: {sizes}.")
    say("Its kit.json lists the terms of the model's weights. Read them before you ship it.")
