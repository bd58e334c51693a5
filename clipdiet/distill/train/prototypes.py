"""Made-up features of things that no training photo shows, from what a classifier knows of them.

A class's weights say which way a photo's features lie when it shows that class. A regression over
real photos carries that direction from the classifier's features to the student's. A real photo's
features, moved along it, then stand in for a photo of the class.
"""

import numpy as np
import torch
from torch import Tensor, nn

from clipdiet.data.disk_array import DiskArray, Positions
from clipdiet.distill.corpus.classifier import Classified
from clipdiet.distill.train.embedders import StandardisedHead

_RIDGE = 0.05
# The class's part of made-up features, where they and a real photo's have a length of 1.
_CLASS_PART = 0.7
_MOST_PHOTOS = 4096
# So many related classes are drawn together, since those are the hard ones to tell apart.
_RELATED = 8


class Prototypes(nn.Module):
    """Draws made-up inputs for a head, each with the name of its class."""

    directions: Tensor
    photos: Tensor

    def __init__(self, classified: Classified, features: DiskArray, head: StandardisedHead) -> None:
        """`features` are the head's inputs for the corpus."""
        super().__init__()
        self.names = classified.names
        ours = torch.from_numpy(features[classified.photos]).flatten(1).float() - head.mean
        theirs = classified.features - classified.features.mean(0)
        variances, axes = torch.linalg.eigh(theirs.T @ theirs / len(theirs))
        variances = variances.clamp(min=0)
        # Weights that were learnt on correlated features lie between a class's mean and the
        # whitened mean, so the square root of the covariance brings them near the mean.
        gains = variances.sqrt() / (variances + _RIDGE * variances.mean() + 1e-12)
        directions = classified.weights @ (axes * gains) @ axes.T @ (theirs.T @ ours)
        usual = (ours / head.deviation).norm(dim=1).mean()
        lengths = (directions / head.deviation).norm(dim=1, keepdim=True).clamp(min=1e-12)
        directions *= _CLASS_PART * usual / lengths
        photos = head.mean + (1 - _CLASS_PART**2) ** 0.5 * ours[:_MOST_PHOTOS]
        self.register_buffer("directions", directions, persistent=False)
        self.register_buffer("photos", photos, persistent=False)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Positions]:
        """Up to `count` features, [n, width], of different classes, and their names' positions."""
        starts = rng.integers(len(self.names), size=max(1, count // _RELATED))
        classes = np.unique((starts[:, None] + np.arange(_RELATED)) % len(self.names))
        photos = rng.integers(len(self.photos), size=len(classes))
        return self.directions[classes] + self.photos[photos], self.names[classes]
