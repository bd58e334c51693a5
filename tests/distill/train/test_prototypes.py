import numpy as np
import torch

from clipdiet.data.disk_array import DiskArray
from clipdiet.distill.corpus.classifier import Classified
from clipdiet.distill.train.embedders import StandardisedHead
from clipdiet.distill.train.prototypes import Prototypes
from clipdiet.quant.graph import Node
from clipdiet.quant.qat.layers import Conv


def test_made_up_features_are_what_the_classifier_would_name_so(tmp_path):
    """The student's features are another mixture of the classifier's, which the test can undo."""
    torch.manual_seed(0)
    theirs, weights = torch.randn(2000, 64), torch.randn(40, 64)
    mixture = torch.linalg.qr(torch.randn(96, 64))[0].T
    ours = 5 + theirs @ mixture
    features = DiskArray(tmp_path / "features", "f4", (1, 1, 96))
    features.append(ours.numpy())
    layer = Conv(Node("head", "conv", (), (1, 1, 8)), torch.ones(8, 96, 1, 1), torch.zeros(8))
    classified = Classified(100 + np.arange(40), weights, np.arange(2000), theirs)

    made_up, names = Prototypes(classified, features, StandardisedHead(layer, ours, 0)).draw(
        64, np.random.default_rng(0)
    )
    assert len(set(names)) == len(names) > 16
    assert (((made_up - 5) @ mixture.T @ weights.T).argmax(1) + 100).tolist() == names.tolist()
    assert 0.9 < (made_up - 5).norm(dim=1).mean() / (ours - 5).norm(dim=1).mean() < 1.1
