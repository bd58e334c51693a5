"""The rule that lowers each torch operator, folding batch norm and activations as it goes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from clipdiet.quant.graph import Activation, Node, Shape
from clipdiet.quant.lowering.arguments import Arguments
from clipdiet.quant.lowering.builder import GraphBuilder
from clipdiet.quant.lowering.reshapes import Unsupported, View, as_map, find_move, in_order
from clipdiet.quant.ops import OPS, Move, Operator

_MASKED = -1e4  # Within float16.
_CHANNELS_LAST = (0, 2, 3, 1)
_ACTIVATION_FUNCTIONS = {name: op for name, op in OPS.items() if op.activation_function}


def operator_name(call: fx.Node) -> str:
    """The bare name of a call's operator: `aten.relu_.default` is `relu`."""
    return getattr(call.target, "__name__", str(call.target)).partition(".")[0].rstrip("_")


def permuted(view: View, order: Sequence[int]) -> View:
    return replace(view, positions=view.positions.permute(*order))


def _fixed(value: Any, default: float = 0) -> Tensor:
    """An argument that has to be known before run time, or `default` if it is absent."""
    if isinstance(value, View):
        raise Unsupported("the integer graph has no weights that are computed at run time")
    return torch.tensor([float(default)]) if value is None else value


def _additive_mask(arguments: Arguments, queries: int, keys: int) -> Tensor:
    """What attention adds to the scores of every head, [1, queries, keys]."""
    mask = arguments["attn_mask"]
    if mask is None:
        mask = torch.ones(queries, keys, dtype=torch.bool)
        mask = mask.tril() if arguments["is_causal"] else mask
    if isinstance(mask, View) or math.prod(mask.shape[:-2]) > 1:
        raise arguments.refusal("attn_mask")
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, _MASKED)
    return mask.clamp(min=_MASKED).reshape(1, *mask.shape[-2:]).expand(1, queries, keys).clone()


