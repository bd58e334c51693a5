"""A graph under construction, and the passes that make a `Network` of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from clipdiet.quant.graph import Input, Node, Shape, Topology
from clipdiet.quant.lowering.reshapes import Unsupported
from clipdiet.quant.ops import COPYING, Operator
from clipdiet.quant.qat.network import Network

Pass = Callable[["GraphBuilder", Topology], None]
"""Rewrites the builder's nodes, given their present topology. The output keeps its name."""


class GraphBuilder:
    """Collects nodes, with their float weights and constants, until `finish`."""

    def __init__(self, inputs: tuple[Input, ...]) -> None:
        self.inputs = inputs
        self.shapes: dict[str, Shape] = {port.name: port.shape for port in inputs}
        self.nodes: dict[str, Node] = {}
        self.weights: dict[str, tuple[Tensor, Tensor]] = {}
        self.constants: dict[str, Tensor] = {}

    def emit(self, op: Operator, inputs: list[str], shape: Shape, **attributes: Any) -> str:
        """Add a node, and return the name of its value."""
        name = f"{op}{len(self.shapes) - len(self.inputs)}"
        self.nodes[name] = Node(name, op, tuple(inputs), shape, **attributes)
        self.shapes[name] = shape
        return name

    def constant(self, value: Tensor) -> str:
        """Add a constant [height, width, channels], and return its name."""
        height, width, channels = value.shape
        name = self.emit("constant", [], (height, width, channels), real=True)
        self.constants[name] = value.float()
        return name

    def scale_conv(self, name: str, gain: Tensor | float, offset: Tensor | float = 0) -> None:
        """Make a convolution put out `gain * y + offset`."""
        weight, bias = self.weights[name]
        self.weights[name] = weight * torch.as_tensor(gain).view(-1, 1, 1, 1), bias * gain + offset

    def insert_after(self, topology: Topology, name: str, op: Operator, operand: Tensor) -> str:
        """Give the readers of the value `name` its sum or its product with a constant instead."""
        inserted = self.emit(op, [name, self.constant(operand)], self.shapes[name])
        for reader in topology.readers[name]:
            self.redirect(reader.name, name, inserted)
        return inserted

    def finish(self, output: str, passes: Sequence[Pass] = (), integer: bool = False) -> Network:
        """Run `passes` between the builder's own, and make a network that ends in `output`.

        With `integer`, none of its values stays in floating point.
        """
        self._fold_factors(self._topology(output))
        for rewrite in passes:
            rewrite(self, self._topology(output))
        self._keep_in_float(self._topology(output))
        if integer:
            self._use_16_bits(self._topology(output))
        return Network(self._topology(output), self.weights, self.constants)

    def _topology(self, output: str) -> Topology:
        """The nodes that `output` needs, each after its inputs."""
        ordered: dict[str, Node] = {}
        pending = [output]
        while pending:
            node = self.nodes[pending[-1]]
            missing = [x for x in node.inputs if x in self.nodes and x not in ordered]
            if missing:
                pending.append(missing[0])
            else:
                ordered[pending.pop()] = node
        return Topology(self.inputs, tuple(ordered.values()))

    def redirect(self, reader: str, old: str, new: str) -> None:
        """Make the node `reader` take the value `new` in place of `old`."""
        inputs = tuple(new if name == old else name for name in self.nodes[reader].inputs)
        self.nodes[reader] = replace(self.nodes[reader], inputs=inputs)

    def _fold_factors(self, topology: Topology) -> None:
        """Fold each product with a single number into the convolution before it."""
        for node in topology.nodes[:-1]:
            factor = self.constants.get(node.inputs[-1]) if node.op == "mul" else None
            if factor is None or factor.numel() > 1:
                continue
            source = self.nodes.get(node.inputs[0])
            while source and source.op == "move" and len(topology.readers[source.name]) == 1:
                source = self.nodes.get(source.inputs[0])
            plain = source and (source.op, source.activation) == ("conv", "none")
            if source and plain and len(topology.readers[source.name]) == 1:
                self.scale_conv(source.name, float(factor))
                for reader in topology.readers[node.name]:
                    self.redirect(reader.name, node.name, node.inputs[0])

    def _takes_any_magnitude(self, node: Node) -> bool:
        gain = node.op == "mul" and node.inputs[1] in self.constants
        return gain or node.traits.normalizes

    def _keep_in_float(self, topology: Topology) -> None:
        """Keep in floating point what 8 bits cannot hold.

        That is a transformer's residual stream, whose largest entries are hundreds of times its
        usual ones, and its attention weights, most of which are below one step.
        """
        real = self._float_values(topology)
        for node in topology.nodes:
            if node.op == "move" and node.inputs[0] in real:
                real.add(node.name)
            needs_integers = node.traits.copies or "float" not in node.traits.types
            if node.name in real:
                self.nodes[node.name] = replace(node, real=True)
            elif needs_integers and not real.isdisjoint(node.inputs):
                raise Unsupported(f"{node.op} is supported only on 8-bit values")
        for node in topology.nodes:
            if node.op == "add" and node.name in real:
                self._add_gains_before(node)

    def _use_16_bits(self, topology: Topology) -> None:
        """Make the float values integers: of 16 bits, where all their operators can take those.

        That is the residual stream, with the patch embedding that starts it: a plain background
        gives all its patches the same rounding error. Attention's scores and weights get 8.
        """
        wide = {name for name in topology.real - topology.constants if _can_widen(topology, name)}
        wide |= {node.inputs[0] for node in topology.nodes if node.op == "layer_norm"}
        for stem in topology.readers.get("pixels", []):
            readers = topology.readers[stem.name]
            if stem.op == "conv" and readers and all(node.name in wide for node in readers):
                wide.add(stem.name)
        integers = tuple(replace(node, real=False) for node in topology.nodes)
        groups = replace(topology, nodes=integers).groups(*COPYING)
        firsts = {groups[name] for name in wide}
        wide = {name for name, first in groups.items() if first in firsts}
        for node in topology.nodes:  # A constant has the width of the operator that reads it.
            if not wide.isdisjoint((node.name, *node.inputs)):
                wide |= topology.constants.intersection(node.inputs)
        for node in topology.nodes:
            self.nodes[node.name] = replace(node, real=False, wide=node.name in wide)

    def _float_values(self, topology: Topology) -> set[str]:
        """The constants, and the values of which no reader needs integers."""
        real = set(self.constants)
        take_float = {node.name for node in topology.nodes if self._takes_any_magnitude(node)}
        for node in reversed(topology.nodes):
            readers = topology.readers[node.name]
            unneeded = readers and all(reader.name in take_float for reader in readers)
            op = node.traits
            can_float = op.computes and "float" in op.types and node.activation == "none"
            if op.float_output or (unneeded and can_float):
                real.add(node.name)
            if node.name in real or (unneeded and node.op == "move"):
                take_float.add(node.name)
        return real

    def _add_gains_before(self, total: Node) -> None:
        """Put a gain after each convolution that a float sum reads.

        The convolution can then put out even channels into an uneven stream.
        """
        for name in total.inputs:
            if name in self.weights:
                gain = self.constant(torch.ones(1, 1, total.shape[2]))
                scaled = self.emit("mul", [name, gain], self.shapes[name], real=True)
                self.redirect(total.name, name, scaled)


def _can_widen(topology: Topology, name: str) -> bool:
    nodes = topology.by_name[name], *topology.readers[name]
    return all("int16" in node.traits.types for node in nodes)
