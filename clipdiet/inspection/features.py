"""The image tower as a feature extractor: pictures in, the uint8 features that a head reads out."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipdiet.errors import InputError, MissingExtra
from clipdiet.export.formats.ports import output_port
from clipdiet.inspection.head import FEATURES, Features
from clipdiet.inspection.tower import ImageTower, with_features, with_patches
from clipdiet.quant.graph import Graph, Input
from clipdiet.runtime.backends import Backend, Feed, Outputs, Runner, open_onnx, open_tflite
from clipdiet.runtime.pixels import Pixels, load_pixels

# The teacher gives float unit vectors, which are rounded to uint8 with these.
_TEACHER_STEPS, _TEACHER_ZERO_POINT = 160, 128

Patches = NDArray[np.uint8]
"""[pictures, patches, channels]"""


@dataclass(frozen=True, eq=False)
class Extracted:
    """The features of some pictures, and their patches, of which a sorter has none."""

    features: Features
    patches: Patches


class FeatureExtractor:
    """Runs an image tower as far as what a classifier's head reads.

    That is the embedding, or pooled inner layers too, or those and a map of patches.
    """

    def __init__(
        self,
        tower: ImageTower,
        reads: Literal["embedding", "layers", "patches"],
        backend: Backend | None,
    ) -> None:
        self.tower = tower
        self._backend = backend
        self._has_patches = reads == "patches"
        self.graph: Graph | None = None
        """The tower's integer graph. None for the teacher, whose embedding is its one patch."""
        source = tower.source
        if isinstance(source, Graph):
            if self._has_patches:
                graph, widths = with_patches(source)
            else:
                graph, widths = with_features(source, inner_layers=reads == "layers")
            patches = graph.outputs.get("patches", graph.topology.output.name)
            shape, affine = graph.topology.shapes[patches], graph.affines[patches]
            self.graph, self.zero_point = graph, output_port(source).zero_point
            self.run = self.runner(graph).run
        else:
            widths, shape, affine = [source.dim], (1, 1, source.dim), FEATURES
            self.zero_point, self.run = _TEACHER_ZERO_POINT, self._run_teacher
        self.widths = widths
        """The channels of each part of the features."""
        self.patch_input, self.patch_affine = Input("patches", shape), affine

    def extract(self, pictures: Iterable[Pixels]) -> Extracted:
        """Run the tower on pictures, each uint8 [1, size, size, 3]."""
        found = [self.run({"pixels": pixels}) for pixels in pictures]
        features = np.concatenate([outputs["features"] for outputs in found])
        if not self._has_patches:
            return Extracted(features, np.empty((len(found), 0, 0), np.uint8))
        patches = np.concatenate([outputs["patches"] for outputs in found])
        return Extracted(features, patches.reshape(len(found), -1, patches.shape[-1]))

    def _run_teacher(self, feed: Feed) -> Outputs:
        assert not isinstance(self.tower.source, Graph)
        vectors = self.tower.source.encode_pixels(feed["pixels"].astype(np.uint8))
        steps = np.clip(np.rint(_TEACHER_STEPS * vectors) + self.zero_point, 0, 255)
        return dict.fromkeys(("features", "patches"), steps.astype(np.uint8))

    @cached_property
    def blanks(self) -> Features:
        """The features of `blank_pictures`, which every classifier must reject."""
        pictures = blank_pictures(self.tower.size)
        # Patches show most blanks by themselves.
        return self.extract(pictures[:: 5 if self._has_patches else 1]).features

    def runner(self, graph: Graph) -> Runner:
        """Open `graph` in the back end that the features come from."""
        if self._backend in (None, "onnx"):
            # Imported late, since running an exported classifier needs no protobuf.
            from clipdiet.export.formats import onnx_file

            return open_onnx(onnx_file.to_bytes(graph, "classifier"))
        if self._backend != "tflite":
            raise InputError("a classifier is learnt on onnx or tflite. --export it for Core ML.")
        try:
            from clipdiet.export.formats import tflite_file
        except ModuleNotFoundError as error:
            raise MissingExtra('this needs the tflite extra: pip install ".[tflite]"') from error
        return open_tflite(tflite_file.to_bytes(graph, "classifier"))


def blank_pictures(size: int) -> list[Pixels]:
    """Flat greys and noise, as a camera gives with its lens capped or its lamp off.

    Each is uint8 [1, size, size, 3].
    """
    rng = np.random.default_rng(0)
    arrays = [np.full((size, size), grey) for grey in range(0, 256, 17)]
    # The noise of a small frame is enlarged with it, and then looks more like a texture.
    for side in (size, 3 * size // 4, size // 2, size // 3):
        for grey in (40, 128, 215):
            arrays += [rng.normal(grey, noise, (side, side)) for noise in (2, 5, 12, 30)]
        arrays.append(rng.uniform(0, 256, (side, side)))
        arrays.append(rng.uniform(0, 256, (side, side, 3)))
    pictures = (Image.fromarray(np.clip(array, 0, 255).astype(np.uint8)) for array in arrays)
    return [load_pixels(picture, size)[None] for picture in pictures]
