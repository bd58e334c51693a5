"""Rockchip's compiler and simulator, from the environment of `make rknn`."""

import json

import pytest

from clipdiet.devices import rknn
from clipdiet.errors import CheckFailed, MissingExtra
from clipdiet.pipeline.devices import devices
from clipdiet.pipeline.kit import export_kit
from tests.c_library import lacking


@pytest.fixture
def toolkit():
    if not rknn.is_installed():
        lacking(rknn.PYTHON_VARIABLE)


def test_the_starter_keeps_its_scales_on_the_npu(toolkit, tmp_path):
    kit = export_kit("starter", tmp_path / "kit", "c", device="rk3588")
    found = {(x.tower, x.subject): x.value for x in kit.findings}
    assert found["image", "placement"] == 1 and found["text", "placement"] > 0.9
    assert min(found["image", "output"], found["text", "output"]) > 0.99
    files = json.loads((tmp_path / "kit/model/manifest.json").read_text())["files"]
    assert {"rk3588/image.rknn", "rk3588/text.rknn"} <= files.keys()


def test_a_layer_that_overflows_the_npu_s_registers_fails(toolkit, tmp_path, monkeypatch):
    monkeypatch.setattr(rknn, "_WIDEST_POOL", 99)
    with pytest.raises(CheckFailed, match="bit width"):
        export_kit("starter", tmp_path / "kit", "c", device="rk3588")


def test_without_the_toolkit_its_device_is_refused_by_name(monkeypatch):
    monkeypatch.delenv(rknn.PYTHON_VARIABLE, raising=False)
    with pytest.raises(MissingExtra, match=rknn.PYTHON_VARIABLE):
        devices("starter", ["rk3588"])
