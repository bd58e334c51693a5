"""The exact integer simulation of a graph: what every exported file has to compute."""

from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from clipdiet.quant.graph import Graph, Node

# Integers less their zero point, [height, width, channels]. float64 holds them exactly, and unlike
# an integer type it has a fast matrix product. A value that has no affine is held as it is.
Steps = NDArray[np.float64]


def simulate(graph: Graph, feed: Mapping[str, NDArray[np.integer]]) -> NDArray[np.uint8]:
    """The embedding, uint8 [1, dim], for inputs as the exported files take them."""
    output = graph.topology.output.name
    steps = trace(graph, feed)[output] + graph.affines[output].zero_point
    return steps.astype(np.uint8).reshape(1, -1)


def trace(graph: Graph, feed: Mapping[str, NDArray[np.integer]]) -> dict[str, Steps]:
    """Every value."""
    values: dict[str, Steps] = {}
    for port in graph.topology.inputs:
        given = feed[port.name]
        zero_point = graph.affines[port.name].zero_point - (128 if given.dtype == np.int8 else 0)
        values[port.name] = given.reshape(port.shape).astype(np.float64) - zero_point
    for node in graph.topology.nodes:
        result = _OPERATORS[node.op](graph, node, [values[name] for name in node.inputs])
        if affine := graph.affines.get(node.name):
            result = np.clip(result, *affine.limits)
        if node.activation == "relu" and node.name in graph.wide:
            result = np.maximum(result, 0)
        values[node.name] = result
    return values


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


def _on_reals(function: Callable[..., Steps]) -> Callable[[Graph, Node, list[Steps]], Steps]:
    """The operator that applies `function(node, *inputs)` to real numbers, and rounds once."""

    def operator(graph: Graph, node: Node, inputs: list[Steps]) -> Steps:
        scales = [graph.affines[x].scale if x in graph.affines else 1 for x in node.inputs]
        result = function(node, *(x * scale for x, scale in zip(inputs, scales, strict=True)))
        return result if node.real else np.rint(result / graph.affines[node.name].scale)

    return operator


def _special() -> ModuleType:
    """The runtime install has no scipy, and simulates only operators that need none."""
    return import_module("scipy.special")


def _layer_norm(node: Node, x: Steps, gain: Steps, offset: Steps) -> Steps:
    deviation = np.sqrt(x.var(2, keepdims=True) + (node.epsilon or 0))
    return (x - x.mean(2, keepdims=True)) / deviation * gain + offset


def _move(graph: Graph, node: Node, inputs: list[Steps]) -> Steps:
    move = node.move
    assert move
    return inputs[0].reshape(move.dims)[move.window].transpose(move.order).reshape(node.shape)


def _mean(graph: Graph, node: Node, inputs: list[Steps]) -> Steps:
    height, width, _ = inputs[0].shape
    source, target = (np.float32(graph.affines[name].scale) for name in (*node.inputs, node.name))
    multiplier = source / (target * np.float32(height * width))
    return _rescale(inputs[0].sum((0, 1), keepdims=True), multiplier)


_OPERATORS: dict[str, Callable[[Graph, Node, list[Steps]], Steps]] = {
    "conv": _conv,
    "mean": _mean,
    "move": _move,
    "add": _on_reals(lambda node, a, b: a + b),
    "mul": _on_reals(lambda node, a, b: a * b),
    "matmul": _on_reals(lambda node, a, b: a @ b),
    "sigmoid": _on_reals(lambda node, x: _special().expit(x)),
    "gelu": _on_reals(lambda node, x: x * _special().ndtr(x)),
    "softmax": _on_reals(lambda node, x: _special().softmax(x, 2)),
    "layer_norm": _on_reals(_layer_norm),
    "concat": _on_reals(lambda node, *parts: np.concatenate(parts, node.axis)),
    "constant": lambda graph, node, inputs: graph.constants[node.name].astype(np.float64),
    "mask": lambda graph, node, inputs: inputs[0] * inputs[1],
    "max": lambda graph, node, inputs: inputs[0].max((0, 1), keepdims=True),
}
