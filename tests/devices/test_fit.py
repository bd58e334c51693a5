"""Whether a graph fits a device, by its profile and by its real compiler."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

from clipdiet.calibration.ranges import apply, calibrate, observe
from clipdiet.devices import float16, qnn, rknn
from clipdiet.devices.check import check
from clipdiet.devices.profile import load_profile, profile_files
from clipdiet.distill.recipe import load_recipe
from clipdiet.errors import CheckFailed, InputError
from clipdiet.export.device_fit import examine
from clipdiet.export.formats import onnx_file, onnx_writer, tflite_file
from clipdiet.export.verify import verify
from clipdiet.pipeline.build import build
from clipdiet.pipeline.devices import devices
from clipdiet.pipeline.export import export
from clipdiet.quant.graph import Affine, Input
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.ops import operators_in
from clipdiet.quant.qat.network import pixel_input
from clipdiet.runtime.bundle import Bundle
from tests.operators import EXAMPLES, lowered, small_pixels

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)


def test_the_starter_fits_every_device(monkeypatch):
    monkeypatch.delenv(rknn.PYTHON_VARIABLE, raising=False)  # test_rknn.py has that compiler.
    found = devices("starter")
    assert len(found.profiles) == 9 and [f for f in found.findings if not f.passed] == []
    placed = {(f.device, f.tower) for f in found.findings if f.subject == "placement"}
    compiled = ("ethos-u55", "ethos-u65", "ethos-u85", "hexagon")
    assert placed == {(device, tower) for device in compiled for tower in ("image", "text")}
    emulated = [f.value for f in found.findings if f.how == "emulated"]
    assert len(emulated) == 2 and min(emulated) >= 0.98


def test_hexagon_s_compiler_prints_nothing_into_the_json():
    command = [sys.executable, "-m", "clipdiet", "devices", "starter", "--device=hexagon", "--json"]
    done = subprocess.run(command, capture_output=True, check=True, timeout=600)
    assert "emulated" in {finding["how"] for finding in json.loads(done.stdout)["findings"]}


def test_export_keeps_the_compiled_files(tmp_path):
    exported = export("starter", tmp_path / "b", device="Ethos-U55")
    manifest = Bundle.open(tmp_path / "b").manifest
    assert exported.formats == ("tflite",) and manifest.findings == exported.findings
    assert b"ethos-u" in Bundle.open(tmp_path / "b").read("ethos-u55/image.tflite")
    assert verify(tmp_path / "b").ok and "on the NPU" in (tmp_path / "b.html").read_text()
    with pytest.raises(InputError, match="needs tflite"):
        export("starter", tmp_path / "c", "onnx", device="ethos-u55")


@pytest.fixture(scope="module")
def control():
    """Ethos-U has no floating point, which LayerNorm needs."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 8), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 8))
    network = lower(module, (Input("pixels", (8, 8, 3)),))
    calibrate(network, [pixel_input(PIXELS)])
    return network.to_graph()


def test_an_unsupported_operator_fails_the_list_and_vela(control, tmp_path):
    tflite_file.write(control, tmp_path / "image.tflite")
    found = examine(
        tmp_path, {"image": control}, {"image": []}, load_profile("ethos-u85"), tmp_path / "out"
    )
    failed = {f.subject: f.summary for f in found if not f.passed}
    assert (
        list(failed) == ["operators", "placement"] and "layer_norm in float" in failed["operators"]
    )


