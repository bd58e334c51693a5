import numpy as np
import torch
from torch import nn

from clipdiet.data.metrics import top_k
from clipdiet.distill.student.architectures import HubnessCorrection
from clipdiet.distill.train.hubness import fit_hubness_correction
from clipdiet.quant.graph import Input
from clipdiet.quant.lowering.trace import lower
from clipdiet.runtime.encoder import unit
from tests.vectors import draw


def test_the_correction_finds_more_of_the_unseen_photos():
    torch.manual_seed(0)
    head = nn.Linear(64, 64, bias=False)
    nn.init.eye_(head.weight)
    network = lower(
        nn.Sequential(nn.Flatten(), head, HubnessCorrection(64)), (Input("pixels", (1, 1, 64)),)
    )
    gallery, queries = draw(500, seed=1), draw(3000, kind="text", seed=1)

    def found():
        with torch.no_grad():
            vectors = unit(network({"pixels": torch.tensor(gallery)[:, None, None]}).numpy())
        return np.bincount(top_k(queries, vectors, 5).ravel(), minlength=500)

    before = found()
    fit_hubness_correction(
        network, torch.tensor(draw(1000)), torch.tensor(draw(3000, kind="text")), 1, 0.02
    )
    assert found().max() < before.max() / 3 and (found() == 0).sum() < (before == 0).sum() / 3
