"""`clipdiet calibrate`: new activation ranges for a run's image tower, kept only if they help."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import numpy as np
import torch

from clipdiet import progress
from clipdiet.calibration import Method, ranges
from clipdiet.data.folders import read_folders, spread
from clipdiet.data.split import MIN_GROUPS, Traits, layout
from clipdiet.distill.rows import chunks
from clipdiet.distill.stages import CALIBRATION_PHOTOS
from clipdiet.distill.student import pixel_input
from clipdiet.errors import InputError, UnreadablePhoto
from clipdiet.export.bundle import Contents, draft
from clipdiet.pipeline.probe import Probe
from clipdiet.pipeline.run import Calibration, Run
from clipdiet.quant.network import Network
from clipdiet.runtime.encoder import Skipped, unit
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import Pixels, load_many
from clipdiet.storage import StrPath, as_paths

_MOST_PHOTOS = 2 * CALIBRATION_PHOTOS


@dataclass(frozen=True)
class Calibrated(Calibration):
    skipped: tuple[Skipped, ...]


def calibrate(
    run: StrPath, data: StrPath | Sequence[StrPath], method: Method = "mse"
) -> Calibrated:
    """Take ranges from some of the photos in `data`, and compare them with the run's on the others.

    They replace the run's if they bring the INT8 tower closer to its float self, and cost nothing
    on the run's held-out photos. Those photos and their copies are never used for ranges.
    """
    if method not in get_args(Method):
        raise InputError(f"method must be one of {', '.join(get_args(Method))}, not {method!r}")
    Run.open(run).result()
    samples, skipped = read_folders(as_paths(data))
    with Run.writing(Path(run)) as opened, TemporaryDirectory() as scratch:
        result, probe, model = opened.result(), opened.probe(), Model(opened.student(), "onnx")
        paths = [sample.path for sample in spread(samples, _MOST_PHOTOS)]
        loaded = list(load_many(paths, model.image_size))
        skipped += [Skipped(e.path, e.reason) for e in loaded if isinstance(e, UnreadablePhoto)]
        before = probe.embed(model)
        readable = [pixels for pixels in loaded if not isinstance(pixels, UnreadablePhoto)]
        used, compared = _deal(readable, probe)

        contents = Contents.read(model.bundle)
        network = Network.from_graph(contents.towers.image)
        with progress.task("Calibrating", 1):
            with network.in_float():
                exact = unit(torch.cat([network(batch) for batch in _batches(compared)]).numpy())
            ranges.calibrate(network, _batches(used), method)
        changed = replace(contents, towers=replace(contents.towers, image=network.to_graph()))
        candidate = draft(changed, Path(scratch))
        old, new = (
            float(1 - (m.encode_pixels(compared) * exact).sum(1).mean()) for m in (model, candidate)
        )
        adopted = new < old and probe.quality(probe.embed(candidate)) >= probe.quality(before)

        report = Calibration(
            method, len(used), len(compared), round(old, 6), round(new, 6), adopted
        )
        if adopted:
            note = (
                f"The image tower's ranges were then calibrated on {len(used)} photos ({method})."
            )
            contents = replace(changed, notes=(*contents.notes, note))
        result = replace(result, calibrations=(*result.calibrations, report))
        opened.commit(result, contents, probe, opened.float_weights)
    return Calibrated(**vars(report), skipped=tuple(skipped))


def _deal(photos: list[Pixels], probe: Probe) -> tuple[Pixels, Pixels]:
    """Photos for ranges and photos to compare on, with no scene in both or in the probe."""
    layouts = np.stack([layout(pixels) for pixels in (*probe.pixels, *photos)])
    reserved, groups = np.split(Traits.by_layout(layouts).groups(), [len(probe.pixels)])
    free = np.setdiff1d(groups, reserved)
    if len(free) < MIN_GROUPS // 2:
        raise InputError(
            f"calibration needs {MIN_GROUPS // 2} different scenes besides those that the run "
            f"keeps for measuring, and there are {len(free)}"
        )
    stacked = np.stack(photos)
    return stacked[np.isin(groups, np.setdiff1d(free, free[::3]))], stacked[
        np.isin(groups, free[::3])
    ]


def _batches(pixels: Pixels) -> list[dict[str, torch.Tensor]]:
    return [pixel_input(pixels[part]) for part in chunks(len(pixels), 16)]
