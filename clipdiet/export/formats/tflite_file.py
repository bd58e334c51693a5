"""Write a TFLite file, and read its operators, scales and weights back."""

from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from clipdiet.export.formats.readback import FoundOperator, ReadBack
from clipdiet.export.formats.tflite_builder import TYPES
from clipdiet.export.formats.tflite_norm import FLOAT_STEPS, INTEGER_STEPS
from clipdiet.export.formats.tflite_writer import FINER, OPERATORS, to_model
from clipdiet.quant.graph import Affine, Graph

_BUILTINS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name for name, code in TYPES.items()}
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_MOVES = ("SLICE", "TRANSPOSE", "PAD", "RESHAPE", *_CONVERSIONS)


def write(graph: Graph, path: Path) -> None:
    path.write_bytes(to_bytes(graph, path.stem))


def to_bytes(graph: Graph, name: str) -> bytes:
    """The content of the file. `classify` runs these bytes without saving them."""
    return serialize(to_model(graph, name))


class _AlignedBuilder(flatbuffers.Builder):
    """Starts each buffer at a multiple of 16 bytes. The schema asks it, but its Python does not."""

    def CreateNumpyVector(self, x: NDArray) -> int:
        if x.dtype == np.uint8:
            self.Prep(16, x.nbytes)
        return super().CreateNumpyVector(x)


def serialize(model: Any) -> bytes:
    """Pack the schema's model into a flatbuffer."""
    builder = _AlignedBuilder(1 << 20)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def operator_names(content: bytes) -> list[str]:
    """The builtin operators that a file uses, and CUSTOM for any that a compiler has made."""
    codes = schema.ModelT.InitFromPackedBuf(content).operatorCodes
    return sorted({_BUILTINS[code.builtinCode] for code in codes})


def read(path: Path) -> ReadBack:
    return _Reader(schema.ModelT.InitFromPackedBuf(path.read_bytes())).read()


class _Reader:
    def __init__(self, model: Any) -> None:
        self.buffers = model.buffers
        self.tensors = model.subgraphs[0].tensors
        self.operators = [
            (_BUILTINS[model.operatorCodes[operator.opcodeIndex].builtinCode], operator)
            for operator in model.subgraphs[0].operators
        ]
        self.narrow: dict[int, int] = {}
        """For each tensor that is converted from or to a narrower type, the narrower tensor."""
        self.found = ReadBack(OPERATORS)

    def read(self) -> ReadBack:
        for builtin, operator in self.operators:
            self._note_conversion(builtin, operator.inputs[0], operator.outputs[0])
        for builtin, operator in self.operators:
            output = self._value_affine(operator.outputs[0])
            if builtin in _MOVES:
                self.found.moves.append((self._value_affine(operator.inputs[0]), output))
            elif builtin in ("CONV_2D", "DEPTHWISE_CONV_2D"):
                self.found.operators.append(self._conv(builtin, operator, output))
            else:
                sources = operator.inputs[:1] if builtin == "MEAN" else operator.inputs
                inputs = tuple(map(self._operand, sources))
                self.found.operators.append(FoundOperator(builtin, inputs, output))
                _fold_layer_norm(self.found.operators)
        return self.found

    def _note_conversion(self, builtin: str, source: int, result: int) -> None:
        by_bits = {getattr(self._affine(x), "bits", 32): x for x in (source, result)}
        if builtin in _CONVERSIONS and len(by_bits) == 2:
            narrow, wide = (by_bits[bits] for bits in sorted(by_bits))
            self.narrow[wide] = narrow
            coarse, fine = self._affine(narrow), self._affine(wide)
            if coarse and fine:
                self.found.moves.append((fine, Affine.wide(coarse.scale / FINER)))
        elif builtin == "PAD" and source in self.narrow:
            self.narrow[result] = self.narrow[source]

    def _affine(self, index: int) -> Affine | None:
        dtype = _DTYPES.get(self.tensors[index].type)
        parameters = self.tensors[index].quantization
        if dtype not in ("int8", "uint8", "int16") or parameters is None:
            return None
        if dtype == "int16":
            return Affine.wide(float(parameters.scale[0]))
        offset = 128 if dtype == "int8" else 0
        return Affine(float(parameters.scale[0]), int(parameters.zeroPoint[0]) + offset)

    def _value_affine(self, index: int) -> Affine | None:
        """The affine of the graph's value that a tensor holds, perhaps in a wider type."""
        return self._affine(self.narrow.get(index, index))

    def _constant(self, index: int) -> tuple[NDArray, NDArray]:
        """A stored tensor's values and scales."""
        tensor = self.tensors[index]
        values = self.buffers[tensor.buffer].data.view(_DTYPES.get(tensor.type, "float32"))
        scales = tensor.quantization.scale if tensor.quantization else np.ones(1)
        return values.reshape(tensor.shape), scales

    def _operand(self, index: int) -> Affine | NDArray | None:
        if not self.tensors[index].buffer:
            return self._value_affine(index)
        values, scales = self._constant(index)
        if values.dtype.kind == "f" or self.tensors[index].quantization is None:
            return values
        zero_point = int(self.tensors[index].quantization.zeroPoint[0])
        return (values.astype(np.float32) - zero_point) * np.float32(scales[0])

    def _conv(self, builtin: str, operator: Any, output: Affine | None) -> FoundOperator:
        kernel, scales = self._constant(operator.inputs[1])
        bias, bias_scales = self._constant(operator.inputs[2])
        if builtin == "DEPTHWISE_CONV_2D":
            kernel = kernel.swapaxes(0, 3)
        inputs = (self._operand(operator.inputs[0]),)
        real_bias = bias.astype(np.float64) * bias_scales
        return FoundOperator("CONV_2D", inputs, output, kernel, scales, real_bias)


def _fold_layer_norm(operators: list[FoundOperator]) -> None:
    """If the last operators are the steps of a LayerNorm, put one operator in their place."""
    for names in (FLOAT_STEPS, INTEGER_STEPS):
        steps = operators[-len(names) :]
        if [step.name for step in steps] != names:
            continue
        mean, *_, scaled, shifted = steps
        inputs = (mean.inputs[0], scaled.inputs[1], shifted.inputs[1])
        whole = FoundOperator(OPERATORS["layer_norm"].name, inputs, shifted.output)
        operators[-len(steps) :] = [whole]
