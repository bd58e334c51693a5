"""Cut an integer graph short, or give it another picture size. Its weights and scales stay."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipdiet.quant.graph import Graph, Input, Node, Shape, Topology


def pruned(graph: Graph, wanted: Iterable[str]) -> Graph:
    """The graph without the nodes that none of the values `wanted` depends on."""
    needed = set(wanted)
    for node in reversed(graph.topology.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    nodes = tuple(node for node in graph.topology.nodes if node.name in needed)
    inputs = tuple(source for source in graph.topology.inputs if source.name in needed)
    return replace(
        graph,
        topology=Topology(inputs, nodes),
        affines={name: x for name, x in graph.affines.items() if name in needed},
        weights={name: x for name, x in graph.weights.items() if name in needed},
        constants={name: x for name, x in graph.constants.items() if name in needed},
    )


def patch_layer(topology: Topology) -> Node | None:
    """A vision transformer's first convolution, which cuts the picture into patches."""
    first = topology.readers["pixels"][0]
    attends = any(node.op == "softmax" for node in topology.nodes)
    return first if attends and first.kernel == first.stride != (1, 1) else None


def is_resizable(topology: Topology) -> bool:
    """Whether it is a plain CNN, or a plain ViT whose numbers of tokens mean nothing else."""
    patches = patch_layer(topology)
    if patches is None:
        return all(node.op not in ("move", "constant") for node in topology.nodes)
    heads = {node.shape[0] for node in topology.nodes if node.op == "matmul"}
    widths = {node.shape[2] for node in topology.nodes if node.op == "conv"}
    windows = [node for node in topology.nodes if node.kernel != (1, 1)]
    side, *counts = sorted(_token_counts(topology, 1))
    others = {1, *heads, *widths, *(width / count for width in widths for count in heads)}
    mistakable = side in others or any(size % count == 0 for size in others for count in counts)
    return windows == [patches] and not mistakable


def resized(graph: Graph, size: int) -> Graph:
    """A resizable image tower for pictures of `size`. A ViT's positions are interpolated."""
    pixels = Input("pixels", (size, size, 3))
    patches = patch_layer(graph.topology)
    if patches is None:
        return replace(graph, topology=Topology((pixels,), _resized_cnn(graph.topology, pixels)))
    old, new = patches.shape[0], size // patches.stride[0]
    counts = _token_counts(graph.topology, new)
    nodes = tuple(_with_counts(node, counts) for node in graph.topology.nodes)
    constants = {name: _interpolated(x, old, new) for name, x in graph.constants.items()}
    return replace(graph, topology=Topology((pixels,), nodes), constants=constants)


def _resized_cnn(topology: Topology, pixels: Input) -> tuple[Node, ...]:
    shapes: dict[str, Shape] = {pixels.name: pixels.shape}
    for node in topology.nodes:
        height, width = max(shapes[name][:2] for name in node.inputs)
        if node.op == "conv":
            top, left, bottom, right = node.padding
            height = (height + top + bottom - node.kernel[0]) // node.stride[0] + 1
            width = (width + left + right - node.kernel[1]) // node.stride[1] + 1
        elif node.op in ("mean", "max"):
            height = width = 1
        shapes[node.name] = height, width, node.shape[2]
    return tuple(replace(node, shape=shapes[node.name]) for node in topology.nodes)


def _token_counts(topology: Topology, side: int) -> dict[int, int]:
    """A ViT's patches a side, patches and tokens, each with its number at `side` patches a side."""
    old = topology.readers["pixels"][0].shape[0]
    tokens = next(node.shape[2] for node in topology.nodes if node.op == "softmax")
    return {old: side, old**2: side**2, tokens: tokens - old**2 + side**2}


def _with_counts(node: Node, counts: dict[int, int]) -> Node:
    def new_size(size: int) -> int:
        """A move may have merged the tokens' axis with others."""
        factors = (count for count in sorted(counts)[1:] if size % count == 0)
        factor = next(factors, size)
        return size // factor * counts.get(factor, factor)

    def changed(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(new_size, sizes))

    height, width, channels = changed(node.shape)
    move = node.move
    if move:
        move = replace(move, dims=changed(move.dims), sizes=changed(move.sizes))
    return replace(node, shape=(height, width, channels), move=move)


def _interpolated(constant: NDArray[np.float16], old: int, new: int) -> NDArray[np.float16]:
    """A constant that has a row for each token, for `new` patches a side in place of `old`."""
    prefix = math.prod(constant.shape[:2]) - old**2
    if prefix < 0:
        return constant
    rows = constant.reshape(-1, constant.shape[2]).astype(np.float32)
    planes = [
        Image.fromarray(plane.reshape(old, old)).resize((new, new), Image.Resampling.BICUBIC)
        for plane in rows[prefix:].T
    ]
    rows = np.vstack([rows[:prefix], np.array(planes).reshape(-1, new**2).T])
    return rows.astype(np.float16).reshape(1 if constant.shape[0] == 1 else new, -1, rows.shape[1])
