"""Translate the integer graph to TFLite. Activations inside are int8."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from clipdiet.export.formats import tflite_norm
from clipdiet.export.formats.ports import input_port, output_ports
from clipdiet.export.formats.tflite_builder import TYPES, Builder, Builtin
from clipdiet.export.formats.translation import Translation
from clipdiet.quant.graph import Graph, Input, Node
from clipdiet.runtime.bundle import Port

# An operator has one type, so 8-bit values beside a 16-bit one are made so much finer.
FINER = 128

# TensorFlow's converter marks 16-bit ADD and convolutions as version 1, though their kernels came
# with the versions here.
BUILTINS = {
    builtin.name: builtin
    for builtin in (
        Builtin("CONV_2D", "Conv2DOptions", int8=3, int16=4),
        Builtin("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", int8=3, int16=5),
        Builtin("ADD", "AddOptions", int8=2, int16=3),
        Builtin("MUL", "MulOptions", int8=2, int16=4),
        Builtin("MEAN", "ReducerOptions", int8=2, int16=3),
        Builtin("MAX_POOL_2D", "Pool2DOptions", int8=2, int16=3),
        Builtin("LOGISTIC", None, int8=2, int16=3),
        Builtin("GELU", "GeluOptions", int8=2),
        Builtin("SOFTMAX", "SoftmaxOptions", int8=2, int16=3),
        Builtin("BATCH_MATMUL", "BatchMatMulOptions", int8=2, int16=3),
        Builtin("CONCATENATION", "ConcatenationOptions", int8=2, int16=3),
        Builtin("SLICE", "SliceOptions", int8=2, int16=4),
        Builtin("TRANSPOSE", "TransposeOptions", int8=2, int16=5),
        Builtin("DEQUANTIZE", "DequantizeOptions", int8=2, int16=3),
        Builtin("PAD", "PadOptions", int8=2, int16=3),
        Builtin("RESHAPE", "ReshapeOptions"),
        Builtin("QUANTIZE", "QuantizeOptions"),
        # These are steps of a LayerNorm, which is never in 8 bits.
        Builtin("SUB", "SubOptions", int16=5),
        Builtin("RSQRT", None, int16=3),
        Builtin("ABS", "AbsOptions", int16=3),
        Builtin("REDUCE_MAX", "ReducerOptions", int16=3),
    )
}


def to_model(graph: Graph, name: str) -> Any:
    """Translate the whole of `graph` to the schema's model."""
    writer = _Writer(graph)
    inputs = [writer.add_input(source) for source in graph.topology.inputs]
    for node in graph.topology.nodes:
        writer.add_node(node)
    outputs = []
    for value, port in output_ports(graph).items():
        flat = writer.build.reshape(writer.values[value], port.shape)
        outputs.append(writer.build.operator("QUANTIZE", [flat], writer.port(port)))
    return writer.build.finish(name, inputs, outputs, graph.metadata)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.build = Builder(BUILTINS)
        self.values: dict[str, int] = {}
        """The tensor of each value that has been written."""

    def port(self, port: Port) -> int:
        return self.build.quantized(port.dtype, port.shape, port.scale, port.zero_point, port.name)

    def activation(self, value: str, shape: tuple[int, ...], dtype: str = "") -> int:
        """A tensor for `value`, in its own type or in a wider one."""
        affine = self.graph.affines.get(value)
        if affine is None or dtype == "float":
            return self.build.tensor("float32", shape)
        if affine.bits == 8 and dtype != "int16":
            return self.build.quantized("int8", shape, affine.scale, affine.zero_point - 128)
        scale = affine.scale / (FINER if affine.bits == 8 else 1)
        return self.build.quantized("int16", shape, scale, 0)

    def add_input(self, source: Input) -> int:
        """Returns the tensor that an app fills."""
        port = input_port(self.graph, source)
        x = given = self.port(port)
        if port.dtype == "uint8":
            x = self.build.operator("QUANTIZE", [x], self.activation(port.name, port.shape))
        if len(port.shape) < 4:
            x = self.build.reshape(x, (1, *source.shape))
        self.values[port.name] = x
        return given

    def add_node(self, node: Node) -> None:
        if node.name in self.graph.constants:
            x = self._constant(node.name)
        elif node.traits.computes:
            x = self._compute(node)
        else:
            x = OPERATORS[node.op].write(self, node, self.values[node.inputs[0]])
        self.values[node.name] = x

    def _constant(self, name: str) -> int:
        affine = self.graph.affines.get(name)
        if affine is None:
            return self.build.constant(self.graph.constant_values(name)[None])
        zero_point = affine.zero_point - 2 ** (affine.bits - 1)
        stored = (self.graph.constant_steps(name)[None] + zero_point).astype(f"int{affine.bits}")
        return self.build.quantized_constant(stored, affine.scale, zero_point)

    def _compute(self, node: Node) -> int:
        """Bring the inputs to the node's type, apply it, and bring the result to its own type."""
        dtype = self.graph.topology.type_of(node, self.graph.wide)
        shape = (1, *node.shape)
        inputs = [self._widened(name, dtype) for name in node.inputs]
        x = OPERATORS[node.op].write(self, node, inputs, self.activation(node.name, shape, dtype))
        if node.activation == "relu" and node.name in self.graph.wide:
            options = self.build.operators[-1].builtinOptions
            options.fusedActivationFunction = schema.ActivationFunctionType.RELU
        if self._is_narrower(node.name, dtype):
            x = self.build.operator("QUANTIZE", [x], self.activation(node.name, shape))
        return x

    def _is_narrower(self, value: str, dtype: str) -> bool:
        return value in self.graph.affines and f"int{self.graph.affines[value].bits}" != dtype

    def _widened(self, value: str, dtype: str) -> int:
        x = self.values[value]
        if not self._is_narrower(value, dtype):
            return x
        wider = self.activation(value, self.build.tensors[x].shape, dtype)
        return self.build.operator("DEQUANTIZE" if dtype == "float" else "QUANTIZE", [x], wider)


