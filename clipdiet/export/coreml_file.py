"""Core ML, as an ML program for iOS 17: int8 weights, and each activation quantized to uint8.

Core ML has no integer inputs of 8 bits. The image tower takes an image, the text tower takes the
same integers as the other formats but in float16, and both put out real values.
"""

import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from clipdiet.export.ports import input_ports, output_port
from clipdiet.export.readback import Found, FoundOperator
from clipdiet.quant.graph import Affine, Graph, Node

# Away from macOS, importing it logs a warning for each of Apple's libraries that is absent.
logging.getLogger("coremltools").setLevel(logging.ERROR)
import coremltools as ct  # noqa: E402
from coremltools.converters.mil import Builder as mb  # noqa: E402
from coremltools.converters.mil.frontend.milproto.load import load as load_proto  # noqa: E402
from coremltools.converters.mil.mil import types  # noqa: E402
from coremltools.converters.mil.mil.program import Function, Program  # noqa: E402

_TARGET = ct.target.iOS17
_OPERATORS = {
    "conv": "conv",
    "add": "add",
    "mul": "mask",
    "reduce_mean": "mean",
    "reduce_max": "max",
}
_MOVES = {"const", "constexpr_affine_dequantize", "cast", "reshape", "transpose"}


def write(graph: Graph, path: Path) -> None:
    ports = {port.name: port for port in input_ports(graph)}
    specs = {
        name: mb.placeholder((1, 3, *port.shape[1:3]), types.fp32)
        if name == "pixels"
        else mb.placeholder(port.shape, types.fp16)
        for name, port in ports.items()
    }
    with Function(specs, opset_version=_TARGET) as function:
        stored = {}
        for source in graph.topology.inputs:
            x = function.inputs[source.name]
            if source.name == "pixels":
                x = mb.cast(x=x, dtype="fp16")
            else:
                x = mb.transpose(x=mb.reshape(x=x, shape=(1, *source.shape)), perm=(0, 3, 1, 2))
            # The input already counts in steps, so it is stored as it is.
            offset = 128 if ports[source.name].dtype == "int8" else 0
            stored[str(source.name)] = _quantize(x, Affine(1.0, offset))
        for node in graph.topology.nodes:
            inputs = [_dequantize(stored[name], graph.affines[name]) for name in node.inputs]
            stored[node.name] = _quantize(_operator(graph, node, inputs), graph.affines[node.name])
        last, output = graph.topology.output.name, output_port(graph)
        real = _dequantize(stored[last], graph.affines[last])
        function.set_outputs([mb.reshape(x=real, shape=output.shape, name=output.name)])
    program = Program()
    program.add_function("main", function)
    inputs = [
        ct.ImageType(name, specs[name].sym_shape, color_layout=ct.colorlayout.RGB)
        if name == "pixels"
        else ct.TensorType(name, port.shape, dtype=np.float16)
        for name, port in ports.items()
    ]
    with _no_progress_bars():
        # The default passes would rewrite the scales.
        model = ct.convert(
            program,
            inputs=inputs,
            minimum_deployment_target=_TARGET,
            pass_pipeline=ct.PassPipeline.EMPTY,
            skip_model_load=True,
        )
    model.save(str(path))


def _quantize(x: Any, affine: Affine) -> Any:
    scale, zero_point = np.float16(affine.scale), np.uint8(affine.zero_point)
    return mb.quantize(input=x, scale=scale, zero_point=zero_point, output_dtype="uint8")


def _dequantize(x: Any, affine: Affine) -> Any:
    scale, zero_point = np.float16(affine.scale), np.uint8(affine.zero_point)
    return mb.dequantize(input=x, scale=scale, zero_point=zero_point)


def _operator(graph: Graph, node: Node, inputs: list[Any]) -> Any:
    match node.op:
        case "conv":
            weights, (top, left, bottom, right) = graph.weights[node.name], node.padding
            kernel = mb.constexpr_affine_dequantize(
                quantized_data=np.ascontiguousarray(weights.values.transpose(0, 3, 1, 2)),
                scale=weights.scales.astype(np.float16),
                zero_point=np.int8(0),
                axis=0,
            )
            return mb.conv(
                x=inputs[0],
                weight=kernel,
                bias=(weights.bias.astype(np.float64) * graph.bias_scales(node)).astype(np.float16),
                strides=node.stride,
                pad_type="custom",
                pad=(top, bottom, left, right),
                groups=node.shape[2] if node.depthwise else 1,
                name=node.name,
            )
        case "add":
            return mb.add(x=inputs[0], y=inputs[1], name=node.name)
        case "mask":
            return mb.mul(x=inputs[0], y=inputs[1], name=node.name)
        case "mean":
            return mb.reduce_mean(x=inputs[0], axes=(2, 3), keep_dims=True, name=node.name)
        case "max":
            return mb.reduce_max(x=inputs[0], axes=(2, 3), keep_dims=True, name=node.name)


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    with contextlib.redirect_stderr(io.StringIO()):
        yield


def open_model(path: Path, predict: bool = False) -> Any:
    return ct.models.MLModel(str(path), skip_model_load=not predict)


def load_function(path: Path) -> Any:
    """The saved program's `main`, from the files alone."""
    model = open_model(path)
    spec = model.get_spec()
    return load_proto(spec, spec.specificationVersion, model.weights_dir).functions["main"]


def read(path: Path) -> Found:
    def affine(op: Any, kind: str) -> Affine | None:
        if op is None or op.op_type != kind:
            return None
        return Affine(float(op.scale.val), int(op.zero_point.val))

    found = Found()
    for op in load_function(path).operations:
        if op.op_type == "dequantize" and _follows_operator(op.input.op):
            found.moves.append((affine(op.input.op, "quantize"), affine(op, "dequantize")))
        if op.op_type == "quantize" and not _follows_operator(op):
            found.moves.append((Affine(float(op.scale.val), 0), Affine(1.0, 0)))
        if op.op_type in _MOVES or op.op_type in ("quantize", "dequantize"):
            continue
        sources = [op.inputs[k] for k in "xy" if k in op.inputs]
        inputs = tuple(affine(source.op, "dequantize") for source in sources)
        output = affine(next(iter(op.outputs[0].child_ops), None), "quantize")
        if None in (*inputs, output) or op.op_type not in _OPERATORS:
            found.float_operators.append(f"{op.op_type} {op.name}")
        kernel = scales = bias = None
        if op.op_type == "conv" and op.weight.op.op_type == "constexpr_affine_dequantize":
            packed = op.weight.op
            kernel = (packed.quantized_data.val - packed.zero_point.val).transpose(0, 2, 3, 1)
            scales, bias = packed.scale.val, op.bias.val
        kind = _OPERATORS.get(op.op_type, op.op_type)
        found.operators.append(FoundOperator(kind, inputs, output, kernel, scales, bias))
    return found


def _follows_operator(quantize: Any) -> bool:
    return getattr(quantize.input.op, "op_type", None) in _OPERATORS
