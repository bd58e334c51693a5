"""`clipdiet export`: a verified bundle, with the figures of its own files."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from clipdiet import progress
from clipdiet.data.folders import spread
from clipdiet.export.bundle import Contents, check_target, record_figures, write_bundle
from clipdiet.export.formats import ALL_FORMATS, as_formats, embedder, runtime_name
from clipdiet.export.verify import Verification, verify
from clipdiet.pipeline.probe import Embedded, Probe
from clipdiet.pipeline.report import report_path, write_report
from clipdiet.pipeline.run import Run, open_student
from clipdiet.runtime.manifest import SUFFIXES, Bundle, Figures
from clipdiet.runtime.model import text_feeds
from clipdiet.runtime.tokens import Tokenizer
from clipdiet.storage import StrPath, replacing_folder

_VERIFIED_PHOTOS, _VERIFIED_TEXTS = 16, 32


@dataclass(frozen=True)
class Exported:
    bundle: str
    formats: tuple[str, ...]
    parameters: int
    figures: tuple[Figures, ...]
    notes: tuple[str, ...]
    verification: Verification
    report: str
    advice: tuple[str, ...]


def export(source: StrPath, output: StrPath, formats: Iterable[str] = ALL_FORMATS) -> Exported:
    """Write a run, a bundle or `starter` as the bundle `output`, with its report beside it.

    The bundle is written aside and takes its place only once it has passed `verify`. Otherwise
    `CheckFailed` is raised, and whatever was at `output` is still there.
    """
    kinds, target, student = as_formats(formats), Path(output), open_student(source)
    check_target(target)
    report, contents = report_path(target), Contents.read(student)
    run = Run.open(source) if Run.is_at(source) else None
    probe = run.probe().only_held_out() if run else None
    with replacing_folder(target) as fresh:
        bundle = write_bundle(fresh, contents, kinds)
        if run and probe:
            photos = [Image.fromarray(pixels) for pixels in probe.pixels[:_VERIFIED_PHOTOS]]
            checked = verify(fresh, photos, spread(probe.queries, _VERIFIED_TEXTS)).require()
            result, measured = run.result(), dict(_measure(bundle, contents, probe))
            figures = [probe.figures(name, embedded) for name, embedded in measured.items()]
            figures += [f for f in result.figures if f.model != "trained"]
            seen = result, probe, next(iter(measured.values()))
        else:
            checked, seen = verify(fresh).require(), None
            absent = tuple(kind for kind in ALL_FORMATS if kind not in kinds)
            figures = [f for f in student.manifest.figures if not f.model.startswith(absent)]
        manifest = record_figures(bundle, figures)
        check_target(target)
    write_report(report, Bundle(target, manifest), checked, seen)
    advice = seen[0].diagnostics.advice if seen and seen[0].diagnostics else ()
    facts = manifest.parameters, manifest.figures, manifest.notes
    return Exported(str(target), kinds, *facts, checked, str(report), advice)


def _measure(bundle: Bundle, contents: Contents, probe: Probe) -> Iterator[tuple[str, Embedded]]:
    """Each format's files on the held-out photos, and the first format's through the codebook."""
    towers, codebook, kinds = contents.towers, contents.codebook, bundle.manifest.formats
    feeds = list(text_feeds(probe.queries, Tokenizer(contents.tokenizer), towers.embeddings))
    with progress.task("Measuring", len(kinds)) as advance:
        for kind in kinds:
            image, text = (
                embedder(kind, bundle.folder / (tower + SUFFIXES[kind]), graph)
                for tower, graph in towers.graphs.items()
            )
            embedded = Embedded(image({"pixels": p[None]} for p in probe.pixels), text(feeds))
            yield f"{kind} in {runtime_name(kind)}", embedded
            if codebook and kind == kinds[0]:
                stored = Embedded(
                    codebook.decode(codebook.encode(embedded.photos)), embedded.queries
                )
                yield f"{kind}, photos as {codebook.code_bytes}-byte codes", stored
            advance(1)
