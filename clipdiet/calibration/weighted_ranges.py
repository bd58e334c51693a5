"""Choose each activation's range by what clipping and rounding do to the embedding.

A histogram treats all values alike, but a transformer hangs much on a few large ones. So each
error is weighted by the gradient of the embedding, which one backward pass gives for all layers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from clipdiet.calibration.ranges import Range
from clipdiet.calibration.samples import Batches
from clipdiet.calibration.sensitivity import watch_gradients
from clipdiet.quant.qat.network import Network

# The shares of its extremes that a range may end at.
_SHARES = torch.linspace(0.25, 1, 16)


@dataclass(frozen=True)
class WeightedRange:
    limits: Range
    error: float
    """The 1 - cosine that this range alone is expected to cost."""


class _Costs:
    """Sums of squared changes of the embedding, for one group of values that share a range."""

    def __init__(self, extremes: Range) -> None:
        self.extremes = extremes
        self.of_clipping = torch.zeros(2, len(_SHARES))
        """At each share of the low end, and of the high end."""
        self.of_a_step = 0.0
        """That of rounding, if a step were 1."""

    def add(self, x: Tensor, gradient: Tensor) -> None:
        x, gradient = x.flatten(1), gradient.flatten(1)
        # Zero is always exact, and is most of what a ReLU puts out.
        self.of_a_step += float(gradient.masked_fill(x == 0, 0).norm()) ** 2 / 12
        low, high = (float(_SHARES[0]) * end for end in self.extremes)
        for values, slopes in zip(x, gradient, strict=True):
            (tails,) = ((values < low) | (values > high)).nonzero(as_tuple=True)
            values, slopes = values[tails], slopes[tails]
            below = (values[:, None] - self.extremes[0] * _SHARES).clamp_(max=0)
            above = (values[:, None] - self.extremes[1] * _SHARES).clamp_(min=0)
            # What is clipped off one sample adds up, where its rounding errors cancel.
            self.of_clipping += torch.stack([slopes @ below, slopes @ above]).square()

    def best(self, samples: int) -> WeightedRange:
        lows, highs = (end * _SHARES for end in self.extremes)
        rounding = self.of_a_step * ((highs - lows[:, None]) / 255) ** 2
        costs = self.of_clipping[0, :, None] + self.of_clipping[1] + rounding
        # Of equal costs, as where no gradient arrives, the widest range.
        low, high = (int(at[-1]) for at in (costs == costs.min()).nonzero(as_tuple=True))
        limits = float(lows[low]), float(highs[high])
        return WeightedRange(limits, float(costs.min()) / (2 * samples))


def weighted_ranges(
    network: Network,
    batches: Batches,
    extremes: Mapping[str, Range],
    advance: Callable[[int], None],
) -> dict[str, WeightedRange]:
    """The best range of each 8-bit activation within its `extremes`, by group.

    `advance` is called after each batch.
    """
    uncut = network.topology.uncut
    costs = {group: _Costs(limits) for group, limits in extremes.items() if group not in uncut}

    def add(name: str, x: Tensor, gradient: Tensor) -> None:
        group = network.groups.get(name)
        if group in costs and not network.topology.by_name[name].traits.copies:
            costs[group].add(x, gradient)

    samples, generator = 0, torch.Generator().manual_seed(0)
    for batch in batches:
        samples += watch_gradients(network, batch, add, generator)
        advance(1)
    return {group: own.best(samples) for group, own in costs.items()}
