"""Passes that keep a pretrained tower's outlying values out of its 8-bit ranges.

A few of a transformer's channels are hundreds of times the size of the rest. These passes leave the
float result as it is, and make the places into which `equalize` moves that unevenness.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from clipdiet.quant.graph import Node, Topology
from clipdiet.quant.lowering.builder import GraphBuilder
from clipdiet.quant.qat.network import Network


@dataclass(frozen=True)
class _Activation:
    """A GELU or a SiLU between two convolutions."""

    conv: Node
    last: Node
    """What the second convolution reads: the result, or its product with a constant."""
    sigmoid: Node | None = None
    slope: float = 1
    """QuickGELU is `x * sigmoid(slope * x)`."""


def gain_after_patches(graph: GraphBuilder, topology: Topology) -> None:
    """Let the patch embedding put out even channels."""
    for node in topology.readers.get("pixels", []):
        if node.op == "conv" and node.kernel == node.stride != (1, 1):
            graph.insert_after(topology, node.name, "mul", torch.ones(1, 1, node.shape[2]))


def gain_on_first_skip(graph: GraphBuilder, topology: Topology) -> None:
    """Free a stem's channels from the sum that they skip to, as MobileNetV3's do.

    The depthwise filter beside the skip magnifies the faintest of them, so those need finer steps
    than the sum can give.
    """
    total = next((node for node in topology.nodes if node.op == "add"), None)
    stem = topology.by_name.get(total.inputs[0]) if total else None
    if total is None or stem is None or (stem.op != "mul" and stem.activation == "none"):
        return
    if any(reader.depthwise for reader in topology.readers[stem.name]):
        gain = graph.emit("conv", [stem.name], stem.shape, depthwise=True)
        graph.weights[gain] = torch.ones(stem.shape[2], 1, 1, 1), torch.zeros(stem.shape[2])
        graph.redirect(total.name, stem.name, gain)


def gains_around_activations(graph: GraphBuilder, topology: Topology) -> None:
    """Compute each GELU in float between two gains, so that both its neighbours can be even."""
    for found in _activations(graph, topology):
        # QuickGELU is SiLU on a stretched axis, and the gains do the stretching.
        gain = torch.full((1, 1, found.conv.shape[2]), found.slope)
        stretched = graph.insert_after(topology, found.conv.name, "mul", gain)
        if found.sigmoid:
            graph.nodes[found.sigmoid.name] = replace(found.sigmoid, inputs=(stretched,))
        graph.insert_after(topology, found.last.name, "mul", 1 / gain)


def _activations(graph: GraphBuilder, topology: Topology) -> Iterator[_Activation]:
    for node in topology.nodes:
        last, *others = topology.readers[node.name] or [node]
        if others or last.op != "mul" or last.inputs[1] not in graph.constants:
            last = node
        readers = {reader.op for reader in topology.readers[last.name]}
        conv = topology.by_name.get(node.inputs[0]) if node.inputs else None
        if readers != {"conv"} or conv is None or conv.op != "conv":
            continue
        if node.traits.activation_function and len(topology.readers[conv.name]) == 1:
            yield _Activation(conv, last)
        gate = topology.by_name.get(node.inputs[-1])
        if node.op != "mul" or gate is None or gate.op != "sigmoid":
            continue
        if len(topology.readers[conv.name]) != 2 or len(topology.readers[gate.name]) != 1:
            continue
        before = topology.by_name.get(gate.inputs[0])
        if before is conv:
            yield _Activation(conv, last, gate)
        elif before and before.op == "mul" and before.inputs[0] == conv.name:
            slope = graph.constants.get(before.inputs[1])
            if slope is not None and slope.numel() == 1 and len(topology.readers[before.name]) == 1:
                yield _Activation(conv, last, gate, float(slope))


def gains_through_attention(graph: GraphBuilder, topology: Topology) -> None:
    """Tie each attention's output to the convolution that makes its values.

    Attention mixes tokens and not channels. So the layers on either side hold the gains, which
    then cost no operator.
    """
    for product in topology.nodes:
        split = topology.by_name.get(product.inputs[1]) if product.op == "matmul" else None
        if split is None:
            continue
        before = [split] if split.op == "move" else []
        conv = topology.by_name.get(split.inputs[0]) if before else split
        after = [product]
        while [reader.op for reader in topology.readers[after[-1].name]] == ["move"]:
            after += topology.readers[after[-1].name]
        if conv is None or (conv.op, conv.activation) != ("conv", "none"):
            continue
        alone = all(len(topology.readers[node.name]) == 1 for node in (conv, *before))
        into_convs = {reader.op for reader in topology.readers[after[-1].name]} == {"conv"}
        if alone and into_convs and _keeps_channels(conv, before, product, after[1:]):
            graph.nodes[after[-1].name] = replace(after[-1], channels_of=conv.name)


def _keeps_channels(conv: Node, before: list[Node], product: Node, after: list[Node]) -> bool:
    """Whether the moves `before` and `after` a product bring each channel back to its place."""

    def moved(x: np.ndarray, moves: list[Node]) -> np.ndarray:
        for node in moves:
            x = node.traits.numpy(x, move=node.move, shape=node.shape)
        return x

    channels = np.arange(conv.shape[2])
    values = moved(np.broadcast_to(channels, conv.shape), before)
    result = moved(np.broadcast_to(values[:, :1], product.shape), after)
    unmixed = (values == values[:, :1]).all()
    return bool(unmixed and result.shape[2] == len(channels) and (result == channels).all())


def start_token_as_constants(
    graph: GraphBuilder, topology: Topology, texts: Mapping[str, Tensor]
) -> None:
    """Take the start token, whose values dwarf all others, out of each MLP's 8-bit ranges.

    Under a causal mask its values are the same in every sentence, so they are added as constants.
    `texts` is a batch of unlike sentences, which shows where that is so.
    """
    if not _same_at_start(texts["tokens"]):
        return
    mlps = [
        (found.last, conv, total)
        for found in _activations(graph, topology)
        for conv in topology.readers[found.last.name]
        for total in topology.readers[conv.name]
        if total.op == "add" and conv.kernel == (1, 1) and conv.shape[1] > 1
        if len(topology.readers[found.last.name]) == len(topology.readers[conv.name]) == 1
    ]
    with torch.no_grad():
        network = Network(topology, graph.weights, graph.constants)
        outputs = network.compute(texts, [conv.name for _, conv, _ in mlps])
    for hidden, conv, total in mlps:
        if _same_at_start(outputs[conv.name]):
            others = torch.arange(conv.shape[1]).clamp(max=1).view(1, -1, 1)
            # With its input gone, the convolution still puts out its bias.
            start = outputs[conv.name][0, 0, 0] - graph.weights[conv.name][1]
            graph.insert_after(topology, hidden.name, "mul", others)
            graph.insert_after(topology, total.name, "add", start * (1 - others))


def _same_at_start(x: Tensor) -> bool:
    """Whether all sentences of `x` [batch, 1, tokens, channels] agree at the first token."""
    first = x[:, 0, 0]
    return bool((first - first[0]).abs().max() <= 1e-5 * first.abs().max())
