"""The peer of an inspector: the distance to the nearest good patch, in float, on its backbone."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from clipdiet.distill.student.timm_models import load_timm
from clipdiet.runtime.pixels import load_pixels

SIZE = 224


class NearestPatch:
    """A ViT as in AnomalyDINO: its last tokens, by cosine, and the mean of the worst hundredth.

    A CNN as in PatchCore: its smoothed maps at strides 8 and 16, and the worst patch.
    """

    def __init__(self, backbone: str) -> None:
        self.is_vit = backbone.startswith("vit")
        options = {} if self.is_vit else {"features_only": True, "out_indices": (2, 3)}
        self.model = load_timm("backbone", backbone, SIZE, **options).eval()
        self.patches = cache(self.extract)

    @torch.no_grad()
    def extract(self, path: Path) -> Tensor:
        mean, deviation = (torch.tensor(self.model.pretrained_cfg[key]) for key in ("mean", "std"))
        x = ((torch.tensor(load_pixels(path, SIZE)) / 255 - mean) / deviation).permute(2, 0, 1)
        if self.is_vit:
            return F.normalize(self.model.forward_features(x[None])[0, 1:])
        maps = [F.avg_pool2d(found, 3, 1, 1) for found in self.model(x[None])]
        return torch.cat([F.adaptive_avg_pool2d(x, SIZE // 16) for x in maps], 1)[0].flatten(1).T

    def bank(self, examples: Sequence[Path]) -> Tensor:
        return torch.cat([self.patches(path) for path in examples])

    def score(self, patches: Tensor, bank: Tensor) -> float:
        nearest = torch.addmm(bank.square().sum(1), patches, bank.T, alpha=-2).amin(1)
        heat = nearest + patches.square().sum(1)
        return float(heat.topk(int(np.ceil(len(heat) / 100)) if self.is_vit else 1).values.mean())
