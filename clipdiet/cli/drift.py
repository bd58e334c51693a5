from typing import Annotated

from typer import Argument, Exit

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say


def command(
    bundle: Annotated[str, Argument(help="A bundle, a run, starter or small.")],
    data: options.Folders,
    json: options.Json = False,
) -> None:
    """Check whether new photos fall outside a bundle's activation ranges."""
    with running(json):
        from clipdiet.pipeline.drift import LIMIT, drift

        found = drift(bundle, data)
    if json:
        print_json(found)
    else:
        tables.skipped(found.skipped)
        say(f"Clipping moves {found.photos} embeddings by {found.error:.4f}. The limit is {LIMIT}.")
        tables.table([[layer.name, f"{layer.value:.3%} outside"] for layer in found.layers])
        if found.drifted:
            say("These photos have drifted. Run `clipdiet calibrate` on them, or build again.")
    if found.drifted:
        raise Exit(1)
