"""The integer graph: one tower as a few 8-bit operators, with every scale. All writers read it.

Every value is [height, width, channels]. It is an integer with one `Affine`, of 8 bits or of 16,
unless its node is `real`.
A ReLU is not an operator: its output has zero point 0, so saturation does the work.
`ops.py` says what each operator computes.
"""

import json
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import TypeAdapter

from clipdiet.quant.ops import EXACT, OPS, Move, NumberType, Op, Operator

Activation = Literal["none", "relu", "relu1", "relu6"]
Shape = tuple[int, int, int]

CEILINGS: dict[Activation, float] = {"relu1": 1.0, "relu6": 6.0}
"""The top of each activation that has one."""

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
    bits: Literal[8, 16] = 8

    @classmethod
    def wide(cls, scale: float) -> "Affine":
        """A 16-bit affine. TFLite's are symmetric, so a ReLU before one has to be spelled out."""
        return cls(scale, 2**15, 16)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the most steps from the zero point."""
        return -self.zero_point, 2**self.bits - 1 - self.zero_point


# The zero point is also what pads a convolution, so it has to be a mid grey and not black.
PIXELS = Affine(1 / 64, 114)
MASK = Affine(1.0, 0)
# TFLite allows no other for the output of a sigmoid or a softmax.
PROBABILITY = Affine(1 / 256, 0)


@dataclass(frozen=True)
class Input:
    """A value that the caller gives."""

    name: Literal["pixels", "tokens", "mask", "features", "patches"]
    shape: Shape


@dataclass(frozen=True)
class Node:
    """One use of an operator, named after the value that it produces."""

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
    real: bool = False
    """Whether the value stays in floating point."""
    wide: bool = False
    """Whether the value always has 16 bits. Calibration may give them to others too."""
    move: Move | None = None
    axis: int | None = None
    epsilon: float | None = None
    channels_of: str | None = None
    """A convolution on whose channels a factor reaches this value unchanged, and nothing else."""

    @property
    def traits(self) -> Op:
        """Its operator's row in the table."""
        return OPS[self.op]

    @property
    def weight_limit(self) -> int:
        return DEPTHWISE_WEIGHT_LIMIT if self.depthwise else WEIGHT_LIMIT


@dataclass(frozen=True)
class Topology:
    """A graph without its numbers: the nodes in order. The last one gives the embedding."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {i.name: i.shape for i in self.inputs} | {n.name: n.shape for n in self.nodes}

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        """For each value, the nodes that take it as an input."""
        readers: dict[str, list[Node]] = {name: [] for name in self.shapes}
        for node in self.nodes:
            for name in node.inputs:
                readers[name].append(node)
        return readers

    @cached_property
    def real(self) -> frozenset[str]:
        """The values that stay in floating point."""
        return frozenset(node.name for node in self.nodes if node.real)

    @cached_property
    def wide(self) -> frozenset[str]:
        """The values that always have 16 bits."""
        return frozenset(node.name for node in self.nodes if node.wide)

    @cached_property
    def constants(self) -> frozenset[str]:
        return frozenset(node.name for node in self.nodes if node.op == "constant")

    @cached_property
    def uncut(self) -> frozenset[str]:
        """The values whose range is never clipped."""
        return self.wide | self.constants

    def type_of(self, node: Node, wide: Container[str] = ()) -> NumberType:
        """The type that the files compute `node` in, if the values `wide` have 16 bits too."""
        values = (node.name, *node.inputs)
        if not self.real.isdisjoint(values):
            return "float"
        return "int16" if any(name in wide or name in self.wide for name in values) else "int8"

    def window(self, pool: Node) -> tuple[int, int]:
        """The height and the width that each output of a pool covers."""
        height, width, _ = self.shapes[pool.inputs[0]]
        return height // pool.shape[0], width

    def _depth(self, node: Node) -> int:
        """The products in one output of a convolution or a matrix product."""
        channels = self.shapes[node.inputs[0]][2]
        return math.prod(node.kernel) * (1 if node.depthwise else channels)

    @property
    def multiplications(self) -> int:
        products = [node for node in self.nodes if node.traits.dot_product]
        return sum(math.prod(node.shape) * self._depth(node) for node in products)

    @property
    def weight_bytes(self) -> int:
        """The size of the stored weights and constants, with each channel's bias and scale."""
        convs = sum(n.shape[2] * (self._depth(n) + 8) for n in self.nodes if n.op == "conv")
        return convs + sum(4 * math.prod(self.shapes[name]) for name in self.constants)

    def groups(self, *through: Operator) -> dict[str, str]:
        """Group the values that the integer operators `through` connect: each to the first.

        A product connects only its first input: the second is a gate or a mask.
        """
        group = {name: name for name in self.shapes}
        order = {name: position for position, name in enumerate(group)}
        for node in self.nodes:
            if node.op in through and not node.real:
                inputs = node.inputs[:1] if node.traits.gated else node.inputs
                tied = {group[name] for name in (node.name, *inputs)}
                first = min(tied, key=order.__getitem__)
                group = {name: first if old in tied else old for name, old in group.items()}
        return group


