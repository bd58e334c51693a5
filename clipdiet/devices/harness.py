"""Measure a bundle or a classifier on one back end, in a new process for a true cold start."""

import json
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from clipdiet.data.folders import list_folder, spread
from clipdiet.devices.golden import Golden, check_classifier, check_golden
from clipdiet.errors import ClipdietError, CpuFallback
from clipdiet.runtime.backends import Accelerator, Backend
from clipdiet.runtime.card import format_of
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.index.index import Index
from clipdiet.runtime.latency import milliseconds
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import load_pixels
from clipdiet.runtime.tiles import Layout

SEARCHED = 100_000

_QUERY = "a dog on a beach"
_PHOTOS = 24
_PHOTO_SIZE = (4000, 3000)
_PATIENCE_MS = 5000


@dataclass(frozen=True)
class Trial:
    """What to measure, and how."""

    bundle: str
    backend: Backend
    accelerator: Accelerator | None
    threads: int | None
    runs: int
    photos: str | None


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p95_ms: float


@dataclass(frozen=True)
class Measured:
    """The figures of one trial."""

    fallback: str | None
    golden: Golden
    cold_start_ms: float
    """From starting Python to the first query's embedding, or a classifier's first result."""
    image: Latency
    text: Latency | None
    search: Latency | None
    """Of one query among `SEARCHED` random codes. A classifier has neither."""
    photos_a_second: float
    """With decoding, of the folder that was given or else of 12-megapixel JPEGs."""
    peak_megabytes: float | None


def measure(trial: Trial, golden: Image.Image) -> Measured | str:
    """Run a trial in a new process, which is all that a driver's crash can take down.

    `golden` is the golden picture. Returns the figures, or why there are none.
    """
    command = [sys.executable, "-m", __name__, json.dumps(asdict(trial))]
    with TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        golden.save(Path(scratch, "golden.bmp"))
        golden.resize(_PHOTO_SIZE, Image.Resampling.NEAREST).save(Path(scratch, "photo.jpg"))
        done = subprocess.run([*command, result, str(time.time())], capture_output=True, text=True)
        if done.returncode:
            return done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
        return TypeAdapter(Measured).validate_json(result.read_bytes())


def _measure(trial: Trial, scratch: Path, started: float) -> Measured:
    if format_of(Path(trial.bundle)):
        return _measure_classifier(trial, scratch, started)
    warnings.simplefilter("ignore", CpuFallback)
    model = Model.load(trial.bundle, trial.backend, trial.threads, trial.accelerator)
    query = model.encode_texts([_QUERY])
    cold = 1e3 * (time.time() - started)
    latency = partial(_latency, trial)
    golden = check_golden(model)
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (1, model.image_size, model.image_size, 3), np.uint8)
    image = latency(lambda: model.encode_pixels(pixels))
    text = latency(lambda: model.encode_texts([_QUERY]))
    with Index.create(scratch / "index", model.codebook) as index:
        codes = rng.integers(0, 256, (SEARCHED, model.codebook.code_bytes), np.uint8)
        index.add_codes(np.arange(SEARCHED), codes)
        search = latency(lambda: index.search(query, threads=trial.threads))
    rate = _photos_a_second(
        lambda x: len(model.encode_readable(x).positions), trial, scratch, image
    )
    return Measured(
        model.fallback, golden, round(cold), image, text, search, rate, _peak_megabytes()
    )


def _measure_classifier(trial: Trial, scratch: Path, started: float) -> Measured:
    classifier = Classifier.load(trial.bundle, trial.threads, trial.accelerator)
    cold = round(1e3 * (time.time() - started))
    card = classifier.card
    pixels = load_pixels(scratch / "golden.bmp", card.image_size, card.image_filter)[None]
    golden = check_classifier(classifier, pixels)
    tile = _latency(trial, lambda: classifier.outputs(pixels))

    def judge(frames: list[Path]) -> int:
        return sum(not verdict.error for verdict in classifier.classify_all(frames))

    if not trial.photos:  # The made-up photo need not hold the region, or suit the tiles.
        classifier = classifier.using(Layout(aspects=None))
    rate = _photos_a_second(judge, trial, scratch, tile)
    return Measured(classifier.fallback, golden, cold, tile, None, None, rate, _peak_megabytes())


def _latency(trial: Trial, work: Callable[[], object]) -> Latency:
    times = milliseconds(work, trial.runs, _PATIENCE_MS)
    return Latency(*np.percentile(times, [50, 95]).round(3).tolist())


def _photos_a_second(
    work: Callable[[list[Path]], int], trial: Trial, scratch: Path, one: Latency
) -> float:
    """`work` takes photos, and says how many it could read."""
    count = max(2, min(trial.runs, _PHOTOS, int(_PATIENCE_MS / one.p50_ms)))
    if trial.photos:
        photos = spread(list_folder(Path(trial.photos)).photos, count)
    else:
        photos = [scratch / "photo.jpg"] * count
    began = time.perf_counter()
    read = work(photos)
    return round(read / (time.perf_counter() - began), 2)


def _peak_megabytes() -> float | None:
    """This process's peak memory. On Linux, getrusage would count the parent that started it."""
    status = Path("/proc/self/status")
    if found := status.exists() and re.search(r"VmHWM:\s*(\d+) kB", status.read_text()):
        return round(int(found[1]) * 1024 / 1e6, 1)
    if sys.platform == "darwin":
        import resource

        return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1)
    return None


if __name__ == "__main__":
    _, given, output, launched = sys.argv
    try:
        figures = _measure(
            TypeAdapter(Trial).validate_json(given), Path(output).parent, float(launched)
        )
    except ClipdietError as error:
        sys.exit(str(error))
    Path(output).write_text(json.dumps(asdict(figures)))
