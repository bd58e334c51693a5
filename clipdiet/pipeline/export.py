"""`clipdiet export`: a verified bundle, with the figures of its own files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from clipdiet.data.folders import spread
from clipdiet.devices.profile import Profile, load_profile
from clipdiet.errors import InputError
from clipdiet.export.bundle import Contents, check_target, record, write_bundle
from clipdiet.export.formats import (
    ALL_FORMATS,
    default_notes,
)
from clipdiet.export.targets import choose_formats, fit_device
from clipdiet.export.verify import Verification, verify
from clipdiet.runs.fidelity import FLOOR, check_floor, measure
from clipdiet.runs.folder import Run, open_student
from clipdiet.runs.forgetting import BeforeAfter
from clipdiet.runs.report import report_path, write_report
from clipdiet.runtime.bundle import Bundle, Figures, Finding, Format
from clipdiet.runtime.card import format_of
from clipdiet.storage import StrPath, replacing_folder, restore

_VERIFIED_PHOTOS, _VERIFIED_TEXTS = 16, 32


@dataclass(frozen=True)
class Exported:
    """What `export` wrote, and what it measured on those files."""

    bundle: str
    formats: tuple[str, ...]
    parameters: int
    figures: tuple[Figures, ...]
    notes: tuple[str, ...]
    verification: Verification
    report: str
    advice: tuple[str, ...]
    fidelity: dict[Format, dict[str, float]]
    """For each format, each tower's mean cosine with the float student on held-out data."""
    findings: tuple[Finding, ...]
    gain: tuple[BeforeAfter, ...]
    forgetting: tuple[BeforeAfter, ...]


def export(
    source: StrPath,
    output: StrPath,
    formats: Iterable[str] | None = None,
    *,
    device: StrPath | Profile | None = None,
    floor: float = FLOOR,
) -> Exported:
    """Write a run, a bundle, `starter` or `small` as the bundle `output`, with a report beside it.

    The bundle is written aside, and takes its place only once it has passed `verify`, has fitted
    `device` and, for a run, has kept a cosine of `floor` with the float student. Otherwise
    `CheckFailed` is raised, and whatever was at `output` is still there.
    """
    if format_of(Path(source)):
        raise InputError(
            f"{source}: a classifier makes no bundle. Add --for to make a kit of it, or use "
            "`clipdiet classify --classifier --export` for another format."
        )
    profile = load_profile(device) if device else None
    kinds = choose_formats(formats, profile)
    left_out = default_notes() if formats is None and profile is None else ()
    target = Path(output)
    restore(target)
    student = open_student(source)
    check_floor(floor)
    check_target(target)
    report = report_path(target)
    contents = Contents.read(student)
    run = Run.open(source) if Run.is_at(source) else None
    held_out = run.held_out_set().only_held_out() if run else None
    photos = [Image.fromarray(x) for x in held_out.pixels[:_VERIFIED_PHOTOS]] if held_out else []
    texts = spread(held_out.queries, _VERIFIED_TEXTS) if held_out else []
    with replacing_folder(target) as fresh:
        bundle = write_bundle(fresh, contents, kinds)
        checked = verify(fresh, photos, texts).require()
        findings = fit_device(fresh, contents, profile, photos, texts) if profile else ()
        measured = measure(bundle, contents, run, held_out) if run and held_out else None
        if measured:
            measured.require_floor(floor)
            figures = measured.figures
        else:
            absent = tuple(set(ALL_FORMATS) - set(kinds))
            figures = [f for f in student.manifest.figures if not f.model.startswith(absent)]
        manifest = record(bundle, figures, findings)
        check_target(target)
    write_report(report, Bundle(target, manifest), contents, checked, measured)
    return Exported(
        bundle=str(target),
        formats=kinds,
        parameters=manifest.parameters,
        figures=manifest.figures,
        notes=(*manifest.notes, *left_out),
        verification=checked,
        report=str(report),
        advice=measured.result.advice if measured else (),
        fidelity=measured.fidelity if measured else {},
        findings=findings,
        gain=measured.result.gain if measured else (),
        forgetting=measured.result.forgetting if measured else (),
    )
