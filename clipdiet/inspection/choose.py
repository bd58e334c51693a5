"""Choose the image tower for a folder of examples: the best that its device allows."""

from collections.abc import Iterator
from dataclasses import replace

from clipdiet.devices.check import check
from clipdiet.devices.profile import Profile
from clipdiet.inspection.fit import FittedClassifier
from clipdiet.inspection.task import Task
from clipdiet.inspection.tower import ImageTower, with_patches
from clipdiet.quant.graph import Graph
from clipdiet.runtime.bundle import Bundle


def towers_for(
    task: Task, given: ImageTower | None, size: int | None, profile: Profile | None
) -> Iterator[ImageTower]:
    """The towers to try, from the best on: at a size that suits the examples, and at their own.

    `small` finds more defects, and `starter` sorts classes as well in far less time.
    """
    side = task.tile_side() if task.good else 0
    if task.good and not given:
        small = ImageTower.of_bundle(Bundle.open("small"))
        if profile is None or _may_fit(small, profile):
            yield small.at(small.size_for(side) if size is None else size)
    tower = given or ImageTower.of_bundle(Bundle.open("starter"))
    sizes = [tower.size_for(side), tower.size] if size is None else [size]
    yield from map(tower.at, dict.fromkeys(sizes))


def _may_fit(tower: ImageTower, profile: Profile) -> bool:
    """Whether the part of `tower` that an inspector takes passes the checks without a compiler."""
    assert isinstance(tower.source, Graph)
    graph = with_patches(tower.source)[0]
    return all(finding.passed for finding in check(graph.topology, profile, "", graph.wide))


def first_that_fits(fits: Iterator[FittedClassifier], profile: Profile | None) -> FittedClassifier:
    """The first classifier that passes every check of `profile`. Raises if none does."""
    if profile is None:
        return next(fits)
    from clipdiet.export.device_fit import require_compiler, require_fit  # They load onnx.
    from clipdiet.inspection.on_device import findings

    require_compiler(profile)
    for fitted in fits:
        assert fitted.graph
        found = findings(fitted.graph, fitted.classifier.card, [profile])
        if all(finding.passed for finding in found):
            break
    cure = "A smaller --size or --model may"
    return replace(fitted, findings=require_fit(found, "the classifier", cure))
