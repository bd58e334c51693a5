"""A student as it trains: two networks and a token table.

The *float* student has the weights from before calibration. An *unrounded* student has today's
weights, which may lie on their 8-bit grids already, and only leaves out the rounding.
"""

from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.data.disk_array import chunks
from clipdiet.quant.graph import Node, Topology
from clipdiet.quant.qat.network import Network, pixel_input
from clipdiet.quant.towers import Towers
from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.pixels import Pixels


def head_of(topology: Topology) -> Node:
    """The image tower's head: the linear layer that projects into the teacher's space.

    The losses see its output. Only the hubness correction comes after it.
    """
    last = topology.output
    return topology.by_name[last.inputs[0]] if last.op == "add" else last


class TextTower(nn.Module):
    """The text network and its token table, [rows, width].

    `rows` gives each token's row of the table. Without it, a token's id is its row.
    """

    def __init__(self, network: Network, table: Tensor, rows: NDArray[np.uint16] | None) -> None:
        super().__init__()
        self.network, self.rows = network, rows
        self.table = nn.Parameter(table)
        # Attention is lowered for the whole context, and convolutions take any part of it.
        self.padded = any(node.op == "move" for node in network.topology.nodes)

    def embed(self, ids: NDArray[np.int32]) -> Tensor:
        """Look up token ids, [batch, tokens] to [batch, tokens, width]."""
        rows = ids if self.rows is None else self.rows[ids].astype(np.int32)
        return F.embedding(torch.tensor(rows, device=self.table.device), self.table)

    def input(self, embedded: Tensor, lengths: NDArray[np.integer]) -> dict[str, Tensor]:
        """The network's inputs for `embedded` tokens.

        Attention may read the padding. Convolutions are causal, so for them it is left out.
        """
        context = self.network.topology.shapes["tokens"][1]
        width = context if self.padded else int(lengths.max())
        embedded = F.pad(embedded, (0, 0, 0, width - embedded.shape[1]))[:, None]
        mask = embedded.new_tensor(np.arange(width) < lengths[:, None])[:, None, :, None]
        return {"tokens": embedded if self.padded else embedded * mask, "mask": mask}

    @torch.no_grad()
    def batches(self, ids: NDArray[np.integer], lengths: NDArray[np.integer]) -> list[dict]:
        """The network's inputs for many texts, with those of like length together."""
        parts = chunks(np.argsort(lengths, kind="stable"), 16 if self.padded else 64)
        return [self.input(self.embed(ids[at].astype(np.int32)), lengths[at]) for at in parts]

    def forward(self, embedded: Tensor, lengths: NDArray[np.integer]) -> Tensor:
        return self.network(self.input(embedded, lengths))


class Student(nn.Module):
    """An image network and a text tower, which embed into the teacher's space."""

    def __init__(self, image: Network, text: TextTower) -> None:
        super().__init__()
        self.image, self.text = image, text

    @property
    def networks(self) -> dict[str, Network]:
        return {"image": self.image, "text": self.text.network}

    @classmethod
    def from_towers(cls, towers: Towers) -> "Student":
        """The trainable form of a bundle's integer towers."""
        table = torch.tensor(towers.token_table) * towers.text.affines["tokens"].scale
        text = TextTower(Network.from_graph(towers.text), table, towers.token_rows)
        return cls(Network.from_graph(towers.image), text).eval()

    @torch.no_grad()
    def to_towers(self) -> Towers:
        """The integer towers that ship."""
        steps = self.text.table / self.text.network.scales()["tokens"]
        table = steps.round().clamp(-128, 127).to(torch.int8).numpy()
        return Towers(self.image.to_graph(), self.text.network.to_graph(), table, self.text.rows)

    def unrounded(self) -> "Student":
        """A copy with the same weights and with rounding switched off."""
        copy = deepcopy(self).eval()
        copy.image.int8 = copy.text.network.int8 = False
        return copy

    def float_student(self, weights: Path) -> "Student":
        """The student as it was before calibration, from the `weights` that were saved then.

        `base` saves only its text tower's.
        """
        copy = self.unrounded()
        saved = torch.load(weights, weights_only=True)
        has_image = any(name.startswith("image.") for name in saved)
        copy.load_state_dict(saved if has_image else copy.image.state_dict(prefix="image.") | saved)
        return copy

    @torch.no_grad()
    def encode_pixels(self, pixels: Pixels) -> Vectors:
        """uint8 [n, size, size, 3] to unit vectors, [n, dim]."""
        parts = [self.image(pixel_input(pixels[part])) for part in chunks(len(pixels), 16)]
        return F.normalize(torch.cat(parts)).numpy()

    @torch.no_grad()
    def encode_tokens(self, ids: NDArray[np.int32], lengths: NDArray[np.int32]) -> Vectors:
        """Token ids [n, context] and their lengths [n] to unit vectors, [n, dim]."""
        order = np.argsort(lengths, kind="stable")
        parts = [self.text(self.text.embed(ids[at]), lengths[at]) for at in chunks(order, 128)]
        return F.normalize(torch.cat(parts)).numpy()[np.argsort(order)]
