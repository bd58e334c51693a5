"""A small torch module for each operator of the integer graph, and a way to run its files."""

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn
from torch.nn import functional as F

from clipdiet.export.formats import ALL_FORMATS, embedder, file_format
from clipdiet.export.formats.readback import differences
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.ops import OPS
from clipdiet.quant.qat.network import pixel_input
from clipdiet.quant.simulate import simulate
from clipdiet.runtime import load_pixels
from clipdiet.runtime.bundle import SUFFIXES
from clipdiet.runtime.encoder import unit

PORT = (Input("pixels", (64, 64, 3)),)
MASK = (np.arange(16) < 11).astype(np.uint8)[None]


def _activation_function(op):
    return lambda x, gain: getattr(torch.ops.aten, op.aten)(x, **op.aten_options)


# From tokens [batch, 16, 12] and a learned gain [12] (for "mask", the mask) to as many numbers.
EXAMPLES = {
    "conv": lambda x, gain: x,
    "add": lambda x, gain: x + x.sigmoid(),
    "mul": lambda x, gain: x * x.sigmoid(),
    "mask": lambda x, mask: x * mask,
    "mean": lambda x, gain: x * F.hardsigmoid(x.mean(1, keepdim=True)),
    "max": lambda x, gain: x + x.amax(1, keepdim=True),
    "layer_norm": lambda x, gain: F.layer_norm(x * gain, (12,), gain, gain - 1),
    "softmax": lambda x, gain: ((x * 0.3) @ x.mT).softmax(-1) @ x,
    "matmul": lambda x, gain: x @ x[:, :12].sigmoid(),
    "move": lambda x, gain: x.mT,
    "concat": lambda x, gain: torch.cat([x[:, 5:], x[:, :5]], 1),
    "constant": lambda x, gain: x * gain + gain,
} | {name: _activation_function(op) for name, op in OPS.items() if op.activation_function}


class Around(nn.Module):
    """One operator between two layers, so that no error has room to grow."""

    def __init__(self, operator):
        super().__init__()
        self.before = nn.Conv2d(3, 12, 16, stride=16)
        self.operator = operator
        self.gain = nn.Parameter(torch.rand(12) + 0.5)
        self.after = nn.Linear(16 * 12, 64)

    def forward(self, x, mask=None):
        tokens = self.before(x).flatten(2).mT
        second = self.gain if mask is None else mask.flatten(2).mT
        return self.after(self.operator(tokens, second).flatten(1))


def small_pixels(folder):
    return np.stack([load_pixels(path, 64) for path in sorted(folder.iterdir())])


@torch.no_grad()
def lowered(operator, pixels, integer=False):
    """`Around(operator)` as a network, a batch, four feeds, and torch's result on the batch."""
    torch.manual_seed(0)
    module, ports, batch = Around(operator), PORT, pixel_input(pixels)
    feeds = [{"pixels": photo[None]} for photo in pixels[:4]]
    if operator is EXAMPLES["mask"]:
        ports += (Input("mask", (1, 16, 1)),)
        batch["mask"] = torch.tensor(MASK).float().view(1, 1, 16, 1).expand(len(pixels), -1, -1, -1)
        feeds = [feed | {"mask": MASK} for feed in feeds]
    network = lower(module, ports, integer=integer)
    return network, batch, feeds, module(*(x.permute(0, 3, 1, 2) for x in batch.values()))


def in_every_format(graph, feeds, folder):
    """The simulation's unit vectors, and each format's. Every file has to read back as `graph`."""
    steps = np.concatenate([simulate(graph, feed) for feed in feeds]).astype(np.float32)
    found = {}
    for kind in ALL_FORMATS:
        path = folder / f"image{SUFFIXES[kind]}"
        file_format(kind).write(graph, path)
        assert list(differences(file_format(kind).read(path), graph)) == []
        found[kind] = embedder(kind, path, graph)(feeds)
    declared = schema.ModelT.InitFromPackedBuf((folder / "image.tflite").read_bytes())
    assert all(tensor.shape.all() for tensor in declared.subgraphs[0].tensors)
    return unit(steps - graph.affines[graph.topology.output.name].zero_point), found
