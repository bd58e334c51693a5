"""Take the mean off each attention's keys, which narrows the range of its scores.

What all keys share moves a whole row of scores by the same amount, and softmax is blind to that.
In a pretrained ViT it can be several times the differences that count.
"""

from collections.abc import Iterator

import torch

from clipdiet.calibration.samples import Batches
from clipdiet.quant.graph import Node, Topology
from clipdiet.quant.qat.network import Network


@torch.no_grad()
def centre_keys(network: Network, batches: Batches) -> None:
    """Change the biases of the layers that make keys. The float result stays as it is."""
    keys = list(_key_layers(network.topology))
    with network.unrounded():
        parts = [network.compute(batch, keys) for batch in batches]
    for name in keys:
        network.conv(name).bias.sub_(torch.cat([part[name] for part in parts]).mean((0, 1, 2)))


def _key_layers(topology: Topology) -> Iterator[str]:
    """The linear layers whose output is only ever the keys of one softmax."""

    def source(node: Node | None, at: int, op: str) -> Node | None:
        found = topology.by_name.get(node.inputs[at]) if node else None
        return (
            found if found and found.op == op and len(topology.readers[found.name]) == 1 else None
        )

    for node in topology.nodes:
        scores = source(node, 0, "matmul") if node.op == "softmax" else None
        heads = source(scores, 1, "move")
        keys = source(heads, 0, "conv")
        # A row of scores has to run over tokens, so that all its keys have the same bias.
        if heads and keys and keys.activation == "none" and _rows_keep_a_channel(keys, heads):
            yield keys.name


def _rows_keep_a_channel(conv: Node, move: Node) -> bool:
    channels = torch.arange(conv.shape[2]).expand(conv.shape).numpy()
    moved = move.traits.numpy(channels, move=move.move, shape=move.shape)
    return bool((moved == moved[..., :1]).all())
