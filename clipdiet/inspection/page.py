"""A classifier's judgement as one page: the figures, the threshold curve and the worst frames."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from clipdiet.inspection.heatmaps import drawn
from clipdiet.inspection.judge import Judged, Judgement
from clipdiet.pages import PICTURES_HEAD, inline_picture, write_page
from clipdiet.runtime.classifier import Classifier

_SHOWN, _SIDE = 12, 320
_WIDTH, _HEIGHT, _MARGIN = 600, 240, 40
_LINES = {"scrap_rate": ("good parts scrapped", "#d80"), "escape_rate": ("defects passed", "#26c")}


def figures(found: Judgement) -> list[list[str]]:
    """The figures that could be measured, each with its name."""
    rows = [
        ("AUROC", found.auroc, ""),
        ("Pixel AUROC", found.pixel_auroc, ""),
        ("Good parts scrapped", found.scrap_rate, "%"),
        ("Defects passed", found.escape_rate, "%"),
        ("Right label", found.accuracy if _has_classes(found) else None, "%"),
    ]
    return [[name, f"{value:.1f}{unit}"] for name, value, unit in rows if value is not None]


def kinds(found: Judgement) -> list[list[str]]:
    """A table of the subfolders, with its header."""
    header = ["", "Frames", "Passed", "Right label"]
    counts = ((x.name, x.frames, x.passed, x.named) for x in found.kinds)
    rows = [header, *(["" if cell is None else str(cell) for cell in row] for row in counts)]
    shown = True, True, found.kinds[0].passed is not None, _has_classes(found)
    return [[cell for cell, wanted in zip(row, shown, strict=True) if wanted] for row in rows]


def _has_classes(found: Judgement) -> bool:
    return any(kind.named is not None and not kind.good for kind in found.kinds)


def write_judgement(
    path: Path, title: str, found: Judgement, rows: Sequence[Judged], classifier: Classifier
) -> None:
    """Write the page. It holds small copies of the worst frames."""
    parts = [
        f"<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>",
        f"<p>{found.frames} frames, at a limit of {found.limit:.3g}.</p>",
        _table(figures(found)),
        _table(kinds(found)),
    ]
    if found.curve:
        parts += ["<h2>At other limits</h2>", _chart(found)]
    ranked = sorted(rows, key=lambda row: row.defect)
    if classifier.card.good:
        worst = {
            "The defects that look best": [row for row in ranked if not row.good],
            "The good parts that look worst": [row for row in reversed(ranked) if row.good],
        }
    else:
        wrong = (row for row in ranked if (row.label or "").casefold() != row.kind.casefold())
        worst = {"Frames with another label": list(wrong)}
    for heading, own in worst.items():
        if own:
            cards = "\n".join(_figure(row, classifier) for row in own[:_SHOWN])
            parts.append(f"<h2>{heading}</h2>\n<main>\n{cards}\n</main>")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_page(path, PICTURES_HEAD + "\n".join(parts) + "\n")


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = ("".join(f"<td><bdi>{escape(cell)}</bdi></td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _chart(found: Judgement) -> str:
    """Both rates against the limit, as SVG."""
    low = min(found.curve[0].limit, found.limit) - 0.05
    high = max(found.curve[-1].limit, found.limit) + 0.05

    def x(limit: float) -> str:
        return f"{_WIDTH * (limit - low) / (high - low):.1f}"

    def y(rate: float) -> str:
        return f"{_HEIGHT * (1 - rate / 100):.1f}"

    marks = []
    for rate in range(0, 101, 25):
        marks.append(f'<path d="M0 {y(rate)}H{_WIDTH}" stroke="#8884"/>')
        marks.append(f'<text x="-6" y="{y(rate)}" dy="4" text-anchor="end">{rate}%</text>')
    for limit in (quarter / 4 for quarter in range(17) if low <= quarter / 4 <= high):
        marks.append(
            f'<text x="{x(limit)}" y="{_HEIGHT + 18}" text-anchor="middle">{limit:g}</text>'
        )
    marks.append(f'<path d="M{x(found.limit)} 0V{_HEIGHT}" stroke="#888" stroke-dasharray="4"/>')
    for number, (rate_name, (label, colour)) in enumerate(_LINES.items()):
        steps = "".join(f"H{x(p.limit)}V{y(getattr(p, rate_name))}" for p in found.curve)
        path = f"M0 {number * _HEIGHT}{steps}H{_WIDTH}"
        marks.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        marks.append(f'<text x="{170 * number}" y="-14" fill="{colour}">{label}</text>')
    box = f"{-_MARGIN} {-_MARGIN} {_WIDTH + 2 * _MARGIN} {_HEIGHT + 2 * _MARGIN}"
    style = f'fill="currentColor" font-size="12" style="max-width: {_WIDTH + 2 * _MARGIN}px"'
    return f'<svg viewBox="{box}" role="img" {style}>{"".join(marks)}</svg>'


def _figure(row: Judged, classifier: Classifier) -> str:
    verdict, picture = classifier.inspect(row.path)
    shown = f"<p>{escape(str(verdict.error))}</p>"
    if picture:
        small = drawn(picture, verdict, classifier.limit, _SIDE)
        shown = f'<img src="{inline_picture(small)}" alt="">'
    name, label = escape(f"{row.kind}/{row.path.name}"), escape(row.label or "none of these")
    note = f"<small>defect {row.defect:.2f}, <bdi>{label}</bdi></small>"
    return f"<figure>{shown}<figcaption><bdi>{name}</bdi>{note}</figcaption></figure>"
