"""The pictures of a run's diagnostics, as SVG."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure

from clipdiet.pipeline.diagnostics import EDGES, Diagnostics


def diagnostics_chart(diagnostics: Diagnostics) -> str:
    """Each stage's losses above, and each model's cosines below."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False)[:, 0]
    for i, (stage, curve) in enumerate(diagnostics.curves.items(), 1):
        axes = above.add_subplot(1, len(diagnostics.curves), i, title=stage, xlabel="Round")
        axes.plot(range(1, 1 + len(curve.training)), curve.training, ".-", label="training")
        axes.plot(curve.validation, ".-", label="validation")
        axes.locator_params("x", integer=True, nbins=4)
        if i == 1:
            axes.set_ylabel("Loss")
            axes.legend(frameon=False, fontsize="small")
    models = {"Teacher": diagnostics.teacher, "Student": diagnostics.student}
    for axes, (name, seen) in zip(below.subplots(1, 2, sharey=True), models.items(), strict=True):
        axes.stairs(seen.unmatched, EDGES, fill=True, alpha=0.6, color="grey", label="unmatched")
        axes.stairs(seen.matched, EDGES, fill=True, alpha=0.6, color="green", label="matched")
        axes.set(title=f"{name}: gap between modalities {seen.modality_gap:.2f}", xlabel="Cosine")
        axes.legend(frameon=False, fontsize="small")
    return _svg(figure)


def _svg(figure: Figure) -> str:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()
