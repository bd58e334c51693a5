"""The integer graph: one tower as a few 8-bit operators, with every scale. All writers read it.

Every activation is uint8 [height, width, channels] with one `Affine`. A ReLU is not an operator:
its output has zero point 0, so saturation does the work.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

Operator = Literal["conv", "add", "mask", "mean", "max"]
Activation = Literal["none", "relu", "relu6"]
Shape = tuple[int, int, int]

# Without VNNI, onnxruntime adds u8*s8 pairs in int16, which ±127 can overflow.
WEIGHT_LIMIT = 63
# Its depthwise kernel widens before it multiplies.
DEPTHWISE_WEIGHT_LIMIT = 127
# Core ML holds scales in fp16, whose smallest normal number this is.
SMALLEST_SCALE = 2.0**-14


@dataclass(frozen=True)
class Affine:
    """Maps a stored integer q to the real value (q - zero_point) * scale."""

    scale: float
    zero_point: int


# The zero point is also what pads a convolution, so it has to be a mid grey and not black.
PIXELS = Affine(1 / 64, 114)
MASK = Affine(1.0, 0)


@dataclass(frozen=True)
class Input:
    name: Literal["pixels", "tokens", "mask"]
    shape: Shape


@dataclass(frozen=True)
class Node:
    """One operator, named after the value it produces. `mean` and `max` pool the whole map."""

    name: str
    op: Operator
    inputs: tuple[str, ...]
    shape: Shape
    activation: Activation = "none"
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Top, left, bottom, right."""
    depthwise: bool = False

    @property
    def weight_limit(self) -> int:
        return DEPTHWISE_WEIGHT_LIMIT if self.depthwise else WEIGHT_LIMIT


@dataclass(frozen=True)
class Topology:
    """The operators in order. The last one gives the embedding."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @property
    def shapes(self) -> dict[str, Shape]:
        return {i.name: i.shape for i in self.inputs} | {n.name: n.shape for n in self.nodes}

    def groups(self, *through: Operator) -> dict[str, str]:
        """For each value, the first of the values that the operators `through` connect it with."""
        group = {name: name for name in self.shapes}
        order = {name: position for position, name in enumerate(group)}
        for node in self.nodes:
            if node.op in through:
                tied = {group[name] for name in (node.name, *node.inputs) if name != "mask"}
                first = min(tied, key=order.__getitem__)
                group = {name: first if old in tied else old for name, old in group.items()}
        return group


@dataclass(frozen=True, eq=False)
class Weights:
    values: NDArray[np.int8]
    """[out, height, width, in], where `in` is 1 for a depthwise convolution."""
    scales: NDArray[np.float32]
    """[out]"""
    bias: NDArray[np.int32]
    """[out], in units of the input's scale times `scales`."""


@dataclass(frozen=True, eq=False)
class Graph:
    topology: Topology
    affines: Mapping[str, Affine]
    weights: Mapping[str, Weights]

    @property
    def parameters(self) -> int:
        return sum(weights.values.size + weights.bias.size for weights in self.weights.values())

    def bias_scales(self, node: Node) -> NDArray[np.float32]:
        """The real value of one step of a convolution's accumulator, [out]."""
        return np.float32(self.affines[node.inputs[0]].scale) * self.weights[node.name].scales

    def to_arrays(self) -> dict[str, NDArray[np.generic]]:
        """The whole graph as named arrays, for a safetensors file."""
        affines = {name: asdict(affine) for name, affine in self.affines.items()}
        description = json.dumps([asdict(self.topology), affines], sort_keys=True)
        arrays: dict[str, NDArray[np.generic]] = {
            "description": np.frombuffer(description.encode(), np.uint8)
        }
        for name, weights in self.weights.items():
            for part, array in vars(weights).items():
                arrays[f"{name}.{part}"] = np.ascontiguousarray(array)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray]) -> "Graph":
        reader = TypeAdapter(tuple[Topology, dict[str, Affine]])
        topology, affines = reader.validate_json(arrays["description"].tobytes())
        weights = {
            node.name: Weights(*(arrays[f"{node.name}.{p}"] for p in ("values", "scales", "bias")))
            for node in topology.nodes
            if node.op == "conv"
        }
        return cls(topology, affines, weights)
