"""The photo side and the text side of a stage: each maps positions in the corpus to unit vectors.

A side that is not being trained is a table of vectors, which costs nothing to run.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.distill.batches import Positions
from clipdiet.distill.corpus import Corpus
from clipdiet.distill.student import TextTower, pixel_input
from clipdiet.quant.network import Conv, Network
from clipdiet.runtime.pixels import Pixels

_CHUNK = 16
# A few thousand photos are little for a head of half a million weights. A heavy ridge keeps it to
# the features' main directions, and the gain gives back the spread that the ridge takes.
_RIDGE, _RIDGE_GAIN = 6000.0, 1.5
_DROPOUT = 0.3


class Fixed(nn.Module):
    vectors: Tensor

    def __init__(self, vectors: NDArray[np.float32]) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.from_numpy(vectors), persistent=False)

    def forward(self, positions: Positions) -> Tensor:
        return self.vectors[positions]


class Photos(nn.Module):
    """The whole image tower. In training, half of the photos are mirrored."""

    def __init__(self, network: Network, pixels: Pixels) -> None:
        super().__init__()
        self.network, self.pixels = network, pixels

    def forward(self, positions: Positions) -> Tensor:
        device, vectors = next(self.parameters()).device, []
        # On a CPU, small chunks keep the activations in the cache.
        step = _CHUNK if device.type == "cpu" else len(positions)
        for start in range(0, len(positions), step):
            pixels = self.pixels[positions[start : start + step]]
            if self.training:
                mirrored = torch.rand(len(pixels)).numpy() < 0.5
                pixels[mirrored] = pixels[mirrored, :, ::-1]
            vectors.append(self.network(pixel_input(pixels, device)))
        return F.normalize(torch.cat(vectors))


class Texts(nn.Module):
    """The whole text tower."""

    def __init__(self, tower: TextTower, corpus: Corpus) -> None:
        super().__init__()
        self.tower, self.ids, self.lengths = tower, corpus.ids, corpus.lengths

    def forward(self, positions: Positions) -> Tensor:
        # Sentences of like length run together, so that little padding is computed.
        order = np.argsort(self.lengths[positions], kind="stable")
        parts = np.array_split(positions[order], min(len(order), max(4, len(order) // 128)))
        vectors = [self.tower(self.ids[part], self.lengths[part]) for part in parts]
        return F.normalize(torch.cat(vectors))[np.argsort(order)]


class Head(nn.Module):
    """The image tower's last layer alone, on features computed once, [photos, width].

    It works on standardised features, where both ridge regression and Adam are well conditioned.
    """

    features: Tensor

    def __init__(self, layer: Conv, features: Tensor, train: list[int]) -> None:
        super().__init__()
        variance = features[train].var(0)
        self.mean = features[train].mean(0)
        # A feature that hardly varies on these photos may do so on others, and must not blow up.
        self.deviation = (variance + 0.3 * variance.mean() + 1e-12).sqrt()
        self.register_buffer("features", (features - self.mean) / self.deviation, persistent=False)
        weight = layer.weight.detach().flatten(1)
        self.weight = nn.Parameter(weight * self.deviation)
        self.bias = nn.Parameter(layer.bias.detach() + weight @ self.mean)

    @torch.no_grad()
    def regress(self, train: list[int], targets: Tensor) -> None:
        x = self.features[train]
        gram = x.T @ x + min(_RIDGE, 2 * len(x)) * torch.eye(x.shape[1])
        self.bias.copy_(targets.mean(0))
        self.weight.copy_(_RIDGE_GAIN * torch.linalg.solve(gram, x.T @ (targets - self.bias)).T)

    def forward(self, positions: Positions) -> Tensor:
        features = F.dropout(self.features[positions], _DROPOUT, self.training)
        return F.normalize(F.linear(features, self.weight, self.bias))

    @torch.no_grad()
    def write_to(self, layer: Conv) -> None:
        weight = self.weight / self.deviation
        layer.assign(weight[:, :, None, None], self.bias - weight @ self.mean)
