import pytest
import torch
from torch import nn

from clipdiet.calibration import ranges
from clipdiet.calibration.quantize import quantize_to_floor
from clipdiet.calibration.search import Aim, search
from clipdiet.calibration.weighted_ranges import weighted_ranges
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower


class Spiky(nn.Module):
    """A layer is a thousand times larger at one place, which no gain on a channel can even."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, pixels):
        tokens = pixels.flatten(2).mT
        spike = torch.ones(16, 1).index_fill(0, torch.tensor([0]), 1000)
        hidden = self.second(self.first(tokens) * spike)
        return self.head(hidden[:, 5])


def searched(aim):
    network = lower(Spiky(), (Input("features", (4, 4, 16)),))
    batches = [{"features": torch.randn(16, 4, 4, 16)} for _ in range(4)]
    fresh = {"features": torch.randn(64, 4, 4, 16)}
    with torch.no_grad():
        wanted = network(fresh)
        choice = search(network, batches, aim, "")
        return choice, float(torch.cosine_similarity(network(fresh), wanted).mean())


def test_sixteen_bits_are_taken_only_as_far_as_the_floor_needs_them():
    choice, cosine = searched(Aim(0.99, None))
    assert cosine > 0.99 and choice.wide
    assert choice.error == pytest.approx(1 - cosine, abs=0.005)
    assert searched(Aim(-1, None))[0].wide == ()


def test_a_student_below_the_floor_is_searched_too_and_keeps_its_bits_in_a_checkpoint():
    network, resumed = (lower(Spiky(), (Input("features", (4, 4, 16)),)) for _ in range(2))
    batches = [{"features": torch.randn(16, 4, 4, 16)} for _ in range(4)]
    with torch.no_grad():
        wanted = network(batches[0])
        quantize_to_floor(network, batches, Aim(0.99, None), "image")
        assert torch.cosine_similarity(network(batches[0]), wanted).mean() > 0.99
    resumed.load_state_dict(network.state_dict())
    assert network.wide and resumed.affines() == network.affines()


def test_a_device_without_sixteen_bits_gets_none():
    choice, cosine = searched(Aim(0.99, ()))
    assert choice.wide == () and cosine < 0.99


class Picky(nn.Module):
    """The large values of `kept` decide the embedding, and nothing reads those of `ignored`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.kept, self.ignored, self.head = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, pixels):
        tokens = pixels.flatten(2).mT
        return self.head(self.kept(tokens)[:, 0] + self.ignored(tokens)[:, 5])


def test_a_range_keeps_the_large_values_that_matter_and_clips_the_others():
    network = lower(Picky(), (Input("features", (4, 4, 16)),))
    features = torch.randn(64, 4, 4, 16)
    features[:, 0, 0] *= 20
    batches = [{"features": features}]
    extremes = ranges.extremes(network, batches)
    found = weighted_ranges(network, batches, extremes, lambda steps: None)
    kept, ignored = (found[n].limits[1] / extremes[n][1] for n in list(network.convs)[:2])
    assert kept > 0.75 and ignored < 0.3