@dataclass(frozen=True, eq=False)
class Weights:
    """A convolution's integers, with a scale for each output channel."""

    values: NDArray[np.int8]
    """[out, height, width, in], where `in` is 1 for a depthwise convolution."""
    scales: NDArray[np.float32]
    """[out]"""
    bias: NDArray[np.int32]
    """[out], in units of the input's scale times `scales`."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A topology with its numbers: the affine of each integer value, weights and constants."""

    topology: Topology
    affines: Mapping[str, Affine]
    weights: Mapping[str, Weights]
    constants: Mapping[str, NDArray[np.float16]] = field(default_factory=dict)
    output_name: str = "embedding"
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Text for an exported file to carry. It and the outputs' names are not among the arrays."""
    side_outputs: Mapping[str, str] = field(default_factory=dict)
    """Further 8-bit outputs: each one's name, and the value that it gives."""

    @property
    def outputs(self) -> dict[str, str]:
        """Each output's name and value, from the main one on."""
        return {self.output_name: self.topology.output.name, **self.side_outputs}

    def output_shape(self, value: str) -> tuple[int, ...]:
        """The shape in which a value is put out: a vector, a map of numbers, or one of vectors."""
        height, width, channels = self.topology.shapes[value]
        if height * width == 1:
            return 1, channels
        return (1, height, width) if channels == 1 else (1, height, width, channels)

    @property
    def parameters(self) -> int:
        stored = [array for w in self.weights.values() for array in (w.values, w.bias)]
        return sum(array.size for array in (*stored, *self.constants.values()))

    @cached_property
    def wide(self) -> frozenset[str]:
        """The 16-bit values."""
        return frozenset(name for name, affine in self.affines.items() if affine.bits == 16)

    @property
    def exact(self) -> bool:
        """Whether onnxruntime and LiteRT give the simulation's very integers."""
        plain = all(node.op in EXACT for node in self.topology.nodes)
        return plain and not (self.topology.real or self.wide)

    @property
    def float_operators(self) -> tuple[str, ...]:
        """The operators that some node computes in floating point."""
        nodes = [node for node in self.topology.nodes if node.traits.computes]
        return tuple(sorted({node.op for node in nodes if self.topology.type_of(node) == "float"}))

    def constant_steps(self, name: str) -> NDArray[np.int32]:
        """A constant that is an integer, in steps from its zero point."""
        affine = self.affines[name]
        steps = np.rint(self.constants[name].astype(np.float64) / affine.scale)
        return steps.clip(*affine.limits).astype(np.int32)

    def constant_values(self, name: str) -> NDArray[np.float32]:
        """The real values that a constant has in the files."""
        if name not in self.affines:
            return self.constants[name].astype(np.float32)
        return self.constant_steps(name).astype(np.float32) * np.float32(self.affines[name].scale)

    def bias_scales(self, node: Node) -> NDArray[np.float32]:
        """The real value of one step of a convolution's accumulator, [out]."""
        return np.float32(self.affines[node.inputs[0]].scale) * self.weights[node.name].scales

    def to_arrays(self) -> dict[str, NDArray[np.generic]]:
        """The whole graph as named arrays, for a safetensors file."""
        affines = {name: asdict(affine) for name, affine in self.affines.items()}
        topology = asdict(self.topology)
        # A tower's fingerprint must not depend on fields that it does not use.
        for name in affines.keys() - self.wide:
            del affines[name]["bits"]
        for node in topology["nodes"]:
            for name in ("real", "wide", "move", "axis", "epsilon", "channels_of"):
                if node[name] is None or node[name] is False:
                    del node[name]
        description = json.dumps([topology, affines], sort_keys=True)
        arrays: dict[str, NDArray[np.generic]] = {
            "description": np.frombuffer(description.encode(), np.uint8)
        }
        for name, weights in self.weights.items():
            for part, array in vars(weights).items():
                arrays[f"{name}.{part}"] = np.ascontiguousarray(array)
        return arrays | dict(self.constants)

    def to_bytes(self) -> bytes:
        """The content of a `.graph` file."""
        return safetensors.numpy.save(self.to_arrays())

    @classmethod
    def from_bytes(cls, content: bytes) -> "Graph":
        """Read the content of a `.graph` file."""
        arrays = safetensors.numpy.load(content)
        return cls.from_arrays(arrays, lambda name: arrays[f"{name}.values"])

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, NDArray], values: Callable[[str], NDArray[np.int8]]
    ) -> "Graph":
        """Undo `to_arrays`. `values` gives each convolution's integers, and is asked in order."""
        reader = TypeAdapter(tuple[Topology, dict[str, Affine]])
        topology, affines = reader.validate_json(arrays["description"].tobytes())
        weights = {
            name: Weights(values(name), arrays[f"{name}.scales"], arrays[f"{name}.bias"])
            for name in (node.name for node in topology.nodes if node.op == "conv")
        }
        constants = {n.name: arrays[n.name] for n in topology.nodes if n.op == "constant"}
        return cls(topology, affines, weights, constants)
