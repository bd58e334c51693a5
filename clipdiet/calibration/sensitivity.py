"""Which activations lose most to 8 bits, and which overflow their ranges."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from clipdiet.calibration.samples import Batches
from clipdiet.quant.qat.network import Network

# A backward pass holds every activation of so many samples.
_AT_ONCE = 2

Change = Callable[[str, Tensor], Tensor]
"""Given a value's name and the value, it says what goes on in its place."""


@dataclass(frozen=True)
class LayerSensitivity:
    """An activation, with the embedding error that it causes or the share of it that is clipped."""

    name: str
    value: float


def _error(network: Network, batches: Batches) -> Callable[[Change], float]:
    """A function from a change of the values to the mean 1 - cosine that it alone costs."""
    output = network.topology.output.name

    def embed(change: Change | None) -> Tensor:
        with network.unrounded():
            parts = [network.compute(batch, [output], change)[output] for batch in batches]
        return torch.cat(parts).flatten(1).double()

    unrounded = embed(None)
    return lambda change: float(1 - F.cosine_similarity(embed(change), unrounded).mean())


def error_against_now(network: Network, batches: Batches) -> Callable[[Network], float]:
    """A function that gives a candidate's mean 1 - cosine with the float `network` as it is now."""
    with network.unrounded():
        wanted = torch.cat([network(batch) for batch in batches])

    @torch.no_grad()
    def error(candidate: Network) -> float:
        found = torch.cat([candidate(batch) for batch in batches])
        return float(1 - F.cosine_similarity(found, wanted).mean())

    return error


def sensitivity(network: Network, batches: Batches) -> list[LayerSensitivity]:
    """The embedding error of rounding each activation alone, worst first."""
    error = _error(network, batches)
    affines = network.affines()
    layers = []
    for group in dict.fromkeys(g for g in network.groups.values() if g not in network.fixed):

        def rounded(name: str, x: Tensor, group: str = group) -> Tensor:
            if network.groups.get(name) != group:
                return x
            affine = affines[name]
            return (x / affine.scale).round().clamp(*affine.limits) * affine.scale

        layers.append(LayerSensitivity(group, error(rounded)))
    return sorted(layers, key=lambda layer: -layer.value)


def watch_gradients(
    network: Network,
    batch: Mapping[str, Tensor],
    watch: Callable[[str, Tensor, Tensor], None],
    generator: torch.Generator,
) -> int:
    """Give `watch` each value's name, the value, and the gradient of the embedding by it.

    That is the gradient along a random direction, along which a change is in the mean as large as
    the whole change. Returns the number of samples.
    """
    output = network.topology.output.name

    def watched(name: str, x: Tensor) -> Tensor:
        if x.requires_grad and name not in network.constants:
            x.register_hook(partial(watch, name, x.detach()))
        return x

    samples = 0
    for parts in zip(*(x.split(_AT_ONCE) for x in batch.values()), strict=True):
        given = [x.detach().requires_grad_() for x in parts]
        with network.unrounded(), torch.enable_grad():
            values = network.compute(dict(zip(batch, given, strict=True)), [output], watched)
            embedding = F.normalize(values[output].flatten(1))
            direction = torch.randn(embedding.shape, generator=generator)
            torch.autograd.grad(embedding, given[0], direction)
        samples += len(embedding)
    return samples


def clipping(network: Network, batches: Batches) -> tuple[float, list[LayerSensitivity]]:
    """The embedding error of the ranges without any rounding, and the share outside each range."""
    affines = network.affines()
    outside: dict[str, float] = {}
    count = sum(len(next(iter(batch.values()))) for batch in batches)

    def clipped(name: str, x: Tensor) -> Tensor:
        if name not in affines:
            return x
        within = x.clamp(*(limit * affines[name].scale for limit in affines[name].limits))
        over = (within - x).abs() > affines[name].scale
        outside[name] = outside.get(name, 0) + float(over.float().mean()) * len(x) / count
        return within

    error = _error(network, batches)(clipped)
    layers = [LayerSensitivity(name, share) for name, share in outside.items()]
    return error, sorted(layers, key=lambda layer: -layer.value)
