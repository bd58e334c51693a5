from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say
from clipdiet.gallery.video.moments import RATE


def command(
    videos: Annotated[list[Path], Argument(help="Videos, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The predictor's file.")],
    model: Annotated[str, Option(help="A bundle, starter or small.")] = "starter",
    fps: Annotated[float, Option(help="Frames to look at a second.")] = RATE,
    json: options.Json = False,
) -> None:
    """Train the LSTM that predicts video frames, for `index --predictor`."""
    with running(json):
        from clipdiet.pipeline.predictor import train_predictor

        result = train_predictor(videos, output, model, fps=fps)
    if json:
        return print_json(result)
    tables.skipped(result.skipped)
    say(f"Bytes a frame on {result.held_out} held-out frames, with the weights counted:")
    tables.table([[name, f"{size:.1f}"] for name, size in result.bytes_a_frame.items()])
    say(f"Trained on {result.frames} frames, and wrote {result.file}.")
