"""A network's layers: convolutions, constants, and operators that take several torch calls."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.quant.graph import Node
from clipdiet.quant.qat.fake_quant import fake_quantize, storable


class Conv(nn.Module):
    """A convolution whose weight is `gain * direction`.

    Folding batch norm leaves channels whose sizes differ a thousandfold. With each channel's size
    held in `gain`, one learning rate is the same relative step for all of them.
    """

    gain: Tensor

    def __init__(self, node: Node, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.node = node
        self.direction = nn.Parameter(torch.empty_like(weight))
        self.bias = nn.Parameter(torch.empty_like(bias))
        self.log_scale = nn.Parameter(torch.empty(len(weight), 1, 1, 1))
        self.register_buffer("gain", torch.empty(len(weight), 1, 1, 1))
        self.assign(weight, bias)

    @property
    def weight(self) -> Tensor:
        return self.gain * self.direction

    @property
    def scale(self) -> Tensor:
        return storable(self.log_scale.exp())

    @torch.no_grad()
    def assign(self, weight: Tensor, bias: Tensor) -> None:
        """Take a float weight [out, in, height, width] and bias, and fit the scales to them."""
        self.gain.copy_(weight.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-6))
        self.direction.copy_(weight / self.gain)
        self.bias.copy_(bias)
        self.fit_scale()

    @torch.no_grad()
    def fit_scale(self) -> None:
        """Set the scales so that each channel's largest weight takes the last step."""
        largest = self.weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-6)
        self.log_scale.copy_((largest / self.node.weight_limit).log())

    def forward(self, x: Tensor, int8: bool) -> Tensor:
        node = self.node
        weight = self.weight
        if int8:
            weight = fake_quantize(weight, self.scale, -node.weight_limit, node.weight_limit)
        if node.kernel == node.stride == (1, 1) and not any(node.padding):
            if node.depthwise:
                return torch.addcmul(self.bias, x, weight.flatten())
            return F.linear(x, weight.flatten(1), self.bias)
        x = x.permute(0, 3, 1, 2)
        top, left, bottom, right = node.padding
        if (top, left) != (bottom, right):
            x = F.pad(x, (left, right, top, bottom))
            top = left = 0
        groups = len(weight) if node.depthwise else 1
        y = F.conv2d(x, weight, self.bias, node.stride, (top, left), groups=groups)
        return y.permute(0, 2, 3, 1)


class Constant(nn.Module):
    """A learned value. As in `Conv`, each channel's size is held apart from what is trained."""

    gain: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.bias = nn.Parameter(value.detach().clone())
        self.register_buffer("gain", torch.ones(value.shape[-1]))

    @property
    def value(self) -> Tensor:
        return self.gain * self.bias


def _max(node: Node, x: Tensor) -> Tensor:
    return F.adaptive_max_pool2d(x.permute(0, 3, 1, 2), node.shape[:2]).permute(0, 2, 3, 1)


def _layer_norm(node: Node, x: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], gain.flatten(), offset.flatten(), node.epsilon or 0)


def _concat(node: Node, *parts: Tensor) -> Tensor:
    batch = max(map(len, parts))  # A constant has a batch of one.
    return torch.cat([x.expand(batch, -1, -1, -1) for x in parts], 1 + (node.axis or 0))


def _move(node: Node, x: Tensor) -> Tensor:
    assert node.move
    part = x.reshape(-1, *node.move.dims)[:, *node.move.window]
    return part.permute(0, *(1 + i for i in node.move.order)).reshape(-1, *node.shape)


COMPOSITES: dict[str, Callable[..., Tensor]] = {
    "max": _max,
    "layer_norm": _layer_norm,
    "concat": _concat,
    "move": _move,
}
"""The operators without weights whose row names no single `aten` operator."""
