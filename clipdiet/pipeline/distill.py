"""`clipdiet distill`: from folders of photos to a run that holds an integer student."""

from collections.abc import Sequence
from pathlib import Path

from clipdiet.devices.profile import Profile, load_profile
from clipdiet.distill.recipe import Recipe
from clipdiet.runs.folder import RunResult
from clipdiet.runs.inputs import prepare
from clipdiet.runs.train import train
from clipdiet.storage import StrPath, as_paths


def distill(
    data: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    general: StrPath | Sequence[StrPath] = (),
    start: StrPath | None = "starter",
    texts: StrPath | Sequence[StrPath] | None = None,
    recipe: Recipe | None = None,
    device: StrPath | Profile | None = None,
) -> RunResult:
    """Train a student on the photos in `data`, mixed with `general` ones, into the run `output`.

    `start` is a bundle, a run, `starter`, `small`, or None for the pretrained backbone. A model is
    held to what it knew, on the `general` photos and on synthetic data. The same call resumes a run
    that was stopped, and returns at once for one that has finished. Under `torchrun`, every process
    makes this call. A student that cannot fit `device` is refused first.
    """
    profile = load_profile(device) if device else None
    inputs = prepare(as_paths(data), as_paths(general), start, texts, recipe or Recipe(), profile)
    return train(inputs, Path(output))
