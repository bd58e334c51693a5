"""Run a saved Core ML package: in Core ML on macOS, and elsewhere by replaying its operators.

The replay rounds every result to float16, as the program's types say, and a LayerNorm's sum of
squares too. It checks what the file means, and is not Apple's runtime.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch.nn import functional as F

from clipdiet.export.formats.coreml_file import load_function
from clipdiet.export.formats.coreml_writer import OPERATORS
from clipdiet.quant.ops import OPS
from clipdiet.runtime.backends import Feed, Outputs, Runner, open_coreml

NATIVE = sys.platform == "darwin"


def runner(path: Path) -> Runner:
    """Open a package. It takes inputs as the other formats do, and puts out real numbers."""
    return open_coreml(path) if NATIVE else Runner(_replayer(path))


def peaks(path: Path, feeds: Iterable[Feed]) -> dict[str, float]:
    """The largest magnitude that each result and each sum of squares reaches, before rounding."""
    found: dict[str, float] = {}

    def note(name: str, x: NDArray) -> None:
        found[name] = float(np.maximum(np.abs(x).max(), found.get(name, 0)))

    replay = _replayer(path, note)
    for feed in feeds:
        replay(feed)
    return found


def _replayer(
    path: Path, note: Callable[[str, NDArray], None] = lambda name, x: None
) -> Callable[[Feed], Outputs]:
    """`note` sees all that is rounded to float16, by name."""
    function = load_function(path)
    constants = {}
    steps = []
    for op in function.operations:
        if op.op_type == "const":
            constants[op.outputs[0].name] = op.outputs[0].val
        elif op.op_type == "constexpr_affine_dequantize":
            constants[op.outputs[0].name] = op.materialized_val_inference()
        else:
            steps.append((op, _maths(op)))

    def rounded(name: str, x: NDArray) -> NDArray:
        note(name, x)
        return torch.tensor(x).half().float().numpy()  # NumPy takes ten times as long.

    @np.errstate(over="ignore", invalid="ignore")  # An overflow shows in the result.
    def replay(feed: Feed) -> Outputs:
        values: dict[str, Any] = dict(constants)
        for name, x in feed.items():
            values[name] = (x.transpose(0, 3, 1, 2) if name == "pixels" else x).astype(np.float32)
        for op, maths in steps:
            arguments = {
                key: [values[x.name] for x in given] if key == "values" else values[given.name]
                for key, given in op.inputs.items()
            }
            name = op.outputs[0].name
            if op.op_type == "layer_norm":
                arguments["rounded"] = partial(rounded, f"the sum of squares in {name}")
            values[name] = rounded(name, maths(**arguments))
        return {output.name: values[output.name] for output in function.outputs}

    return replay


def _maths(op: Any) -> Callable[..., NDArray]:
    """What a MIL operator computes from its named inputs.

    An activation function takes the maths of its row, which a test holds to coremltools' own.
    """
    for name, entry in OPERATORS.items():
        is_candidate = OPS[name].activation_function and entry.name == op.op_type
        if is_candidate and all(op.inputs[k].val == v for k, v in entry.options.items()):
            return partial(_activation_function, name)
    return _MIL_OPERATORS[op.op_type]


def _activation_function(row: str, x: NDArray, **options: Any) -> NDArray:
    return OPS[row].numpy(x)


def _conv(x: NDArray, weight: NDArray, bias: NDArray, **options: Any) -> NDArray:
    top, bottom, left, right = options["pad"].tolist()
    image, kernel, offset = (torch.tensor(a, dtype=torch.float32) for a in (x, weight, bias))
    strides, dilations = options["strides"].tolist(), options["dilations"].tolist()
    padded = F.pad(image, (left, right, top, bottom))
    return F.conv2d(padded, kernel, offset, strides, 0, dilations, int(options["groups"])).numpy()


def _layer_norm(
    x: NDArray,
    axes: NDArray,
    gamma: NDArray,
    beta: NDArray,
    epsilon: float,
    rounded: Callable[[NDArray], NDArray],
) -> NDArray:
    centred = x - x.mean(tuple(axes), keepdims=True)
    squares = rounded(np.square(centred).sum(tuple(axes), keepdims=True))
    return centred / np.sqrt(squares / gamma.size + epsilon) * gamma + beta


_MIL_OPERATORS: dict[str, Callable[..., NDArray]] = {
    "conv": _conv,
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "real_div": lambda x, y: x / y,
    "maximum": lambda x, y: np.maximum(x, y),
    "abs": lambda x: np.abs(x),
    "matmul": lambda x, y, transpose_x, transpose_y: x @ y,
    "silu": lambda x: x * special.expit(x),
    "softmax": lambda x, axis: special.softmax(x, int(axis)),
    "layer_norm": _layer_norm,
    "concat": lambda values, axis, interleave: np.concatenate(values, int(axis)),
    "slice_by_size": lambda x, begin, size: x[tuple(map(slice, begin, begin + size))],
    "relu": lambda x: np.maximum(x, 0),
    "cast": lambda x, dtype: x,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, perm: x.transpose(perm),
    "reduce_mean": lambda x, axes, keep_dims: x.mean(tuple(axes), keepdims=bool(keep_dims)),
    "reduce_max": lambda x, axes, keep_dims: x.max(tuple(axes), keepdims=bool(keep_dims)),
    "quantize": lambda input, scale, zero_point, output_dtype: np.clip(
        np.rint(input / scale) + zero_point, 0, 255
    ),
    "dequantize": lambda input, scale, zero_point: (input - zero_point) * scale,
}
