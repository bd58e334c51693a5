"""Translate the integer graph to a Core ML program for iOS 17: int8 weights, uint8 activations.

Core ML has no integer inputs of 8 bits. The image tower takes an image, the text tower takes the
same integers as the other formats but in float16, and both put out real values.
"""

import logging
from typing import Any

import numpy as np

from clipdiet.export.formats.channel_order import FIRST, LAST, Layouts, Order, arranged
from clipdiet.export.formats.ports import input_port, input_ports, output_ports
from clipdiet.export.formats.translation import Translation
from clipdiet.quant.graph import Affine, Graph, Input, Node
from clipdiet.runtime.bundle import Port

# Away from macOS, importing it logs a warning for each of Apple's libraries that is absent.
logging.getLogger("coremltools").setLevel(logging.ERROR)
import coremltools as ct  # noqa: E402

# Installed from source, it lacks its compiled parts, which would show only at the first write.
from coremltools import libmilstoragepython, libmodelpackage  # noqa: E402, F401
from coremltools.converters.mil import Builder as mb  # noqa: E402
from coremltools.converters.mil.mil import types  # noqa: E402
from coremltools.converters.mil.mil.program import Function, Program  # noqa: E402

_TARGET = ct.target.iOS17
# Half of float16's range, which leaves room for rounding.
LARGEST_SUM_OF_SQUARES = 2.0**15
SHRINK_STEPS = ["abs", "reduce_max", "maximum", "real_div", "mul"]


def to_model(graph: Graph) -> Any:
    """Translate the whole of `graph` to an `MLModel`."""
    ports = input_ports(graph)
    placeholders = {port.name: _placeholder(port) for port in ports}
    with Function(placeholders, opset_version=_TARGET) as function:
        writer = _Writer(graph)
        for source in graph.topology.inputs:
            writer.add_input(source, function.inputs[source.name])
        for node in graph.topology.nodes:
            if node.name not in graph.constants:
                writer.add_node(node)
        function.set_outputs([writer.output(*pair) for pair in output_ports(graph).items()])
    program = Program()
    program.add_function("main", function)
    model = ct.convert(
        program,
        inputs=[_input_type(port, placeholders[port.name].sym_shape) for port in ports],
        minimum_deployment_target=_TARGET,
        pass_pipeline=ct.PassPipeline.EMPTY,  # The default passes would rewrite the scales.
        skip_model_load=True,
    )
    model.user_defined_metadata.update(graph.metadata)
    return model


def _placeholder(port: Port) -> Any:
    if port.name == "pixels":
        return mb.placeholder((1, 3, *port.shape[1:3]), types.fp32)
    return mb.placeholder(port.shape, types.fp16)


def _input_type(port: Port, shape: tuple[int, ...]) -> Any:
    if port.name == "pixels":
        return ct.ImageType(port.name, shape, color_layout=ct.colorlayout.RGB)
    return ct.TensorType(port.name, shape, dtype=np.float16)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stored = Layouts[Any](self._transpose)

    def add_input(self, source: Input, x: Any) -> None:
        if source.name == "pixels":
            x = mb.cast(x=x, dtype="fp16")
            order = FIRST
        else:
            x = mb.reshape(x=x, shape=(1, *source.shape))
            order = LAST
        # The input already counts in steps, so it is stored as it is.
        offset = 128 if input_port(self.graph, source).dtype == "int8" else 0
        self.stored.put(source.name, order, _quantize(x, Affine(1.0, offset)))

    def add_node(self, node: Node) -> None:
        order = self.stored.order(node)
        x = OPERATORS[node.op].write(self, node, *(self.real(name, order) for name in node.inputs))
        if node.activation == "relu" and node.name in self.graph.wide:
            x = mb.relu(x=x)
        self.stored.put(node.name, order, _quantize(x, self.graph.affines.get(node.name)))

    def output(self, value: str, port: Port) -> Any:
        x = _dequantize(self.stored.get_output(value, port.shape), self.graph.affines[value])
        return mb.reshape(x=x, shape=port.shape, name=port.name)

    def real(self, value: str, order: Order) -> Any:
        if value in self.graph.constants:
            return self.graph.constant_values(value).astype(np.float16)[None].transpose(order)
        return _dequantize(self.stored.get(value, order), self.graph.affines.get(value))

    def _transpose(self, x: Any, value: str, axes: tuple[int, ...]) -> Any:
        affine = self.graph.affines.get(value)
        return _quantize(mb.transpose(x=_dequantize(x, affine), perm=axes), affine)


