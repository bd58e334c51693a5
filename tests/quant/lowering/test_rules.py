"""What lowering refuses, and the layers that it has to express by other operators."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from clipdiet.distill.student.architectures import image_network
from clipdiet.errors import InputError
from clipdiet.quant.lowering import rules
from clipdiet.quant.lowering.reshapes import Unsupported
from clipdiet.quant.lowering.trace import lower
from tests.operators import PORT, Around


@pytest.mark.parametrize(
    ("backbone", "cause"),
    [
        ("resnet10t", "max_pool2d"),
        ("mobilevit_xxs", "upsample_bilinear2d. Try image_size = 256"),
        ("no_such_net", "timm cannot"),
    ],
)
def test_an_unsupported_backbone_is_refused_by_name(backbone, cause):
    with pytest.raises(InputError, match=f"{backbone}.*{cause}"):
        image_network(backbone, 96, 8, pretrained=False)


class ReadsBeforeTheReLU(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return y.relu() + y


@pytest.mark.parametrize(
    "module",
    [
        nn.Conv2d(3, 3, 3, dilation=2),
        nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, groups=2)),
        nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
        nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(2)),
        nn.LayerNorm((64, 64)),
        ReadsBeforeTheReLU(3, 3, 1),
    ],
)
def test_what_would_be_lowered_wrongly_is_refused(module):
    with pytest.raises(Unsupported):
        lower(module, PORT)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(3, 6, 3, stride=2, groups=3), nn.BatchNorm2d(6)],
        [nn.Conv2d(3, 3, 1), nn.ReLU(), nn.BatchNorm2d(3)],
        [nn.Linear(64, 64), nn.BatchNorm2d(3)],
        [nn.Conv2d(3, 3, 3, padding="valid"), nn.GELU("tanh")],
    ],
)
@torch.no_grad()
def test_layers_with_no_operator_of_their_own_give_torch_s_result(layers):
    torch.manual_seed(0)
    module = nn.Sequential(*layers, nn.Flatten())
    for statistic in module.buffers():
        if statistic.is_floating_point():
            statistic.uniform_(0.5, 2)
    x = 3 * torch.randn(2, 64, 64, 3)
    found = lower(module, PORT)({"pixels": x})
    torch.testing.assert_close(found, module(x.permute(0, 3, 1, 2)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("operator", "named"),
    [
        (lambda x, gain: torch.add(x, x.sigmoid(), alpha=2), "add with alpha=2"),
        (lambda x, gain: F.hardtanh(x), "hardtanh with min_val=-1"),
        (lambda x, gain: F.dropout(x, 0.5), "dropout with train=True"),
        (lambda x, gain: x.half().float(), "to with dtype=torch.float16"),
        (lambda x, gain: x.softmax(-1, torch.float64).float(), "softmax with dtype"),
        (lambda x, gain: x + x.mean(1, True, dtype=torch.float32), "mean with dtype"),
        (lambda x, gain: F.batch_norm(x, None, None, training=True), "with training=True"),
        (lambda x, gain: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), "dropout_p=0.5"),
        (lambda x, gain: F.scaled_dot_product_attention(x, x, x, x @ x.mT), "this attn_mask"),
    ],
)
def test_an_argument_that_is_not_understood_is_refused_by_name(operator, named):
    with pytest.raises(Unsupported, match=named):
        lower(Around(operator), PORT)


def test_a_new_rule_cannot_ignore_an_argument(monkeypatch):
    monkeypatch.setitem(rules.RULES, "leaky_relu", lambda _, call, arguments: arguments["input"])
    with pytest.raises(Unsupported, match=r"leaky_relu with negative_slope=0\.2"):
        lower(Around(lambda x, gain: F.leaky_relu(x, 0.2)), PORT)
