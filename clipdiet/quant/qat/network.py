"""A tower as a trainable module with the integer graph's operators, in float or simulated INT8.

Batch norm is already folded, so training sees the weights that ship. `to_graph` and `from_graph`
are exact inverses, which is why any bundle can be a warm start.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.quant.graph import (
    CEILINGS,
    MASK,
    PIXELS,
    PROBABILITY,
    Affine,
    Graph,
    Node,
    Topology,
    Weights,
)
from clipdiet.quant.ops import COPYING, OPS
from clipdiet.quant.qat.fake_quant import LARGEST_SCALE, fake_quantize, storable, tie_free
from clipdiet.quant.qat.layers import COMPOSITES, Constant, Conv
from clipdiet.runtime.pixels import Pixels

_WIDE = "bits of "


class Network(nn.Module):
    """A trainable tower on real values [batch, height, width, channels]. `int8` rounds them."""

    def __init__(
        self,
        topology: Topology,
        weights: Mapping[str, tuple[Tensor, Tensor]],
        constants: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        self.topology = topology
        self.int8 = False
        self.drop_path = 0.0
        """In training, the chance that the last residual branch is dropped. The first has none."""
        self.groups = {n: g for n, g in topology.groups(*COPYING).items() if n not in topology.real}
        """The 8-bit values, each with the first of those that share its scale."""
        self.wide: set[str] = set()
        """The values that have 16 bits."""
        self.fixed = {"pixels": PIXELS, "mask": MASK} | {
            n.name: PROBABILITY for n in topology.nodes if n.traits.probability
        }
        """The affines that are not learned."""
        self.convs = nn.ModuleDict(
            {n.name: Conv(n, *weights[n.name]) for n in topology.nodes if n.op == "conv"}
        )
        self.constants = nn.ModuleDict(
            {n.name: Constant(constants[n.name]) for n in topology.nodes if n.op == "constant"}
        )
        learned = [g for g in dict.fromkeys(self.groups.values()) if g not in self.fixed]
        self.log_scales = nn.ParameterDict(
            {name: nn.Parameter(torch.zeros(())) for name in learned}
        )
        self.zero_points = {
            name: self.fixed[group].zero_point if group in self.fixed else 0
            for name, group in self.groups.items()
        }
        self._highest = dict.fromkeys(learned, LARGEST_SCALE)
        for node in topology.nodes:
            if ceiling := CEILINGS.get(node.activation):
                just_below = np.nextafter(np.float16(ceiling / 255), np.float16(0))
                self._highest[self.groups[node.name]] = float(just_below)
        self._chains = _addition_chains(topology, learned)
        self._depths = _residual_depths(topology)

    def get_extra_state(self) -> dict[str, int]:
        """The zero points, and an entry for each value that has 16 bits."""
        return self.zero_points | {_WIDE + name: 16 for name in sorted(self.wide)}

    def set_extra_state(self, state: dict[str, int]) -> None:
        self.zero_points = {name: x for name, x in state.items() if not name.startswith(_WIDE)}
        self.wide = {name.removeprefix(_WIDE) for name in state if name.startswith(_WIDE)}

    def conv(self, name: str) -> Conv:
        conv = self.convs[name]
        assert isinstance(conv, Conv)
        return conv

    def constant(self, name: str) -> Constant:
        constant = self.constants[name]
        assert isinstance(constant, Constant)
        return constant

    def scales(self) -> dict[str, Tensor]:
        """Every value's scale, as it will be stored."""
        scales = {name: torch.tensor(affine.scale) for name, affine in self.fixed.items()}
        chains = [[name] for name in self.wide if name in self.log_scales]
        chains += [[n for n in chain if n not in self.wide] for chain in self._chains]
        for chain in filter(None, chains):
            wanted = torch.stack([self.log_scales[name] for name in chain]).exp()
            highest = wanted.new_tensor([self._highest[name] for name in chain])
            stored = (
                tie_free(wanted, highest) if len(chain) > 1 else storable(wanted.minimum(highest))
            )
            scales.update(zip(chain, stored, strict=True))
        return {name: scales[group] for name, group in self.groups.items()}

    @torch.no_grad()
    def set_affine(self, name: str, affine: Affine) -> None:
        """Set a value's scale, zero point and bits. All values of a group need the same scale."""
        if self.groups[name] not in self.fixed:
            self.log_scales[self.groups[name]].fill_(math.log(affine.scale))
            self.zero_points[name] = affine.zero_point
            if affine.bits == 16:
                self.wide.add(name)
            else:
                self.wide.discard(name)

    @torch.no_grad()
    def affines(self) -> dict[str, Affine]:
        """Every integer value's affine, as it will be stored."""
        return {name: self._affine(name, float(scale)) for name, scale in self.scales().items()}

    def _affine(self, name: str, scale: float) -> Affine:
        return Affine(scale, self.zero_points[name], 16 if name in self.wide else 8)

    def may_widen(self, group: str, allowed: Container[str] | None) -> bool:
        """Whether a scale group may have 16 bits, where only the operators `allowed` can.

        Inputs and the output stay as apps know them, and a ceiling needs 8 bits' saturation.
        """
        topology = self.topology
        names = [name for name, first in self.groups.items() if first == group]
        if topology.output.name in names or not all(name in topology.by_name for name in names):
            return False
        if group in topology.wide or group in topology.constants:
            return False
        nodes = [n for name in names for n in (topology.by_name[name], *topology.readers[name])]
        ops = {node.op for node in nodes if topology.type_of(node) != "float"}
        capped = any(topology.by_name[name].activation in CEILINGS for name in names)
        supported = all("int16" in OPS[op].types and op in (allowed or OPS) for op in ops)
        return supported and not capped

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """Run the network without rounding and without gradients."""
        was, self.int8 = self.int8, False
        try:
            with torch.no_grad():
                yield
        finally:
            self.int8 = was

    def forward(self, given: Mapping[str, Tensor]) -> Tensor:
        """The embedding, [batch, dim], from the inputs or from any values that determine it."""
        name = self.topology.output.name
        return self.compute(given, [name])[name].flatten(1)

    def plan(self, given: Container[str], wanted: Sequence[str]) -> list[Node]:
        """The operators between the values `given` and those `wanted`, in order."""
        needed = set(wanted)
        plan = []
        for node in reversed(self.topology.nodes):
            if node.name in needed and node.name not in given:
                needed.update(node.inputs)
                plan.append(node)
        return plan[::-1]

    def compute(
        self,
        given: Mapping[str, Tensor],
        wanted: Sequence[str],
        change: Callable[[str, Tensor], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Compute the `wanted` values. Only the operators between them and `given` run.

        `change` sees each value that is made, and says what goes on in its place.
        """
        plan = self.plan(given, wanted)
        last_reader = {name: node for node in plan for name in node.inputs if name not in wanted}
        values = dict(given)
        scales = self.scales() if self.int8 else {}

        def rounded(name: str, x: Tensor) -> Tensor:
            return fake_quantize(x, scales[name], *self._affine(name, 0).limits)

        if self.int8 and "tokens" in values:
            values["tokens"] = rounded("tokens", values["tokens"])
        for node in plan:
            x = self._apply_operator(node, [values[name] for name in node.inputs])
            rounds = self.int8 and not node.real and not node.traits.copies
            if rounds:
                x = rounded(node.name, x)
            if node.activation != "none" and (not rounds or node.name in self.wide):
                top = CEILINGS.get(node.activation)
                x = F.hardtanh(x, 0, top) if top else F.relu(x)
            values[node.name] = change(node.name, x) if change else x
            for name in {name for name in node.inputs if last_reader.get(name) is node}:
                del values[name]
        return {name: values[name] for name in wanted}

    def _apply_operator(self, node: Node, inputs: list[Tensor]) -> Tensor:
        match node.op:
            case "conv":
                return self.convs[node.name](inputs[0], self.int8)
            case "constant":
                return self.constant(node.name).value[None]
            case "add":
                return self._add(node, *inputs)
        if aten := node.traits.aten:
            return getattr(torch.ops.aten, aten)(*inputs, **node.traits.aten_options)
        return COMPOSITES[node.op](node, *inputs)

    def _add(self, node: Node, trunk: Tensor, branch: Tensor) -> Tensor:
        """A sum with stochastic depth (Huang et al., 2016): training drops whole branches."""
        chance = self.drop_path * self._depths.get(node.name, 0) if self.training else 0
        if not chance:
            return trunk + branch
        return torch.addcmul(
            trunk, branch, F.dropout(branch.new_ones(len(branch), 1, 1, 1), chance)
        )

    @torch.no_grad()
    def to_graph(self) -> Graph:
        """Round the weights, and give the integer graph that ships."""
        affines = self.affines()
        weights = {}
        for name in self.convs:
            conv = self.conv(name)
            limit = conv.node.weight_limit
            scales = conv.scale
            values = (conv.weight / scales).round().clamp(-limit, limit).permute(0, 2, 3, 1)
            bias = conv.bias.double() / (scales.flatten() * affines[conv.node.inputs[0]].scale)
            weights[name] = Weights(
                values.to(torch.int8).contiguous().cpu().numpy(),
                scales.flatten().cpu().numpy(),
                # Half of int32 is left for the products that are added to it.
                bias.round().clamp(-(2**30), 2**30).to(torch.int32).cpu().numpy(),
            )
        constants = {n: self.constant(n).value.half().cpu().numpy() for n in self.constants}
        return Graph(self.topology, affines, weights, constants)

    @classmethod
    def from_graph(cls, graph: Graph) -> "Network":
        """A network, set to round, with the weights and scales of `graph`."""
        real = {}
        for node in graph.topology.nodes:
            if stored := graph.weights.get(node.name):
                weight = torch.tensor(stored.values * stored.scales[:, None, None, None])
                bias = torch.tensor(stored.bias * graph.bias_scales(node), dtype=torch.float32)
                real[node.name] = (weight.permute(0, 3, 1, 2).contiguous(), bias)
        constants = {name: torch.tensor(x).float() for name, x in graph.constants.items()}
        network = cls(graph.topology, real, constants)
        for name, stored in graph.weights.items():
            network.conv(name).log_scale.data.view(-1).copy_(torch.tensor(stored.scales).log())
        for name, affine in graph.affines.items():
            network.set_affine(name, affine)
        network.int8 = True
        return network


def _addition_chains(topology: Topology, learned: Container[str]) -> list[list[str]]:
    """The learned scales in sets that integer additions connect, which `tie_free` rounds as one."""
    chains: dict[str, list[str]] = {}
    for name, first in topology.groups(*COPYING, "add").items():
        if name in learned:
            # Only an addition in integers can fall on a tie.
            alone = any(topology.type_of(node) == "float" for node in topology.readers[name])
            chains.setdefault(name if alone else first, []).append(name)
    return list(chains.values())


def _residual_depths(topology: Topology) -> dict[str, float]:
    """Each residual sum's place in the tower, from 0 for the first to 1 for the last."""
    sums = [n for n in topology.nodes if n.op == "add" and topology.constants.isdisjoint(n.inputs)]
    return {node.name: i / max(1, len(sums) - 1) for i, node in enumerate(sums)}


def pixel_input(pixels: Pixels, device: torch.device | None = None) -> dict[str, Tensor]:
    """Turn uint8 pixels [batch, height, width, 3] into the image network's input."""
    real = (torch.tensor(pixels, device=device).float() - PIXELS.zero_point) * PIXELS.scale
    return {"pixels": real}
