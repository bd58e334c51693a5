"""From a torch module to integers, and from there into each format's real runtime."""

import numpy as np
import pytest
import timm
import torch

from clipdiet.calibration.equalize import equalize
from clipdiet.calibration.ranges import apply, calibrate, observe
from clipdiet.distill.presets import PRESETS
from clipdiet.distill.student.architectures import ImageTower, image_network
from clipdiet.distill.student.student import Student, head_of
from clipdiet.quant.graph import Graph
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.qat.network import Network, pixel_input
from clipdiet.quant.towers import Towers
from clipdiet.runtime import load_pixels
from clipdiet.runtime.bundle import STARTER
from clipdiet.runtime.encoder import unit
from clipdiet.runtime.model import text_feeds
from tests.operators import PORT, in_every_format, small_pixels

BACKBONE = PRESETS["tiny"].backbone
PLAIN_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"


@pytest.fixture(scope="module")
def pixels(sample_photos):
    return small_pixels(sample_photos)


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        ("mobilenetv2_050", {}),
        ("mobilenetv3_small_050", {}),
        ("mobilenetv4_conv_small_050", {}),
        ("tf_efficientnet_lite0", {}),
        ("mobilevit_xxs", {}),
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 3}),
        ("vit_small_patch14_dinov2", {"img_size": 64, "depth": 2, "init_values": 0.5}),
    ],
)
@torch.no_grad()
def test_a_backbone_lowers_and_every_format_computes_the_simulation(
    backbone, options, integer, pixels, tmp_path
):
    torch.manual_seed(0)
    module = ImageTower(timm.create_model(backbone, num_classes=0, **options), 32)
    batch = pixel_input(pixels)
    for layer in module.modules():
        layer.momentum = 1
    module(batch["pixels"].permute(0, 3, 1, 2))  # Batch norm takes its statistics.
    network, exact = (
        lower(module, PORT, integer=integer),
        module(batch["pixels"].permute(0, 3, 1, 2)),
    )
    torch.testing.assert_close(network(batch), exact, atol=5e-3, rtol=0)
    equalize(network, [batch])
    torch.testing.assert_close(network(batch), exact, atol=5e-3, rtol=0)
    calibrate(network, [batch])
    graph = network.to_graph()
    assert not (integer and graph.float_operators)
    assert all(
        graph.affines[n.name].scale * 255 <= 6
        for n in graph.topology.nodes
        if n.activation == "relu6"
    )
    assert (
        Network.from_graph(Graph.from_bytes(graph.to_bytes())).to_graph().affines == graph.affines
    )
    expected, found = in_every_format(graph, [{"pixels": p[None]} for p in pixels[:4]], tmp_path)
    # Runtimes break ties differently, and random weights magnify that as they do all rounding.
    by_rounding = 1 - (expected * unit(exact[:4].numpy())).sum(1).min()
    for kind in ("onnx", "tflite"):  # Random weights blow up float16's other roundings.
        if graph.exact:
            np.testing.assert_allclose(found[kind], expected, atol=1e-6)
        assert 1 - (found[kind] * expected).sum(1).min() < max(0.02, by_rounding)


@pytest.mark.parametrize("name", ["image", "text"])
@torch.no_grad()
def test_layers_of_16_bits_in_every_format(name, pixels, starter, tmp_path):
    torch.manual_seed(0)
    if name == "text":
        towers, texts = Towers.load(STARTER), ["a cat", "two people on a long red boat"]
        tower = Student.from_towers(towers).text
        network, batches = tower.network, tower.batches(*starter.tokenizer(texts))
        feeds = list(text_feeds(texts, starter.tokenizer, towers.embeddings))
    else:
        network, batches = image_network(PLAIN_BACKBONE, 64, 32), [pixel_input(pixels)]
        feeds = [{"pixels": photo[None]} for photo in pixels[:3]]
    observed, errors = observe(network, batches), []
    allowed = [
        group for group in dict.fromkeys(network.groups.values()) if network.may_widen(group, None)
    ]
    with network.unrounded():
        exact = network(batches[0])
    for wide in ((), allowed, allowed[::2]):
        apply(network, observed, "minmax", wide)
        errors.append((network(batches[0]) - exact).norm())
    assert errors[1] < errors[2] < errors[0]
    graph = Graph.from_bytes(network.to_graph().to_bytes())
    assert graph.wide >= set(wide) and Network.from_graph(graph).affines() == graph.affines
    expected, found = in_every_format(graph, feeds, tmp_path)
    assert min((vectors * expected).sum(1).min() for vectors in found.values()) > 0.98


def test_drop_path_drops_whole_branches_and_only_in_training(pixels):
    network, batch = image_network("mobilenetv2_050", 64, 8, pretrained=False), pixel_input(pixels)
    last = [node for node in network.topology.nodes if node.op == "add"][-2]
    network.drop_path = 0.5
    torch.manual_seed(0)
    for training in (False, True):
        values = network.train(training).compute(batch, [last.name, *last.inputs])
        total, trunk, branch = (x.flatten(1) for x in values.values())
        factors = ((total - trunk).norm(dim=1) / branch.norm(dim=1)).round(decimals=2)
        assert (factors.min(), len(factors.unique())) == ((0, 2) if training else (1, 1))


def test_the_pretrained_backbone_sees_what_timm_would_show_it(sample_photos):
    photo, model = (
        load_pixels(sample_photos / "chelsea.png", 224),
        timm.create_model(BACKBONE, pretrained=True).eval(),
    )
    network = image_network(BACKBONE, 224, 8)
    (pooled,), config = head_of(network.topology).inputs, model.pretrained_cfg
    normalised = (torch.tensor(photo) / 255 - torch.tensor(config["mean"])) / torch.tensor(
        config["std"]
    )
    with torch.no_grad():
        ours = network.compute(pixel_input(photo[None]), [pooled])[pooled].flatten(1)
        theirs = model.forward_features(normalised.permute(2, 0, 1)[None]).mean((2, 3))
    assert torch.cosine_similarity(ours, theirs) > 0.995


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
        images = student.image(pixel_input(photos))
    sentences = student.encode_tokens(*starter.tokenizer(texts))
    assert (unit(images.numpy()) * starter.encode_pixels(photos)).sum(1).min() > 0.99
    assert (sentences * starter.encode_texts(texts)).sum(1).min() > 0.999