class Lowering(GraphBuilder):
    """The lowering rules. Each takes one traced call, and returns the view of its result."""

    def order(self, view: View) -> tuple[int, ...]:
        """The order of axes for an operator that can take any: that of the stored value."""
        if view.positions.ndim == 4:
            moved, shape = view.positions.permute(_CHANNELS_LAST), self.shapes[view.name]
            if moved.shape == (1, *shape) and in_order(moved, math.prod(shape)):
                return _CHANNELS_LAST
        return tuple(range(view.positions.ndim))

    def value(self, operand: View | Tensor | float, order: Sequence[int] = ()) -> str:
        """The name of a value that holds `operand`, with its axes in `order`."""
        x = operand.positions if isinstance(operand, View) else torch.as_tensor(operand)
        x = x[(None,) * (len(order) - x.ndim)].permute(*order) if order else x
        shape = as_map(x.shape)
        if not isinstance(operand, View):
            return self.constant(x.reshape(shape))
        name, x = self._narrowed(operand.name, x)
        total = math.prod(self.shapes[name])
        if shape == self.shapes[name] and in_order(x, total):
            return name
        return self.emit("move", [name], shape, move=find_move(x, total))

    def _narrowed(self, name: str, positions: Tensor) -> tuple[str, Tensor]:
        """Give some channels of a convolution, such as q of qkv, their own node and scale."""
        node = self.nodes.get(name)
        count = self.shapes[name][2]
        channels = positions % count
        low, high = int(channels.min()), int(channels.max()) + 1
        if node is None or node.op != "conv" or node.depthwise or high - low == count:
            return name, positions
        part = self.emit("conv", [], (*node.shape[:2], high - low))
        self.nodes[part] = replace(node, name=part, shape=self.shapes[part])
        self.weights[part] = self.weights[name][0][low:high], self.weights[name][1][low:high]
        return part, positions // count * (high - low) + channels - low

    def result(
        self, op: Operator, call: fx.Node, inputs: list[str], order: Sequence[int] = (), **more: Any
    ) -> View:
        """Emit the node for `call`, whose stored axes are the traced ones in `order`."""
        traced = call.meta["val"].shape
        order = order or range(len(traced))
        shape = tuple(traced[axis] for axis in order)
        view = View.whole(self.emit(op, inputs, as_map(shape), **more), shape)
        return permuted(view, [order.index(axis) for axis in range(len(traced))])

    def producer(self, call: fx.Node, source: View, ops: tuple[Operator, ...]) -> Node:
        """The node that `call` folds into. Nothing else may read that node's result."""
        node = self.nodes.get(source.name)
        if node is None or node.op not in ops or node.activation != "none" or source.shared:
            raise Unsupported(f"{operator_name(call)} is supported only straight after {ops[0]}")
        return node

    def conv(self, call: fx.Node, arguments: Arguments) -> View:
        weight = _fixed(arguments["weight"])
        source = arguments["input"]
        order = _CHANNELS_LAST if weight.ndim == 4 else ()
        weight = weight if weight.ndim == 4 else weight[:, :, None, None]
        groups = arguments.get("groups", 1)
        if groups > 1 and weight.shape[1] > 1:
            raise arguments.refusal("groups")
        if set(arguments.get("dilation", [1])) != {1}:
            raise arguments.refusal("dilation")
        padding = arguments.get("padding", "valid")
        if padding == "same":
            raise arguments.refusal("padding")
        if order and len(source.positions) > 1:
            raise Unsupported("conv is supported only on one map at a time")
        own = (0, 0, 0, 0) if padding == "valid" else tuple(padding) * 2
        x = self.value(source, order)
        view = self.result(
            "conv",
            call,
            [self._repeated(x, len(weight) // groups) if groups > 1 else x],
            order,
            kernel=tuple(weight.shape[2:]),
            stride=tuple(arguments.get("stride", (1, 1))),
            padding=tuple(a + b for a, b in zip(own, source.padding, strict=True)),
            depthwise=groups > 1,
        )
        self.weights[view.name] = weight, _fixed(arguments["bias"]).expand(len(weight)).clone()
        return view

    def _repeated(self, name: str, times: int) -> str:
        """Each channel `times` in a row, for a depthwise convolution with such a multiplier."""
        if times == 1:
            return name
        height, width, channels = self.shapes[name]
        shape = height, width, times * channels
        copies = self.emit("concat", [name] * times, shape, axis=2)
        dims = height * width, times, channels
        return self.emit("move", [copies], shape, move=Move(dims, (0, 0, 0), dims, (0, 2, 1)))

    def identity(self, call: fx.Node, arguments: Arguments) -> View:
        """Dropout at inference, or a cast to the type that the value has."""
        arguments.require(train=False)
        if arguments.get("dtype") not in (None, torch.float32):
            raise arguments.refusal("dtype")
        arguments.without_effect("p", "device", "layout")
        return arguments["input"]

    def pad(self, call: fx.Node, arguments: Arguments) -> View:
        zeros = arguments["mode"] == "constant" and not arguments["value"]
        readers = {operator_name(user) for user in call.users}
        if not zeros or len(arguments["pad"]) > 4 or readers != {"conv2d"}:
            raise Unsupported("pad is supported only with zeros, straight before conv")
        left, right, top, bottom = (*arguments["pad"], 0, 0)[:4]
        return replace(arguments["input"], padding=(top, left, bottom, right))

    def batch_norm(self, call: fx.Node, arguments: Arguments) -> View:
        """Fold it into the convolution before it, or else make it a depthwise convolution."""
        arguments.require(training=False)
        arguments.without_effect("momentum", "cudnn_enabled")
        source = arguments["input"]
        node = self.nodes.get(source.name)
        channels = source.positions.shape[1]
        plain = node and (node.op, node.activation, node.shape[2]) == ("conv", "none", channels)
        whole = in_order(source.positions.movedim(1, -1), math.prod(self.shapes[source.name]))
        if source.shared or not (plain and whole):
            order = 0, *range(2, source.positions.ndim), 1
            source = self.result("conv", call, [self.value(source, order)], order, depthwise=True)
            self.weights[source.name] = torch.ones(channels, 1, 1, 1), torch.zeros(channels)
        gain = _fixed(arguments["weight"], 1) / (arguments["running_var"] + arguments["eps"]).sqrt()
        offset = _fixed(arguments["bias"]) - arguments["running_mean"] * gain
        self.scale_conv(source.name, gain, offset)
        return source

    def relu(self, call: fx.Node, arguments: Arguments) -> View:
        arguments.require(min_val=0, max_val=6)
        kind: Activation = "relu" if operator_name(call) == "relu" else "relu6"
        ops: tuple[Operator, ...] = ("conv", "add") if kind == "relu" else ("conv",)
        node = self.producer(call, arguments["input"], ops)
        self.nodes[node.name] = replace(node, activation=kind)
        return arguments["input"]

    def activation_function(self, call: fx.Node, arguments: Arguments) -> View:
        """Emit the row that has this torch operator with these options."""
        rows = [
            name for name, op in _ACTIVATION_FUNCTIONS.items() if op.aten == operator_name(call)
        ]
        name = min(
            rows, key=lambda row: sum(arguments[k] != v for k, v in OPS[row].aten_options.items())
        )
        arguments.require(**OPS[name].aten_options)
        order = self.order(arguments["input"])
        return self.result(name, call, [self.value(arguments["input"], order)], order)

    def gate(self, call: fx.Node, arguments: Arguments) -> View:
        """SiLU and hardswish are x times a gate. A hard gate is a convolution that saturates."""
        op = operator_name(call)
        order = self.order(arguments["input"])
        x = self.value(arguments["input"], order)
        if op == "silu":
            gate = self.result("sigmoid", call, [x], order)
        else:
            gate = self.result("conv", call, [x], order, depthwise=True, activation="relu1")
            ones = torch.ones(self.shapes[x][2])
            self.weights[gate.name] = ones.view(-1, 1, 1, 1) / 6, ones / 2
        return gate if op == "hardsigmoid" else self.result("mul", call, [x, gate.name], order)

    def commutative(self, call: fx.Node, arguments: Arguments) -> View:
        """A sum or a product, with the operand that is not broadcast first."""
        a, b = arguments["input"], arguments["other"]
        if not isinstance(a, View) or a.positions.shape != call.meta["val"].shape:
            a, b = b, a
        whole = isinstance(a, View) and a.positions.shape == call.meta["val"].shape
        if not whole:
            raise Unsupported(f"{operator_name(call)} needs one input of its result's shape")
        order = self.order(a)
        inputs = [self.value(a, order), self.value(b, order)]
        if self.shapes[inputs[1]][0] not in (1, self.shapes[inputs[0]][0]):
            raise Unsupported(f"{operator_name(call)} cannot broadcast along this axis")
        if operator_name(call) == "mul":
            return self.result("mask" if inputs[1] == "mask" else "mul", call, inputs, order)
        if inputs[1] not in self.constants:  # The trunk of a residual block comes first.
            inputs.sort(key=list(self.shapes).index)
        return self.result("add", call, inputs, order)

    def pool(self, call: fx.Node, arguments: Arguments) -> View:
        arguments.without_effect("keepdim", "output_size")  # The traced shape says both.
        source = arguments["input"]
        traced = call.meta["val"].shape
        axes = range(source.positions.ndim)
        pooled = [axis % len(axes) for axis in arguments.get("dim") or (2, 3)]
        kept = [axis for axis in axes[1:] if axis not in pooled]
        if len(kept) != 1 or math.prod(traced) != source.positions.shape[kept[0]]:
            raise Unsupported(f"{operator_name(call)} is supported only over the whole map")
        inputs = [self.value(source, [0, *sorted(pooled), *kept])]
        op: Operator = "max" if operator_name(call) == "amax" else "mean"
        return View.whole(self.emit(op, inputs, (1, 1, math.prod(traced))), traced)

    def layer_norm(self, call: fx.Node, arguments: Arguments) -> View:
        arguments.without_effect("cudnn_enable")
        shape = arguments["normalized_shape"]
        if len(shape) > 1:
            raise Unsupported("layer_norm is supported only along one axis")
        gain = _fixed(arguments["weight"], 1)
        offset = _fixed(arguments["bias"])
        inputs = [
            self.value(x) for x in (arguments["input"], gain.expand(shape), offset.expand(shape))
        ]
        return self.result("layer_norm", call, inputs, epsilon=arguments["eps"])

    def softmax(self, call: fx.Node, arguments: Arguments) -> View:
        axes = list(range(arguments["input"].positions.ndim))
        axes.append(axes.pop(arguments["dim"]))
        return self.result("softmax", call, [self.value(arguments["input"], axes)], axes)

    def _product(self, a: str, b: str) -> tuple[list[str], Shape]:
        if self.shapes[a][0] != self.shapes[b][0] or self.shapes[a][2] != self.shapes[b][1]:
            raise Unsupported("matmul is supported only between equally many matrices")
        return [a, b], (*self.shapes[a][:2], self.shapes[b][2])

    def matmul(self, call: fx.Node, arguments: Arguments) -> View:
        """A product of two values. One with a fixed matrix on the right is a linear layer."""
        left = arguments["input"]
        right = arguments["mat2" if operator_name(call) == "bmm" else "other"]
        if isinstance(right, Tensor) and right.ndim == 2:
            view = self.result("conv", call, [self.value(left)])
            self.weights[view.name] = (
                right.T[:, :, None, None].contiguous(),
                torch.zeros(right.shape[1]),
            )
            return view
        factors = self.value(left), self.value(right)
        return self.result("matmul", call, self._product(*factors)[0])

    def attention(self, call: fx.Node, arguments: Arguments) -> View:
        key = arguments["key"]
        scale = arguments["scale"]
        scale = key.positions.shape[-1] ** -0.5 if scale is None else scale
        if isinstance(arguments["query"], Tensor):  # Attention pooling has a learned query.
            query = self.value(arguments["query"] * scale)
        else:
            query = self.value(arguments["query"])
            query = self.emit("mul", [query, self.value(scale)], self.shapes[query])
        transposed = self.value(replace(key, positions=key.positions.mT))
        scores = self.emit("matmul", *self._product(query, transposed))
        mask = _additive_mask(arguments, *self.shapes[scores][1:])
        if mask.any():
            scores = self.emit("add", [scores, self.constant(mask)], self.shapes[scores])
        weights = self.emit("softmax", [scores], self.shapes[scores])
        return self.result(
            "matmul", call, self._product(weights, self.value(arguments["value"]))[0]
        )

    def concat(self, call: fx.Node, arguments: Arguments) -> View:
        order = self.order(next(x for x in arguments["tensors"] if isinstance(x, View)))
        axis = order.index(arguments["dim"] % len(order)) - len(order) + 3
        if axis < 1:
            raise Unsupported("cat is supported only along channels or tokens")
        parts = [self.value(x, order) for x in arguments["tensors"]]
        return self.result("concat", call, parts, order, axis=axis)


RULES: dict[str, Callable[[Lowering, fx.Node, Arguments], View]] = {
    **dict.fromkeys(("conv2d", "linear"), Lowering.conv),
    **dict.fromkeys(("relu", "relu6", "hardtanh"), Lowering.relu),
    **{str(op.aten): Lowering.activation_function for op in _ACTIVATION_FUNCTIONS.values()},
    **dict.fromkeys(("silu", "hardsigmoid", "hardswish"), Lowering.gate),
    **dict.fromkeys(("mean", "adaptive_avg_pool2d", "amax"), Lowering.pool),
    **dict.fromkeys(("add", "mul"), Lowering.commutative),
    **dict.fromkeys(("dropout", "to"), Lowering.identity),
    **dict.fromkeys(("matmul", "bmm"), Lowering.matmul),
    "pad": Lowering.pad,
    "batch_norm": Lowering.batch_norm,
    "layer_norm": Lowering.layer_norm,
    "softmax": Lowering.softmax,
    "scaled_dot_product_attention": Lowering.attention,
    "cat": Lowering.concat,
}
