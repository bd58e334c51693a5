"""The exact integer simulation of a graph: what every exported file has to compute."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from clipdiet.quant.graph import Graph, Node

# Integers less their zero point, [height, width, channels]. float64 holds them exactly, and unlike
# an integer type it has a fast matrix product.
Steps = NDArray[np.float64]


def simulate(graph: Graph, feed: Mapping[str, NDArray[np.integer]]) -> NDArray[np.uint8]:
    """The embedding, uint8 [1, dim], for inputs as the exported files take them."""
    values: dict[str, Steps] = {}
    for port in graph.topology.inputs:
        given = feed[port.name]
        zero_point = graph.affines[port.name].zero_point - (128 if given.dtype == np.int8 else 0)
        values[port.name] = given.reshape(port.shape).astype(np.float64) - zero_point
    for node in graph.topology.nodes:
        zero_point = graph.affines[node.name].zero_point
        result = _OPERATORS[node.op](graph, node, [values[name] for name in node.inputs])
        values[node.name] = np.clip(result, -zero_point, 255 - zero_point)
    output = graph.topology.output.name
    return (values[output] + graph.affines[output].zero_point).astype(np.uint8).reshape(1, -1)


def _rescale(accumulators: Steps, multiplier: NDArray[np.float32] | np.float32) -> Steps:
    """onnxruntime and XNNPACK both rescale in float32, and round half to even."""
    return np.rint(accumulators.astype(np.float32) * multiplier).astype(np.float64)


def _conv(graph: Graph, node: Node, inputs: list[Steps]) -> Steps:
    weights = graph.weights[node.name]
    top, left, bottom, right = node.padding
    padded = np.pad(inputs[0], ((top, bottom), (left, right), (0, 0)))
    windows = sliding_window_view(padded, node.kernel, axis=(0, 1))  # [h, w, in, kh, kw]
    windows = windows[:: node.stride[0], :: node.stride[1]]
    kernel = weights.values.astype(np.float64)
    if node.depthwise:
        sums = np.einsum("hwcij,cij->hwc", windows, kernel[..., 0])
    else:
        sums = np.tensordot(windows, kernel, axes=((3, 4, 2), (1, 2, 3)))
    multiplier = graph.bias_scales(node) / np.float32(graph.affines[node.name].scale)
    return _rescale(sums + weights.bias, multiplier)


def _add(graph: Graph, node: Node, inputs: list[Steps]) -> Steps:
    a, b, target = (graph.affines[name].scale for name in (*node.inputs, node.name))
    return np.rint((inputs[0] * a + inputs[1] * b) / target)


def _mean(graph: Graph, node: Node, inputs: list[Steps]) -> Steps:
    height, width, _ = inputs[0].shape
    source, target = (np.float32(graph.affines[name].scale) for name in (*node.inputs, node.name))
    multiplier = source / (target * np.float32(height * width))
    return _rescale(inputs[0].sum((0, 1), keepdims=True), multiplier)


_OPERATORS: dict[str, Callable[[Graph, Node, list[Steps]], Steps]] = {
    "conv": _conv,
    "mean": _mean,
    "add": _add,
    "mask": lambda graph, node, inputs: inputs[0] * inputs[1],
    "max": lambda graph, node, inputs: inputs[0].max((0, 1), keepdims=True),
}
