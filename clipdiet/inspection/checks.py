"""Hold a classifier's file to its integer graph: every weight and scale, and what it puts out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clipdiet.data.folders import spread
from clipdiet.export import golden
from clipdiet.export.formats import file_format, open_file, runtime_name
from clipdiet.export.formats.readback import differences
from clipdiet.inspection.features import blank_pictures
from clipdiet.inspection.head import Reals
from clipdiet.inspection.limit import good_scores
from clipdiet.quant.graph import Graph
from clipdiet.quant.ops import EXACT
from clipdiet.quant.simulate import simulate_outputs
from clipdiet.runtime.bundle import Format
from clipdiet.runtime.card import INEXACT_STEPS, STEPS_TO_LIMIT, Card
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.pixels import Pixels, load_pixels

# The simulation is slow, so a large graph is checked on fewer pictures.
_MULTIPLICATIONS, _FEWEST = 2e9, 3


@dataclass(frozen=True)
class ExportedFile:
    """A classifier's file, and how it compared with the simulation on `inputs` pictures."""

    file: str
    bytes: int
    runtime: str
    inputs: int
    agreeing: int
    """The inputs on which the file decides as the simulation does."""
    mean_steps: float
    """How far its worst output is from the simulation's. 0 if they are the very integers."""


def golden_pixels(card: Card) -> Pixels:
    return load_pixels(golden.picture(), card.image_size, card.image_filter)[None]


@dataclass(frozen=True, eq=False)
class Checks:
    """Pictures, from the golden one on, and the simulation's outputs for each, in steps."""

    graph: Graph
    card: Card
    pictures: Sequence[Pixels]
    expected: Sequence[dict[str, Reals]]

    @classmethod
    def of(cls, graph: Graph, card: Card, examples: Sequence[Pixels]) -> "Checks":
        most = max(_FEWEST, int(_MULTIPLICATIONS / graph.topology.multiplications))
        blanks = blank_pictures(card.image_size)[::16]
        pictures = [golden_pixels(card), *spread(examples, most), *spread(blanks, most // 3)]
        outputs = (simulate_outputs(graph, {"pixels": pixels}) for pixels in pictures)
        return cls(graph, card, pictures, list(map(card.in_steps, outputs)))

    def run(self, kind: Format, path: Path) -> tuple[ExportedFile, list[str]]:
        """Read the file at `path` back, and run it. Returns how it did, and its faults."""
        faults = list(differences(file_format(kind).read(path), self.graph))
        actual = map(Classifier(self.card, open_file(kind, path)).outputs, self.pictures)
        pairs = list(zip(actual, self.expected, strict=True))
        errors = {
            port.name: float(np.mean([np.abs(a[port.name] - b[port.name]) for a, b in pairs]))
            for port in self.card.ports
        }
        is_exact = kind == "onnx" and _is_exact(self.graph)
        for name, steps in errors.items():
            if not steps <= (0 if is_exact else _tolerance(self.card, name)):  # NaN fails too.
                faults.append(f"its output {name} is {steps:.2f} steps from the simulation's")
        size = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
        scores = self.card.output.name
        agreeing = sum(bool(a[scores].argmax() == b[scores].argmax()) for a, b in pairs)
        worst = round(max(errors.values()), 3)
        made = ExportedFile(str(path), size, runtime_name(kind), len(pairs), agreeing, worst)
        return made, faults


def _tolerance(card: Card, output: str) -> float:
    """How many steps an output may be off on average, in a runtime that rounds otherwise.

    Where parts are nearly the same, the heat map's peak is that of the rounding noise. It then
    differs between runtimes as it does between good parts.
    """
    scores = good_scores(card) if output != "heatmap" else []
    return INEXACT_STEPS + (2 * STEPS_TO_LIMIT * float(np.std(scores)) if scores else 0)


def _is_exact(graph: Graph) -> bool:
    """Whether onnxruntime should give the simulation's very integers."""
    # The head's products are by powers of two, so they round alike everywhere.
    plain = all(n.op in EXACT or n.name.startswith("head_") for n in graph.topology.nodes)
    return plain and not (graph.topology.real or graph.wide)
