"""A codebook as a torch module, with gradients to its centroids and through it to its input."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from clipdiet.quant.gains import with_gains
from clipdiet.runtime.codebook import Codebook, Layer


class _Layer(nn.Module):
    axes: Tensor
    subspace: Tensor
    spread: Tensor

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        real = torch.tensor(layer.real)
        subspace = np.repeat(np.arange(layer.subspaces), np.diff(layer.bounds))
        self.register_buffer("axes", torch.tensor(layer.axes.astype(np.int64)))
        self.register_buffer("subspace", torch.tensor(subspace))
        # Centroids are held in units of their axis's spread, so one learning rate suits all axes.
        self.register_buffer("spread", real.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20))
        self.centroids = nn.Parameter(real / self.spread)

    @property
    def real(self) -> Tensor:
        """[slots, centroids]"""
        return self.centroids * self.spread

    def assign(self, coordinates: Tensor) -> Tensor:
        """[n, axes] to [n, subspaces]."""
        slots, real = coordinates[:, self.axes], self.real
        chosen = torch.empty(
            len(slots), self.layer.subspaces, dtype=torch.long, device=slots.device
        )
        for j, span in enumerate(self.layer.spans):
            chosen[:, j] = (slots[:, span] @ real[span] - real[span].square().sum(0) / 2).argmax(1)
        return chosen

    def look_up(self, chosen: Tensor, axes: int) -> Tensor:
        """[n, subspaces] to [n, axes]."""
        slots = self.real.gather(1, chosen.T[self.subspace])
        return slots.new_zeros(axes, len(chosen)).index_copy(0, self.axes, slots).T


class ProductQuantizer(nn.Module):
    """Its parameters are the centroids, and a gain for each axis that only decoding applies."""

    encoder: Tensor
    decoder: Tensor
    mean: Tensor

    def __init__(self, codebook: Codebook) -> None:
        super().__init__()
        self.codebook = codebook
        self.scan, self.fine = _Layer(codebook.scan), _Layer(codebook.fine)
        self.register_buffer("encoder", torch.tensor(codebook.encoder.real))
        self.register_buffer("decoder", torch.tensor(codebook.decoder.real[:-1]))
        self.register_buffer("mean", torch.tensor(codebook.decoder.real[-1]))
        self.log_gains = nn.Parameter(torch.zeros(len(self.encoder)))

    @torch.no_grad()
    def encode(self, vectors: Tensor) -> Tensor:
        """[n, dim] to the chosen centroid of each subspace of both layers, int64 [n, subspaces]."""
        coordinates = (vectors - self.mean) @ self.encoder.T
        coarse = self.scan.assign(coordinates)
        rest = coordinates - self.scan.look_up(coarse, len(self.encoder))
        return torch.cat([coarse, self.fine.assign(rest)], dim=1)

    def decode(self, chosen: Tensor) -> Tensor:
        """[n, subspaces] to [n, dim]."""
        coarse, fine = chosen.tensor_split([self.scan.layer.subspaces], dim=1)
        axes = len(self.encoder)
        coordinates = self.scan.look_up(coarse, axes) + self.fine.look_up(fine, axes)
        return coordinates @ (self.log_gains.exp()[:, None] * self.decoder) + self.mean

    def forward(self, vectors: Tensor) -> Tensor:
        """What is left of `vectors` [n, dim]. Their gradient passes straight through."""
        return self.decode(self.encode(vectors)) + (vectors - vectors.detach())

    @torch.no_grad()
    def to_codebook(self) -> Codebook:
        scan, fine = (
            Layer.round(part.layer.bounds, part.layer.axes, part.real.cpu().numpy())
            for part in (self.scan, self.fine)
        )
        moved = replace(self.codebook, scan=scan, fine=fine)
        return with_gains(moved, self.log_gains.exp().cpu().numpy())
