"""Build the integer layers that follow an image tower: pooled features, and a classifier's head.

The layers are convolutions, pools, one sum and one product, which NPUs take. None needs a norm.
"""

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
    Topology,
    Weights,
)
from clipdiet.quant.ops import Move, Operator
from clipdiet.quant.simulate import trace

Features = NDArray[np.uint8]
"""[n, channels]"""
Reals = NDArray[np.floating]

FEATURES = Affine(1 / 128, 0)
# With this scale a square is x * x / 128 steps, which every runtime rounds alike.
CENTRED = Affine(1 / 128, 128)
# Not a round number, so that no mean falls half way between two steps.
_FINER_MEAN = 2.83
_ROWS_AT_ONCE = 128


class HeadBuilder:
    """Appends layers to an integer graph. Each method returns the name of the value that it adds.

    Weights and biases are given in 8-bit steps of their layer's input and output.
    """

    def __init__(self, graph: Graph, prefix: str) -> None:
        self._prefix = prefix
        self._start = graph
        self._nodes = list(graph.topology.nodes)
        self._weights = dict(graph.weights)
        self._shapes = dict(graph.topology.shapes)
        self.affines = dict(graph.affines)

    @classmethod
    def on_features(cls, channels: int) -> "HeadBuilder":
        """Start an empty head, whose input `features` is [1, 1, channels]."""
        topology = Topology((Input("features", (1, 1, channels)),), ())
        return cls(Graph(topology, {"features": FEATURES}, {}), "head")

    @property
    def graph(self) -> Graph:
        topology = Topology(self._start.topology.inputs, tuple(self._nodes))
        return Graph(topology, dict(self.affines), dict(self._weights), self._start.constants)

    def node(
        self, op: Operator, inputs: Sequence[str], affine: Affine | None = None, **fields: Any
    ) -> str:
        """Add an operator. By default it has its first input's affine, and is [1, 1, channels]."""
        name = f"{self._prefix}_{op}{len(self._nodes)}"
        shape = fields.pop("shape", (1, 1, self._shapes[inputs[0]][2]))
        self._nodes.append(Node(name, op, tuple(inputs), shape, **fields))
        self.affines[name] = affine or self.affines[inputs[0]]
        self._shapes[name] = shape
        return name

    def concat(self, parts: Sequence[str]) -> str:
        shape = (1, 1, sum(self._shapes[part][2] for part in parts))
        return self.node("concat", parts, shape=shape, axis=2)

    def linear(self, x: str, matrix: Reals, bias: ArrayLike, affine: Affine, **fields: Any) -> str:
        """Add a linear layer. An `affine` with a zero point of 0 makes it end in a ReLU.

        `matrix` is [out, in], or [channels] for a gain on each channel.
        """
        rows = matrix.reshape(len(matrix), -1)
        limit = DEPTHWISE_WEIGHT_LIMIT if matrix.ndim == 1 else WEIGHT_LIMIT
        factors = self._storable(x, np.abs(rows).max(1) / limit, affine)
        values = np.clip(np.rint(rows / factors[:, None]), -limit, limit)
        return self._conv(x, values, factors, bias, affine, depthwise=matrix.ndim == 1, **fields)

    def centred(self, x: str, centre: Reals, gains: Reals) -> str:
        """Add `(x - centre) * gains`, channel by channel."""
        return self.linear(x, gains, -centre * gains, CENTRED)

    def with_squares(self, x: str) -> str:
        """Join `x` and its squares. A squared distance from any point is linear in those."""
        return self.concat([x, self.node("mul", [x, x])])

    def nearness(self, with_squares: str, balls: "Balls", slope: float, affine: Affine) -> str:
        """Add a score for each ball: `slope * (1 - distance / limit)` steps, 0 or more inside."""
        values, constants = balls.integers()
        factors = self._storable(with_squares, 4 * slope / balls.limits, affine)
        # Less half a step, so that rounding leaves the limit where it is.
        bias = factors * (balls.limits - constants) / 4 - 0.5
        return self._conv(with_squares, values, factors, bias, affine)

    def decide(self, classes: str, rejections: Sequence[str]) -> Graph:
        """Finish the head. Its output is `classes`, and then the highest of `rejections`."""
        none = self.concat(rejections) if len(rejections) > 1 else rejections[0]
        count = self._shapes[none][2]
        if count > 1:  # Max pooling works across positions, so the channels become a column.
            move = Move((count,), (0,), (count,), (0,))
            column = self.node("move", [none], shape=(count, 1, 1), move=move)
            none = self.node("max", [column])
        self.concat([classes, none])
        return self.graph

    def values(self, name: str, features: Features) -> Reals:
        """Simulate the head on each row of `features`, and return the value `name` in steps."""
        parts = []
        for rows in np.array_split(features, 1 + len(features) // _ROWS_AT_ONCE):
            batch = Input("features", (1, len(rows), rows.shape[1]))
            topology = Topology((batch,), tuple(self._nodes))
            found = trace(Graph(topology, self.affines, self._weights), {"features": rows})
            parts.append(found[name][0].astype(np.float32))
        return np.concatenate(parts)

    def _storable(self, x: str, factors: Reals, affine: Affine) -> Reals:
        """The nearest multipliers whose weight scales float16 holds, as Core ML needs."""
        ratio = affine.scale / self.affines[x].scale
        return _round_to_float16(factors * ratio).astype(np.float64) / ratio

    def _conv(
        self, x: str, values: Reals, factors: Reals, bias: ArrayLike, affine: Affine, **fields: Any
    ) -> str:
        name = self.node("conv", [x], affine, shape=(1, 1, len(values)), **fields)
        self._weights[name] = Weights(
            values.astype(np.int8)[:, None, None, :],
            _round_to_float16(factors * affine.scale / self.affines[x].scale),
            np.clip(np.rint(np.divide(bias, factors)), -(2**30), 2**30).astype(np.int32),
        )
        return name


def _round_to_float16(scales: ArrayLike) -> NDArray[np.float32]:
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


def with_features(tower: Graph, inner_layers: bool) -> tuple[Graph, list[int]]:
    """Make `tower` end in its features. Returns the graph, and the width of each part of them.

    The last part is the embedding, which keeps only what captions speak of. `inner_layers` adds
    pooled feature maps: their means tell textures apart, and their maxima show small marks.
    """
    head = HeadBuilder(tower, "feature")
    parts = _pool_inner_maps(head, tower) if inner_layers else []
    parts.append(tower.topology.output.name)
    widths = [head.graph.topology.shapes[part][2] for part in parts]
    # The same integers under one affine, which is what lets them be joined.
    copies = [
        head.linear(part, np.ones(width), head.affines[part].zero_point, FEATURES)
        for part, width in zip(parts, widths, strict=True)
    ]
    if len(copies) > 1:
        head.concat(copies)
    return head.graph, widths


def _pool_inner_maps(head: HeadBuilder, tower: Graph) -> list[str]:
    """Pool the last 8-bit activation at each of a convolutional tower's last three resolutions."""
    last_at_resolution = {
        node.shape[:2]: node.name
        for node in tower.topology.nodes
        if _is_activation(tower.topology, node) and min(node.shape[:2]) > 1
        if node.name in tower.affines and node.name not in tower.wide
    }
    deepest_first = list(reversed(last_at_resolution.values()))
    pooled = []
    for depth, name in enumerate(deepest_first[:3]):
        readers = tower.topology.readers[name]
        eight_bit = (node for node in readers if not node.real and node.name not in tower.wide)
        towers_mean = next((node.name for node in eight_bit if node.op == "mean"), None)
        own = tower.affines[name]
        scale = float(_round_to_float16(own.scale / _FINER_MEAN))
        finer = Affine(scale, min(128, round(_FINER_MEAN * own.zero_point)))
        pooled.append(towers_mean or head.node("mean", [name], finer))
        if depth:
            pooled.append(head.node("max", [name]))
    return pooled


def _is_activation(topology: Topology, node: Node) -> bool:
    """Whether it is a ReLU's output, or a map times its own gate, as in hardswish and SiLU."""
    if node.op == "mul":
        return topology.by_name[node.inputs[1]].inputs == node.inputs[:1]
    return node.activation in ("relu", "relu6")


def joined(tower: Graph, head: Graph) -> Graph:
    """Join the two graphs, so that `head` reads the output of `tower`."""
    last = tower.topology.output.name
    nodes = [
        replace(node, inputs=tuple(last if x == "features" else x for x in node.inputs))
        for node in head.topology.nodes
    ]
    topology = Topology(tower.topology.inputs, (*tower.topology.nodes, *nodes))
    affines = {**tower.affines, **{node.name: head.affines[node.name] for node in nodes}}
    return Graph(topology, affines, {**tower.weights, **head.weights}, tower.constants)
