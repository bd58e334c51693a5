"""`clipdiet export --for`: a model with all that an app on one platform needs to run it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from clipdiet.devices.profile import Profile, load_profile
from clipdiet.errors import InputError
from clipdiet.export.targets import choose_formats
from clipdiet.kits.folder import earlier_kit, keep_users_files, write_record_of
from clipdiet.kits.model import write_classifier, write_towers
from clipdiet.kits.platforms import PLATFORMS, PlatformName, choose_format
from clipdiet.runtime.bundle import Bundle, Finding, Format, Ingredient
from clipdiet.runtime.card import format_of
from clipdiet.storage import StrPath, replacing_folder, restore


@dataclass(frozen=True)
class Kit:
    """What `export_kit` wrote."""

    kit: str
    platform: PlatformName
    format: Format
    bytes: int
    model_bytes: int
    """What the model adds to an app. The rest is source code."""
    findings: tuple[Finding, ...]
    ingredients: tuple[Ingredient, ...]
    notes: tuple[str, ...]


def export_kit(
    source: StrPath,
    output: StrPath,
    platform: PlatformName,
    formats: Iterable[str] | None = None,
    *,
    device: StrPath | Profile | None = None,
    floor: float = 0.98,
) -> Kit:
    """Write a run, a bundle, `starter`, `small` or a classifier's file as the kit `output`.

    Its model has passed the checks of `export`. Files that you have added to an earlier kit in
    `output`, or changed there, are kept.
    """
    if platform not in PLATFORMS:
        raise InputError(f"a kit is for {', '.join(PLATFORMS)}, not {platform!r}")
    profile = load_profile(device) if device else None
    wanted = choose_formats(formats, profile) if formats or profile else ()
    (kind,) = choose_formats([choose_format(platform, wanted, profile)], None)
    target, glue = Path(output), PLATFORMS[platform]
    restore(target)
    earlier_kit(target, platform)
    with TemporaryDirectory() as scratch, replacing_folder(target) as fresh:
        folder = fresh / glue.model_folder
        if format_of(Path(source)):
            model = write_classifier(Path(source), kind, profile, folder)
        else:
            bundle = _bundle(source, kind, floor, Path(scratch))
            model = write_towers(bundle, kind, profile, folder, Path(scratch))
        notes = glue.write(fresh, model, profile)
        record = write_record_of(fresh, platform, model.ingredients)
        sizes = {name: (fresh / name).stat().st_size for name in record.files}
        written = earlier_kit(target, platform)
        edited = keep_users_files(target, written, fresh, record, glue.model_folder)
    notes += [f"Kept your changes to {name}." for name in edited]
    of_model = sum(size for name, size in sizes.items() if name.startswith(glue.model_folder + "/"))
    total = sum(sizes.values())
    return Kit(
        str(target), platform, kind, total, of_model, model.findings, model.ingredients, (*notes,)
    )


def _bundle(source: StrPath, kind: Format, floor: float, scratch: Path) -> Bundle:
    """A run is exported first, to hold its files to the float student. That alone loads torch."""
    if not Path(source, "run.json").exists():
        return Bundle.open(source)
    from clipdiet.pipeline.export import export

    return Bundle.open(export(source, scratch / "bundle", [kind], floor=floor).bundle)
