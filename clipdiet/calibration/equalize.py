"""Even out the channels of a float network's activations, without changing its output.

This is cross-layer equalisation (Nagel et al., 2019, arXiv:1906.04721), with the factor shared
between activations and weights as in SmoothQuant (Xiao et al., 2022, arXiv:2211.10438).
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from clipdiet.calibration.samples import Batches
from clipdiet.quant.graph import CEILINGS, Node, Topology
from clipdiet.quant.ops import HOMOGENEOUS
from clipdiet.quant.qat.layers import Conv
from clipdiet.quant.qat.network import Network


@torch.no_grad()
def equalize(network: Network, batches: Batches, *, strength: float = 0.5) -> None:
    """Even out the channels of each activation, which all have to share one scale.

    A channel is divided by a factor where it is made, and multiplied by it where it is read.
    `strength` is SmoothQuant's alpha: the share of the unevenness that moves into the weights.
    """
    found = streams(network)
    names = [node.name for members in found for node in members]
    peaks: dict[str, Tensor] = {}
    with network.unrounded():
        for batch in batches:
            for name, x in network.compute(batch, names).items():
                peak = x.abs().amax((0, 1, 2))
                peaks[name] = peak.maximum(peaks.get(name, peak))
    for members in found:
        divide_channels(network, members, _factors(network, members, peaks, strength))


def streams(network: Network) -> list[list[Node]]:
    """The sets of values that share their channels, of which each may be divided by any factor."""
    topology, gains = network.topology, _gains(network)
    # A product with a constant ends one stream of channels and starts another.
    ends = tuple(replace(n, op="conv") if n.name in gains else n for n in topology.nodes)
    stream_of = replace(topology, nodes=ends).groups(*HOMOGENEOUS)
    pinned = {stream_of[name] for name in _pinned(topology, gains)}
    # Attention's output has the channels of its values, though what lies between them has not.
    for node in topology.nodes:
        if source := node.channels_of:
            stream_of[node.name] = stream_of[source] = f"the channels of {source}"
    members: dict[str, list[Node]] = {}
    for node in topology.nodes:
        if stream_of[node.name] not in pinned:
            members.setdefault(stream_of[node.name], []).append(node)
    return list(members.values())


def reading_convs(network: Network, members: list[Node]) -> list[Conv]:
    readers = (reader for node in members for reader in network.topology.readers[node.name])
    return [network.conv(reader.name) for reader in readers if reader.op == "conv"]


@torch.no_grad()
def divide_channels(network: Network, members: list[Node], factor: Tensor) -> None:
    """Divide a stream's channels by `factor` where they are made, and undo that where read."""
    gains = _gains(network)
    for node in members:
        if node.op == "conv":
            conv = network.conv(node.name)
            conv.assign(conv.weight / factor.view(-1, 1, 1, 1), conv.bias / factor)
        elif node.op == "layer_norm" or node.name in gains:
            for name in node.inputs[1:]:
                network.constant(name).gain.div_(factor)
    for conv in reading_convs(network, members):
        shape = (-1, 1, 1, 1) if conv.node.depthwise else (1, -1, 1, 1)
        conv.assign(conv.weight * factor.view(shape), conv.bias)
    for node in members:
        for reader in network.topology.readers[node.name]:
            if reader.name in gains:
                network.constant(reader.inputs[1]).gain.mul_(factor)


def _gains(network: Network) -> set[str]:
    """The products with a constant."""
    nodes = network.topology.nodes
    return {node.name for node in nodes if node.op == "mul" and node.inputs[1] in network.constants}


def _factors(
    network: Network, members: list[Node], peaks: Mapping[str, Tensor], strength: float
) -> Tensor:
    """Those that even out one stream. `peaks` are [channels] for each value."""
    peak = _relative(torch.stack([peaks[node.name] for node in members]))
    # A depthwise reader has a scale for each channel and absorbs any factor. A dense one does
    # not, and shares the unevenness with the activation.
    dense = [conv for conv in reading_convs(network, members) if not conv.node.depthwise]
    factor = peak
    if dense:
        column = torch.stack([_relative(conv.weight.abs().amax((2, 3))) for conv in dense]).amax(0)
        factor = (peak / column).sqrt() * (peak * column) ** (strength - 0.5)
    return factor / factor.median()


def _pinned(topology: Topology, gains: Container[str]) -> Iterator[str]:
    """The values whose channels cannot be scaled, because their maker or a reader would notice."""
    yield from (*(port.name for port in topology.inputs), topology.output.name, *topology.real)
    for node in topology.nodes:
        if node.activation in CEILINGS or node.op not in ("conv", "layer_norm", *HOMOGENEOUS):
            yield node.name
        if node.name in gains:
            if topology.shapes[node.inputs[1]][2] != node.shape[2]:
                yield from (node.name, node.inputs[0])
        elif node.real or node.op not in ("conv", *HOMOGENEOUS):
            yield from node.inputs
        elif node.op in ("mul", "mask"):
            yield node.inputs[1]


def _relative(rows: Tensor) -> Tensor:
    """Each column's size against its row's typical one. The floor guards channels seldom seen."""
    typical = rows.median(1, keepdim=True).values.maximum(rows.mean(1, keepdim=True) / 4)
    return (rows / typical.clamp(min=1e-12)).square().mean(0).sqrt().clamp(min=0.5)
