"""The Core ML file stays within float16."""

import numpy as np
import pytest
import torch
from torch import nn

from clipdiet.calibration.ranges import calibrate
from clipdiet.devices import float16
from clipdiet.export.formats import coreml_file, coreml_replay, coreml_writer, embedder
from clipdiet.export.formats.readback import differences
from clipdiet.export.verify import simulated
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.qat.network import pixel_input

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 16, 3), np.uint8)
FEEDS = [{"pixels": photo[None]} for photo in PIXELS]


class Uneven(nn.Module):
    """A LayerNorm over one token that reaches about a thousand, and one of about a hundredth."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 256, 8, stride=8)
        self.sizes = nn.Parameter(torch.tensor([[500], [0.01]]))
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        return self.norm(self.patches(x).flatten(2).mT * self.sizes).flatten(1)


@pytest.fixture(scope="module")
def graph():
    torch.manual_seed(0)
    network = lower(Uneven(), (Input("pixels", (8, 16, 3)),))
    calibrate(network, [pixel_input(PIXELS)], "minmax")
    return network.to_graph()


def written(graph, folder, monkeypatch):
    """The file's lowest cosine with the simulation in the replay, and its audit."""
    monkeypatch.setattr(coreml_replay, "NATIVE", False)
    path = folder / "image.mlpackage"
    coreml_file.write(graph, path)
    assert list(differences(coreml_file.read(path), graph)) == []
    cosine = (embedder("coreml", path, graph)(FEEDS) * simulated(graph, FEEDS)).sum(1).min()
    return cosine, float16.audit(graph, FEEDS, "device", "image", coreml_replay.peaks(path, FEEDS))


def test_layer_norm_takes_large_and_small_tokens(graph, tmp_path, monkeypatch):
    cosine, finding = written(graph, tmp_path, monkeypatch)
    assert cosine > 0.9999 and finding.passed


def test_the_replay_and_the_audit_see_a_sum_of_squares_overflow(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(coreml_writer, "_shrunk", lambda x, channels: x)
    cosine, finding = written(graph, tmp_path, monkeypatch)
    assert cosine < 0.9
    assert not finding.passed and "the sum of squares in layer_norm" in finding.summary
