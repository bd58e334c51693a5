"""Join a fitted head to its image tower. labels.py and examples.py fit the heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clipdiet.errors import InputError, Skipped
from clipdiet.export.formats.ports import output_port
from clipdiet.inspection.features import FeatureExtractor
from clipdiet.inspection.head import joined
from clipdiet.quant.graph import Graph
from clipdiet.quant.simulate import simulate_outputs
from clipdiet.runtime.backends import Runner
from clipdiet.runtime.bundle import Finding
from clipdiet.runtime.card import Card
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.pixels import Pixels

_MOST_CLASSES = 1000
GOOD_NAMES = ("good", "ok", "normal", "pass")


@dataclass(frozen=True)
class FittedClassifier:
    """A classifier, with what its export needs and what the user should be told."""

    classifier: Classifier
    graph: Graph | None = None
    """What `classifier` runs, and an export writes. None for the teacher."""
    notes: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    check_inputs: Callable[[], Sequence[Pixels]] = tuple
    """Reads a few of the examples, to check an exported file on."""
    findings: tuple[Finding, ...] = ()


def good_class(names: Sequence[str], good: str | None) -> str | None:
    """Check the classes, and return the good one: `good`, or else one with a name like "ok"."""
    if len(names) > _MOST_CLASSES:
        raise InputError(f"there are {len(names)} classes, and the most is {_MOST_CLASSES}")
    if good is not None and good not in names:
        raise InputError(f"the good class {good!r} is not among {', '.join(names)}")
    return good or next((name for name in names if name.casefold() in GOOD_NAMES), None)


def attach_head(extractor: FeatureExtractor, head: Graph, **card_fields: Any) -> FittedClassifier:
    """Put `head` on the image tower, and write the card."""
    head, tower = replace(head, output_name="scores"), extractor.tower
    card = Card(
        output=output_port(head),
        image_size=tower.size,
        image_filter=tower.image_filter,
        image_tower=tower.fingerprint,
        ingredients=tower.ingredients,
        **card_fields,
    )
    if extractor.graph is None:
        run = Runner(lambda feed: simulate_outputs(head, extractor.run(feed)))
        return FittedClassifier(Classifier(card, run))
    graph = joined(extractor.graph, head)
    return FittedClassifier(Classifier(card, extractor.runner(graph)), graph)
