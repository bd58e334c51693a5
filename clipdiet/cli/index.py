from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say
from clipdiet.runtime.index.updates import Updates


def command(
    output: Annotated[Path, Option("--output", "-o", help="The index's folder.")],
    folder: Annotated[
        Path | None, Argument(help="A folder of photos and videos, or one file.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(help="Leave out what has this name or pattern, from now on.")
    ] = None,
    include: Annotated[list[str] | None, Option(help="Take back an --exclude.")] = None,
    forget: Annotated[
        list[Path] | None, Option(help="Erase this folder or file from the index.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help="A bundle, starter, small or teacher. Default: the index's own, or starter."),
    ] = None,
    code_bytes: Annotated[int | None, Option(help="8, 16, 32, 64 or 128 bytes a photo.")] = None,
    prune: Annotated[
        bool, Option("--prune", help="Also drop the files of missing or empty folders.")
    ] = False,
    migrate: Annotated[
        bool, Option("--migrate", help="Embed all again, for --model or --code-bytes.")
    ] = False,
    retrain: Annotated[
        bool, Option("--retrain", help="Embed all again, with a codebook trained on FOLDER.")
    ] = False,
    updates: Annotated[bool | None, Option(help="Let the codebook follow new photos.")] = None,
    update_every: Annotated[int | None, Option(help="Photos an update. Default: 1000.")] = None,
    update_weight: Annotated[float | None, Option(help="Of an update. Default: 0.1.")] = None,
    fps: Annotated[
        float | None, Option(help="Video frames to look at a second. Default: 2.")
    ] = None,
    predictor: Annotated[
        str | None, Option(help="For video frames: previous, the default, lstm, or a file.")
    ] = None,
    backend: options.Backend = None,
    json: options.Json = False,
) -> None:
    """Build a searchable gallery of a folder, or bring one up to date."""
    given = {"every": update_every, "weight": update_weight}
    settings: dict = {name: value for name, value in given.items() if value is not None}
    if settings and updates is False:
        raise BadParameter("--no-updates takes no --update-every or --update-weight")
    with running(json):
        from clipdiet.pipeline.index import index

        result = index(
            folder,
            output,
            model,
            code_bytes=code_bytes,
            backend=backend,
            prune=prune,
            migrate=migrate,
            retrain=retrain,
            updates=Updates(**settings) if settings else updates,
            fps=fps,
            predictor=predictor,
            exclude=exclude or (),
            include=include or (),
            forget=forget or (),
        )
    if json:
        return print_json(result)
    for damage in result.repaired:
        say(f"Repaired {damage}")
    tables.skipped(result.passed_over, "Passed over", most=5)
    tables.skipped(result.damaged, "Indexed what is left of")
    tables.skipped(result.skipped)
    videos = f" and {result.frames} frames of {result.videos} videos" if result.videos else ""
    changes = f"{result.added} new or changed, {result.moved} moved, {result.removed} removed"
    further = {
        "read again": result.reread,
        "missing": result.missing,
        "skipped": len(result.skipped),
    }
    changes += "".join(f", {count} {word}" for word, count in further.items() if count)
    say(f"{result.index} holds {result.photos} photos{videos} ({changes}).")
    if (drift := result.drift).kept or drift.dropped:
        say(f"Codebook updates so far: {drift.kept} kept, {drift.dropped} dropped.")
    if drift.retrain:
        say(f"It is time for --retrain. New codes have {drift.ratio} times the usual error.")
