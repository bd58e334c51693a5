"""An exported file as its reader finds it, and the comparison of that with the integer graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from clipdiet.export.formats.translation import Translation
from clipdiet.quant.graph import Affine, Graph, Node


@dataclass(frozen=True, eq=False)
class FoundOperator:
    """An operator of a file. Zero points are given as for uint8, and a float value has None."""

    name: str
    """The format's own."""
    inputs: tuple[Affine | NDArray | None, ...]
    """A constant is given by its values."""
    output: Affine | None
    weights: NDArray | None = None
    """[out, height, width, in]"""
    weight_scales: NDArray | None = None
    bias: NDArray | None = None
    """Real values."""


@dataclass(frozen=True)
class ReadBack:
    """All that a format's reader finds in a file."""

    translations: Mapping[str, Translation]
    """The `OPERATORS` of the format's writer."""
    operators: list[FoundOperator] = field(default_factory=list)
    """Those that compute, in order. Moves and changes of type are left out."""
    moves: list[tuple[Affine | None, Affine | None]] = field(default_factory=list)
    """The affines before and after each operator that only moves values."""
    has_16_bits: bool = True
    """Whether the format has 16-bit integers. Otherwise such values are in floating point."""


def differences(found: ReadBack, graph: Graph) -> Iterator[str]:
    """Every way in which a file's operators, scales and weights are not the graph's."""
    if any(before != after for before, after in found.moves):
        yield "a scale changes across an operator that only moves values"
    nodes = [node for node in graph.topology.nodes if node.traits.computes]
    affines = {n: a for n, a in graph.affines.items() if found.has_16_bits or a.bits == 8}
    expected = [found.translations[node.op].name for node in nodes]
    if [operator.name for operator in found.operators] != expected:
        yield "its operators are not those of the integer graph"
        return
    for operator, node in zip(found.operators, nodes, strict=True):
        ends = [("input", *pair) for pair in zip_longest(operator.inputs, node.inputs)]
        ends.append(("output", operator.output, node.name))
        for role, seen, name in ends:
            if isinstance(seen, np.ndarray):  # Sorted, since each format has its own layout.
                constant = graph.constant_values(name) if name in graph.constants else np.empty(0)
                if not np.array_equal(_sorted(seen), _sorted(constant.astype(seen.dtype))):
                    yield f"{node.name}: a constant differs"
            elif name in graph.constants:
                yield f"{node.name}: a constant is missing"
            elif seen != affines.get(name):
                fault = f"scale is {seen}, not {affines.get(name)}" if seen else "is not 8-bit"
                yield f"{node.name}: {role} {fault}"
        if node.name in graph.weights:
            yield from _weight_differences(operator, node, graph)


def _sorted(values: NDArray) -> NDArray:
    """In float32, because NumPy can put float16 values in the wrong order."""
    return np.sort(values.astype(np.float32), None)


def _weight_differences(operator: FoundOperator, node: Node, graph: Graph) -> Iterator[str]:
    expected = graph.weights[node.name]
    if operator.weights is None or operator.weights.dtype != np.int8:
        yield f"{node.name}: weights are not 8-bit"
    elif not np.array_equal(operator.weights, expected.values):
        yield f"{node.name}: weights differ"
    elif not np.array_equal(np.asarray(operator.weight_scales), expected.scales):
        yield f"{node.name}: a weight scale differs"
    else:
        bias = np.asarray(operator.bias)
        wanted = (expected.bias.astype(np.float64) * graph.bias_scales(node)).astype(bias.dtype)
        if not np.array_equal(bias, wanted):
            yield f"{node.name}: a bias or its scale differs"
