"""Build the integer layers that follow an image tower.

The layers are convolutions, pools, one sum and one product, which NPUs take. None needs a norm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from clipdiet.quant.graph import (
    DEPTHWISE_WEIGHT_LIMIT,
    SMALLEST_SCALE,
    WEIGHT_LIMIT,
    Affine,
    Graph,
    Input,
    Node,
    Shape,
    Topology,
    Weights,
)
from clipdiet.quant.ops import Move, Operator
from clipdiet.quant.reshape_graph import pruned
from clipdiet.quant.simulate import trace

Features = NDArray[np.uint8]
"""[n, channels]"""
Reals = NDArray[np.floating]

FEATURES = Affine(1 / 128, 0)
# With this scale a square is x * x / 128 steps, which every runtime rounds alike.
CENTRED = Affine(1 / 128, 128)
_ROWS_AT_ONCE = 128


class HeadBuilder:
    """Appends layers to an integer graph. Each method returns the name of the value that it adds.

    Weights and biases are given in 8-bit steps of their layer's input and output.
    """

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._prefix = prefix
        self._inputs, self._constants = graph.topology.inputs, graph.constants
        self._nodes = list(graph.topology.nodes)
        self._weights = dict(graph.weights)
        self.shapes = dict(graph.topology.shapes)
        self.affines = dict(graph.affines)

    @classmethod
    def on_features(cls, channels: int) -> "HeadBuilder":
        """Start an empty head, whose input `features` is [1, 1, channels]."""
        topology = Topology((Input("features", (1, 1, channels)),), ())
        return cls(Graph(topology, {"features": FEATURES}, {}), "head")

    @property
    def graph(self) -> Graph:
        topology = Topology(self._inputs, tuple(self._nodes))
        return Graph(topology, dict(self.affines), dict(self._weights), self._constants)

    def add_input(self, source: Input, affine: Affine) -> str:
        self._inputs += (source,)
        self.shapes[source.name], self.affines[source.name] = source.shape, affine
        return source.name

    def node(
        self, op: Operator, inputs: Sequence[str], affine: Affine | None = None, **fields: Any
    ) -> str:
        """Add an operator. By default it has its first input's affine and shape."""
        name = f"{self._prefix}_{op}{len(self._nodes)}"
        shape = fields.pop("shape", self.shapes[inputs[0]])
        self._nodes.append(Node(name, op, tuple(inputs), shape, **fields))
        self.affines[name] = affine or self.affines[inputs[0]]
        self.shapes[name] = shape
        return name

    def concat(self, parts: Sequence[str]) -> str:
        """Join values of one affine by their channels. A single one is returned as it is."""
        shape = (*self.shapes[parts[0]][:2], sum(self.shapes[part][2] for part in parts))
        return self.node("concat", parts, shape=shape, axis=2) if parts[1:] else parts[0]

    def reshaped(self, x: str, shape: Shape, skip: int = 0) -> str:
        """Give `x` another shape. `skip` leaves out so many of its first numbers."""
        count = math.prod(shape)
        move = Move((skip + count,), (skip,), (count,), (0,))
        return x if shape == self.shapes[x] else self.node("move", [x], shape=shape, move=move)

    def pooled(self, op: Operator, x: str, affine: Affine | None = None) -> str:
        """Add the mean or the maximum of each channel, over the whole map."""
        return self.node(op, [x], affine, shape=(1, 1, self.shapes[x][2]))

    def highest(self, x: str, keep: int = 1) -> str:
        """Add the highest channel at each position, or the highest of every `keep`th channel.

        Max pooling works across positions, so the channels become a row.
        """
        height, width, channels = self.shapes[x]
        if channels == keep:
            return x
        rows = self.reshaped(x, (height * width, channels // keep, keep))
        found = self.node("max", [rows], shape=(height * width, 1, keep))
        return self.reshaped(found, (height, width, keep))

    def filtered(self, x: str, kernel: Reals, affine: Affine) -> str:
        """Add a 3 by 3 filter of a map of one channel."""
        factors = self.storable(x, np.abs(kernel).max(keepdims=True)[0] / WEIGHT_LIMIT, affine)
        window = {"kernel": (3, 3), "padding": (1, 1, 1, 1)}
        return self.conv(x, np.rint(kernel / factors)[None], factors, 0, affine, **window)

    def linear(self, x: str, matrix: Reals, bias: ArrayLike, affine: Affine, **fields: Any) -> str:
        """Add a linear layer. An `affine` with a zero point of 0 makes it end in a ReLU.

        `matrix` is [out, in], or [channels] for a gain on each channel.
        """
        rows = matrix.reshape(len(matrix), -1)
        limit = DEPTHWISE_WEIGHT_LIMIT if matrix.ndim == 1 else WEIGHT_LIMIT
        factors = self.storable(x, np.abs(rows).max(1) / limit, affine)
        values = np.clip(np.rint(rows / factors[:, None]), -limit, limit)
        return self.conv(x, values, factors, bias, affine, depthwise=matrix.ndim == 1, **fields)

    def centred(self, x: str, centre: Reals, gains: Reals) -> str:
        """Add `(x - centre) * gains`, channel by channel."""
        return self.linear(x, gains, -centre * gains, CENTRED)

    def with_squares(self, x: str) -> str:
        """Join `x` and its squares. A squared distance from any point is linear in those."""
        return self.concat([x, self.node("mul", [x, x])])

    def nearness(self, with_squares: str, balls: "Balls", slope: float, affine: Affine) -> str:
        """Add a score for each ball: `slope * (1 - distance / limit)` steps, 0 or more inside."""
        values, constants = balls.integers()
        factors = self.storable(with_squares, 4 * slope / balls.limits, affine)
        # Less half a step, so that rounding leaves the limit where it is.
        bias = factors * (balls.limits - constants) / 4 - 0.5
        return self.conv(with_squares, values, factors, bias, affine)

    def with_none(self, classes: str, rejections: Sequence[str]) -> str:
        """Add the scores of `classes` and then of "none", which is the highest of `rejections`."""
        return self.concat([classes, self.highest(self.concat(rejections))])

    def values(self, name: str, features: Features) -> Reals:
        """Simulate the head on each row of `features`, and return the value `name` in steps.

        The value must come from one input, by layers that take each position alone.
        """
        graph = pruned(self.graph, [name])
        (source,) = graph.topology.inputs
        parts = []
        for rows in np.array_split(features, 1 + len(features) // _ROWS_AT_ONCE):
            batch = replace(source, shape=(1, len(rows), rows.shape[1]))
            topology = Topology((batch,), graph.topology.nodes)
            found = trace(replace(graph, topology=topology), {source.name: rows})
            parts.append(found[name][0].astype(np.float32))
        return np.concatenate(parts)

    def storable(self, x: str, factors: Reals, affine: Affine) -> Reals:
        """The nearest multipliers whose weight scales float16 holds, as Core ML needs."""
        ratio = affine.scale / self.affines[x].scale
        return round_to_float16(factors * ratio).astype(np.float64) / ratio

    def conv(
        self, x: str, values: Reals, factors: Reals, bias: ArrayLike, affine: Affine, **fields: Any
    ) -> str:
        """Add a convolution of whole-number weights, with a multiplier for each output channel."""
        name = self.node("conv", [x], affine, shape=(*self.shapes[x][:2], len(values)), **fields)
        self._weights[name] = Weights(
            values.astype(np.int8).reshape(len(values), *fields.get("kernel", (1, 1)), -1),
            round_to_float16(factors * affine.scale / self.affines[x].scale),
            np.clip(np.rint(np.divide(bias, factors)), -(2**30), 2**30).astype(np.int32),
        )
        return name


def round_to_float16(scales: ArrayLike) -> NDArray[np.float32]:
    return np.maximum(scales, SMALLEST_SCALE).astype(np.float16).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Balls:
    """Balls in feature space, whose squared distances are one convolution of `with_squares`."""

    centres: Reals
    """[balls, channels]"""
    limits: Reals
    """Their squared radii."""
    offsets: Reals | float = 0.0
    """Added to each distance, to make up for the squares' rounding."""

    def integers(self) -> tuple[Reals, Reals]:
        """Weights and constants, such that a row's distance is `constant - 4 * weights @ row`."""
        halves = np.clip(np.rint(self.centres.astype(np.float64) / 2), -WEIGHT_LIMIT, WEIGHT_LIMIT)
        values = np.hstack([halves, np.full_like(halves, -32)])
        return values, 4 * np.square(halves).sum(1) + self.offsets

    def distances(self, with_squares: Reals) -> Reals:
        """The squared distance of each row from each centre, [rows, balls]."""
        values, constants = self.integers()
        return constants - 4 * with_squares @ values.T

    @classmethod
    def around(cls, groups: Sequence[Reals], limits: Reals | float = 1.0) -> "Balls":
        """A ball at the mean of each group of `with_squares` rows."""
        half = groups[0].shape[1] // 2
        centres = np.array([group[:, :half].mean(0) for group in groups])
        lost = [(np.square(g[:, :half]) - 128 * g[:, half:]).sum(1).mean() for g in groups]
        return cls(centres, np.ones(len(groups)) * limits, np.array(lost))


def joined(tower: Graph, head: Graph) -> Graph:
    """Join the two graphs, so that each input of `head` is the tower's output of its name."""
    sources = tower.outputs
    nodes = [
        replace(node, inputs=tuple(sources.get(x, x) for x in node.inputs))
        for node in head.topology.nodes
    ]
    topology = Topology(tower.topology.inputs, (*tower.topology.nodes, *nodes))
    affines = {**tower.affines, **{node.name: head.affines[node.name] for node in nodes}}
    weights = {**tower.weights, **head.weights}
    return replace(
        head, topology=topology, affines=affines, weights=weights, constants=tower.constants
    )
