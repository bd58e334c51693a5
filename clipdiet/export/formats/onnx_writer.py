"""Translate the integer graph to ONNX, in the QuantizeLinear/DequantizeLinear form.

onnxruntime and NPU compilers fuse that form. Activations are uint8: with int8 ones, onnxruntime
leaves convolutions unfused and in float.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipdiet.export.formats.channel_order import LAST, Layouts, Order, arranged
from clipdiet.export.formats.onnx_builder import Builder, Operand, declared
from clipdiet.export.formats.ports import input_port, input_ports, output_ports
from clipdiet.export.formats.translation import Translation
from clipdiet.quant.graph import Graph, Input, Node
from clipdiet.runtime.bundle import Port


def to_bytes(graph: Graph, name: str) -> bytes:
    """Translate the whole of `graph` to the content of a file."""
    writer = _Writer(graph, name)
    for source in graph.topology.inputs:
        writer.add_input(source)
    for node in graph.topology.nodes:
        if node.name not in graph.constants:
            writer.add_node(node)
    outputs = []
    for value, port in output_ports(graph).items():
        x = writer.stored.get_output(value, port.shape)
        writer.rearrange("Reshape", x, value, port.shape, name=port.name)
        outputs.append(_declared(port))
    inputs = [_declared(port) for port in input_ports(graph)]
    return writer.build.finish(inputs, outputs, graph.metadata)


def _declared(port: Port) -> Any:
    return declared(port.name, port.dtype, port.shape)


class _Writer:
    def __init__(self, graph: Graph, name: str) -> None:
        self.graph = graph
        self.build = Builder(name)
        self.stored = Layouts[str](
            lambda x, value, axes: self.rearrange("Transpose", x, value, perm=axes)
        )

    def convert(self, op: str, x: str, value: str, name: str = "") -> str:
        """Quantize or dequantize, unless `value` stays in floating point."""
        affine = self.graph.affines.get(value)
        if affine is None:
            return x
        zero_point = np.array(affine.zero_point, f"uint{affine.bits}")
        return self.build(op, x, np.float32(affine.scale), zero_point, name=name)

    def rearrange(
        self, op: str, x: str, value: str, *numbers: Any, name: str = "", **attributes: Any
    ) -> str:
        """Reshape, slice or transpose `x`, which holds `value`, and keep its scale."""
        arrays = [np.array(row, np.int64) for row in numbers]
        moved = self.build(op, self.convert("DequantizeLinear", x, value), *arrays, **attributes)
        return self.convert("QuantizeLinear", moved, value, name)

    def add_input(self, source: Input) -> None:
        port = input_port(self.graph, source)
        x = port.name
        if port.dtype == "int8":
            x = self.build("DequantizeLinear", x, np.float32(port.scale), np.int8(port.zero_point))
            x = self.convert("QuantizeLinear", x, port.name)
        if len(port.shape) < 4:
            x = self.rearrange("Reshape", x, port.name, arranged(source.shape, LAST))
        self.stored.put(port.name, LAST, x)

    def add_node(self, node: Node) -> None:
        order = self.stored.order(node)
        write = OPERATORS[node.op].write
        if node.traits.computes:
            inputs = [self._real(value, order, node) for value in node.inputs]
            is_wide = self.graph.topology.type_of(node, self.graph.wide) == "int16"
            if is_wide:
                inputs = list(map(self._in_16_bits, inputs, node.inputs))
            x = write(self, node, *inputs)
            if node.activation == "relu" and node.name in self.graph.wide:
                x = self.build("Relu", x)
            rounded = self._in_16_bits(x, node.name) if is_wide else x
            x = self.convert("QuantizeLinear", str(rounded), node.name)
        else:
            x = write(self, node, self.stored.get(node.inputs[0], order))
        self.stored.put(node.name, order, x)

    def _in_16_bits(self, x: Operand, value: str) -> Operand:
        """Pass an 8-bit value through 16 bits at its own scale, which changes no number.

        Hexagon takes an operator only if its inputs and its output have the same width.
        """
        affine = self.graph.affines.get(value)
        if affine is None or affine.bits == 16:
            return x
        grid = np.float32(affine.scale), np.uint16(affine.zero_point)
        return self.build("DequantizeLinear", self.build("QuantizeLinear", x, *grid), *grid)

    def _real(self, value: str, order: Order, reader: Node) -> Operand:
        if value not in self.graph.constants:
            return self.convert("DequantizeLinear", self.stored.get(value, order), value)
        affine = self.graph.affines.get(value)
        if affine and reader.op == "layer_norm" and value == reader.inputs[2]:
            # Hexagon keeps a LayerNorm in integers only if its offset is int32, as a bias is.
            offset = self.graph.constant_steps(value).ravel().astype(np.int32)
            return self.build("DequantizeLinear", offset, np.float32(affine.scale))
        stored: NDArray = self.graph.constant_values(value)
        if affine:
            steps = self.graph.constant_steps(value)
            stored = (steps + affine.zero_point).astype(f"uint{affine.bits}")
        stored = stored.ravel() if reader.op == "layer_norm" else stored[None].transpose(order)
        return self.convert("DequantizeLinear", self.build.constant(stored), value)


def _direct(writer: _Writer, node: Node, *inputs: Operand, **attributes: Any) -> str:
    """One ONNX operator, which takes the node's inputs as they are."""
    entry = OPERATORS[node.op]
    return writer.build(entry.name, *inputs, name=node.name, **entry.options, **attributes)


