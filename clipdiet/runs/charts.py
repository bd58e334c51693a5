"""The pictures of a run's diagnostics and of its report, as SVG."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clipdiet.distill.train.trainer import Curve
from clipdiet.runs.diagnostics import EDGES, Diagnostics, Similarities

Panel = Callable[[Axes], None]

_COLUMNS, _WIDTH, _HEIGHT = 3, 3.3, 2.4


def diagnostics_panels(diagnostics: Diagnostics, with_cosines: bool = True) -> dict[str, Panel]:
    """Each stage's losses and each model's cosines, by what they show."""
    models = {"Teacher": diagnostics.teacher, "Student": diagnostics.student}
    return {
        f"The losses of the {stage} stage": partial(_losses, stage, curve)
        for stage, curve in diagnostics.curves.items()
    } | {
        f"{name}: the cosines of matched and unmatched pairs": partial(_cosines, name, cosines)
        for name, cosines in models.items()
        if with_cosines
    }


def bytes_panel(overlaps: Mapping[int, float]) -> Panel:
    """The overlap with exact search against the bytes that a photo takes."""

    def draw(axes: Axes) -> None:
        axes.semilogx([*overlaps], [*overlaps.values()], "o-")
        axes.set_xticks([*overlaps], map(str, overlaps))
        axes.set(xlabel="Bytes a photo", ylabel="Overlap with exact search", ylim=(0, 1.05))
        axes.minorticks_off()

    return draw


def chart(panels: Sequence[Panel]) -> str:
    """Draw `panels` in a grid, as the text of an SVG file."""
    columns = min(_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / _COLUMNS)
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure(figsize=(columns * _WIDTH, rows * _HEIGHT), layout="constrained")
        for place, draw in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            draw(axes)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _losses(stage: str, curve: Curve, axes: Axes) -> None:
    axes.plot(range(1, 1 + len(curve.training)), curve.training, ".-", label="training")
    axes.plot(curve.validation, ".-", label="validation")
    axes.locator_params("x", integer=True, nbins=4, min_n_ticks=1)
    axes.set(title=f"Stage: {stage}", xlabel="Round", ylabel="Loss")
    axes.legend(frameon=False)


def _cosines(name: str, cosines: Similarities, axes: Axes) -> None:
    axes.stairs(cosines.unmatched, EDGES, fill=True, alpha=0.6, color="grey", label="unmatched")
    axes.stairs(cosines.matched, EDGES, fill=True, alpha=0.6, color="green", label="matched")
    title = f"{name}: modality gap {cosines.modality_gap:.2f}"
    axes.set(title=title, xlabel="Cosine", ylabel="Share of pairs")
    axes.legend(frameon=False)
