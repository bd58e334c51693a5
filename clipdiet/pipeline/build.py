"""`clipdiet build`: distil, calibrate, export and verify in one call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipdiet.cluster import Cluster
from clipdiet.devices.profile import Profile, load_profile
from clipdiet.distill.recipe import Recipe
from clipdiet.errors import InputError, Skipped
from clipdiet.export.bundle import check_target
from clipdiet.export.targets import choose_formats
from clipdiet.pipeline.export import Exported, export
from clipdiet.runs.fidelity import FLOOR, check_floor
from clipdiet.runs.folder import Counts
from clipdiet.runs.inputs import prepare
from clipdiet.runs.report import report_path
from clipdiet.runs.train import train
from clipdiet.storage import StrPath, as_paths


@dataclass(frozen=True)
class Built(Exported):
    """What `build` did: the export, and the run that it came from."""

    run: str
    photos: Counts
    skipped: tuple[Skipped, ...]
    kept_start: bool


def build(
    data: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    general: StrPath | Sequence[StrPath] = (),
    start: StrPath | None = "starter",
    texts: StrPath | Sequence[StrPath] | None = None,
    recipe: Recipe | None = None,
    formats: Iterable[str] | None = None,
    device: StrPath | Profile | None = None,
    floor: float = FLOOR,
    run: StrPath | None = None,
) -> Built:
    """Distil a student from the photos in `data`, and export it as the bundle `output`.

    The options are those of `distill` and of `export`. The run goes to the folder `run`, which is
    `<output>.run` by default.
    """
    # All that could stop the export is checked before the training.
    profile = load_profile(device) if device else None
    kinds = choose_formats(formats, profile)
    named = None if formats is None else kinds
    target = Path(output).resolve()
    check_floor(floor)
    folder = Path(run) if run else target.with_name(f"{target.name}.run")
    if folder.resolve().is_relative_to(target):
        raise InputError(f"{folder}: the run holds your photos, and cannot lie inside the bundle")
    check_target(Path(output))
    report_path(target)
    inputs = prepare(
        as_paths(data), as_paths(general), start, texts, recipe or Recipe(), profile, floor
    )
    result = train(inputs, folder)
    exported = Cluster().first(lambda: export(folder, output, named, device=profile, floor=floor))
    return Built(
        **vars(exported),
        run=str(folder),
        photos=result.photos,
        skipped=result.skipped,
        kept_start=result.kept_start,
    )