@pytest.mark.parametrize("device", ["x86", "raspberry-pi"])
def test_gelu_fits_a_cpu_but_runs_in_float(device, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 8), nn.GELU(), nn.Flatten(), nn.Linear(8, 8))
    network = lower(module, (Input("pixels", (8, 8, 3)),))
    calibrate(network, [pixel_input(PIXELS)])
    onnx_file.write(network.to_graph(), tmp_path / "image.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "ran.onnx"), 3
    onnxruntime.InferenceSession(tmp_path / "image.onnx", options)
    ran = " ".join(node.op_type for node in onnx.load(tmp_path / "ran.onnx").graph.node)
    assert "DequantizeLinear" in ran and " Gelu " in ran
    finding = next(check(network.topology, load_profile(device), "image"))
    assert finding.passed and "gelu (1) in float" in finding.summary


def float_kernels(path, feed):
    """The operators to which onnxruntime gives a float tensor, when it runs the file."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path)
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, feed)
    with open(session.end_profiling()) as file:
        kernels = [event["args"] for event in json.load(file) if event["cat"] == "Node"]
    return {k["op_name"] for k in kernels if "float" in k.get("input_type_shape", [{}])[0]}


@pytest.mark.parametrize("op", operators_in("int16"))
def test_a_cpu_profile_says_which_16_bit_operators_run_in_float(op, sample_photos, tmp_path):
    network, batch, feeds, _ = lowered(EXAMPLES[op], small_pixels(sample_photos), integer=True)
    wide = [group for group in set(network.groups.values()) if network.may_widen(group, None)]
    apply(network, observe(network, [batch]), "minmax", wide)
    graph = network.to_graph()
    assert {graph.topology.type_of(n, graph.wide) for n in graph.topology.nodes if n.op == op} == {
        "int16"
    }
    onnx_file.write(graph, tmp_path / "image.onnx")
    in_float = onnx_writer.OPERATORS[op].name in float_kernels(tmp_path / "image.onnx", feeds[0])
    for profile in map(load_profile, ("x86", "raspberry-pi")):
        finding = next(check(graph.topology, profile, "image", graph.wide))
        assert finding.passed and (f"{op} (" in finding.summary) == in_float
        assert op in profile.takes_16_bits


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("op", operators_in("int16"))
def test_16_bit_layers_among_8_bit_ones_are_one_hexagon_partition(
    op, turn, sample_photos, tmp_path
):
    network, batch, feeds, _ = lowered(EXAMPLES[op], small_pixels(sample_photos), integer=True)
    groups = [g for g in dict.fromkeys(network.groups.values()) if network.may_widen(g, None)]
    apply(network, observe(network, [batch]), "minmax", groups[turn::2])
    graph = network.to_graph()
    onnx_file.write(graph, tmp_path / "image.onnx")
    towers, given = {"image": graph}, {"image": feeds[:2]}
    findings = list(examine(tmp_path, towers, given, load_profile("hexagon"), tmp_path / "out"))
    assert [f.summary for f in findings if not f.passed] == []
    assert {"placement", "output"} <= {f.subject for f in findings}


def test_an_unsupported_operator_fails_on_hexagon(tmp_path):
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 4]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Hardmax", ["x"], ["y"])], "control", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "image.onnx")
    (tmp_path / "out").mkdir()
    (finding,) = qnn.compile_model(
        tmp_path / "image.onnx",
        load_profile("hexagon"),
        "image",
        tmp_path / "out",
        [],
        lambda runs: 1,
    )
    assert not finding.passed and "CPU" in finding.summary


@pytest.mark.parametrize(
    ("scale", "fault"),
    [(None, None), (1e-5, "the scale of conv0 is 1e-05"), (600, "conv0 reaches")],
)
def test_the_float16_audit(control, scale, fault):
    changed = {"conv0": Affine(scale, 128)} if scale else {}
    graph = replace(control, affines=control.affines | changed)
    finding = float16.audit(graph, [{"pixels": PIXELS[:1]}], "device", "image")
    assert finding.passed == (fault is None) and (fault or "of 65504") in finding.summary


def test_a_student_that_cannot_fit_is_refused_before_training(sample_photos, tmp_path):
    with pytest.raises(CheckFailed, match=r"ethos-u55.*MB, of 4.*explore"):
        build(sample_photos, tmp_path / "b", recipe=load_recipe(preset="small"), device="ethos-u55")
    assert os.listdir(tmp_path) == []


def test_a_profile_of_the_user_s_and_its_budget(tmp_path, monkeypatch):
    text = profile_files()["ethos-u55"].read_text().replace("milliseconds = 50", "milliseconds = 2")
    (tmp_path / "Board.toml").write_text(text)
    monkeypatch.setenv("CLIPDIET_DEVICES", str(tmp_path))
    with pytest.raises(CheckFailed, match=r"board \(image latency: .* ms, of 2 allowed"):
        export("starter", tmp_path / "b", device="board")
    assert os.listdir(tmp_path) == ["Board.toml"]
