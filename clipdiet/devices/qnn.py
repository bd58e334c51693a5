"""Compile for Qualcomm Hexagon with onnxruntime-qnn, and run the result in its emulator."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx

from clipdiet.devices.profile import Profile
from clipdiet.errors import MissingExtra
from clipdiet.runtime.backends import (
    NO_FALLBACK,
    QNN,
    Accelerator,
    Feed,
    Outputs,
    onnx_outputs,
    onnx_session,
)
from clipdiet.runtime.bundle import LOWEST_INEXACT_COSINE, Finding


def require() -> None:
    """Raise unless the compiler is installed."""
    if not find_spec("onnxruntime_qnn"):
        raise MissingExtra('compiling for Hexagon needs the npu extra: pip install ".[npu]"')


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """QNN's libraries print notes on the standard output, where they would spoil `--json`."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@_stdout_to_stderr()
def compile_model(
    model: Path,
    profile: Profile,
    tower: str,
    output: Path,
    feeds: Sequence[Feed],
    cosine: Callable[[Sequence[Outputs]], float],
) -> list[Finding]:
    """Compile `model` into the folder `output`, and run it on `feeds` in the emulator.

    `cosine` says how well the outputs for those agree with the simulation.
    """
    target = Accelerator(QNN, {key: str(value) for key, value in vars(profile.qnn).items()})
    compiled = output / model.name
    finding = partial(Finding, profile.name, tower)
    context = {"enable": "1", "embed_mode": "1", "file_path": str(compiled)}
    settings = NO_FALLBACK | {f"ep.context_{key}": value for key, value in context.items()}
    try:
        onnx_session(model.read_bytes(), None, target, settings)
        session = onnx_session(compiled.read_bytes(), None, target, NO_FALLBACK)
    except Exception as error:  # onnxruntime's errors share no base.
        reason = str(error).strip().rpartition(" : ")[2]
        return [finding("placement", "compiled", False, reason)]
    nodes = [node.op_type for node in onnx.load(compiled).graph.node]
    summary = f"{nodes.count('EPContext')} partition, with CPU fallback off"
    lowest = cosine(list(map(onnx_outputs(session), feeds)))
    agreement = f"cosine {lowest:.4f} with the simulation"
    return [
        finding("placement", "compiled", nodes == ["EPContext"], summary),
        finding("output", "emulated", lowest >= LOWEST_INEXACT_COSINE, agreement, lowest),
    ]
