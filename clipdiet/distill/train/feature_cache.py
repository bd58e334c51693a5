"""The outputs of a student's frozen layers for the whole corpus, computed once."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clipdiet import progress
from clipdiet.cluster import Cluster, RowWork
from clipdiet.data.disk_array import DiskArray, Positions, chunks
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.student.student import TextTower, head_of
from clipdiet.distill.train.embedders import TextEmbedder, read_value
from clipdiet.quant.graph import Topology
from clipdiet.quant.qat.network import Network
from clipdiet.storage import sync


def cut_at(topology: Topology, depth: float) -> str:
    """Where to cut the image tower so that a share `depth` of its layers comes after the cut.

    The result names a value through which all of the tower's work passes.
    """
    head = head_of(topology)
    cuts: dict[int, str] = {}  # By the number of convolutions after them.
    needed = {head.name}
    after = 0
    for node in topology.nodes[topology.nodes.index(head) :: -1]:
        if node.op != "constant":
            needed = {*needed, *node.inputs} - {node.name} - topology.constants
            after += node.op == "conv"
            if len(needed) == 1:
                cuts.setdefault(after, next(iter(needed)))
    return "pixels" if depth == 1 else cuts[min(cuts, key=lambda n: abs(n - depth * after))]


@dataclass(frozen=True)
class FeatureCache:
    """Files of a network's values. Each is named after the weights that decide its contents."""

    corpus: Corpus
    folder: Path
    cluster: Cluster

    def photos(self, network: Network, name: str) -> DiskArray:
        """The value `name` for every view, from the deepest value before it that is at hand."""
        if name == "pixels":
            return self.corpus.pixels
        cut, source = self.cluster.first(lambda: self._deepest_stored(network, name))
        if cut == name:
            return source
        device = self.cluster.device
        network.to(device).eval()
        # The layers that train on these values run in the same precision.
        in_bfloat16 = self.cluster.precision == "bf16-mixed" and not network.int8

        def compute(part: Positions) -> Tensor:
            given = read_value(cut, source, part, device)
            with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
                return network.compute(given, [name])[name].float()

        size = 512 if device.type == "cuda" or source.shape[:2] == (1, 1) else 16
        rows = self._fill(self._rows(network, name), len(source), compute, size, "Features")
        network.cpu()
        return rows

    def features(self, network: Network) -> DiskArray:
        """The head's input for every view."""
        return self.photos(network, head_of(network.topology).inputs[0])

    def vectors(self, network: Network) -> DiskArray:
        """The head's output for every view, [views, dim]."""
        self.features(network)
        rows = self.photos(network, head_of(network.topology).name)
        return replace(rows, shape=rows.shape[2:])

    def texts(self, tower: TextTower) -> DiskArray:
        """The embedding of every text, [texts, dim]."""
        name = _digest([tower.network.int8], tower.state_dict().values())
        rows = DiskArray(self.folder / f"texts-{name}.rows", "f2", self.corpus.text_targets.shape)
        if not self.cluster.exists(rows.path):
            embedder = TextEmbedder(tower, self.corpus).to(self.cluster.device).eval()
            self._fill(rows, len(self.corpus.ids), embedder, 1024, "Embedding sentences")
            embedder.cpu()
        return rows

    def _deepest_stored(self, network: Network, name: str) -> tuple[str, DiskArray]:
        """The last value on the way to `name` that is in a file, and its rows."""
        stored = {path.name.partition("-")[0] for path in self.folder.glob("*.rows")}
        for node in reversed(network.plan({"pixels"}, [name])):
            if node.name in stored:
                rows = self._rows(network, node.name)
                if rows.path.exists():
                    return node.name, rows
        return "pixels", self.corpus.pixels

    def _rows(self, network: Network, name: str) -> DiskArray:
        ran = [node.name for node in network.plan({"pixels"}, [name])]
        layers = [x[n] for x in (network.convs, network.constants) for n in ran if n in x]
        tensors = [tensor for layer in layers for tensor in layer.state_dict().values()]
        if network.int8:
            tensors += [scale for value, scale in network.scales().items() if value in ran]
        file = self.folder / f"{name}-{_digest([network.int8], tensors)}.rows"
        return DiskArray(file, "f2", network.topology.shapes[name])

    def _fill(
        self,
        rows: DiskArray,
        count: int,
        compute: Callable[[Positions], Tensor],
        size: int,
        title: str,
    ) -> DiskArray:
        """Write `compute` of the first `count` positions to `rows`, `size` at a time a process."""

        @torch.no_grad()
        def in_float16(part: Positions) -> NDArray[np.float16]:
            return compute(part).clamp(-6e4, 6e4).half().cpu().numpy()

        def write(compute_on_all: RowWork) -> None:
            unfinished = replace(rows, path=rows.path.with_suffix(".part"))
            unfinished.path.unlink(missing_ok=True)
            with progress.task(title, count) as advance:
                for part in chunks(count, size * self.cluster.size):
                    unfinished.append(compute_on_all(part))
                    advance(len(part))
            sync(unfinished.path)
            unfinished.path.replace(rows.path)

        self.cluster.first(write, in_float16)
        return rows


def _digest(flags: list[bool], tensors: Iterable[object]) -> str:
    digest = hashlib.sha256(bytes(flags))
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
