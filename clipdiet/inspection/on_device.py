"""Check a classifier on devices."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from clipdiet.devices import micro
from clipdiet.devices.profile import Profile
from clipdiet.export.device_fit import examine_all
from clipdiet.export.formats import file_format
from clipdiet.inspection.checks import golden_pixels
from clipdiet.quant.graph import Graph
from clipdiet.runtime.bundle import Finding
from clipdiet.runtime.card import Card

_NAME = "classifier"


def findings(graph: Graph, card: Card, profiles: Sequence[Profile]) -> list[Finding]:
    """Run every check that each profile has on a classifier."""
    feed = {"pixels": golden_pixels(card)}
    found = examine_all({_NAME: graph}, {_NAME: [feed]}, profiles)
    boards = [profile.name for profile in profiles if profile.vela]
    # TFLite Micro lacks some of a transformer's operators, and leaves those to the NPU.
    if boards and micro.is_installed() and not graph.wide:
        with TemporaryDirectory() as scratch:
            file_format("tflite").write(graph, path := Path(scratch, "classifier.tflite"))
            found += micro.examine(path, graph, feed, boards, _NAME)
    order = [profile.name for profile in profiles]
    return sorted(found, key=lambda finding: order.index(finding.device))
