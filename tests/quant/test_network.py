"""From a torch module to integers, and from there into each format's real runtime."""

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from clipdiet.calibration.ranges import calibrate
from clipdiet.distill.architectures import BACKBONE, ImageTower, image_network
from clipdiet.distill.student import Student, pixel_input
from clipdiet.errors import InputError
from clipdiet.export.formats import ALL_FORMATS, embedder, file_format
from clipdiet.export.readback import differences
from clipdiet.quant.fake import fake_quantize, tie_free
from clipdiet.quant.graph import Input
from clipdiet.quant.lower import Unsupported, lower
from clipdiet.quant.simulate import simulate
from clipdiet.quant.towers import Towers
from clipdiet.runtime import load_pixels
from clipdiet.runtime.encoder import unit
from clipdiet.runtime.manifest import STARTER, SUFFIXES

PORT = (Input("pixels", (64, 64, 3)),)


@pytest.fixture(scope="module")
def pixels(sample_photos):
    return np.stack([load_pixels(path, 64) for path in sorted(sample_photos.iterdir())])


@pytest.mark.parametrize("backbone", ["mobilenetv2_050", "tf_efficientnet_lite0"])
def test_a_backbone_lowers_and_every_format_computes_the_simulation(backbone, pixels, tmp_path):
    torch.manual_seed(0)
    module, batch = ImageTower(timm.create_model(backbone, num_classes=0), 32), pixel_input(pixels)
    for layer in module.modules():
        layer.momentum = 1
    with torch.no_grad():
        module(batch["pixels"])  # Batch norm takes its statistics.
        network = lower(module, PORT)
        torch.testing.assert_close(
            network(batch), module(batch["pixels"]).flatten(1), atol=5e-3, rtol=0
        )
    calibrate(network, [batch])
    graph, feeds = network.to_graph(), [{"pixels": photo[None]} for photo in pixels[:4]]
    steps = np.concatenate([simulate(graph, feed) for feed in feeds]).astype(np.float32)
    expected = unit(steps - graph.affines[graph.topology.output.name].zero_point)
    assert all(
        graph.affines[n.name].scale * 255 <= 6
        for n in graph.topology.nodes
        if n.activation == "relu6"
    )
    for kind in ALL_FORMATS:
        path = tmp_path / f"image{SUFFIXES[kind]}"
        file_format(kind).write(graph, path)
        assert list(differences(file_format(kind).read(path), graph)) == []
        if kind != "coreml":  # Random weights blow float16's few other roundings up without limit.
            np.testing.assert_allclose(embedder(kind, path, graph)(feeds), expected, atol=1e-6)


def test_the_pretrained_backbone_sees_what_timm_would_show_it(sample_photos):
    photo, model = (
        load_pixels(sample_photos / "chelsea.png", 224),
        timm.create_model(BACKBONE, pretrained=True).eval(),
    )
    network = image_network(BACKBONE, 224, 8)
    (pooled,), config = network.topology.output.inputs, model.pretrained_cfg
    normalised = (torch.tensor(photo) / 255 - torch.tensor(config["mean"])) / torch.tensor(
        config["std"]
    )
    with torch.no_grad():
        ours = network.compute(pixel_input(photo[None]), [pooled])[pooled].flatten(1)
        theirs = model.forward_features(normalised.permute(2, 0, 1)[None]).mean((2, 3))
    assert torch.cosine_similarity(ours, theirs) > 0.995


@pytest.mark.parametrize(
    ("backbone", "cause"),
    [
        ("mobilenetv3_small_050", "hardswish"),
        ("test_vit", "not a CNN"),
        ("no_such_net", "timm cannot"),
    ],
)
def test_an_unsupported_backbone_is_refused_by_name(backbone, cause):
    with pytest.raises(InputError, match=f"{backbone}.*{cause}"):
        image_network(backbone, 64, 8, pretrained=False)


class ReadsBeforeTheReLU(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return y.relu() + y


@pytest.mark.parametrize(
    "module",
    [
        nn.Conv2d(3, 3, 3, dilation=2),
        nn.Conv2d(3, 6, 3, groups=3),
        nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
        nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.BatchNorm2d(3)),
        nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(2)),
        nn.Linear(64, 8),
        ReadsBeforeTheReLU(3, 3, 1),
    ],
)
def test_what_would_be_lowered_wrongly_is_refused(module):
    with pytest.raises(Unsupported):
        lower(module, PORT)


def test_a_warm_start_is_exactly_its_bundle():
    towers = Towers.load(STARTER)
    again = Student.from_towers(towers).to_towers()
    assert [again.fingerprint(t) for t in towers.graphs] == [
        towers.fingerprint(t) for t in towers.graphs
    ]


def test_training_sees_what_ships(starter, sample_photos):
    student, texts = (
        Student.from_towers(Towers.load(STARTER)),
        ["a cat", "two people on a long red boat"],
    )
    photos = np.stack([load_pixels(path, 224) for path in sorted(sample_photos.iterdir())[:6]])
    with torch.no_grad():
        images, sentences = (
            student.image(pixel_input(photos)),
            student.text(*starter.tokenizer(texts)),
        )
    assert (unit(images.numpy()) * starter.encode_pixels(photos)).sum(1).min() > 0.99
    assert (unit(sentences.numpy()) * starter.encode_texts(texts)).sum(1).min() > 0.999


def test_fake_quantization_equals_torch_s_learnable_one():
    torch.manual_seed(0)
    x, scale = (3 * torch.randn(500)).requires_grad_(), torch.tensor([0.05], requires_grad=True)
    ours = fake_quantize(x, scale, -100, 155)
    theirs = torch._fake_quantize_learnable_per_tensor_affine(
        x, scale, torch.tensor([100.0]), 0, 255
    )
    upstream = torch.randn(500)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(y, (x, scale), upstream) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-4)


@given(st.lists(st.floats(1e-3, 10), min_size=3, max_size=3))
def test_no_sum_of_two_activations_is_near_a_tie(wanted):
    scales = tie_free(torch.tensor(wanted), torch.full((3,), 128.0))
    assert (scales.half().float() == scales).all()
    a, b, out = scales.double().numpy()
    steps = np.arange(-255, 256)
    assert np.abs((steps[:, None] * a + steps * b) / out % 1 - 0.5).min() > 1 / 1024


def test_stored_scales_stay_as_they_are_when_read_back():
    highest = torch.full((2,), 128.0)
    for largest in torch.linspace(0.5, 1, 2000):
        stored = tie_free(torch.stack([largest, largest / 3]), highest)
        assert torch.equal(tie_free(stored.log().exp(), highest), stored)