def _quantize(x: Any, affine: Affine | None) -> Any:
    """Round to uint8. A 16-bit value stays in float16, since Core ML has no such integers."""
    if affine is None or affine.bits == 16:
        return x
    scale, zero_point = np.float16(affine.scale), np.uint8(affine.zero_point)
    return mb.quantize(input=x, scale=scale, zero_point=zero_point, output_dtype="uint8")


def _dequantize(x: Any, affine: Affine | None) -> Any:
    if affine is None or affine.bits == 16:
        return x
    scale, zero_point = np.float16(affine.scale), np.uint8(affine.zero_point)
    return mb.dequantize(input=x, scale=scale, zero_point=zero_point)


def _direct(writer: _Writer, node: Node, *inputs: Any, **options: Any) -> Any:
    """One MIL operator, which takes the node's inputs as its `x` and `y`."""
    entry = OPERATORS[node.op]
    operands = dict(zip("xy", inputs, strict=False))
    return getattr(mb, entry.name)(**operands, **entry.options, **options, name=node.name)


def _conv(writer: _Writer, node: Node, x: Any) -> Any:
    weights = writer.graph.weights[node.name]
    kernel = mb.constexpr_affine_dequantize(
        quantized_data=np.ascontiguousarray(weights.values.transpose(0, 3, 1, 2)),
        scale=weights.scales.astype(np.float16),
        zero_point=np.int8(0),
        axis=0,
    )
    bias = weights.bias.astype(np.float64) * writer.graph.bias_scales(node)
    top, left, bottom, right = node.padding
    return _direct(
        writer,
        node,
        x,
        weight=kernel,
        bias=bias.astype(np.float16),
        strides=node.stride,
        pad_type="custom",
        pad=(top, bottom, left, right),
        groups=node.shape[2] if node.depthwise else 1,
    )


def _pool(writer: _Writer, node: Node, x: Any) -> Any:
    return _direct(writer, node, x, axes=(2, 3) if node.shape[0] == 1 else (3,), keep_dims=True)


def _layer_norm(writer: _Writer, node: Node, x: Any, gain: Any, offset: Any) -> Any:
    learned = dict(gamma=gain.ravel(), beta=offset.ravel())
    x = _shrunk(x, node.shape[2])
    return _direct(writer, node, x, axes=(3,), **learned, epsilon=np.float16(node.epsilon))


def _shrunk(x: Any, channels: int) -> Any:
    """Scale down each token whose sum of squares could overflow, which LayerNorm does not mind.

    One factor for all tokens would lose the small ones to underflow and to epsilon.
    The reader knows this by `SHRINK_STEPS`.
    """
    limit = np.float16((LARGEST_SUM_OF_SQUARES / channels) ** 0.5)
    peak = mb.reduce_max(x=mb.abs(x=x), axes=(3,), keep_dims=True)
    return mb.mul(x=x, y=mb.real_div(x=limit, y=mb.maximum(x=peak, y=limit)))


def _concat(writer: _Writer, node: Node, *parts: Any) -> Any:
    return _direct(writer, node, values=list(parts), axis=writer.stored.axis(node))


def _move(writer: _Writer, node: Node, x: Any) -> Any:
    move = node.move
    assert move
    x = mb.reshape(x=x, shape=move.dims)
    if move.slices:
        x = mb.slice_by_size(x=x, begin=move.starts, size=move.sizes)
    if move.transposes:
        x = mb.transpose(x=x, perm=move.order)
    return mb.reshape(x=x, shape=arranged(node.shape, LAST))


OPERATORS = {
    "conv": Translation("conv", _conv),
    "add": Translation("add", _direct),
    "mul": Translation("mul", _direct),
    "mask": Translation("mul", _direct),
    "mean": Translation("reduce_mean", _pool),
    "max": Translation("reduce_max", _pool),
    "sigmoid": Translation("sigmoid", _direct),
    "gelu": Translation("gelu", _direct, {"mode": "EXACT"}),
    "gelu_tanh": Translation("gelu", _direct, {"mode": "TANH_APPROXIMATION"}),
    "layer_norm": Translation("layer_norm", _layer_norm),
    "softmax": Translation("softmax", _direct),
    "matmul": Translation("matmul", _direct),
    "move": Translation("reshape", _move),
    "concat": Translation("concat", _concat),
}
