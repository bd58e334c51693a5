import pytest
import torch
from torch import nn

from clipdiet.calibration.equalize import equalize
from clipdiet.calibration.gptq import round_weights
from clipdiet.calibration.ranges import calibrate
from clipdiet.calibration.rebalance import rebalance
from clipdiet.calibration.sensitivity import clipping, sensitivity
from clipdiet.distill.presets import PRESETS
from clipdiet.distill.student.architectures import image_network
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.qat.network import pixel_input
from clipdiet.runtime import load_pixels


@torch.no_grad()
def test_preparing_the_weights_changes_nothing_in_float_and_much_in_int8(sample_photos):
    torch.manual_seed(0)
    batches = [
        pixel_input(load_pixels(path, 128)[None]) for path in sorted(sample_photos.iterdir())
    ]
    network = image_network(PRESETS["tiny"].backbone, 128, 64)

    def run():
        return torch.cat([network(batch) for batch in batches])

    exact = run()
    calibrate(network, batches)
    plain = (run() - exact).norm()
    equalize(network, batches)
    rebalance(network, batches)
    with network.unrounded():
        torch.testing.assert_close(run(), exact, atol=1e-4, rtol=0)
    round_weights(network, batches)
    calibrate(network, batches)
    assert (run() - exact).norm() < plain / 2


def test_sensitivity_finds_the_layer_with_an_outlier_and_clipping_finds_a_shift():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)]
    with torch.no_grad():
        layers[1].weight[0] *= 300
        layers[2].weight[:, 0] /= 300
    network = lower(nn.Sequential(*layers), (Input("pixels", (8, 8, 3)),))
    usual, other = ([{"pixels": spread * torch.randn(50, 8, 8, 3)}] for spread in (1, 4))
    calibrate(network, usual, "minmax")
    worst, second, _ = sensitivity(network, usual)
    assert worst.name == "conv1" and worst.value > 100 * second.value
    assert clipping(network, usual)[0] < 1e-5 and clipping(network, other)[0] > 0.01


@pytest.mark.parametrize(
    ("method", "top"), [("minmax", 100), ("percentile", 1), ("mse", 20), ("entropy", 15)]
)
def test_one_outlier_among_millions(method, top):
    identity = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(identity.weight)
    network = lower(nn.Sequential(identity, nn.ReLU()), (Input("pixels", (2000, 1000, 3)),))
    x = torch.rand(1, 2000, 1000, 3)
    x[0, 0, 0, 0] = 100
    calibrate(network, [{"pixels": x}], method)
    affine = network.to_graph().affines["conv0"]
    assert affine.zero_point == 0 and 255 * affine.scale == pytest.approx(top, rel=0.5)
