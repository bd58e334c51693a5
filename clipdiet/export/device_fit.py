"""Check that a bundle fits a device: against its profile, and with its compiler if it has one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clipdiet import progress
from clipdiet.devices import float16, qnn, rknn, vela
from clipdiet.devices.check import check
from clipdiet.devices.profile import Profile
from clipdiet.errors import CheckFailed
from clipdiet.export.formats import file_format
from clipdiet.export.formats.ports import output_ports
from clipdiet.quant.graph import Graph
from clipdiet.quant.simulate import simulate_outputs
from clipdiet.runtime.backends import Feed, Outputs
from clipdiet.runtime.bundle import SUFFIXES, Finding
from clipdiet.runtime.encoder import Vectors, unit


def require_compiler(profile: Profile) -> None:
    """Raise if the profile names a compiler that is not installed."""
    for target, compiler in ((profile.vela, vela), (profile.qnn, qnn), (profile.rknn, rknn)):
        if target:
            compiler.require()


def examine_all(
    graphs: Mapping[str, Graph], feeds: Mapping[str, Sequence[Feed]], profiles: Sequence[Profile]
) -> list[Finding]:
    """Write the files that the profiles' compilers need, and `examine` the graphs on each."""
    findings: list[Finding] = []
    with TemporaryDirectory() as scratch, progress.task("Compiling", len(profiles)) as advance:
        folder = Path(scratch)
        for kind in {profile.format for profile in profiles if profile.has_compiler}:
            for tower, graph in graphs.items():
                file_format(kind).write(graph, folder / (tower + SUFFIXES[kind]))
        for number, profile in enumerate(profiles):
            findings += examine(folder, graphs, feeds, profile, folder / str(number))
            advance(1)
    return findings


def examine(
    folder: Path,
    graphs: Mapping[str, Graph],
    feeds: Mapping[str, Sequence[Feed]],
    profile: Profile,
    output: Path,
) -> Iterator[Finding]:
    """Run every check that the profile has on each tower.

    `folder` holds the towers in the profile's format. Compiled files go into `output`.
    """
    for tower, graph in graphs.items():
        model = folder / (tower + SUFFIXES[profile.format])
        yield from check(graph.topology, profile, tower, graph.wide)
        if profile.has_compiler:
            output.mkdir(exist_ok=True)
        if profile.vela:
            yield from vela.compile_model(model, profile, tower, output)
        for target, compiler in ((profile.qnn, qnn), (profile.rknn, rknn)):
            if target:
                cosine = partial(_lowest_cosine, graph, feeds[tower])
                yield from compiler.compile_model(
                    model, profile, tower, output, feeds[tower], cosine
                )
        if profile.format == "coreml":
            replayed = _replayed_peaks(model, feeds[tower]) if model.exists() else None
            yield float16.audit(graph, feeds[tower], profile.name, tower, replayed)


def _replayed_peaks(model: Path, feeds: Sequence[Feed]) -> dict[str, float]:
    from clipdiet.export.formats.coreml_replay import peaks  # It loads coremltools.

    return peaks(model, feeds)


def _lowest_cosine(graph: Graph, feeds: Sequence[Feed], runs: Sequence[Outputs]) -> float:
    """How well a compiled file's `runs` agree with the simulation, on the worst of `feeds`."""
    ports = output_ports(graph).values()

    def joined(outputs: Outputs) -> Vectors:
        return unit(np.concatenate([port.steps(outputs[port.name]).ravel() for port in ports]))

    pairs = zip(runs, feeds, strict=True)
    return min(float(joined(run) @ joined(simulate_outputs(graph, feed))) for run, feed in pairs)


def require_fit(
    findings: Iterable[Finding],
    subject: str = "the student",
    cure: str = "`clipdiet explore` finds one that does",
) -> tuple[Finding, ...]:
    """Return the findings, or raise if one of them failed."""
    found = tuple(findings)
    if failed := [finding for finding in found if not finding.passed]:
        reasons = "; ".join(f"{f.tower} {f.subject}: {f.summary}" for f in failed)
        raise CheckFailed(
            f"{subject} does not fit {failed[0].device} ({reasons}). {cure}, and a copy of the "
            "profile can have other budgets."
        )
    return found
