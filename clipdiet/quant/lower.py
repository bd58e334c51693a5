"""Lower an ordinary torch module to a `Network`, folding batch norm and activations as it goes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from clipdiet.errors import InputError
from clipdiet.quant.graph import Activation, Input, Node, Operator, Shape, Topology
from clipdiet.quant.network import Network


class Unsupported(InputError):
    """The module uses an operator that the integer graph does not have."""


def lower(module: nn.Module, inputs: tuple[Input, ...]) -> Network:
    """`module` takes one real tensor [batch, channels, height, width] for each input."""
    examples = tuple(torch.zeros(1, port.shape[2], *port.shape[:2]) for port in inputs)
    program = torch.export.export(module.eval(), examples)
    program.graph.eliminate_dead_code()
    calls = [call for call in program.graph.nodes if call.op == "call_function"]
    if unknown := sorted({_operator(call) for call in calls} - _RULES.keys()):
        raise Unsupported(f"the integer graph has no {', '.join(unknown)}")

    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    constants = {
        spec.arg.name: stored[spec.target] for spec in signature.input_specs if spec.target
    }
    names: dict[Any, str] = dict(
        zip(signature.user_inputs, (port.name for port in inputs), strict=True)
    )
    lowering = _Lowering(constants, names)
    for call in calls:
        arguments = call.normalized_arguments(
            program.graph_module, normalize_to_only_use_kwargs=True
        )
        assert arguments is not None
        lowering.names[call.name] = _RULES[_operator(call)](lowering, call, arguments.kwargs)
    return Network(Topology(inputs, tuple(lowering.nodes.values())), lowering.weights)


def _operator(call: fx.Node) -> str:
    """`aten.relu_.default` is `relu`."""
    return getattr(call.target, "__name__", str(call.target)).partition(".")[0].rstrip("_")


def _shape(call: fx.Node) -> Shape:
    _, channels, height, width = (*call.meta["val"].shape, 1, 1)[:4]
    return height, width, channels


Arguments = Mapping[str, Any]


class _Lowering:
    """Each rule takes one traced call, and returns the name of the value that holds its result."""

    def __init__(self, constants: Mapping[str, Any], names: dict[Any, str]) -> None:
        self.constants = constants
        self.names = names
        self.nodes: dict[str, Node] = {}
        self.weights: dict[str, tuple[Tensor, Tensor]] = {}
        self.paddings: dict[str, tuple[int, int, int, int]] = {}

    def emit(self, op: Operator, call: fx.Node, inputs: list[Any], **attributes: Any) -> str:
        if not all(isinstance(x, fx.Node) and x.name in self.names for x in inputs):
            raise Unsupported(f"the integer graph has no {_operator(call)} with a constant")
        name = f"{op}{len(self.nodes)}"
        sources = tuple(self.names[x.name] for x in inputs)
        self.nodes[name] = Node(name, op, sources, _shape(call), **attributes)
        return name

    def constant(self, argument: fx.Node | None, default: float = 0) -> Tensor:
        if argument is None:
            return torch.tensor([float(default)])
        if argument.name not in self.constants:
            raise Unsupported("the integer graph has no weights that are computed at run time")
        return self.constants[argument.name].detach()

    def producer(self, call: fx.Node, source: fx.Node, ops: tuple[Operator, ...]) -> Node:
        """The node that `call` folds into. Nothing else may read that node's result."""
        node = self.nodes.get(self.names[source.name])
        if node is None or node.op not in ops or node.activation != "none" or len(source.users) > 1:
            raise Unsupported(f"{_operator(call)} is supported only straight after {ops[0]}")
        return node

    def conv(self, call: fx.Node, arguments: Arguments) -> str:
        weight, source = self.constant(arguments["weight"]), arguments["input"]
        if weight.ndim != source.meta["val"].ndim:
            raise Unsupported("linear is supported only on pooled features")
        weight = weight if weight.ndim == 4 else weight[:, :, None, None]
        groups = arguments.get("groups", 1)
        if groups > 1 and (groups, 1) != weight.shape[:2]:
            raise Unsupported("the integer graph has no grouped convolution")
        if set(arguments.get("dilation", [1])) != {1}:
            raise Unsupported("the integer graph has no dilated convolution")
        own = tuple(arguments.get("padding", (0, 0))) * 2
        before = self.paddings.get(source.name, (0, 0, 0, 0))
        name = self.emit(
            "conv",
            call,
            [source],
            kernel=tuple(weight.shape[2:]),
            stride=tuple(arguments.get("stride", (1, 1))),
            padding=tuple(a + b for a, b in zip(own, before, strict=True)),
            depthwise=groups > 1,
        )
        self.weights[name] = weight, self.constant(arguments["bias"]).expand(len(weight)).clone()
        return name

    def pad(self, call: fx.Node, arguments: Arguments) -> str:
        zeros = arguments["mode"] == "constant" and not arguments["value"]
        if (
            not zeros
            or len(arguments["pad"]) > 4
            or {_operator(u) for u in call.users} != {"conv2d"}
        ):
            raise Unsupported("pad is supported only with zeros, straight before conv")
        left, right, top, bottom = (*arguments["pad"], 0, 0)[:4]
        self.paddings[call.name] = (top, left, bottom, right)
        return self.names[arguments["input"].name]

    def batch_norm(self, call: fx.Node, arguments: Arguments) -> str:
        name = self.producer(call, arguments["input"], ("conv",)).name
        deviation = (self.constant(arguments["running_var"]) + arguments["eps"]).sqrt()
        gain = self.constant(arguments["weight"], default=1) / deviation
        weight, bias = self.weights[name]
        bias = (bias - self.constant(arguments["running_mean"])) * gain
        self.weights[name] = (
            weight * gain.view(-1, 1, 1, 1),
            bias + self.constant(arguments["bias"]),
        )
        return name

    def activation(self, call: fx.Node, arguments: Arguments) -> str:
        if (arguments.get("min_val", 0), arguments.get("max_val", 6)) != (0, 6):
            raise Unsupported("hardtanh is supported only as ReLU6")
        kind: Activation = "relu" if _operator(call) == "relu" else "relu6"
        ops: tuple[Operator, ...] = ("conv", "add") if kind == "relu" else ("conv",)
        node = self.producer(call, arguments["input"], ops)
        self.nodes[node.name] = replace(node, activation=kind)
        return node.name

    def add(self, call: fx.Node, arguments: Arguments) -> str:
        inputs = [arguments["input"], arguments["other"]]
        name = self.emit("add", call, inputs)
        if _shape(inputs[0]) != _shape(inputs[1]) or arguments.get("alpha", 1) != 1:
            raise Unsupported("add is supported only between maps of one shape")
        return name

    def mul(self, call: fx.Node, arguments: Arguments) -> str:
        name = self.emit("mask", call, [arguments["input"], arguments["other"]])
        if self.nodes[name].inputs[1] != "mask":
            raise Unsupported("the integer graph has no mul between activations")
        return name

    def pool(self, call: fx.Node, arguments: Arguments) -> str:
        source = arguments["input"]
        if _shape(call) != (1, 1, _shape(source)[2]):
            raise Unsupported(f"{_operator(call)} is supported only over the whole map")
        return self.emit("max" if _operator(call) == "amax" else "mean", call, [source])

    def identity(self, call: fx.Node, arguments: Arguments) -> str:
        source = arguments["input"]
        if _shape(call) != _shape(source):
            raise Unsupported(f"{_operator(call)} is supported only on pooled features")
        return self.names[source.name]


_RULES: dict[str, Callable[[_Lowering, fx.Node, Arguments], str]] = {
    **dict.fromkeys(("conv2d", "linear"), _Lowering.conv),
    **dict.fromkeys(("relu", "relu6", "hardtanh"), _Lowering.activation),
    **dict.fromkeys(("mean", "adaptive_avg_pool2d", "amax"), _Lowering.pool),
    **dict.fromkeys(("flatten", "dropout"), _Lowering.identity),
    "pad": _Lowering.pad,
    "batch_norm": _Lowering.batch_norm,
    "add": _Lowering.add,
    "mul": _Lowering.mul,
}
