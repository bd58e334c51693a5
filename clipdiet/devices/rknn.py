"""Compile for a Rockchip NPU with rknn-toolkit2, with our scales kept, and run its simulator.

The toolkit needs an older NumPy, ONNX and torch than clipdiet's, so it runs in an environment of
its own.
"""

import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from clipdiet.devices.profile import Profile
from clipdiet.errors import MissingExtra
from clipdiet.runtime.backends import Feed, Outputs
from clipdiet.runtime.bundle import LOWEST_INEXACT_COSINE, Finding

PYTHON_VARIABLE = "CLIPDIET_RKNN_PYTHON"

_NEWEST_OPSET = 19
# The NPU's register for a pool's side has four bits.
_WIDEST_POOL = 16
_LAYER = re.compile(r"^D RKNN: \S+ \d+ +(\w+) +(\w+) +(CPU|NPU|GPU) ", re.MULTILINE)
_ERROR = re.compile(r"^E (?:RKNN: \S+ )?(.*)", re.MULTILINE)
_ON_THE_CPU = "Unkown op target"
"""Its error for each layer that it leaves to the CPU, which its table shows anyway."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def is_installed() -> bool:
    return bool(shutil.which(os.environ.get(PYTHON_VARIABLE, "")))


def require() -> None:
    """Raise unless the toolkit's environment has been named."""
    if not is_installed():
        raise MissingExtra(
            "compiling for a Rockchip NPU needs rknn-toolkit2. Install it in an environment of its "
            f"own, and set {PYTHON_VARIABLE} to that Python: see docs/devices.md."
        )


def compile_model(
    model: Path,
    profile: Profile,
    tower: str,
    output: Path,
    feeds: Sequence[Feed],
    cosine: Callable[[Sequence[Outputs]], float],
) -> list[Finding]:
    """Compile `model` into the folder `output`, and run it on `feeds` in the simulator.

    `cosine` says how well the outputs for those agree with clipdiet's simulation.
    """
    require()
    assert profile.rknn
    finding = partial(Finding, profile.name, tower)
    content = onnx.load(model)
    if content.opset_import[0].version > _NEWEST_OPSET:
        reason = "rknn-toolkit2 reads no 16-bit scales and no GELU, which need a newer ONNX"
        return [finding("placement", "compiled", False, reason)]
    _state_zero_points(content.graph)
    _pool_in_stages(content)
    compiled = (output / model.name).with_suffix(".rknn").resolve()
    with TemporaryDirectory() as scratch:
        arrays = Path(scratch, "arrays.npz")
        onnx.save(content, Path(scratch, model.name))
        np.savez(arrays, *(np.stack([x[port.name] for x in feeds]) for port in content.graph.input))
        python = os.path.abspath(shutil.which(os.environ[PYTHON_VARIABLE]) or "")
        script = Path(__file__).with_name("rknn_toolkit.py")
        # -I, or this module would be imported as the toolkit's `rknn`.
        command = [python, "-I", script, model.name, profile.rknn.platform, compiled, arrays]
        done = subprocess.run(
            list(map(str, command)), capture_output=True, cwd=scratch, text=True, errors="replace"
        )
        log = _COLOUR.sub("", done.stdout + done.stderr)
        if done.returncode:
            last = log.strip().rpartition("\n")[2]
            return [finding("placement", "compiled", False, f"rknn-toolkit2 failed: {last}")]
        with np.load(arrays) as stored:
            names = [port.name for port in content.graph.output]
            runs = [dict(zip(names, x, strict=True)) for x in zip(*stored.values(), strict=True)]
    lowest = cosine(runs)
    agreement = f"cosine {lowest:.4f} with the simulation, with its scales kept"
    return [
        finding("placement", "compiled", *_placement(log)),
        finding("output", "emulated", lowest >= LOWEST_INEXACT_COSINE, agreement, lowest),
    ]


def _placement(log: str) -> tuple[bool, str, float]:
    """Read the compiler's table of layers. A reshape on the CPU computes nothing, so it passes."""
    layers = [layer for layer in _LAYER.findall(log) if not layer[0].endswith("putOperator")]
    others = Counter(
        f"{op} in {kind} on the {unit}"
        for op, kind, unit in layers
        if (kind, unit) != ("INT8", "NPU")
    )
    placed = len(layers) - others.total()
    summary = f"{placed} of {len(layers)} operators on the NPU in INT8"
    summary += "".join(f", {name} ({count})" for name, count in others.items())
    # It writes a file even when a layer does not fit the NPU's registers.
    errors = [error for error in _ERROR.findall(log) if not error.startswith(_ON_THE_CPU)]
    summary += "".join(f". It reports: {error}" for error in errors[:1])
    passed = bool(layers) and not errors and all(x.startswith("Reshape in INT8") for x in others)
    return passed, summary, placed / max(1, len(layers))


def _state_zero_points(graph: Any) -> None:
    """The toolkit fails on a DequantizeLinear without a zero point, such as a bias has."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and len(node.input) == 2:
            zeros = np.zeros(shapes[node.input[1]], np.int32)
            graph.initializer.append(numpy_helper.from_array(zeros, f"{node.output[0]}.zero"))
            node.input.append(graph.initializer[-1].name)


def _pool_in_stages(model: Any) -> None:
    """Put a small pool before each that is too wide, and round its result as its input is."""
    graph = model.graph
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    sides = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim[2:]] for x in inferred}
    scales = {node.output[0]: node.input[1:] for node in graph.node}
    nodes: list[Any] = []
    for node in graph.node:
        if node.op_type in ("GlobalAveragePool", "MaxPool"):
            source, window = node.input[0], sides[node.input[0]]
            while max(first := list(map(_first_stage, window))) > 1:
                kind = node.op_type.removeprefix("Global")
                pooled, stored, real = (f"{node.output[0]}.{len(nodes) + i}" for i in range(3))
                nodes += [
                    helper.make_node(kind, node.input, [pooled], kernel_shape=first, strides=first),
                    helper.make_node("QuantizeLinear", [pooled, *scales[source]], [stored]),
                    helper.make_node("DequantizeLinear", [stored, *scales[source]], [real]),
                ]
                node.input[0] = real
                window = [side // step for side, step in zip(window, first, strict=True)]
            for attribute in node.attribute:
                if attribute.name == "kernel_shape":
                    attribute.ints[:] = window
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _first_stage(side: int) -> int:
    """The smallest divisor of a side that is too wide, or 1 if it fits or has none that does."""
    divisors = (step for step in range(2, _WIDEST_POOL + 1) if side % step == 0)
    return next(divisors, 1) if side > _WIDEST_POOL else 1
