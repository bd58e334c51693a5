"""The shapes of the students."""

from dataclasses import dataclass
from typing import Literal

from clipdiet.teachers import DEFAULT_TEACHER

PresetName = Literal["tiny", "small", "base", "full"]


@dataclass(frozen=True)
class TextShape:
    """The shape of a text student: a token table and a small CNN."""

    token_rows: int
    """The token table's rows. Rarer tokens share the row of one that means nearly the same."""
    token_width: int
    width: int
    pooled_width: int


@dataclass(frozen=True)
class Preset:
    """The shape of a student of both towers: a timm backbone for photos, and a text student."""

    backbone: str
    image_size: int
    text: TextShape
    classifier: str | None = None
    """A timm classifier of ImageNet's classes, which is a second teacher."""
    backbone_depth: float = 1.0
    teacher: str = DEFAULT_TEACHER


PRESETS: dict[PresetName, Preset] = {
    "tiny": Preset(
        backbone="mobilenetv3_large_100.ra_in1k",
        image_size=224,
        text=TextShape(13_200, 64, 128, 512),
        classifier="mobilenetv3_large_100.ra_in1k",
    ),
    "small": Preset(
        backbone="vit_small_patch14_dinov2.lvd142m",
        image_size=126,
        text=TextShape(25_000, 160, 192, 1024),
        classifier="vit_small_patch16_224.augreg_in21k",
        teacher="ViT-B-16-SigLIP2/webli",
    ),
}
# `full` has the teacher's two towers, and `base` the teacher's image tower with this.
BASE_TEXT = TextShape(48_000, 256, 192, 1024)
