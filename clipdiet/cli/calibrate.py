from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clipdiet.calibration import Method
from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say


def command(
    run: Annotated[Path, Argument(help="A finished run.")],
    data: options.Data,
    method: Annotated[Method, Option(help="How a range is chosen.")] = "mse",
    json: options.Json = False,
) -> None:
    """Try activation ranges from these photos on a run's image tower, and keep the better ones."""
    with running(json):
        from clipdiet.pipeline.calibrate import calibrate

        report = calibrate(run, data, method)
    if json:
        return print_json(report)
    tables.skipped(report.skipped)
    say(f"INT8 against float, as 1 - cosine on {report.compared_on} other photos:")
    new = f"{report.method} on {report.photos} photos"
    tables.table([["the run's", f"{report.error_before:.5f}"], [new, f"{report.error_after:.5f}"]])
    if report.adopted:
        say("The run now has the new ranges. Export it again to ship them.")
    else:
        say("The run keeps its ranges: the new ones add error, or cost held-out quality.")
