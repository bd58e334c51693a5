"""Results in words, for the commands that share them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from clipdiet.cli.console import say
from clipdiet.errors import Skipped
from clipdiet.runtime.bundle import FEWEST_MEASURED, Figures, Finding, Recall

if TYPE_CHECKING:
    from clipdiet.export.verify import Verification
    from clipdiet.gallery.query import Hit
    from clipdiet.pipeline.export import Exported
    from clipdiet.runs.forgetting import BeforeAfter

_MOST_LISTED = 50


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  " + "   ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)).rstrip())


def skipped(files: Sequence[Skipped], verb: str = "Skipped", most: int = _MOST_LISTED) -> None:
    for file in files[:most]:
        say(f"{verb} {file.path}: {file.reason}")
    if len(files) > most:
        say(f"{verb} {len(files) - most} more. --json lists them all.")


def recall(figures: Recall | None) -> str:
    return f"{figures.r1:.1f} / {figures.r5:.1f} / {figures.r10:.1f}" if figures else ""


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def figures(measured: Sequence[Figures]) -> None:
    if not measured:
        return
    first = measured[0]
    if not first.is_telling:
        return say(f"Only {first.photos} photos were held out. A figure takes {FEWEST_MEASURED}.")
    say(f"On {first.photos} held-out photos and {first.queries} queries:")
    header = ["", f"Top-{first.k} overlap with the teacher", "For bare names"]
    header += ["Text to image R@1/5/10", "Image to text"] if first.text_to_image else ["", ""]
    rows = [
        [
            f.model,
            share(f.overlap),
            share(f.name_overlap),
            recall(f.text_to_image),
            recall(f.image_to_text),
        ]
        for f in measured
    ]
    table([header, *rows])


def changes(gain: Sequence["BeforeAfter"], forgetting: Sequence["BeforeAfter"]) -> None:
    from clipdiet.runs.forgetting import caveat

    if gain:
        say("Against the starting model:")
        kinds = {"Gain": gain, "Forgetting": forgetting}
        rows = [[kind, *change.cells] for kind, found in kinds.items() for change in found]
        table([["", "On", "Measure", "Before", "After", "Change"], *rows])
        say(caveat(forgetting))


def verification(checked: "Verification") -> None:
    rows = [
        [
            c.file,
            c.runtime,
            str(c.inputs),
            "" if c.lowest_cosine is None else f"{c.lowest_cosine:.5f}",
            "" if c.mean_steps is None else f"{c.mean_steps:g}",
        ]
        for c in checked.files
    ]
    say("Against the integer simulation:")
    header = ["File", "Run in", "Inputs", "Lowest cosine", "Mean steps off"]
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    table(list(zip(*columns, strict=True)))


def findings(found: Sequence[Finding]) -> None:
    rows = [
        [f.device, f.tower, f.subject, f.how, "ok" if f.passed else "NO", f.summary] for f in found
    ]
    table(rows)


def exported(result: "Exported") -> None:
    verification(result.verification)
    figures(result.figures)
    if result.figures and result.figures[0].is_telling:
        changes(result.gain, result.forgetting)
    for kind, cosines in result.fidelity.items():
        say(
            f"{kind} against the float student: "
            + ", ".join(f"{n} {x:.4f}" for n, x in cosines.items())
        )
    findings(result.findings)
    for note in (*result.notes, *result.advice):
        say(note)
    size = f"{result.parameters / 1e6:.2f}M parameters"
    say(f"Wrote and verified {result.bundle}: {', '.join(result.formats)}; {size}.")
    say(f"The report is {result.report}.")


def hits(found: Sequence["Hit"]) -> None:
    for hit in found:
        remarks = filter(None, [hit.path, hit.span, hit.missing and "(missing)"])
        say(f"{hit.relevance:5.0%}  {hit.score:6.3f}  " + "  ".join(map(str, remarks)))