def _direct(writer: _Writer, node: Node, inputs: list[int], output: int, **options: Any) -> int:
    """One builtin, which takes the node's inputs as they are."""
    entry = OPERATORS[node.op]
    return writer.build.operator(entry.name, inputs, output, **entry.options, **options)


def _conv(writer: _Writer, node: Node, inputs: list[int], output: int) -> int:
    build, graph = writer.build, writer.graph
    x, padding = _padded(writer, node, inputs[0])
    options = dict(padding=padding, strideH=node.stride[0], strideW=node.stride[1])
    weights = graph.weights[node.name]
    steps: NDArray = weights.bias
    scales: NDArray = graph.bias_scales(node)
    if build.tensors[x].type == TYPES["int16"]:
        finer = 1 if node.inputs[0] in graph.wide else FINER
        steps = steps.astype(np.int64) * finer
        scales = scales / finer
    bias = build.constant(steps, scales)
    if node.depthwise:
        kernel = build.constant(weights.values.swapaxes(0, 3), weights.scales, axis=3)
        return build.operator(
            "DEPTHWISE_CONV_2D", [x, kernel, bias], output, depthMultiplier=1, **options
        )
    kernel = build.constant(weights.values, weights.scales)
    return _direct(writer, node, [x, kernel, bias], output, **options)


def _padded(writer: _Writer, node: Node, x: int) -> tuple[int, int]:
    """A convolution's input and padding mode, with a PAD where no mode does the node's padding."""
    top, left, bottom, right = node.padding
    centred = (2 * top + 1, 2 * left + 1) == node.kernel and (top, left) == (bottom, right)
    # SAME is only torch's padding at stride 1. At stride 2 it would shift the picture.
    if centred and node.stride == (1, 1):
        return x, schema.Padding.SAME
    if any(node.padding):
        height, width, channels = writer.graph.topology.shapes[node.inputs[0]]
        shape = (1, height + top + bottom, width + left + right, channels)
        x = writer.build.rearrange("PAD", x, shape, [[0, 0], [top, bottom], [left, right], [0, 0]])
    return x, schema.Padding.VALID


def _mean(writer: _Writer, node: Node, inputs: list[int], output: int) -> int:
    axes = writer.build.constant(np.array([1, 2], np.int32))
    return _direct(writer, node, [*inputs, axes], output, keepDims=True)


def _max(writer: _Writer, node: Node, inputs: list[int], output: int) -> int:
    height, width = writer.graph.topology.window(node)
    window = dict(filterHeight=height, filterWidth=width, strideH=1, strideW=1)
    return _direct(writer, node, inputs, output, padding=schema.Padding.VALID, **window)


def _layer_norm(writer: _Writer, node: Node, inputs: list[int], output: int) -> int:
    if writer.build.tensors[output].type == TYPES["float32"]:
        return tflite_norm.in_float(writer.build, inputs, output, node.epsilon or 0)
    largest_offset = float(np.abs(writer.graph.constant_values(node.inputs[2])).max())
    return tflite_norm.in_16_bits(writer.build, inputs, output, largest_offset)


def _concat(writer: _Writer, node: Node, inputs: list[int], output: int) -> int:
    return _direct(writer, node, inputs, output, axis=1 + (node.axis or 0))


def _move(writer: _Writer, node: Node, x: int) -> int:
    move = node.move
    assert move
    x = writer.build.reshape(x, move.dims)
    if move.slices:
        x = writer.build.rearrange("SLICE", x, move.sizes, move.starts, move.sizes)
    if move.transposes:
        x = writer.build.rearrange("TRANSPOSE", x, np.take(move.sizes, move.order), move.order)
    return writer.build.reshape(x, (1, *node.shape))


OPERATORS = {
    "conv": Translation("CONV_2D", _conv),
    "add": Translation("ADD", _direct),
    "mul": Translation("MUL", _direct),
    "mask": Translation("MUL", _direct),
    "mean": Translation("MEAN", _mean),
    "max": Translation("MAX_POOL_2D", _max),
    "sigmoid": Translation("LOGISTIC", _direct),
    "gelu": Translation("GELU", _direct),
    "gelu_tanh": Translation("GELU", _direct, {"approximate": True}),
    "layer_norm": Translation("layer_norm", _layer_norm),
    "softmax": Translation("SOFTMAX", _direct, {"beta": 1.0}),
    "matmul": Translation("BATCH_MATMUL", _direct),
    "move": Translation("RESHAPE", _move),
    "concat": Translation("CONCATENATION", _concat),
}
