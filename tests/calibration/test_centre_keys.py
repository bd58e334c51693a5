import pytest
import torch
from torch import nn

from clipdiet.calibration.centre_keys import centre_keys
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower


class Attention(nn.Module):
    """Its keys share an offset. With `tied`, they are its values too."""

    def __init__(self, tied):
        super().__init__()
        torch.manual_seed(0)
        self.queries, self.keys, self.values = (nn.Linear(8, 8) for _ in range(3))
        nn.init.constant_(self.keys.bias, 20)
        self.tied = tied

    def forward(self, x):
        x = x.flatten(2).mT
        keys = self.keys(x)
        weights = (self.queries(x) @ keys.mT).softmax(-1)
        return (weights @ (keys if self.tied else self.values(x))).flatten(1)


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_the_scores_shrink_and_the_result_stays(tied):
    network = lower(Attention(tied), (Input("features", (4, 4, 8)),))
    batch = {"features": torch.randn(8, 4, 4, 8)}
    scores = next(node.inputs[0] for node in network.topology.nodes if node.op == "softmax")

    def measure():
        return network(batch), network.compute(batch, [scores])[scores].abs().max()

    result, largest = measure()
    centre_keys(network, [batch])
    new_result, new_largest = measure()
    torch.testing.assert_close(new_result, result, atol=1e-4, rtol=0)
    assert new_largest == largest if tied else new_largest < largest / 5
