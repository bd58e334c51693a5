"""Run a model's file in onnxruntime, LiteRT or Core ML, on the CPU or on an accelerator."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipdiet.errors import InputError, MissingExtra

Backend = Literal["onnx", "tflite", "coreml"]
Feed = Mapping[str, NDArray[np.integer]]
Outputs = Mapping[str, NDArray]

QNN = "QNNExecutionProvider"
NO_FALLBACK = {"session.disable_cpu_ep_fallback": "1"}
_CPU = "CPUExecutionProvider"

# Otherwise onnxruntime stores a device id and uploads its use. It reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True)
class Accelerator:
    """An onnxruntime execution provider, a TFLite delegate's library, or Core ML compute units."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Runner:
    """An opened file, called with its inputs. Core ML gives real numbers, and the others uint8."""

    run: Callable[[Feed], Outputs]
    """Gives all outputs by their names. A call gives the first, which is a tower's only one."""
    fallback: str | None = None
    """Why some or all of the work runs on the CPU, if an accelerator was asked for."""
    exact: bool = False
    """Whether it rounds as the simulation does: onnxruntime's CPU kernels do, and XNNPACK's."""

    def __call__(self, feed: Feed) -> NDArray:
        return next(iter(self.run(feed).values()))


def open_onnx(
    content: bytes, threads: int | None = None, accelerator: Accelerator | None = None
) -> Runner:
    """Open an ONNX file's contents. What `accelerator` cannot run falls back to the CPU."""
    fallback = None
    if accelerator is None or accelerator.name == _CPU:
        session = onnx_session(content, threads, None)
    elif accelerator.name not in onnx_providers():
        session = onnx_session(content, threads, None)
        fallback = f"all, since this onnxruntime has only {', '.join(onnx_providers())}"
    else:
        try:
            session = onnx_session(content, threads, accelerator, NO_FALLBACK)
        except Exception:  # onnxruntime's errors share no base.
            session = onnx_session(content, threads, accelerator)
            fallback = f"the operators that {accelerator.name} does not take"
        if accelerator.name not in session.get_providers():
            fallback = f"all, since {accelerator.name} did not start"
        elif accelerator.name == QNN and _is_emulated():
            fallback = "all, since there is no Hexagon here and QNN emulates one"
    return Runner(onnx_outputs(session), fallback, accelerator is None)


def onnx_outputs(session: Any) -> Callable[[Feed], Outputs]:
    """A function that runs an onnxruntime session, and names its outputs."""
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


@cache
def onnx_providers() -> list[str]:
    """The execution providers that can run here, with Qualcomm's plugin if it is installed."""
    import onnxruntime

    if find_spec("onnxruntime_qnn"):
        plugin = import_module("onnxruntime_qnn")
        onnxruntime.register_execution_provider_library(QNN, plugin.get_library_path())
    # Azure's only calls remote services.
    return [name for name in onnxruntime.get_available_providers() if not name.startswith("Azure")]


def _qnn_devices() -> list[Any]:
    import onnxruntime

    if not (find_spec("onnxruntime_qnn") and onnx_providers()):
        return []
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == QNN]


def _is_emulated() -> bool:
    return {found.device.type.name for found in _qnn_devices()} == {"CPU"}


