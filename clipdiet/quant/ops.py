"""The operators of the integer graph: one row each, with its NumPy maths and its traits.

Lowering, the torch network, the simulation, the device checks and the profiles read this table.
Beyond its row, an operator needs an entry in each of `export/formats/*_writer.py`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import AfterValidator

NumberType = Literal["int8", "int16", "float"]
Map = NDArray[np.float64]
"""[height, width, channels]. float64 holds the integers exactly, and has a fast matrix product."""


@dataclass(frozen=True)
class Move:
    """Reshape to `dims`, keep `sizes` from `starts`, transpose by `order`, and reshape again."""

    dims: tuple[int, ...]
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def slices(self) -> bool:
        return self.sizes != self.dims

    @property
    def transposes(self) -> bool:
        return list(self.order) != sorted(self.order)

    @property
    def window(self) -> tuple[slice, ...]:
        pairs = zip(self.starts, self.sizes, strict=True)
        return tuple(slice(start, start + size) for start, size in pairs)


@dataclass(frozen=True)
class Op:
    """One row of the table: what an operator computes, and what the passes need to know of it."""

    numpy: Callable[..., Map]
    """From its inputs as real numbers, and its `attributes` by name, to its real result."""
    types: tuple[NumberType, ...]
    """The types that all three formats can compute it in."""
    attributes: tuple[str, ...] = ()
    """The fields of its `Node` that `numpy` takes."""
    integer: bool = False
    """`numpy` instead takes and returns steps from the zero point, and also gets `scales`."""
    aten: str | None = None
    """The torch operator that computes it on a batch, given `aten_options`."""
    aten_options: Mapping[str, Any] = field(default_factory=dict)
    activation_function: bool = False
    """It maps each number of its one input alone, so it needs no lowering rule of its own."""
    computes: bool = True
    """False if it only holds or rearranges numbers."""
    copies: bool = False
    """It only copies integers, so its inputs and its output share one scale."""
    exact: bool = False
    """onnxruntime and LiteRT give the simulation's very integers."""
    gated: bool = False
    """Its second input is a gate or a mask, whose scale has no tie to the first's."""
    homogeneous: bool = False
    """A positive factor on a channel passes through it, which equalization relies on."""
    dot_product: bool = False
    """Each output is a sum of products, which count as the tower's multiplications."""
    normalizes: bool = False
    """It takes inputs of any magnitude, so what only it reads needs more than 8 bits."""
    float_output: bool = False
    """Its output stays in floating point, in a tower that may have any."""
    probability: bool = False
    """Its output lies from 0 to 1, and has a fixed scale."""
    channels: Literal["first", "last"] | None = None
    """Where ONNX and Core ML need the channel axis, if it matters."""


def _rescale(accumulators: Map, multiplier: NDArray[np.float32] | np.float32) -> Map:
    """onnxruntime and XNNPACK both rescale in float32, and round half to even."""
    return np.rint(accumulators.astype(np.float32) * multiplier).astype(np.float64)


def _conv(
    x: Map,
    *,
    scales: tuple[np.float32, np.float32],
    weights: NDArray[np.int8],
    weight_scales: NDArray[np.float32],
    bias: NDArray[np.int32],
    stride: tuple[int, int],
    padding: tuple[int, int, int, int],
    depthwise: bool,
) -> Map:
    top, left, bottom, right = padding
    padded = np.pad(x, ((top, bottom), (left, right), (0, 0)))
    windows = sliding_window_view(padded, weights.shape[1:3], axis=(0, 1))  # [h, w, in, kh, kw]
    windows = windows[:: stride[0], :: stride[1]]
    kernel = weights.astype(np.float64)
    if depthwise:
        sums = np.einsum("hwcij,cij->hwc", windows, kernel[..., 0])
    else:
        sums = np.tensordot(windows, kernel, axes=((3, 4, 2), (1, 2, 3)))
    input_scale, output_scale = scales
    return _rescale(sums + bias, input_scale * weight_scales / output_scale)


def _mean(x: Map, *, scales: tuple[np.float32, np.float32]) -> Map:
    height, width, _ = x.shape
    input_scale, output_scale = scales
    multiplier = input_scale / (output_scale * np.float32(height * width))
    return _rescale(x.sum((0, 1), keepdims=True), multiplier)


def _layer_norm(x: Map, gain: Map, offset: Map, *, epsilon: float | None) -> Map:
    deviation = np.sqrt(x.var(2, keepdims=True) + (epsilon or 0))
    return (x - x.mean(2, keepdims=True)) / deviation * gain + offset


