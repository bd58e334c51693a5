"""`clipdiet explore`: which image towers fit a device, and how well each would learn the photos."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from clipdiet.data.folders import read_folders
from clipdiet.devices.profile import Profile
from clipdiet.distill.presets import PRESETS
from clipdiet.errors import InputError, Skipped
from clipdiet.runs.explore import Candidate, distinct_photos, target_profile, try_towers
from clipdiet.storage import StrPath, as_paths
from clipdiet.teachers import DEFAULT_TEACHER
from clipdiet.teachers.load import load_teacher

BACKBONES = (
    PRESETS["tiny"].backbone,
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "efficientnet_lite0.ra_in1k",
    PRESETS["small"].backbone,
)
DEPTHS = (0.75, 1.0)
SIZES = (112, 160, 224)


@dataclass(frozen=True)
class Explored:
    """What `explore` found on so many `photos`. The quickest candidate comes first."""

    photos: int
    candidates: tuple[Candidate, ...]
    skipped: tuple[Skipped, ...]


def explore(
    data: StrPath | Sequence[StrPath],
    device: StrPath | Profile | None = None,
    budget_ms: float | None = None,
    *,
    backbones: Sequence[str] = BACKBONES,
    depths: Sequence[float] = DEPTHS,
    sizes: Sequence[int] = SIZES,
    teacher: str = DEFAULT_TEACHER,
) -> Explored:
    """Try every combination of `backbones`, `depths` and `sizes` on the photos in `data`.

    Each tower that fits is scored by a linear probe. Without a `device`, each is timed on this
    machine.
    """
    profile = target_profile(device, budget_ms)
    if not all(0 < depth <= 1 for depth in depths) or not all(32 <= n <= 1024 for n in sizes):
        raise InputError("a depth must be above 0 and at most 1, and a size from 32 to 1024")
    samples, skipped = read_folders(as_paths(data))
    model = load_teacher(teacher)
    pixels = distinct_photos(samples, max(model.image_size, *sizes), skipped)
    shapes = list(product(backbones, depths, sizes))
    candidates = try_towers(shapes, pixels, model, profile, time_here=device is None)
    return Explored(len(pixels), candidates, tuple(skipped))
