"""The exact integer simulation of a graph: what every exported file has to compute."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from clipdiet.quant.graph import Graph, Node
from clipdiet.quant.ops import Map


def simulate(graph: Graph, feed: Mapping[str, NDArray[np.integer]]) -> NDArray[np.uint8]:
    """Compute the embedding, uint8 [1, dim], for inputs as the exported files take them."""
    return simulate_outputs(graph, feed)[graph.output_name]


def simulate_outputs(
    graph: Graph, feed: Mapping[str, NDArray[np.integer]]
) -> dict[str, NDArray[np.uint8]]:
    """Compute each of the graph's outputs, as the exported files give it."""
    values = trace(graph, feed)
    outputs = {}
    for name, value in graph.outputs.items():
        steps = values[value] + graph.affines[value].zero_point
        outputs[name] = steps.astype(np.uint8).reshape(graph.output_shape(value))
    return outputs


def trace(graph: Graph, feed: Mapping[str, NDArray[np.integer]]) -> dict[str, Map]:
    """Compute every value, in steps from its zero point. A float value is given as it is."""
    values: dict[str, Map] = {}
    for port in graph.topology.inputs:
        given = feed[port.name]
        zero_point = graph.affines[port.name].zero_point - (128 if given.dtype == np.int8 else 0)
        values[port.name] = given.reshape(port.shape).astype(np.float64) - zero_point
    for node in graph.topology.nodes:
        result = _compute(graph, node, [values[name] for name in node.inputs])
        if affine := graph.affines.get(node.name):
            result = np.clip(result, *affine.limits)
        if node.activation == "relu" and node.name in graph.wide:
            result = np.maximum(result, 0)
        values[node.name] = result
    return values


def step_size(graph: Graph, name: str) -> float:
    """What turns a value of `trace` into real numbers."""
    return graph.affines[name].scale if name in graph.affines else 1


def _compute(graph: Graph, node: Node, inputs: list[Map]) -> Map:
    """Apply the maths of the node's row. The result is rounded once, and not yet clipped."""
    op = node.traits
    arguments = {name: getattr(node, name) for name in op.attributes}
    if weights := graph.weights.get(node.name):
        arguments.update(weights=weights.values, weight_scales=weights.scales, bias=weights.bias)
    if node.name in graph.constants:
        arguments.update(value=graph.constants[node.name])
    if op.integer:
        scales = [np.float32(step_size(graph, name)) for name in (*node.inputs, node.name)]
        return op.numpy(*inputs, scales=tuple(scales), **arguments)
    reals = [x * step_size(graph, name) for x, name in zip(inputs, node.inputs, strict=True)]
    result = op.numpy(*reals, **arguments)
    return result if node.real else np.rint(result / step_size(graph, node.name))
