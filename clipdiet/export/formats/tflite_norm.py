"""LayerNorm, for which TFLite has no builtin. The reader knows it by its steps."""

from typing import Any

import numpy as np

from clipdiet.export.formats.tflite_builder import Builder

FLOAT_STEPS = ["MEAN", "SUB", "MUL", "MEAN", "ADD", "RSQRT", "MUL", "MUL", "ADD"]
INTEGER_STEPS = [
    *("MEAN", "SUB", "ABS", "REDUCE_MAX", "RSQRT", "MUL", "MUL"),
    *("MUL", "MEAN", "RSQRT", "MUL", "MUL", "ADD"),
]

_TOP = 2**15 - 1
# RSQRT in 16 bits is a table with an entry every 128 steps. A token whose largest value has fewer
# steps than this is scaled as if it had so many.
_LEAST_PEAK = 64
# Between the table's first entries, a token is scaled up to this much too far.
_OVERSHOOT = 1.25
# Against its peak, a token's variance is taken to be at most this over the number of channels.
_MOST_VARIANCE = 128


def in_float(build: Builder, inputs: list[int], output: int, epsilon: float) -> int:
    """Write the LayerNorm of `inputs`, which are the value, the gain and the offset."""
    x, gain, offset = inputs
    *places, channels = build.tensors[x].shape

    def step(builtin: str, *operands: int, channels: int = channels, **options: Any) -> int:
        result = build.tensor("float32", (*places, channels))
        return build.operator(builtin, operands, result, **options)

    axis = build.constant(np.array([3], np.int32))
    centred = step("SUB", x, step("MEAN", x, axis, channels=1, keepDims=True))
    variance = step("MEAN", step("MUL", centred, centred), axis, channels=1, keepDims=True)
    padded = step("ADD", variance, build.constant(np.array([epsilon], np.float32)), channels=1)
    scaled = step("MUL", step("MUL", centred, step("RSQRT", padded, channels=1)), gain)
    return build.operator("ADD", [scaled, offset], output)


def in_16_bits(build: Builder, inputs: list[int], output: int, largest_offset: float) -> int:
    """As `in_float`, in integers, and without an epsilon.

    Tokens differ a hundredfold in size, and so their variances by more than 16 bits hold. Each is
    first divided by its largest value, to which LayerNorm is blind. After that every step has a
    range that is known in advance, and needs no calibration.
    """
    x, gain, offset = inputs
    *places, channels = build.tensors[x].shape

    def step(builtin: str, top: float, *operands: int, width: int = channels, **more: Any) -> int:
        result = build.quantized("int16", (*places, width), top / _TOP, 0)
        return build.operator(builtin, operands, result, **more)

    axis = build.constant(np.array([3], np.int32))
    top = build.scale(x) * _TOP
    centred = step("SUB", top, x, step("MEAN", top, x, axis, width=1, keepDims=True))
    peak = step("REDUCE_MAX", top, step("ABS", top, centred), axis, width=1, keepDims=True)
    largest_factor = 1 / (_LEAST_PEAK * build.scale(x))
    root = step("RSQRT", largest_factor**0.5, peak, width=1)
    even = step("MUL", _OVERSHOOT, centred, step("MUL", largest_factor, root, root, width=1))

    squares = step("MUL", _OVERSHOOT**2, even, even)
    most = min(_OVERSHOOT**2, _MOST_VARIANCE / channels)
    variance = step("MEAN", most, squares, axis, width=1, keepDims=True)
    factor = step("RSQRT", 8 * channels**0.5, variance, width=1)
    normal = step("MUL", channels**0.5, even, factor)
    scaled = step("MUL", build.scale(output) * _TOP + largest_offset, normal, gain)
    return build.operator("ADD", [scaled, offset], output)
