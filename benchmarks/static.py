"""Our INT8 `tiny` beside onnxruntime's quantize_static of the same float student's image tower."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from embeddings import WORK, arguments, embeddings, machine, print_table
from onnxruntime import quantization as peer
from speed import time_calls
from student import pixels_of, training_photos

from clipdiet.calibration.samples import CALIBRATION_PHOTOS
from clipdiet.data.folders import read_folders
from clipdiet.data.metrics import recall_both_ways
from clipdiet.distill.student.student import Student
from clipdiet.quant.graph import CEILINGS
from clipdiet.quant.qat.network import pixel_input
from clipdiet.quant.towers import Towers
from clipdiet.runs.folder import Run
from clipdiet.runtime.backends import open_onnx
from clipdiet.runtime.encoder import unit

# 7-bit weights, as onnxruntime advises without VNNI, and its quickest types.
PEER = {"per_channel": True, "reduce_range": True, "activation_type": peer.QuantType.QUInt8}
METHODS = ("MinMax", "Percentile")


class Tower(torch.nn.Module):
    """As plain convolutions with channels first, which is what a converter is usually given."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.topology, self.convs = student.image.topology, torch.nn.ModuleDict()
        for name, conv in student.image.convs.items():
            node, (outputs, inputs) = conv.node, conv.weight.shape[:2]
            groups = outputs if node.depthwise else 1
            shape = inputs * groups, outputs, node.kernel, node.stride, node.padding[:2]
            self.convs[name] = torch.nn.Conv2d(*shape, groups=groups)
            self.convs[name].load_state_dict({"weight": conv.weight, "bias": conv.bias})

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        values = {"pixels": pixels.permute(0, 3, 1, 2)}
        for node in self.topology.nodes:
            x, *rest = (values[name] for name in node.inputs)
            if node.op == "mean":
                x = torch.nn.functional.adaptive_avg_pool2d(x, 1)
            elif node.op == "conv":
                x = self.convs[node.name](x)
            else:
                x = x * rest[0] if node.op == "mul" else x + rest[0]
            if node.activation != "none":
                x = x.relu() if node.activation == "relu" else x.clamp(0, CEILINGS[node.activation])
            values[node.name] = x
        return x.flatten(1)


class Reader(peer.CalibrationDataReader):
    def __init__(self, feeds: list[dict]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def real(photo: np.ndarray) -> dict:
    return {"pixels": pixel_input(photo[None])["pixels"].numpy()}


def main() -> None:
    data = arguments(__doc__).parse_args().data
    run = Run.open(WORK / "tiny.run")
    bundle = run.student()
    teacher = embeddings(data)
    float_student = Student.from_towers(Towers.load(bundle.folder)).float_student(run.float_weights)
    size, offset = bundle.manifest.image_size, bundle.manifest.image.output.zero_point
    sample = [*map(real, pixels_of(training_photos(data, CALIBRATION_PHOTOS), size))]
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        example = (torch.tensor(sample[0]["pixels"]),)
        torch.onnx.export(
            Tower(float_student), example, source, input_names=["pixels"], dynamo=False
        )
        towers = {"float": (open_onnx(source.read_bytes(), 1), real, 0)}
        for name in METHODS:
            method = peer.CalibrationMethod[name]
            peer.quantize_static(source, output, Reader(sample), calibrate_method=method, **PEER)
            towers[f"`quantize_static`, {name}"] = open_onnx(output.read_bytes(), 1), real, 0
    ours = open_onnx(bundle.read("image.onnx"), 1)
    towers["clipdiet"] = ours, lambda photo: {"pixels": photo[None]}, offset

    paths = [sample.path for sample in read_folders([data / "flickr8k/test"])[0]]
    photos, rows, wanted = pixels_of(paths, size), [], None
    calls = [partial(run, feed(photos[0])) for run, feed, _ in towers.values()]
    for (name, (run, feed, zero)), time in zip(towers.items(), time_calls(calls), strict=True):
        found = unit(np.concatenate([run(feed(x)) for x in photos], dtype="f") - zero)
        wanted = found if wanted is None else wanted
        recall = recall_both_ways(found, teacher.test_captions, teacher.owners)[0].r5
        rows.append([name, f"{(found * wanted).sum(1).mean():.4f}", recall, f"{time / 1e3:.2f}"])
    print(machine(), "\n")
    print_table(["Image tower", "Cosine with float", "R@5 with the teacher's text", "ms"], rows)


if __name__ == "__main__":
    main()
