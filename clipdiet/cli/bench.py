"""`clipdiet bench`: check and time bundles on this device."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say
from clipdiet.runtime.backends import Accelerator
from clipdiet.runtime.backends import Backend as BackendName

if TYPE_CHECKING:
    from clipdiet.pipeline.bench import Bench


def command(
    bundles: Annotated[
        list[str] | None, Argument(help="Bundles or classifiers. Default: starter.")
    ] = None,
    backend: Annotated[BackendName | None, Option(help="Only this runtime.")] = None,
    accelerator: Annotated[
        str | None,
        Option(help="An execution provider, a delegate's library, or Core ML's compute units."),
    ] = None,
    option: Annotated[list[str] | None, Option(help="KEY=VALUE for the accelerator.")] = None,
    threads: Annotated[int | None, Option(help="For each tower and search.")] = None,
    runs: Annotated[int, Option(help="Calls for each latency.")] = 50,
    photos: Annotated[Path | None, Option(help="A folder to time decoding on.")] = None,
    save_profile: Annotated[Path | None, Option(help="Write a device profile here.")] = None,
    json: options.Json = False,
) -> None:
    """Check the golden vectors and measure speed and memory, on this device."""
    if option and not (accelerator and all("=" in pair for pair in option)):
        raise BadParameter("--option takes KEY=VALUE, and needs --accelerator")
    settings = dict(pair.split("=", 1) for pair in option or ())
    with running(json):
        from clipdiet.pipeline.bench import bench

        found = bench(
            bundles or ["starter"],
            backend=backend,
            accelerator=Accelerator(accelerator, settings) if accelerator else None,
            threads=threads,
            runs=runs,
            photos=photos,
            save_profile=save_profile,
        )
    if json:
        print_json(found)
    else:
        _print(found)
    if not found.ok:
        raise Exit(1)


def _print(found: "Bench") -> None:
    say(f"{found.machine}, search kernel {found.kernel}. Latencies are p50 / p95 in ms.")
    header = ["", "Golden", "Cold start", "Image", "Text", "Search", "Photos/s", "Peak MB"]
    rows = [header]
    notes = []
    for result in found.results:
        name = f"{result.bundle}, {result.accelerator or result.backend}"
        measured = result.measured
        if measured is None:
            notes.append(f"{name}: {result.error}")
            continue
        times = [
            f"{x.p50_ms:.2f} / {x.p95_ms:.2f}" if x else ""
            for x in (measured.image, measured.text, measured.search)
        ]
        rest = [f"{measured.photos_a_second:.1f}", f"{measured.peak_megabytes or ''}"]
        rows.append(
            [
                name,
                "ok" if measured.golden.ok else "FAILED",
                f"{measured.cold_start_ms:.0f}",
                *times,
                *rest,
            ]
        )
        notes += [
            f"{name}: {note}" for note in (measured.fallback, *measured.golden.faults) if note
        ]
    tables.table(rows)
    for note in notes:
        say(note)
