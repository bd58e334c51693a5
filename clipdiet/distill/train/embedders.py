"""How a stage embeds its photos and its texts: each embedder maps corpus rows to unit vectors.

A tower that is not being trained is a table of vectors, which costs nothing to run.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.data.disk_array import DiskArray, Positions, chunks
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.corpus.layer_features import Adapters
from clipdiet.distill.student.student import TextTower, head_of
from clipdiet.quant.qat.layers import Conv
from clipdiet.quant.qat.network import Network, pixel_input

# On a CPU, small chunks keep the activations in the cache.
_CHUNK = 16
# A few thousand photos are little for a head of half a million weights. A heavy ridge keeps it to
# the features' main directions, and the gain gives back the spread that the ridge takes.
_RIDGE, _RIDGE_GAIN = 3000.0, 1.3
_MOST_REGRESSED = 50_000


class Embedder(nn.Module):
    """A module from positions in a corpus, [n], to unit vectors, [n, dim]."""

    _anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    def read(self, rows: DiskArray, positions: Positions) -> Tensor:
        return torch.from_numpy(rows[positions]).to(self.device).float()


class Precomputed(Embedder):
    """Reads the vectors from a file."""

    def __init__(self, vectors: DiskArray) -> None:
        super().__init__()
        self.vectors = vectors

    def forward(self, positions: Positions) -> Tensor:
        return F.normalize(self.read(self.vectors, positions))


class StandardisedHead(nn.Module):
    """The head while it trains, on standardised features, which condition it well."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, layer: Conv, sample: Tensor, dropout: float) -> None:
        """`sample` is the features of some training photos, [photos, width]."""
        super().__init__()
        self.dropout = dropout
        variance = sample.var(0)
        self.register_buffer("mean", sample.mean(0))
        # A feature that hardly varies on these photos may do so on others, and must not blow up.
        self.register_buffer("deviation", (variance + 0.3 * variance.mean() + 1e-12).sqrt())
        weight = layer.weight.detach().flatten(1).cpu()
        self.weight = nn.Parameter(weight * self.deviation)
        self.bias = nn.Parameter(layer.bias.detach().cpu() + weight @ self.mean)

    @torch.no_grad()
    def regress(self, features: DiskArray, targets: DiskArray, train: Positions) -> None:
        """Start from the ridge regression of `targets` on `features`, over the rows `train`."""
        train = train[:_MOST_REGRESSED]
        gram, cross = torch.zeros(()), torch.zeros(())
        for part in chunks(train, 4096):
            x = (torch.from_numpy(features[part]).flatten(1) - self.mean) / self.deviation
            x = F.pad(x, (0, 1), value=1)
            y = torch.from_numpy(targets.unit(part))
            # At a length of sqrt(dim), the weights' scales stay clear of the bottom of fp16.
            cross = cross + x.T @ y * y.shape[1] ** 0.5
            gram = gram + x.T @ x
        gram.diagonal()[:-1] += min(_RIDGE, 2 * len(train))
        solved = torch.linalg.solve(gram, cross)
        self.weight.copy_(_RIDGE_GAIN * solved[:-1].T)
        self.bias.copy_(solved[-1])

    def forward(self, features: Tensor) -> Tensor:
        standard = F.dropout((features - self.mean) / self.deviation, self.dropout, self.training)
        return F.linear(standard, self.weight, self.bias)

    @torch.no_grad()
    def write_to(self, layer: Conv) -> None:
        """Put the trained weights back into the network's own head, with the standardising."""
        weight = self.weight / self.deviation
        layer.assign(weight[:, :, None, None], self.bias - weight @ self.mean)


class PhotoEmbedder(Embedder):
    """Runs and trains the image tower from its value `cut` on, which it reads from `rows`.

    A `head` takes the place of the tower's own.
    """

    def __init__(
        self,
        network: Network,
        cut: str,
        rows: DiskArray,
        head: StandardisedHead | None,
        adapters: Adapters | None,
    ) -> None:
        super().__init__()
        self.network, self.cut, self.rows = network, cut, rows
        self.head, self.adapters = head, adapters
        last = head_of(network.topology)
        self.output = last.inputs[0] if head else last.name
        ran = {node.name for node in network.plan({cut}, [self.output])}
        for name, layer in (*network.convs.items(), *network.constants.items()):
            layer.requires_grad_(name in ran)
        taps = adapters.taps if adapters else []
        self.taps = [name for tap in taps for name in tap if name and name in ran]
        self.layer_features: dict[int, Tensor] = {}
        """The layer features of the last call, by layer."""

    def forward(self, positions: Positions) -> Tensor:
        return self._embedding(self._values(positions))

    def _values(self, positions: Positions, *more: str) -> dict[str, Tensor]:
        whole = self.device.type == "cuda" or self.cut == self.output
        parts = []
        for part in chunks(positions, len(positions) if whole else _CHUNK):
            given = read_value(self.cut, self.rows, part, self.device)
            parts.append(self.network.compute(given, [self.output, *self.taps, *more]))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _embedding(self, values: dict[str, Tensor]) -> Tensor:
        self.layer_features = self.adapters(values) if self.adapters and self.training else {}
        x = values[self.output].flatten(1)
        return F.normalize((self.head(x) if self.head else x).float())


class StreamEmbedder(PhotoEmbedder):
    """Also compares a transformer's tokens at the value `stream` with the float student's, `exact`.

    All its tokens say far more about the rounding than a photo's one embedding does.
    """

    def __init__(
        self, network: Network, cut: str, rows: DiskArray, stream: str, exact: DiskArray
    ) -> None:
        super().__init__(network, cut, rows, None, None)
        self.stream, self.exact = stream, exact
        self.error = torch.zeros(())
        """The tokens' mean 1 - cosine in the last call."""

    def forward(self, positions: Positions) -> Tensor:
        values = self._values(positions, self.stream)
        alike = F.cosine_similarity(values[self.stream], self.read(self.exact, positions), dim=-1)
        self.error = 1 - alike.mean()
        return self._embedding(values)


def read_value(
    name: str, rows: DiskArray, positions: Sequence[int] | Positions, device: torch.device
) -> dict[str, Tensor]:
    """Some rows of a network's value `name`, as `Network.compute` takes them."""
    if name == "pixels":
        return pixel_input(rows[positions], device)
    return {name: torch.from_numpy(rows[positions]).to(device).float()}


class TextEmbedder(Embedder):
    """Runs and trains the whole text tower."""

    def __init__(self, tower: TextTower, corpus: Corpus) -> None:
        super().__init__()
        self.tower, self.ids, self.lengths = tower, corpus.ids, corpus.lengths

    def embed(self, ids: NDArray[np.int32]) -> Tensor:
        """Look up token ids, [batch, tokens] to [batch, tokens, width]."""
        return self.tower.embed(ids)

    def forward(self, positions: Positions) -> Tensor:
        # Sentences of like length run together, so that little padding is computed.
        ids, lengths = (rows[positions].astype(np.int32) for rows in (self.ids, self.lengths))
        order = np.argsort(lengths, kind="stable")
        count = 1 if self.device.type == "cuda" else min(len(order), max(4, len(order) // 128))
        # One look-up for all, since each makes a gradient the size of the table.
        embedded = self.embed(ids if self.tower.padded else ids[:, : lengths.max()])
        parts = [self.tower(embedded[part], lengths[part]) for part in np.array_split(order, count)]
        return F.normalize(torch.cat(parts).float())[np.argsort(order)]
