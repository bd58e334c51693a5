"""Read each file of a bundle back, and hold it to the integer graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clipdiet import progress
from clipdiet.errors import CheckFailed, InputError, Skipped
from clipdiet.export import golden
from clipdiet.export.formats import embedder, file_format, runtime_name
from clipdiet.export.formats.ports import input_ports, output_port
from clipdiet.export.formats.readback import differences
from clipdiet.export.packaged import tower_folder
from clipdiet.quant.graph import Graph
from clipdiet.quant.simulate import simulate
from clipdiet.quant.towers import Towers
from clipdiet.runtime.backends import Feed
from clipdiet.runtime.bundle import (
    SUFFIXES,
    TOKEN_FILES,
    Bundle,
    Format,
    lowest_cosine,
)
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.model import text_feeds
from clipdiet.runtime.pixels import Photo, load_pixels
from clipdiet.runtime.pq.codebook import Codebook
from clipdiet.runtime.tokens import Vocabulary
from clipdiet.storage import StrPath


@dataclass(frozen=True)
class FileCheck:
    """How one exported file did in its runtime."""

    file: str
    runtime: str
    inputs: int
    lowest_cosine: float | None
    """Against the integer simulation. None if the file could not be run, or is a classifier."""
    mean_steps: float | None = None
    """For a classifier: how far its worst output is from the simulation's."""


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. Each fault is a sentence that names its file."""

    ok: bool
    files: tuple[FileCheck, ...]
    faults: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()

    @property
    def summary(self) -> str:
        more = f"; and {len(self.faults) - 3} more" if self.faults[3:] else ""
        return f"verification failed: {'; '.join(self.faults[:3])}{more}"

    def require(self) -> "Verification":
        """Raise if the bundle failed."""
        if not self.ok:
            raise CheckFailed(self.summary)
        return self


def verify(
    source: StrPath, photos: Sequence[Photo] = (), texts: Sequence[str] = ()
) -> Verification:
    """Check a bundle on its golden inputs, and on any `photos` and `texts` besides."""
    bundle = Bundle.open(source)
    manifest = bundle.manifest
    damaged = _damaged_files(bundle)
    faults = list(damaged.values())
    if damaged.keys() & {"image.graph", "text.graph", *TOKEN_FILES}:
        return Verification(False, (), tuple(faults))
    if not damaged:
        Codebook.load(bundle.folder)

    for kind in manifest.formats:
        file_format(kind)  # A missing package should not show only after the work.
    towers = Towers.load(bundle.folder)
    checks = []
    feeds = golden_feeds(towers, bundle.read_vocabulary(), photos, texts)
    steps = 2 * len(manifest.formats)
    with tower_folder(bundle) as folder, progress.task("Verifying", steps) as advance:
        for tower, graph in towers.graphs.items():
            stated = getattr(manifest, tower)
            actual = towers.fingerprint(tower), input_ports(graph), output_port(graph)
            if (stated.fingerprint, stated.inputs, stated.output) != actual:
                faults.append(
                    f"manifest.json: the {tower} tower's shapes or scales are not its own"
                )
            expected = simulated(graph, feeds[tower])
            for kind in manifest.formats:
                file = tower + SUFFIXES[kind]
                cosine, found = _check_file(folder / file, kind, graph, feeds[tower], expected)
                checks.append(FileCheck(file, runtime_name(kind), len(expected), cosine))
                faults += [f"{file}: {fault}" for fault in found]
                advance(1)
    return Verification(not faults, tuple(checks), tuple(faults))


def _damaged_files(bundle: Bundle) -> dict[str, str]:
    """Each file that is missing or fails its checksum, with the reason."""
    damaged = {}
    for name in dict.fromkeys([*bundle.manifest.files, "image.graph", "text.graph"]):
        try:
            bundle.read(name)
        except InputError as error:
            damaged[name] = str(error)
    return damaged


def golden_feeds(
    towers: Towers, vocabulary: Vocabulary, photos: Sequence[Photo] = (), texts: Sequence[str] = ()
) -> dict[str, list[Feed]]:
    """Each tower's golden inputs, and then those of `photos` and `texts`."""
    pictures = [golden.picture(), golden.picture(1, (320, 480)), *photos]
    size = towers.image.topology.shapes["pixels"][0]
    sentences = [*golden.SENTENCES, *texts]
    return {
        "image": [{"pixels": load_pixels(picture, size)[None]} for picture in pictures],
        "text": list(text_feeds(sentences, vocabulary.tokenizer(), towers.embeddings)),
    }


def simulated(graph: Graph, feeds: Sequence[Feed]) -> Vectors:
    """The simulation's unit vectors, [feeds, dim]."""
    steps = np.concatenate([simulate(graph, feed) for feed in feeds])
    return unit(steps.astype(np.float32) - output_port(graph).zero_point)


def _check_file(
    path: Path, kind: Format, graph: Graph, feeds: list[Feed], expected: Vectors
) -> tuple[float | None, list[str]]:
    """Read one file back and run it. Returns its lowest cosine with `expected`, and its faults."""
    reader = file_format(kind)
    faults: list[str] = []
    try:
        faults += differences(reader.read(path), graph)
        actual = embedder(kind, path, graph)(feeds)
        cosine = min(1.0, float(np.nan_to_num((actual * expected).sum(1)).min()))
    except ImportError:
        raise
    except Exception as error:  # Whatever a runtime makes of a broken file is a finding.
        reason = str(error).strip().partition("\n")[0]
        return None, [*faults, f"cannot be read or run ({type(error).__name__}: {reason})"]
    lowest = lowest_cosine(kind, graph.exact)
    if cosine < lowest:
        faults.append(f"cosine {cosine:.4f} with the simulation, below {lowest}")
    return round(cosine, 6), faults
