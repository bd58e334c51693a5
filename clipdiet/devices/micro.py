"""Run a TFLite file in TFLite Micro, the interpreter of microcontrollers, and measure its arena.

It runs as a process of its own, since it reports on the standard error and aborts on a fault.
"""

import re
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clipdiet.quant.graph import Graph
from clipdiet.quant.simulate import simulate_outputs
from clipdiet.runtime.backends import Feed
from clipdiet.runtime.bundle import Finding
from clipdiet.runtime.card import INEXACT_STEPS

_LARGEST_ARENA = 1 << 26


def is_installed() -> bool:
    """It has wheels for x86-64 Linux alone."""
    return find_spec("tflite_micro") is not None


def run(model: Path, feed: Feed) -> tuple[list[np.ndarray], int] | str:
    """The file's outputs for `feed` and the bytes of arena that it took, or else why it failed."""
    with TemporaryDirectory() as scratch:
        arrays = Path(scratch, "arrays.npz")
        np.savez(arrays, *feed.values())
        command = [sys.executable, "-m", __name__, str(model), str(arrays)]
        done = subprocess.run(command, capture_output=True, text=True)
        arena = re.search(r"Arena allocation total (\d+) bytes", done.stdout + done.stderr)
        if done.returncode or not arena:
            return done.stderr.strip().partition("\n")[0] or f"it ended with {done.returncode}"
        with np.load(arrays) as outputs:
            return list(outputs.values()), int(arena[1])


def examine(
    model: Path, graph: Graph, feed: Feed, devices: Sequence[str], tower: str
) -> list[Finding]:
    """For each of `devices`: whether the file runs without its NPU, and in how large an arena."""
    found = run(model, feed)
    if isinstance(found, str):
        return [Finding(name, tower, "TFLite Micro", "measured", False, found) for name in devices]
    outputs, arena = found
    pairs = zip(outputs, simulate_outputs(graph, feed).values(), strict=True)
    steps = max(float(np.abs(a.astype(int) - b).mean()) for a, b in pairs)
    size = arena / 1024
    summary = f"an arena of {size:.0f} KB without the NPU, {steps:.2g} steps from the simulation"
    passed = steps <= INEXACT_STEPS
    return [Finding(x, tower, "TFLite Micro", "measured", passed, summary, size) for x in devices]


def _main(model: str, arrays: str) -> None:
    runtime = import_module("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_file(model, arena_size=_LARGEST_ARENA)
    for index, given in enumerate(np.load(arrays).values()):
        interpreter.set_input(given, index)
    interpreter.invoke()
    schema = import_module("ai_edge_litert.schema_py_generated")
    count = schema.Model.GetRootAs(Path(model).read_bytes()).Subgraphs(0).OutputsLength()
    np.savez(arrays, *map(interpreter.get_output, range(count)))
    interpreter.print_allocations()


if __name__ == "__main__":
    _main(*sys.argv[1:])