def _move(x: Map, *, move: Move, shape: tuple[int, int, int]) -> Map:
    return x.reshape(move.dims)[move.window].transpose(move.order).reshape(shape)


def _gelu(x: Map) -> Map:
    """NumPy has no erf, and the runtime install no scipy. An 8-bit input has few values."""
    values = np.unique(x)
    erfs = np.vectorize(math.erf, otypes=[x.dtype])(values / 2**0.5)
    return x / 2 * (1 + erfs[np.searchsorted(values, x)])


def _softmax(x: Map) -> Map:
    odds = np.exp(x - x.max(2, keepdims=True))
    return odds / odds.sum(2, keepdims=True)


OPS: dict[str, Op] = {
    "conv": Op(
        _conv,
        types=("int8", "int16"),
        attributes=("stride", "padding", "depthwise"),
        integer=True,
        exact=True,
        dot_product=True,
        channels="first",
    ),
    # add and mul broadcast their second input.
    "add": Op(np.add, types=("int8", "int16", "float"), exact=True, homogeneous=True),
    "mul": Op(
        np.multiply, types=("int8", "int16", "float"), aten="mul", gated=True, homogeneous=True
    ),
    # A product with zeros and ones.
    "mask": Op(
        np.multiply,
        types=("int8", "int16"),
        aten="mul",
        copies=True,
        exact=True,
        gated=True,
        homogeneous=True,
    ),
    # mean pools the whole map.
    "mean": Op(
        _mean,
        types=("int8", "int16"),
        integer=True,
        aten="mean",
        aten_options={"dim": (1, 2), "keepdim": True},
        exact=True,
        homogeneous=True,
        channels="first",
    ),
    # max pools the whole map too, or each row of it if its output is as high as its input.
    "max": Op(
        lambda x, shape: x.max((0, 1) if shape[0] == 1 else 1, keepdims=True),
        types=("int8", "int16"),
        attributes=("shape",),
        copies=True,
        exact=True,
        homogeneous=True,
        channels="first",
    ),
    "sigmoid": Op(
        lambda x: (1 + np.tanh(x / 2)) / 2,
        types=("int8", "float"),
        aten="sigmoid",
        activation_function=True,
        probability=True,
    ),
    "gelu": Op(
        _gelu,
        types=("int8", "float"),
        aten="gelu",
        aten_options={"approximate": "none"},
        activation_function=True,
    ),
    "gelu_tanh": Op(
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
        types=("int8", "float"),
        aten="gelu",
        aten_options={"approximate": "tanh"},
        activation_function=True,
    ),
    # In 8 bits it is too coarse.
    "layer_norm": Op(
        _layer_norm,
        types=("int16", "float"),
        attributes=("epsilon",),
        normalizes=True,
        channels="last",
    ),
    # Most attention weights are below one step of 8 bits.
    "softmax": Op(
        _softmax,
        types=("int8", "float"),
        aten="softmax",
        aten_options={"dim": 3},
        normalizes=True,
        float_output=True,
        probability=True,
        channels="last",
    ),
    # One matrix product for each row of the map.
    "matmul": Op(
        np.matmul, types=("int8", "float"), aten="matmul", dot_product=True, channels="last"
    ),
    "move": Op(
        _move,
        types=("int8", "int16", "float"),
        attributes=("move", "shape"),
        computes=False,
        copies=True,
        exact=True,
        channels="last",
    ),
    "concat": Op(
        lambda *parts, axis: np.concatenate(parts, axis),
        types=("int8", "int16", "float"),
        attributes=("axis",),
        copies=True,
        exact=True,
    ),
    # It is an operand of other operators, so no device has to run it.
    "constant": Op(lambda value: value.astype(np.float64), types=(), computes=False),
}

COPYING = tuple(name for name, op in OPS.items() if op.copies)
EXACT = tuple(name for name, op in OPS.items() if op.exact)
HOMOGENEOUS = tuple(name for name, op in OPS.items() if op.homogeneous)


def operators_in(number_type: NumberType) -> tuple[str, ...]:
    """The operators that a graph may compute in this type."""
    return tuple(name for name, op in OPS.items() if number_type in op.types)


def _known(name: str) -> str:
    if name not in OPS:
        raise ValueError(f"there is no operator {name!r}. Choose from {', '.join(OPS)}")
    return name


Operator = Annotated[str, AfterValidator(_known)]
"""The name of a row. A graph or a profile that names another is refused when it is read."""