def onnx_session(
    content: bytes,
    threads: int | None,
    accelerator: Accelerator | None,
    settings: Mapping[str, str] | None = None,
) -> Any:
    """Create an onnxruntime session. `settings` are session configuration entries."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 3  # Errors only.
    # Idle threads that spin would take the cores from the photo decoders.
    for key, value in {"session.intra_op.allow_spinning": "0", **(settings or {})}.items():
        options.add_session_config_entry(key, value)
    if accelerator is None:
        return onnxruntime.InferenceSession(content, options, [_CPU])
    if accelerator.name == QNN and (devices := _qnn_devices()):
        htp = import_module("onnxruntime_qnn").get_qnn_htp_path()
        usual = {"backend_path": htp, "offload_graph_io_quantization": "0"}
        options.add_provider_for_devices(devices, {**usual, **accelerator.options})
        return onnxruntime.InferenceSession(content, options, enable_fallback=False)
    providers = [(accelerator.name, dict(accelerator.options))]
    return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)


def tflite_package() -> str | None:
    """The name of the installed package that runs TFLite files, if any."""
    return next(filter(find_spec, ("ai_edge_litert", "tflite_runtime")), None)


def open_tflite(
    content: bytes, threads: int | None = None, accelerator: Accelerator | None = None
) -> Runner:
    """Open a TFLite file's contents. `accelerator` names a delegate's library."""
    package = tflite_package()
    if package is None:
        raise MissingExtra('the TFLite back end needs the tflite extra: pip install ".[tflite]"')
    module = import_module(f"{package}.interpreter")
    settings = _delegate_settings(module, accelerator) if accelerator else {}
    interpreter = module.Interpreter(model_content=content, num_threads=threads, **settings)
    interpreter.allocate_tensors()
    left = undelegated(interpreter)
    fallback = None
    if left and accelerator:
        fallback = f"{', '.join(left)}, which the delegate does not take"
    inputs = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
    outputs = {detail["name"]: detail["index"] for detail in interpreter.get_output_details()}
    lock = threading.Lock()  # An interpreter has one set of tensors.

    def run(feed: Feed) -> Outputs:
        with lock:
            for name, array in feed.items():
                interpreter.set_tensor(inputs[name], array)
            interpreter.invoke()
            return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    return Runner(run, fallback, accelerator is None and "CONV_2D" not in left)


def _delegate_settings(module: Any, accelerator: Accelerator) -> dict[str, Any]:
    """Load a delegate, and return the interpreter's arguments for using it and no other."""
    try:
        ctypes.CDLL(accelerator.name)  # LiteRT's own failure to load one prints a traceback.
        delegate = module.load_delegate(accelerator.name, dict(accelerator.options))
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{accelerator.name}: not a delegate that loads ({error})") from error
    # The CPU's own delegate would hide what this one leaves.
    plain = module.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return {"experimental_delegates": [delegate], "experimental_op_resolver_type": plain}


def undelegated(interpreter: Any) -> list[str]:
    """The names of the operators that no delegate took.

    The interpreter still lists those that one took, so this walks back from the outputs.
    """
    # A delegate's node is listed after the operators that it replaces, so it is the one kept.
    producers = {int(t): op for op in interpreter._get_ops_details() for t in op["outputs"]}
    pending = [detail["index"] for detail in interpreter.get_output_details()]
    names = set()
    while pending:
        if op := producers.pop(int(pending.pop()), None):
            names.add(op["op_name"])
            pending += list(op["inputs"])
    return sorted(names - {"DELEGATE"})


def open_coreml(package: Path, accelerator: Accelerator | None = None) -> Runner:
    """Open an `.mlpackage`, on macOS. `accelerator` names the compute units."""
    if sys.platform != "darwin" or not find_spec("coremltools"):
        raise MissingExtra("the Core ML back end needs macOS, and pip install coremltools")
    ct = import_module("coremltools")
    name = accelerator.name if accelerator else "ALL"
    if name not in ct.ComputeUnit.__members__:
        raise InputError(f"Core ML's compute units are {', '.join(ct.ComputeUnit.__members__)}")
    model = ct.models.MLModel(str(package), compute_units=ct.ComputeUnit[name])
    fallback = None
    if accelerator and name != "CPU_ONLY":
        fallback = _coreml_fallback(model, ct.ComputeUnit[name])

    def run(feed: Feed) -> Outputs:
        inputs = {
            name: Image.fromarray(x[0]) if name == "pixels" else x.astype(np.float16)
            for name, x in feed.items()
        }
        return model.predict(inputs)

    return Runner(run, fallback)


def _coreml_fallback(model: Any, compute_units: Any) -> str | None:
    """Name the operators that Core ML plans to run on the CPU, if there are any."""
    plans = import_module("coremltools.models.compute_plan").MLComputePlan
    plan = plans.load_from_path(model.get_compiled_model_path(), compute_units)
    on_cpu = set()
    for op in plan.model_structure.program.functions["main"].block.operations:
        usage = plan.get_compute_device_usage_for_mlprogram_operation(op)
        if usage and "CPU" in type(usage.preferred_compute_device).__name__:
            on_cpu.add(op.operator_name)
    return f"{', '.join(sorted(on_cpu))}, by Core ML's plan" if on_cpu else None
