"""Compile an ONNX file with rknn-toolkit2, and run it in the toolkit's simulator.

`rknn.py` runs this file with the Python of the toolkit's own environment, which lacks clipdiet.
Its arguments are the ONNX file, the platform, the file to write, and an `.npz` of inputs, each
[runs, ...], which it replaces with the outputs.
"""

import sys
from importlib import import_module

import numpy as np


def main(model: str, platform: str, compiled: str, arrays: str) -> None:
    toolkit = import_module("rknn.api").RKNN(verbose=True)
    # Level 3 rewrites quantized layers, and calibration would choose scales of its own.
    toolkit.config(target_platform=platform, optimization_level=2)
    failed = (
        toolkit.load_onnx(model)
        or toolkit.build(do_quantization=False)
        or toolkit.export_rknn(compiled)
        or toolkit.init_runtime()
    )
    if failed:
        sys.exit("a step of the toolkit failed")
    with np.load(arrays) as stored:
        inputs = list(stored.values())
    # "nchw" means as they are: the graph itself takes its pixels channels last.
    as_given = ["nchw"] * len(inputs)
    runs = [
        toolkit.inference(list(feed), data_format=as_given) for feed in zip(*inputs, strict=True)
    ]
    np.savez(arrays, *map(np.stack, zip(*runs, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
