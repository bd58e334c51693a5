"""Read each file of a bundle back, and hold it to the integer graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clipdiet import progress
from clipdiet.errors import CheckFailed, InputError
from clipdiet.export import golden
from clipdiet.export.formats import embedder, file_format, runtime_name
from clipdiet.export.ports import input_ports, output_port
from clipdiet.export.readback import differences
from clipdiet.quant.graph import Graph
from clipdiet.quant.simulate import simulate
from clipdiet.quant.towers import Towers
from clipdiet.runtime.backends import Feed
from clipdiet.runtime.codebook import Codebook
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.manifest import SUFFIXES, TOKEN_FILES, TOKENIZER_FILE, Bundle, Format
from clipdiet.runtime.model import text_feeds
from clipdiet.runtime.pixels import Photo, load_pixels
from clipdiet.runtime.tokens import Tokenizer
from clipdiet.storage import StrPath

# Core ML computes in float16 between its 8-bit values, and so rounds some of them the other way.
LOWEST_COSINE: dict[Format, float] = {"onnx": 0.999, "tflite": 0.999, "coreml": 0.99}
# Runtimes round a few results of the other operators differently. From there on the two carry
# independent rounding noise, so they are as far apart as each is from the float student.
LOWEST_INEXACT_COSINE = 0.98


@dataclass(frozen=True)
class FileCheck:
    file: str
    runtime: str
    inputs: int
    lowest_cosine: float | None
    """Against the integer simulation. None if the file could not be run."""


@dataclass(frozen=True)
class Verification:
    ok: bool
    files: tuple[FileCheck, ...]
    faults: tuple[str, ...]

    @property
    def summary(self) -> str:
        more = f"; and {len(self.faults) - 3} more" if self.faults[3:] else ""
        return f"verification failed: {'; '.join(self.faults[:3])}{more}"

    def require(self) -> "Verification":
        if not self.ok:
            raise CheckFailed(self.summary)
        return self


def verify(
    source: StrPath, photos: Sequence[Photo] = (), texts: Sequence[str] = ()
) -> Verification:
    """Check a bundle on its golden inputs, and on any `photos` and `texts` besides."""
    bundle, faults, damaged = Bundle.open(source), [], set()
    manifest = bundle.manifest
    for name in dict.fromkeys([*manifest.files, "image.graph", "text.graph"]):
        try:
            bundle.read(name)
        except InputError as error:
            faults.append(str(error))
            damaged.add(name)
    if damaged & {"image.graph", "text.graph", *TOKEN_FILES}:
        return Verification(False, (), tuple(faults))
    if not damaged:
        Codebook.load(bundle.folder)

    towers, tokenizer = Towers.load(bundle.folder), Tokenizer(bundle.read(TOKENIZER_FILE).decode())
    pictures = [golden.picture(), golden.picture(1, (320, 480)), *photos]
    feeds: dict[str, list[Feed]] = {
        "image": [{"pixels": load_pixels(p, manifest.image_size)[None]} for p in pictures],
        "text": list(text_feeds([*golden.SENTENCES, *texts], tokenizer, towers.embeddings)),
    }
    checks = []
    with progress.task("Verifying", 2 * len(manifest.formats)) as advance:
        for tower, graph in towers.graphs.items():
            stated = getattr(manifest, tower)
            actual = towers.fingerprint(tower), input_ports(graph), output_port(graph)
            if (stated.fingerprint, stated.inputs, stated.output) != actual:
                faults.append(
                    f"manifest.json: the {tower} tower's shapes or scales are not its own"
                )
            steps = np.concatenate([simulate(graph, feed) for feed in feeds[tower]])
            expected = unit(steps.astype(np.float32) - output_port(graph).zero_point)
            for kind in manifest.formats:
                file = tower + SUFFIXES[kind]
                cosine, found = _check_file(bundle, file, kind, graph, feeds[tower], expected)
                checks.append(FileCheck(file, runtime_name(kind), len(expected), cosine))
                faults += [f"{file}: {fault}" for fault in found]
                advance(1)
    return Verification(not faults, tuple(checks), tuple(faults))


def _check_file(
    bundle: Bundle, file: str, kind: Format, graph: Graph, feeds: list[Feed], expected: Vectors
) -> tuple[float | None, list[str]]:
    reader = file_format(kind)
    faults: list[str] = []
    try:
        faults += differences(reader.read(bundle.folder / file), graph)
        actual = embedder(kind, bundle.folder / file, graph)(feeds)
        cosine = min(1.0, float(np.nan_to_num((actual * expected).sum(1)).min()))
    except ImportError:
        raise
    except Exception as error:  # Whatever a runtime makes of a broken file is a finding.
        reason = str(error).strip().partition("\n")[0]
        return None, [*faults, f"cannot be read or run ({type(error).__name__}: {reason})"]
    lowest = LOWEST_COSINE[kind] if graph.topology.exact else LOWEST_INEXACT_COSINE
    if cosine < lowest:
        faults.append(f"cosine {cosine:.4f} with the simulation, below {lowest}")
    return round(cosine, 6), faults
