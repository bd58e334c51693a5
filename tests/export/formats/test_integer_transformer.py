"""A transformer without floating point: its LayerNorm in 16 bits, and the NPUs' compilers."""

import numpy as np
import pytest
import torch
from torch import nn

from clipdiet.calibration.quantize import quantize
from clipdiet.calibration.ranges import calibrate
from clipdiet.devices.profile import load_profile
from clipdiet.distill.student.architectures import image_network
from clipdiet.export.device_fit import examine
from clipdiet.export.formats import file_format, runner
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.qat.network import pixel_input
from clipdiet.quant.simulate import simulate
from clipdiet.runtime.bundle import SUFFIXES
from tests.operators import small_pixels


class UnevenTokens(nn.Module):
    """Eight tokens, of which one is `ratio` times the size of the rest, in a single channel."""

    def __init__(self, width, ratio):
        super().__init__()
        self.embed = nn.Conv2d(3, width, (1, 4), (1, 4))
        self.norm = nn.LayerNorm(width)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        nn.init.normal_(self.norm.bias)
        self.outlier = nn.Parameter(torch.zeros(1, 8, width))
        self.outlier.data[0, 3, 5] = ratio

    def forward(self, x):
        return self.norm(self.embed(x).flatten(2).mT + self.outlier).flatten(1)


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
@pytest.mark.parametrize(("width", "ratio"), [(16, 0), (384, 0), (384, 30), (384, 500), (768, 100)])
@torch.no_grad()
def test_layer_norm_is_within_a_step_however_uneven_the_tokens(kind, width, ratio, tmp_path):
    torch.manual_seed(0)
    network = lower(UnevenTokens(width, ratio), (Input("pixels", (1, 32, 3)),), integer=True)
    pixels = np.random.default_rng(0).integers(0, 256, (4, 1, 32, 3), np.uint8)
    calibrate(network, [pixel_input(pixels)], "minmax")
    graph, path = network.to_graph(), tmp_path / f"image{SUFFIXES[kind]}"
    assert not graph.float_operators
    file_format(kind).write(graph, path)
    feeds = [{"pixels": photo[None]} for photo in pixels]
    zero_point = graph.affines[graph.topology.output.name].zero_point
    expected = np.concatenate([simulate(graph, feed) for feed in feeds]).astype(int) - zero_point
    errors = np.abs(runner(kind, path, graph)(feeds) - expected)
    assert np.quantile(errors, 0.999) <= 1 and errors.max() <= 3 and errors.mean() < 0.2


@pytest.mark.parametrize("device", ["ethos-u85", "hexagon"])
def test_a_vit_is_wholly_on_the_npu(device, sample_photos, tmp_path):
    torch.manual_seed(0)
    network = image_network("vit_tiny_patch16_224", 64, 32, pretrained=False, depth=0.17)
    pixels, profile = small_pixels(sample_photos), load_profile(device)
    quantize(network, [pixel_input(pixels)])
    graph = network.to_graph()
    file_format(profile.format).write(graph, tmp_path / f"image{SUFFIXES[profile.format]}")
    feeds = {"image": [{"pixels": pixels[:1]}]}
    findings = list(examine(tmp_path, {"image": graph}, feeds, profile, tmp_path / "out"))
    assert [f.summary for f in findings if not f.passed] == []
    assert "placement" in {f.subject for f in findings}
