"""Build a TFLite model's tensors and operators, with the flatbuffer schema of ai-edge-litert."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

TYPES = {
    "int8": schema.TensorType.INT8,
    "uint8": schema.TensorType.UINT8,
    "int16": schema.TensorType.INT16,
    "int64": schema.TensorType.INT64,
    "int32": schema.TensorType.INT32,
    "float32": schema.TensorType.FLOAT32,
}
# The first version that takes so many axes.
_VERSION_BY_RANK = {("SLICE", 5): 5, ("TRANSPOSE", 5): 4, ("TRANSPOSE", 6): 6}


@dataclass(frozen=True)
class Builtin:
    """A TFLite operator. Its versions are those of TensorFlow's `versioning/op_version.cc`."""

    name: str
    options: str | None
    """The schema's table for its options."""
    int8: int = 1
    """The first version that takes this type. Float needs version 1."""
    int16: int = 1

    def version(self, inputs: Sequence[Any], output: Any) -> int:
        """The oldest version that runs on these tensors. A runtime refuses one that it lacks."""
        first = inputs[0]
        if self.name == "QUANTIZE":
            return 2 if output.type == TYPES["int16"] else 1
        if self.name == "MUL" and first.type == TYPES["int8"]:
            a, b, product = (tensor.quantization.scale[0] for tensor in (*inputs, output))
            if a * b >= product:  # Version 2 can only scale a product down.
                return 3
        by_type = {TYPES["int8"]: self.int8, TYPES["int16"]: self.int16}.get(first.type, 1)
        return max(by_type, _VERSION_BY_RANK.get((self.name, len(first.shape)), 1))


def _table(kind: str, /, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    for field, value in fields.items():
        setattr(table, field, value)
    return table


class Builder:
    """Collects tensors and operators. Each method returns the index of the tensor that it made."""

    def __init__(self, builtins: Mapping[str, Builtin]) -> None:
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self._builtins = builtins
        self._buffers = [_table("Buffer")]
        self._versions: dict[str, int] = {}
        """The builtins in use, each with the highest version that one of its operators needs."""

    def tensor(self, dtype: str, shape: Any, name: str = "", **fields: Any) -> int:
        name = name or f"t{len(self.tensors)}"
        shape = [int(size) for size in shape]  # flatbuffers would write int64 as it is.
        self.tensors.append(_table("Tensor", name=name, type=TYPES[dtype], shape=shape, **fields))
        return len(self.tensors) - 1

    def quantized(
        self, dtype: str, shape: Any, scale: float, zero_point: int, name: str = ""
    ) -> int:
        parameters = _table("QuantizationParameters", scale=[scale], zeroPoint=[zero_point])
        return self.tensor(dtype, shape, name, quantization=parameters)

    def constant(self, array: NDArray, scales: NDArray | None = None, axis: int = 0) -> int:
        """A stored tensor, with one of `scales` for each index along `axis`."""
        index = self.tensor(array.dtype.name, array.shape, buffer=self._buffer(array.tobytes()))
        if scales is not None:
            zeros = np.zeros(len(scales), np.int64)
            self.tensors[index].quantization = _table(
                "QuantizationParameters", scale=scales, zeroPoint=zeros, quantizedDimension=axis
            )
        return index

    def quantized_constant(self, array: NDArray, scale: float, zero_point: int) -> int:
        """A stored tensor with one scale."""
        index = self.quantized(array.dtype.name, array.shape, scale, zero_point)
        self.tensors[index].buffer = self._buffer(array.tobytes())
        return index

    def scale(self, x: int) -> float:
        return float(self.tensors[x].quantization.scale[0])

    def operator(self, name: str, inputs: Sequence[int], output: int, **options: Any) -> int:
        builtin = self._builtins[name]
        needed = builtin.version([self.tensors[x] for x in inputs], self.tensors[output])
        self._versions[name] = max(needed, self._versions.get(name, 1))
        code = list(self._versions).index(name)
        operator = _table("Operator", opcodeIndex=code, inputs=list(inputs), outputs=[output])
        if name in ("ADD", "SUB") and self.tensors[output].type == TYPES["int16"]:
            options["potScaleInt16"] = False  # That path refuses most scales that are powers of 2.
        if builtin.options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, builtin.options)
            operator.builtinOptions = _table(builtin.options, **options)
        self.operators.append(operator)
        return output

    def rearrange(self, name: str, x: int, shape: Any, *numbers: Any, **options: Any) -> int:
        """An operator whose output has `shape`, and the type and scale of `x`."""
        inputs = [x, *(self.constant(np.array(row, np.int32)) for row in numbers)]
        output = self.tensor("float32", shape, quantization=self.tensors[x].quantization)
        self.tensors[output].type = self.tensors[x].type
        return self.operator(name, inputs, output, **options)

    def reshape(self, x: int, shape: tuple[int, ...]) -> int:
        return self.rearrange("RESHAPE", x, shape, shape, newShape=shape)

    def finish(
        self, name: str, inputs: list[int], outputs: list[int], metadata: Mapping[str, str]
    ) -> Any:
        """The schema's model of all that was added."""
        body = dict(tensors=self.tensors, operators=self.operators, inputs=inputs, outputs=outputs)
        entries = [
            _table("Metadata", name=key, buffer=self._buffer(text.encode()))
            for key, text in metadata.items()
        ]
        return _table(
            "Model",
            version=3,
            operatorCodes=[_operator_code(*pair) for pair in self._versions.items()],
            subgraphs=[_table("SubGraph", name=name, **body)],
            buffers=self._buffers,
            metadata=entries or None,
        )

    def _buffer(self, content: bytes) -> int:
        self._buffers.append(_table("Buffer", data=np.frombuffer(content, np.uint8)))
        return len(self._buffers) - 1


def _operator_code(name: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    one_byte = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=one_byte, version=version)
