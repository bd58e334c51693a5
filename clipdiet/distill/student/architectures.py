"""The students as ordinary torch modules, and their lowering to networks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.distill.presets import Preset, TextShape
from clipdiet.distill.student.timm_models import load_timm
from clipdiet.errors import InputError
from clipdiet.quant.graph import PIXELS, Input
from clipdiet.quant.lowering import outliers
from clipdiet.quant.lowering.pooled_token import only_the_pooled_token
from clipdiet.quant.lowering.reshapes import Unsupported
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.qat.network import Network
from clipdiet.runtime.tokens import CONTEXT_LENGTH

_NARROW, _WIDE = 96, 768
_PASSES = (
    only_the_pooled_token,
    outliers.gain_on_first_skip,
    outliers.gain_after_patches,
    outliers.gains_through_attention,
)


class HubnessCorrection(nn.Sequential):
    """Lowers the scores of photos that are near all texts. [batch, dim] to [batch, dim].

    It starts as the identity, and `train/hubness.py` fits it once the towers are trained.
    """

    def __init__(self, dim: int) -> None:
        last = nn.Linear(1, dim)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        hidden = nn.Linear(_NARROW, _WIDE), nn.ReLU()
        super().__init__(nn.Linear(dim, _NARROW), *hidden, nn.Linear(_WIDE, 1), last)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ImageTower(nn.Module):
    """A backbone's pooled features, and one linear layer into the teacher's space."""

    def __init__(self, backbone: Any, dim: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.prefix = getattr(backbone, "num_prefix_tokens", 0)
        self.head = nn.Linear((2 if self.prefix else 1) * backbone.num_features, dim)
        self.correct_hubness = HubnessCorrection(dim)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.correct_hubness(self.head(self._pooled(pixels)))

    def _pooled(self, pixels: Tensor) -> Tensor:
        if not self.prefix:
            x = self.backbone.forward_features(pixels)
            return x.mean((2, 3) if x.ndim == 4 else 1)
        # With the patches of the block before, the last one need only finish the class token.
        before_last = max(0, len(self.backbone.blocks) - 2)
        tokens, (patches,) = self.backbone.forward_intermediates(
            pixels, [before_last], norm=True, output_fmt="NLC"
        )
        return torch.cat([tokens[:, 0], patches.mean(1)], 1)


class TextBlock(nn.Module):
    """A depthwise convolution and an MLP. It is causal, so that padding never reaches a word."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.mix = nn.Conv2d(width, width, (1, kernel), groups=width)
        self.expand = nn.Conv2d(width, 2 * width, 1)
        self.project = nn.Conv2d(2 * width, width, 1)
        with torch.no_grad():
            self.mix.weight[..., -1] += 1

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.mix(F.pad(x, (self.kernel - 1, 0)))
        return x + self.project(F.relu(self.expand(mixed)))


class TextEncoder(nn.Module):
    """The text tower: token embeddings [batch, width, 1, tokens] to [batch, dim, 1, 1].

    It pools by the maximum, which unlike a mean gives one word and seventy the same 8-bit range.
    """

    def __init__(self, dim: int, shape: TextShape) -> None:
        super().__init__()
        width, pooled = shape.width, shape.pooled_width
        self.stem = nn.Conv2d(shape.token_width, width, 1)
        self.blocks = nn.Sequential(*(TextBlock(width, kernel) for kernel in (3, 3, 5)))
        self.features = nn.Conv2d(width, pooled, 1)
        self.head = nn.Conv2d(pooled, dim, 1)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        features = F.relu(self.features(self.blocks(self.stem(tokens)))) * mask
        return self.head(features.amax((2, 3), keepdim=True))


def image_network(
    backbone: str, size: int, dim: int, pretrained: bool = True, depth: float = 1
) -> Network:
    """A timm backbone with an untrained head, for photos of `size` and embeddings of `dim`.

    `depth` is the share of its blocks to keep. With `pretrained` off nothing is downloaded, which
    makes this a quick check of `backbone`.
    """
    model = load_timm("backbone", backbone, size, pretrained, num_classes=0)
    try:
        if depth < 1:
            _shorten(model, size, depth)
        network = lower(ImageTower(model, dim), (Input("pixels", (size, size, 3)),), _PASSES, True)
    except Exception as error:  # Tracing fails in many ways.
        reason = str(error) if isinstance(error, Unsupported) else "it cannot be traced"
        own = model.pretrained_cfg["input_size"][-1]
        other_size = f"Try image_size = {own}, or use" if own != size else "Use"
        raise InputError(
            f"backbone {backbone} is not supported at {size} pixels: {reason}. {other_size} a "
            "MobileNet, an EfficientNet, a MobileViT or a plain ViT."
        ) from error
    fold_normalisation(network, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return network


@torch.no_grad()
def _shorten(model: Any, size: int, depth: float) -> None:
    """Keep the first of a backbone's blocks, or in a CNN of its stages."""
    if not hasattr(model, "blocks"):
        raise Unsupported("it has no list of blocks for backbone_depth to shorten")
    model.blocks = model.blocks[: max(1, int(depth * len(model.blocks)))]
    model.conv_head = model.bn2 = nn.Identity()  # They take the last stage's channels.
    x = model.eval().forward_features(torch.zeros(1, 3, size, size))
    model.num_features = x.shape[1 if x.ndim == 4 else 2]


@torch.no_grad()
def fold_normalisation(
    network: Network, mean: tuple[float, ...], deviation: tuple[float, ...]
) -> None:
    """Make the first convolution take pixels as `PIXELS` gives them."""
    stem = network.conv(network.topology.readers["pixels"][0].name)
    means, deviations = (
        255 * torch.tensor(values).view(1, 3, 1, 1) for values in (mean, deviation)
    )
    shift = (stem.weight * (PIXELS.zero_point - means) / deviations).sum((1, 2, 3))
    stem.assign(stem.weight / (deviations * PIXELS.scale), stem.bias + shift)


def preset_network(preset: Preset, dim: int, pretrained: bool = True) -> Network:
    """The image network of `preset`."""
    return image_network(preset.backbone, preset.image_size, dim, pretrained, preset.backbone_depth)


def text_network(typical: np.ndarray, shape: TextShape, length: int = CONTEXT_LENGTH) -> Network:
    """An untrained text network whose output starts near the embedding `typical`."""
    encoder = TextEncoder(len(typical), shape)
    encoder.head.bias = nn.Parameter(torch.tensor(typical) * len(typical) ** 0.5)
    tokens, mask = (1, length, shape.token_width), (1, length, 1)
    return lower(encoder, (Input("tokens", tokens), Input("mask", mask)))
