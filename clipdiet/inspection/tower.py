"""The image tower of a classifier: which of its layers a head reads, and at what picture size."""

from dataclasses import dataclass, replace

import numpy as np

from clipdiet.errors import InputError
from clipdiet.inspection.head import FEATURES, HeadBuilder, round_to_float16
from clipdiet.quant.graph import Affine, Graph, Node, Topology
from clipdiet.quant.reshape_graph import is_resizable, patch_layer, pruned, resized
from clipdiet.runtime.bundle import Bundle, Ingredient
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import Filter

LARGEST_SIZE = 640

# Not a round number, so that no mean falls half way between two steps.
_FINER_MEAN = 2.83
# Later layers know more of what a thing is, and less of how its surface looks.
_VIT_DEPTH, _CNN_STRIDE = 0.75, 16
# A camera's pictures hold less detail than they have pixels.
_DETAIL = 0.6
# Beyond this a ViT's 8-bit attention weights round to nothing, and a CNN outgrows Ethos-U55.
_MOST_VIT_PATCHES, _LARGEST_CNN_SIZE = 16, 256


@dataclass(frozen=True)
class ImageTower:
    """An image tower, and what a classifier's card says of it."""

    source: Graph | Encoder
    """Its integer graph, or else the teacher, which runs in torch."""
    size: int
    image_filter: Filter
    fingerprint: str
    ingredients: tuple[Ingredient, ...] = ()

    @classmethod
    def of(cls, encoder: Encoder) -> "ImageTower":
        if isinstance(encoder, Model):
            return cls.of_bundle(encoder.bundle)
        return cls(encoder, encoder.image_size, encoder.image_filter, encoder.image_tower)

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> "ImageTower":
        manifest, graph = bundle.manifest, Graph.from_bytes(bundle.read("image.graph"))
        size, image_filter = manifest.image_size, manifest.image_filter
        return cls(
            graph, size, image_filter, manifest.image.fingerprint, manifest.origin.ingredients
        )

    @property
    def _size_step(self) -> int | None:
        """The multiples of which it takes as its size. None if it takes only its own."""
        if not (isinstance(self.source, Graph) and is_resizable(self.source.topology)):
            return None
        patches = patch_layer(self.source.topology)
        return patches.stride[0] if patches else 2 * _CNN_STRIDE

    def size_for(self, side: float) -> int:
        """The size at which to inspect tiles of about `side` pixels a side."""
        step = self._size_step
        if not (step and isinstance(self.source, Graph)):
            return self.size
        is_vit = patch_layer(self.source.topology)
        most = _MOST_VIT_PATCHES * step if is_vit else _LARGEST_CNN_SIZE
        return max(self.size, min(most, step * round(_DETAIL * side / step)))

    def at(self, size: int) -> "ImageTower":
        """The same tower for pictures of another size."""
        step = self._size_step
        if size == self.size:
            return self
        if not (step and isinstance(self.source, Graph)):
            raise InputError(f"this model takes only its own size, {self.size}")
        if size % step or not 4 * step <= size <= LARGEST_SIZE:
            raise InputError(
                f"this model's size is a multiple of {step} from {4 * step} to {LARGEST_SIZE}, "
                f"not {size}"
            )
        return replace(self, source=resized(self.source, size), size=size)


def with_features(tower: Graph, inner_layers: bool) -> tuple[Graph, list[int]]:
    """Make `tower` put out `features`. Returns the graph, and the width of each part of them.

    The last part is the embedding, which keeps only what captions speak of. `inner_layers` adds
    pooled feature maps: their means tell textures apart, and their maxima show small marks.
    """
    head = HeadBuilder(tower, "feature")
    parts = _pool_inner_maps(head, tower) if inner_layers else []
    return _joined_parts(head, [*parts, tower.topology.output.name])


def with_patches(tower: Graph) -> tuple[Graph, list[int]]:
    """As `with_features`, but cut short at the layer whose map it puts out as `patches`."""
    layer = _patch_features(tower)
    tower = pruned(tower, [layer.name])
    head = HeadBuilder(tower, "feature")
    patches = layer.name
    if first := patch_layer(tower.topology):  # The class token comes before the patches.
        rows, columns, channels = *first.shape[:2], layer.shape[2]
        skip = (layer.shape[1] - rows * columns) * channels
        patches = head.reshaped(patches, (rows, columns, channels), skip)
    pooled = head.pooled("max", patches), _finer_mean(head, patches)
    graph, widths = _joined_parts(head, [*_pool_inner_maps(head, tower), *pooled])
    return replace(graph, side_outputs={"patches": patches}), widths


def _patch_features(tower: Graph) -> Node:
    """The 8-bit layer that describes each patch best for finding defects."""
    topology = tower.topology
    narrow = [n for n in topology.nodes if n.name in tower.affines and n.name not in tower.wide]
    if first := patch_layer(topology):
        patches = first.shape[0] * first.shape[1]
        norms = [node for node in narrow if node.op == "layer_norm" and node.shape[1] >= patches]
        found = norms[: 1 + int(_VIT_DEPTH * (len(norms) - 1))]
    else:
        side = topology.inputs[0].shape[0] / _CNN_STRIDE
        maps = [node for node in narrow if side <= node.shape[0] == node.shape[1] < 2 * side]
        blocks = [node for node in maps if node.op == "add"] or maps
        found = blocks[: 1 + len(blocks) // 2]
    if not found:
        raise InputError("this model has no 8-bit map of patches, which an inspector needs")
    return found[-1]


def _joined_parts(head: HeadBuilder, parts: list[str]) -> tuple[Graph, list[int]]:
    widths = [head.shapes[part][2] for part in parts]
    # The same integers under one affine, which is what lets them be joined.
    copies = [
        head.linear(part, np.ones(width), head.affines[part].zero_point, FEATURES)
        for part, width in zip(parts, widths, strict=True)
    ]
    head.concat(copies)
    return replace(head.graph, output_name="features"), widths


def _pool_inner_maps(head: HeadBuilder, tower: Graph) -> list[str]:
    """Pool the last 8-bit activation at each of a convolutional tower's last three resolutions."""
    last_at_resolution = {
        node.shape[:2]: node.name
        for node in tower.topology.nodes
        if _is_activation(tower.topology, node) and min(node.shape[:2]) > 1
        if node.name in tower.affines and node.name not in tower.wide
    }
    deepest_first = list(reversed(last_at_resolution.values()))
    pooled = []
    for depth, name in enumerate(deepest_first[:3]):
        readers = tower.topology.readers[name]
        eight_bit = (node for node in readers if not node.real and node.name not in tower.wide)
        towers_mean = next((node.name for node in eight_bit if node.op == "mean"), None)
        pooled.append(towers_mean or _finer_mean(head, name))
        if depth:
            pooled.append(head.pooled("max", name))
    return pooled


def _finer_mean(head: HeadBuilder, name: str) -> str:
    own = head.affines[name]
    scale = float(round_to_float16(own.scale / _FINER_MEAN))
    return head.pooled("mean", name, Affine(scale, min(128, round(_FINER_MEAN * own.zero_point))))


def _is_activation(topology: Topology, node: Node) -> bool:
    """Whether it is a ReLU's output, or a map times its own gate, as in hardswish and SiLU."""
    if node.op == "mul":
        return topology.by_name[node.inputs[1]].inputs == node.inputs[:1]
    return node.activation in ("relu", "relu6")
