"""The report of an export: one page that needs nothing else, written beside the bundle."""

import base64
import io
from importlib.resources import files
from pathlib import Path

import jinja2
from PIL import Image

from clipdiet.data.folders import spread
from clipdiet.data.metrics import top_k
from clipdiet.errors import InputError
from clipdiet.export.verify import Verification
from clipdiet.pipeline.charts import diagnostics_chart
from clipdiet.pipeline.probe import Embedded, Probe
from clipdiet.pipeline.run import Result
from clipdiet.runtime.manifest import Bundle
from clipdiet.runtime.pixels import Pixels
from clipdiet.storage import replacing

_MARK = b'<!doctype html>\n<meta name="generator" content="clipdiet">'
_SEARCHES, _HITS = 6, 5


def report_path(bundle: Path) -> Path:
    """Raises if a file of the user's is there."""
    path = bundle.resolve().with_name(f"{bundle.resolve().name}.html")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_MARK)):
        raise InputError(f"{path}: the report goes here, and this is something else. Move it away.")
    return path


def write_report(
    path: Path, bundle: Bundle, checked: Verification, run: tuple[Result, Probe, Embedded] | None
) -> None:
    """`run` has the held-out photos and their queries, and what the bundle's files make of them."""
    sizes: dict[str, int] = {}
    for name in bundle.manifest.files:
        top = name.partition("/")[0]
        sizes[top] = sizes.get(top, 0) + (bundle.folder / name).stat().st_size
    facts = {"name": path.stem, "manifest": bundle.manifest, "sizes": sizes, "checked": checked}
    if run:
        result, probe, embedded = run
        asked = spread(range(len(probe.queries)), _SEARCHES)
        found = top_k(embedded.queries[asked], embedded.photos, _HITS)
        facts["result"] = result
        facts["searches"] = [
            (probe.queries[q], [(_thumbnail(probe.pixels[p]), p == probe.owners[q]) for p in hits])
            for q, hits in zip(asked, found, strict=True)
        ]
        if result.diagnostics:
            facts["chart"] = _inline("svg+xml", diagnostics_chart(result.diagnostics).encode())
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(facts)
    with replacing(path) as file:
        file.write(_MARK + b"\n" + page.encode(errors="replace"))


def _thumbnail(pixels: Pixels) -> str:
    Image.fromarray(pixels).resize((128, 128)).save(file := io.BytesIO(), "JPEG", quality=80)
    return _inline("jpeg", file.getvalue())


def _inline(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
