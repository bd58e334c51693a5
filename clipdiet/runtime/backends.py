"""Run one tower's file: 8-bit inputs in, the 8-bit embedding out."""

import threading
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from clipdiet.errors import MissingExtra

Backend = Literal["onnx", "tflite"]
Feed = Mapping[str, NDArray[np.integer]]
Run = Callable[[Feed], NDArray[np.uint8]]


def open_onnx(content: bytes, threads: int | None = None) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    # Idle threads that spin would take the cores from the photo decoders.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def open_tflite(content: bytes, threads: int | None = None) -> Run:
    package = next(filter(find_spec, ("ai_edge_litert", "tflite_runtime")), None)
    if package is None:
        raise MissingExtra('the TFLite back end needs the tflite extra: pip install ".[tflite]"')
    module = import_module(f"{package}.interpreter")
    interpreter = module.Interpreter(model_content=content, num_threads=threads)
    interpreter.allocate_tensors()
    inputs = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
    output = interpreter.get_output_details()[0]["index"]
    lock = threading.Lock()  # An interpreter has one set of tensors.

    def run(feed: Feed) -> NDArray[np.uint8]:
        with lock:
            for name, array in feed.items():
                interpreter.set_tensor(inputs[name], array)
            interpreter.invoke()
            return interpreter.get_tensor(output)

    return run


BACKENDS: dict[Backend, Callable[[bytes, int | None], Run]] = {
    "onnx": open_onnx,
    "tflite": open_tflite,
}
