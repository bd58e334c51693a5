"""The passes for outlying values leave the float result alone, and make 8 bits more exact."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from clipdiet.calibration.equalize import equalize
from clipdiet.calibration.ranges import calibrate
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering import outliers
from clipdiet.quant.lowering.pooled_token import only_the_pooled_token
from clipdiet.quant.lowering.trace import lower

WIDTH, LENGTH = 16, 6
TOKENS = (Input("tokens", (1, LENGTH, WIDTH)),)


class Block(nn.Module):
    """One transformer block, of which the last token is pooled."""

    def __init__(self, activation=F.gelu, causal=False):
        super().__init__()
        torch.manual_seed(0)
        self.activation, self.causal = activation, causal
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.up, self.down, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, tokens):
        x = tokens[:, :, 0].mT
        qkv = self.qkv(F.layer_norm(x, (WIDTH,))).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*qkv, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(self.activation(self.up(F.layer_norm(x, (WIDTH,)))))
        return self.head(F.layer_norm(x, (WIDTH,))[:, -1])


@pytest.fixture
def batch():
    """Sentences that share their first token."""
    tokens = torch.randn(64, 1, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))
    tokens[:, :, 0] = tokens[0, :, 0]
    return {"tokens": tokens}


@torch.no_grad()
def outlying(maker, channel, reader):
    """Make one channel 200 times as large, and its reader's weights as much smaller."""
    maker.weight[channel] *= 200
    maker.bias[channel] *= 200
    reader.weight[:, channel % WIDTH] /= 200


@torch.no_grad()
def error(module, ports, passes, batch, strength=0.5):
    """The relative error in 8 bits. The equalised float network has to be the module."""
    exact = module(*(x.permute(0, 3, 1, 2) for x in batch.values()))
    network = lower(module, ports, passes)
    equalize(network, [batch], strength=strength)
    torch.testing.assert_close(network(batch), exact, atol=1e-4, rtol=0)
    calibrate(network, [batch], "minmax")
    return float((network(batch) - exact).norm() / exact.norm())


@pytest.mark.parametrize("activation", [F.gelu, F.silu, lambda x: x * (1.702 * x).sigmoid()])
@pytest.mark.parametrize("strength", [0.5, 0.75])
def test_gains_around_activations(activation, strength, batch):
    block = Block(activation)
    outlying(block.up, 3, block.down)
    mended = error(block, TOKENS, [outliers.gains_around_activations], batch, strength)
    assert mended < error(block, TOKENS, [], batch, strength) / 3


@pytest.mark.parametrize("first", [[], [only_the_pooled_token]])
def test_gains_through_attention(first, batch):
    block = Block()
    outlying(block.qkv, 2 * WIDTH + 11, block.out)
    mended = error(block, TOKENS, [*first, outliers.gains_through_attention], batch)
    assert mended < error(block, TOKENS, first, batch) / 3


def test_gain_after_patches():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), nn.Flatten(), nn.LayerNorm(WIDTH))
    module.append(nn.Linear(WIDTH, WIDTH))
    module[0].weight.data[3] *= 200
    ports, pixels = (Input("pixels", (4, 4, 3)),), {"pixels": torch.randn(64, 4, 4, 3)}
    network = lower(module, ports, [outliers.gain_after_patches])
    equalize(network, [pixels])
    peaks = network.compute(pixels, ["conv0"])["conv0"].abs().amax((0, 1, 2))
    assert peaks.max() < 3 * peaks.median()
    torch.testing.assert_close(network(pixels), module(pixels["pixels"].permute(0, 3, 1, 2)))


def test_more_strength_leaves_more_even_activations(batch):
    block = Block()
    outlying(block.up, 3, block.down)
    block.down.weight.data[:, 3] *= 200
    spreads = []
    for strength in (0.5, 0.75, 1):
        network = lower(block, TOKENS, [outliers.gains_around_activations])
        equalize(network, [batch], strength=strength)
        hidden = network.conv(list(network.convs)[-2]).node.inputs[0]
        peaks = network.compute(batch, [hidden])[hidden].abs().amax((0, 1, 2))
        spreads.append(peaks.max() / peaks.median())
    assert spreads[0] > 2 * spreads[1] > 4 * spreads[2]


@pytest.mark.parametrize("causal", [True, False])
def test_the_start_token_leaves_the_mlp_only_where_it_is_constant(causal, batch):
    block = Block(causal=causal)
    passes = [lambda graph, topology: outliers.start_token_as_constants(graph, topology, batch)]
    network = lower(block, TOKENS, passes)
    hidden = network.conv(list(network.convs)[-2]).node.inputs[0]
    assert bool(network.compute(batch, [hidden])[hidden][:, 0, 0].any()) != causal
    assert error(block, TOKENS, passes, batch) < 0.05


def test_only_the_pooled_token_goes_through_the_last_mlp(batch):
    whole, pooled = (lower(Block(), TOKENS, passes) for passes in ([], [only_the_pooled_token]))
    saved = whole.topology.multiplications - pooled.topology.multiplications
    assert saved == 3 * (LENGTH - 1) * WIDTH**2
    torch.testing.assert_close(pooled(batch), whole(batch))
