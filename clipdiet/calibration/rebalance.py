"""Share out an activation's 8-bit steps among its channels by what each means to the embedding.

Equalization makes channels alike in size. But in a MobileNet's first layers, a depthwise filter
magnifies the faintest channels, and their rounding is most of the tower's error. One backward pass
gives each channel's weight, and the factors then minimise the error that those predict.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from clipdiet.calibration.equalize import divide_channels, reading_convs, streams
from clipdiet.calibration.samples import Batches
from clipdiet.calibration.sensitivity import watch_gradients
from clipdiet.quant.graph import Node
from clipdiet.quant.qat.network import Network

# Only a stream with this share of the whole error is changed. A sample says too little of the rest.
_LEAST_SHARE = 0.05
_STEPS, _RATE = 150, 0.05
_MOST_FACTOR = 8.0


@dataclass(frozen=True)
class _Channels:
    """What a sample shows of each channel of one value. All are [channels]."""

    lowest: Tensor
    highest: Tensor
    mean_square: Tensor
    weight: Tensor
    """The sum of the squares of its gradients."""


def rebalance(network: Network, batches: Batches) -> None:
    """Change the channel factors of the streams that cause most of the error, in place."""
    seen = _observe(network, batches)
    found = [members for members in streams(network) if all(n.name in seen for n in members)]
    errors = [float(_error(network, members, seen, torch.ones(()))) for members in found]
    for members, error in zip(found, errors, strict=True):
        if error > _LEAST_SHARE * sum(errors):
            divide_channels(network, members, _best_factors(network, members, seen))


def _observe(network: Network, batches: Batches) -> dict[str, _Channels]:
    parts: dict[str, list[Tensor]] = {}

    def add(name: str, x: Tensor, gradient: Tensor) -> None:
        x, gradient = x.flatten(0, 2), gradient.masked_fill(x == 0, 0).flatten(0, 2)
        sums = x.amin(0), x.amax(0), x.square().mean(0), gradient.square().sum(0)
        parts.setdefault(name, []).append(torch.stack(sums))

    generator = torch.Generator().manual_seed(0)
    for batch in batches:
        watch_gradients(network, batch, add, generator)
    stacked = {name: torch.stack(own, 1) for name, own in parts.items()}
    return {
        name: _Channels(low.amin(0), high.amax(0), squares.mean(0), weights.sum(0))
        for name, (low, high, squares, weights) in stacked.items()
    }


def _error(
    network: Network, members: list[Node], seen: dict[str, _Channels], factor: Tensor
) -> Tensor:
    """The error of rounding a stream and the weights that read it, if divided by `factor`."""
    error = torch.zeros(())
    for node in members:
        own = seen[node.name]
        span = (own.highest / factor).amax().relu() + (-own.lowest / factor).amax().relu()
        error = error + (span / 255) ** 2 * (own.weight * factor**2).sum()
    for conv in reading_convs(network, members):
        if not conv.node.depthwise:
            steps = (conv.weight.detach().abs().amax((2, 3)) * factor).amax(1)
            inputs = (seen[conv.node.inputs[0]].mean_square / factor**2).sum()
            weighted = (seen[conv.node.name].weight * (steps / conv.node.weight_limit) ** 2).sum()
            error = error + weighted * inputs
    return error


@torch.enable_grad()
def _best_factors(network: Network, members: list[Node], seen: dict[str, _Channels]) -> Tensor:
    logarithms = torch.zeros(members[0].shape[2], requires_grad=True)
    optimizer = torch.optim.Adam([logarithms], _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)

    def factors() -> Tensor:
        return logarithms.exp().clamp(1 / _MOST_FACTOR, _MOST_FACTOR)

    for _ in range(_STEPS):
        optimizer.zero_grad()
        _error(network, members, seen, factors()).log().backward()
        optimizer.step()
        schedule.step()
    return factors().detach()
