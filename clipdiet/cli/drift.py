from typing import Annotated

from typer import Argument, Exit

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say


def command(
    bundle: Annotated[str, Argument(help="A bundle, a run, starter, small or a classifier.")],
    data: options.Folders,
    json: options.Json = False,
) -> None:
    """Check whether new photos have left a bundle's ranges, or a classifier's examples."""
    with running(json):
        from clipdiet.pipeline.drift import LIMIT, Drift, drift

        found = drift(bundle, data)
    if json:
        print_json(found)
    elif isinstance(found, Drift):
        tables.skipped(found.skipped)
        say(f"Clipping moves {found.photos} embeddings by {found.error:.4f}. The limit is {LIMIT}.")
        tables.table([[layer.name, f"{layer.value:.3%} outside"] for layer in found.layers])
        if found.drifted:
            say("These photos have drifted. Run `clipdiet calibrate` on them, or build again.")
    else:
        tables.skipped(found.skipped)
        say(f"{found.flagged} of {found.photos} frames were flagged. Medians:")
        rows = [
            [x.trait, f"{x.examples:g}", f"{x.frames:g}", "MOVED" * x.moved] for x in found.shifts
        ]
        tables.table([["", "Examples", "Frames", ""], *rows])
        if found.drifted:
            say("These frames have drifted. Check the camera and the light, or take new examples.")
    if found.drifted:
        raise Exit(1)