def _conv(writer: _Writer, node: Node, x: str) -> str:
    weights = writer.graph.weights[node.name]
    values = weights.values.transpose(0, 3, 1, 2)
    zero_points = np.zeros(len(values), np.int8)
    kernel = writer.build("DequantizeLinear", values, weights.scales, zero_points, axis=0)
    bias = writer.build("DequantizeLinear", weights.bias, writer.graph.bias_scales(node), axis=0)
    window = dict(kernel_shape=node.kernel, strides=node.stride, pads=node.padding)
    group = node.shape[2] if node.depthwise else 1
    return _direct(writer, node, x, kernel, bias, group=group, **window)


def _max(writer: _Writer, node: Node, x: str) -> str:
    return _direct(writer, node, x, kernel_shape=writer.graph.topology.window(node))


def _gelu(writer: _Writer, node: Node, x: str) -> str:
    writer.build.require_opset(20)
    return _direct(writer, node, x)


def _layer_norm(writer: _Writer, node: Node, *inputs: str) -> str:
    return _direct(writer, node, *inputs, epsilon=node.epsilon)


def _concat(writer: _Writer, node: Node, *parts: Operand) -> str:
    return _direct(writer, node, *parts, axis=writer.stored.axis(node))


def _move(writer: _Writer, node: Node, x: str) -> str:
    move = node.move
    assert move
    x = writer.rearrange("Reshape", x, node.name, move.dims)
    if move.slices:
        x = writer.rearrange("Slice", x, node.name, move.starts, np.add(move.starts, move.sizes))
    if move.transposes:
        x = writer.rearrange("Transpose", x, node.name, perm=move.order)
    return writer.rearrange("Reshape", x, node.name, arranged(node.shape, LAST))


OPERATORS = {
    "conv": Translation("Conv", _conv),
    "add": Translation("Add", _direct),
    "mul": Translation("Mul", _direct),
    "mask": Translation("Mul", _direct),
    "mean": Translation("GlobalAveragePool", _direct),
    "max": Translation("MaxPool", _max),
    "sigmoid": Translation("Sigmoid", _direct),
    "gelu": Translation("Gelu", _gelu),
    "gelu_tanh": Translation("Gelu", _gelu, {"approximate": "tanh"}),
    "layer_norm": Translation("LayerNormalization", _layer_norm),
    "softmax": Translation("Softmax", _direct),
    "matmul": Translation("MatMul", _direct),
    "move": Translation("Reshape", _move),
    "concat": Translation("Concat", _concat),
}
