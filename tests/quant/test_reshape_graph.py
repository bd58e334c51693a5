import numpy as np
import timm
import torch

from clipdiet.export.golden import picture
from clipdiet.quant.graph import Graph
from clipdiet.quant.reshape_graph import is_resizable, pruned, resized
from clipdiet.quant.simulate import step_size, trace
from clipdiet.runtime.bundle import Bundle
from clipdiet.runtime.pixels import load_pixels


def last_map(graph, name, size):
    cut = resized(pruned(graph, [name]), size)
    assert cut.topology.output.name == name
    values = trace(cut, {"pixels": load_pixels(picture(), size)})
    assert all(values[node.name].shape == node.shape for node in cut.topology.nodes)
    return values[name] * step_size(cut, name)


def test_a_resized_vit_is_timms_at_that_size():
    """Training leaves the first blocks of `small` as they were."""
    bundle = Bundle.open("small")
    graph = Graph.from_bytes(bundle.read("image.graph"))
    assert is_resizable(graph.topology)
    third_block = [node.name for node in graph.topology.nodes if node.op == "layer_norm"][4]
    ours = last_map(graph, third_block, 168)[0]

    model = timm.create_model(bundle.manifest.origin.backbone, pretrained=True, img_size=168)
    seen = []
    model.blocks[2].norm1.register_forward_hook(lambda *call: seen.append(call[2][0].numpy()))
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.no_grad():
        x = (torch.tensor(load_pixels(picture(), 168)) / 255 - mean) / deviation
        model.eval()(x.permute(2, 0, 1)[None])
    # Calibration has given each channel a gain.
    matches = [np.corrcoef(a, b)[0, 1] for a, b in zip(ours.T, seen[0].T, strict=True)]
    assert ours.shape == (145, 384) and np.median(matches) > 0.95


def test_a_resized_cnn_has_a_larger_map(starter):
    graph = Graph.from_bytes(starter.bundle.read("image.graph"))
    name = next(node.name for node in graph.topology.nodes if node.shape[0] == 14)
    assert is_resizable(graph.topology) and last_map(graph, name, 288).shape[:2] == (18, 18)
