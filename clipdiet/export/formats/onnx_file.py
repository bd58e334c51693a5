"""Write an ONNX file, and read its operators, scales and weights back.

`classify` imports this module, so the slow `import onnx` waits until a file is saved or read.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clipdiet.export.formats.onnx_writer import OPERATORS, to_bytes
from clipdiet.export.formats.readback import FoundOperator, ReadBack
from clipdiet.quant.graph import Affine, Graph

_MOVES = ("Reshape", "Transpose", "Slice")


def write(graph: Graph, path: Path) -> None:
    save(to_bytes(graph, path.stem), path)


def save(content: bytes, path: Path) -> None:
    """Write a model's bytes, once ONNX's checker has passed them."""
    import onnx

    onnx.checker.check_model(content, full_check=True)
    path.write_bytes(content)


def read(path: Path) -> ReadBack:
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return _Reader(graph.node, constants).read()


class _Reader:
    def __init__(self, nodes: Any, constants: dict[str, NDArray]) -> None:
        self.nodes = nodes
        self.constants = constants
        self.dequantized = {n.output[0]: n for n in self.nodes if n.op_type == "DequantizeLinear"}
        """For each real tensor that is made from integers, the node that makes it."""
        self.quantized = {n.input[0]: n for n in self.nodes if n.op_type == "QuantizeLinear"}
        """For each real tensor that is rounded, the node that rounds it, perhaps after a ReLU."""
        self.stored = {n.output[0]: n for n in self.quantized.values()}
        """For each integer tensor, the node that makes it."""
        self.relus = [
            n for n in self.nodes if n.op_type == "Relu" and n.output[0] in self.quantized
        ]
        self.quantized |= {n.input[0]: self.quantized[n.output[0]] for n in self.relus}
        self.passing = set(self._passing_through_16_bits())
        """The uint16 tensors that hold an 8-bit value on its way to or from a 16-bit operator."""

    def _passing_through_16_bits(self) -> Iterator[str]:
        for real, node in self.dequantized.items():
            source = self.stored.get(node.input[0])
            beside = self.quantized.get(real), source and self.dequantized.get(source.input[0])
            if any(other and self._bytes(other) == 1 for other in beside):
                yield node.input[0]

    def _bytes(self, node: Any) -> int:
        """The size of the integers of a QuantizeLinear or DequantizeLinear. A bias has 4."""
        return self.constants[node.input[2]].itemsize if len(node.input) > 2 else 4

    def read(self) -> ReadBack:
        found = ReadBack(OPERATORS)
        for node in self.nodes:
            source = next(iter(node.input), "")
            result = node.output[0]
            if node.op_type == "DequantizeLinear":
                if source in self.stored:
                    found.moves.append((self._affine(self.stored[source]), self._affine(node)))
                if result in self.quantized:
                    found.moves.append((self._affine(node), self._after(result)))
            elif node.op_type in _MOVES:
                found.moves.append((self._before(source), self._after(result)))
            elif node.op_type == "Conv":
                found.operators.append(self._conv(node))
            elif node.op_type != "QuantizeLinear" and node not in self.relus:
                inputs = tuple(map(self._operand, node.input))
                found.operators.append(FoundOperator(node.op_type, inputs, self._after(result)))
        return found

    def _affine(self, node: Any) -> Affine | None:
        """That of a QuantizeLinear or DequantizeLinear of 8 or 16 bits."""
        if node is None or self._bytes(node) > 2:
            return None
        scale, zero_point = (self.constants[name] for name in node.input[1:])
        offset = 128 if zero_point.dtype == np.int8 else 0
        is_wide = self._bytes(node) == 2 and self.passing.isdisjoint([*node.input, *node.output])
        return Affine(float(scale), int(zero_point) + offset, 16 if is_wide else 8)

    def _before(self, real: str) -> Affine | None:
        return self._affine(self.dequantized.get(real))

    def _after(self, real: str) -> Affine | None:
        return self._affine(self.quantized.get(real))

    def _operand(self, name: str) -> Affine | NDArray | None:
        node = self.dequantized.get(name)
        if node and node.input[0] in self.constants:
            values, scale, zero_point = self._weights(name)
            return (values.astype(np.float32) - zero_point) * scale
        return self.constants.get(name, self._before(name))

    def _weights(self, name: str) -> tuple[NDArray, NDArray, NDArray]:
        """A stored tensor's values, scales and zero points. A float one has scale 1."""
        sources = self.dequantized[name].input if name in self.dequantized else [name]
        arrays = [self.constants[source] for source in sources]
        values, scales, zero_points = arrays + [np.ones(1), np.zeros(1)][len(arrays) - 1 :]
        return values, scales, zero_points

    def _conv(self, node: Any) -> FoundOperator:
        kernel, scales, zero_points = self._weights(node.input[1])
        bias, bias_scales, _ = self._weights(node.input[2])
        centred = kernel - zero_points.astype(kernel.dtype)[:, None, None, None]
        return FoundOperator(
            node.op_type,
            (self._operand(node.input[0]),),
            self._after(node.output[0]),
            centred.transpose(0, 2, 3, 1),
            scales,
            bias.astype(np.float64) * bias_scales,
        )
