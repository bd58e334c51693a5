"""The report of an export: one page that needs nothing else, written beside the bundle."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from clipdiet.data.folders import spread
from clipdiet.data.metrics import top_k
from clipdiet.devices.check import check
from clipdiet.devices.profile import Profile, load_profile
from clipdiet.export.bundle import Contents
from clipdiet.export.formats import runtime_name
from clipdiet.export.verify import Verification
from clipdiet.pages import check_page, inline, inline_picture, write_page
from clipdiet.quant.towers import Towers
from clipdiet.runs.charts import Panel, bytes_panel, chart, diagnostics_panels
from clipdiet.runs.fidelity import Measured
from clipdiet.runs.forgetting import caveat
from clipdiet.runs.held_out import Embedded, HeldOutSet
from clipdiet.runtime.backends import open_onnx, open_tflite
from clipdiet.runtime.bundle import (
    FEWEST_MEASURED,
    SUFFIXES,
    TOKEN_FILES,
    Bundle,
    Figures,
    Finding,
    Format,
)
from clipdiet.runtime.latency import milliseconds
from clipdiet.runtime.pixels import Pixels
from clipdiet.runtime.pq.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook, unpack_nibbles

_SEARCHES, _HITS = 6, 5


def report_path(bundle: Path) -> Path:
    """The path of a bundle's report. Raises if a file of the user's is there."""
    path = bundle.resolve().with_name(f"{bundle.resolve().name}.html")
    check_page(path, "the report")
    return path


def write_report(
    path: Path,
    bundle: Bundle,
    contents: Contents,
    checked: Verification,
    measured: Measured | None,
) -> None:
    """Write the page about `bundle`. Only a bundle that comes from a run has been `measured`."""
    sizes = Counter[str]()
    for name in bundle.manifest.files:
        sizes[name.partition("/")[0]] += (bundle.folder / name).stat().st_size
    facts = {"name": path.stem, "manifest": bundle.manifest, "sizes": sizes, "checked": checked}
    facts["placement"] = list(_placement(contents.towers))
    facts["shipped"] = {kind: _shipped_bytes(sizes, kind) for kind in bundle.manifest.formats}
    facts["milliseconds"] = _milliseconds(bundle)
    facts["fewest"] = FEWEST_MEASURED
    if measured:
        facts["result"] = measured.result
        if diagnostics := measured.result.diagnostics:
            panels = diagnostics_panels(diagnostics, with_cosines=measured.figures[0].is_telling)
            facts["charts"] = {title: _picture(panel) for title, panel in panels.items()}
    if measured and measured.figures[0].is_telling:
        result, held_out, embedded = measured.result, measured.held_out, measured.embedded
        facts |= {"caveat": caveat(result.forgetting)}
        facts |= {"searches": list(_searches(held_out, embedded)), "captioned": held_out.captioned}
        if contents.codebook:
            found = recall_by_bytes(contents.codebook, held_out, embedded)
            facts["by_bytes"] = found
            facts["bytes_chart"] = _picture(bytes_panel({n: f.overlap for n, f in found.items()}))
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(facts)
    write_page(path, page)


def _shipped_bytes(sizes: Counter[str], kind: Format) -> int:
    """What an app ships to search with this format: the towers, the tokens and the codebook."""
    towers = [tower + SUFFIXES[kind] for tower in ("image", "text")]
    return sum(sizes[name] for name in (*towers, *TOKEN_FILES, CENTROIDS_FILE, TRANSFORMS_FILE))


def _milliseconds(bundle: Bundle) -> tuple[str, float] | None:
    """A runtime, and what a photo takes in it here. The Core ML replay's time would say nothing."""
    kinds = [kind for kind in bundle.manifest.formats if kind != "coreml"]
    if not kinds:
        return None
    run = (open_onnx if kinds[0] == "onnx" else open_tflite)(bundle.read(f"image.{kinds[0]}"))
    feed = {"pixels": np.zeros(bundle.manifest.image.inputs[0].shape, np.uint8)}
    times = milliseconds(lambda: run(feed), runs=20, patience=1000)
    return runtime_name(kinds[0]), float(np.median(times))


def recall_by_bytes(
    codebook: Codebook, held_out: HeldOutSet, embedded: Embedded
) -> dict[int, Figures]:
    """The figures of a search on the first so many bytes of each photo's code, by that number.

    They are measured against the model's own exact search, which comes last.
    """
    scan, fine = codebook.scan, codebook.fine
    exact = replace(held_out, teacher=embedded)
    packed, rest = np.hsplit(codebook.encode(embedded.photos), [codebook.scan_bytes])
    coarse = np.zeros_like(codebook.project(embedded.photos))
    coarse[:, scan.axes] = scan.look_up(unpack_nibbles(packed))
    residual = fine.look_up(rest)
    figures = {}
    for count in sorted({fine.subspaces * third // 3 for third in range(4)}):
        slots = fine.bounds[count]
        coordinates = coarse.copy()
        coordinates[:, fine.axes[:slots]] += residual[:, :slots]
        stored = Embedded(codebook.restore(coordinates), embedded.queries)
        name = "The whole code" if count == fine.subspaces else "Part of the code"
        figures[codebook.scan_bytes + count] = exact.figures(name, stored)
    return figures | {codebook.dim: exact.figures("The 8-bit embedding", embedded)}


def _placement(towers: Towers) -> Iterator[tuple[Profile, list[list[Finding]]]]:
    """Each shipped profile, with each tower's findings. It takes no compiler."""
    for path in sorted(map(str, files("clipdiet.devices").joinpath("profiles").iterdir())):
        profile = load_profile(path)
        graphs = towers.graphs.items()
        yield (
            profile,
            [[*check(graph.topology, profile, name, graph.wide)] for name, graph in graphs],
        )


def _searches(
    held_out: HeldOutSet, embedded: Embedded
) -> Iterator[tuple[str, list[tuple[str, bool]]]]:
    """Some queries, each with thumbnails of its best photos and whether they are right.

    A photo is right if the query is its caption, or without captions if the teacher has it too.
    """
    asked = spread(range(len(held_out.queries)), _SEARCHES)
    found, theirs = (top_k(x.queries[asked], x.photos, _HITS) for x in (embedded, held_out.teacher))
    right = held_out.owners[asked, None] if held_out.captioned else theirs
    for query, hits, wanted in zip(asked, found, right, strict=True):
        yield held_out.queries[query], [(_thumbnail(held_out.pixels[p]), p in wanted) for p in hits]


def _thumbnail(pixels: Pixels) -> str:
    return inline_picture(Image.fromarray(pixels).resize((160, 160)))


def _picture(panel: Panel) -> str:
    return inline("svg+xml", chart([panel]).encode())
