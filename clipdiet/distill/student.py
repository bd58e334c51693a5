"""A student as it trains: two networks and a token table."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.quant.graph import PIXELS
from clipdiet.quant.network import Network
from clipdiet.quant.towers import Towers
from clipdiet.runtime.pixels import Pixels


def pixel_input(pixels: Pixels, device: torch.device | None = None) -> dict[str, Tensor]:
    """uint8 [batch, height, width, 3] as the image network takes it."""
    real = (torch.tensor(pixels, device=device).float() - PIXELS.zero_point) * PIXELS.scale
    return {"pixels": real}


class TextTower(nn.Module):
    def __init__(self, network: Network, table: Tensor) -> None:
        super().__init__()
        self.network = network
        self.table = nn.Parameter(table)

    def input(self, ids: NDArray[np.int32], lengths: NDArray[np.int32]) -> dict[str, Tensor]:
        """The network's inputs. It is causal, so leaving out the padding changes nothing."""
        width, device = int(lengths.max()), self.table.device
        mask = torch.tensor(np.arange(width) < lengths[:, None], device=device)[:, None, :, None]
        tokens = F.embedding(torch.tensor(ids[:, None, :width], device=device), self.table) * mask
        return {"tokens": tokens, "mask": mask.float()}

    def forward(self, ids: NDArray[np.int32], lengths: NDArray[np.int32]) -> Tensor:
        return self.network(self.input(ids, lengths))


class Student(nn.Module):
    def __init__(self, image: Network, text: TextTower) -> None:
        super().__init__()
        self.image, self.text = image, text

    @classmethod
    def from_towers(cls, towers: Towers) -> "Student":
        table = torch.tensor(towers.token_table) * towers.text.affines["tokens"].scale
        text = TextTower(Network.from_graph(towers.text), table)
        return cls(Network.from_graph(towers.image), text)

    @torch.no_grad()
    def to_towers(self) -> Towers:
        steps = self.text.table / self.text.network.scales()["tokens"]
        table = steps.round().clamp(-128, 127).to(torch.int8).numpy()
        return Towers(self.image.to_graph(), self.text.network.to_graph(), table)
