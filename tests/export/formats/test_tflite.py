"""What a TFLite file declares of itself, which a board's runtime takes on trust."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

from clipdiet.calibration.ranges import calibrate
from clipdiet.export.formats import tflite_file
from clipdiet.export.formats.tflite_writer import BUILTINS
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.qat.network import pixel_input
from clipdiet.runtime.bundle import Bundle


def tensor(kind, rank=4, scale=0.5):
    made = schema.TensorT()
    made.type, made.shape = getattr(schema.TensorType, kind), [2] * rank
    made.quantization = schema.QuantizationParametersT()
    made.quantization.scale = [scale]
    return made


@pytest.mark.parametrize(
    ("builtin", "kind", "rank", "expected"),
    [
        *(("SLICE", "FLOAT32", 4, 1), ("SLICE", "INT8", 4, 2)),
        *(("SLICE", "INT16", 4, 4), ("SLICE", "INT8", 5, 5)),
        *(("TRANSPOSE", "INT8", 4, 2), ("TRANSPOSE", "FLOAT32", 5, 4)),
        *(("TRANSPOSE", "INT16", 5, 5), ("TRANSPOSE", "INT16", 6, 6)),
        *(("QUANTIZE", "INT8", 4, 1), ("QUANTIZE", "INT16", 4, 2)),
        *(("MUL", "INT8", 4, 2), ("MUL", "INT16", 4, 4), ("GELU", "FLOAT32", 4, 1)),
        *(("MEAN", "INT16", 4, 3), ("RESHAPE", "INT16", 6, 1)),
    ],
)
def test_versions_are_tensorflow_s(builtin, kind, rank, expected):
    x = tensor(kind, rank)
    assert BUILTINS[builtin].version([x, x], x) == expected


def test_a_product_that_is_not_scaled_down_needs_version_3():
    assert BUILTINS["MUL"].version([tensor("INT8"), tensor("INT8", scale=1)], tensor("INT8")) == 3


class Moves(nn.Conv2d):
    def forward(self, x):
        return super().forward(x)[:, :, 1:].transpose(2, 3).flatten(1)


def test_a_file_declares_no_more_than_it_needs():
    torch.manual_seed(0)
    network = lower(nn.Sequential(Moves(3, 4, 1), nn.Linear(224, 8)), (Input("pixels", (8, 8, 3)),))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    calibrate(network, [pixel_input(pixels)])
    model = schema.ModelT.InitFromPackedBuf(tflite_file.to_bytes(network.to_graph(), "image"))
    declared = {code.builtinCode: code.version for code in model.operatorCodes}
    assert declared[schema.BuiltinOperator.SLICE] == 2
    assert declared[schema.BuiltinOperator.TRANSPOSE] == 2


@pytest.mark.parametrize("name", ["image.tflite", "text.tflite"])
def test_buffers_start_at_multiples_of_16(exported, name):
    content = (exported / name).read_bytes()
    assert content == Bundle.open("starter").read(name)
    model, start = schema.Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
    buffers = [model.Buffers(i).DataAsNumpy() for i in range(1, model.BuffersLength())]
    assert {(buffer.ctypes.data - start) % 16 for buffer in buffers} == {0}
