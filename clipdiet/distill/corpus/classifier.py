"""An ImageNet classifier as a second teacher: its classes, and its features of a run's photos."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet import progress
from clipdiet.data.disk_array import Positions, chunks, some
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.corpus.names import class_names, meaning
from clipdiet.distill.student.timm_models import load_timm
from clipdiet.errors import InputError
from clipdiet.runtime.pixels import Pixels
from clipdiet.teachers.cache import TeacherCache

# Enough for a regression on its features.
_MOST_PHOTOS, _PHOTOS_A_FEATURE = 16_000, 13
_PATCH = 16


@dataclass(frozen=True, eq=False)
class Classified:
    """What a classifier knows, for those of its classes whose names the corpus has."""

    names: Positions
    """The position of each class's name among the texts. Related classes lie together."""
    weights: Tensor
    """Its last layer, less the mean of all its classes, [classes, width]."""
    photos: Positions
    features: Tensor
    """That layer's input for each of `photos`, [photos, width]."""


def check_classifier(name: str) -> None:
    """Raise unless `name` is a timm classifier of one of ImageNet's sets of classes."""
    _synsets(name)


def classify(name: str, corpus: Corpus, device: torch.device) -> Classified:
    """Run the timm classifier `name` on some of the training photos, or read the teacher cache."""
    size = _PATCH * math.ceil(corpus.pixels.shape[0] / _PATCH)
    model = load_timm("classifier", name, size).eval().to(device)
    layer = model.get_classifier()
    if not isinstance(layer, nn.Linear):
        raise InputError(f"classifier {name}: does not end in one linear layer")
    cache = TeacherCache(f"classifier {name} at {size}", layer.in_features)
    photos = some(np.sort(corpus.train), min(_MOST_PHOTOS, _PHOTOS_A_FEATURE * layer.in_features))
    parts = []
    with progress.task("Classifier: photos", len(photos)) as advance:
        for part in chunks(photos, 16):
            pixels = corpus.pixels[part]
            keys = [hashlib.sha256(photo).digest() for photo in pixels]
            parts.append(cache.fetch(keys, lambda at, x=pixels: _features(model, x[at], size)))  # type: ignore[misc]
            advance(len(part))
    weights = layer.weight.detach().cpu()
    classes, names = _taught_classes(_synsets(name), layer.bias.detach().cpu(), corpus)
    features = torch.from_numpy(np.concatenate(parts)).float()
    return Classified(names, weights[classes] - weights.mean(0), photos, features)


def _synsets(name: str) -> list[str]:
    """The WordNet id of each of a classifier's classes."""
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    subset = config and infer_imagenet_subset(config.to_dict())
    if not subset:
        raise InputError(
            f"classifier {name}: timm has no such classifier of ImageNet's classes. "
            "To train without one, set losses.prototypes = 0."
        )
    return ImageNetInfo(subset).label_names()


@torch.no_grad()
def _features(model: Any, pixels: Pixels, size: int) -> np.ndarray:
    x = torch.tensor(pixels, device=model.get_classifier().weight.device) / 255
    x = (x - x.new_tensor(model.pretrained_cfg["mean"])) / x.new_tensor(model.pretrained_cfg["std"])
    x = F.interpolate(x.permute(0, 3, 1, 2), (size, size), mode="bicubic")
    return model.forward_head(model.forward_features(x), pre_logits=True).cpu().numpy()


def _taught_classes(
    synsets: list[str], bias: Tensor, corpus: Corpus
) -> tuple[Positions, Positions]:
    """The classes whose names the corpus trains on, and those names' positions.

    Of classes with one name it takes the commonest, which has the highest bias.
    """
    named = [at for at in bias.argsort().tolist() if synsets[at] in class_names()]
    positions = corpus.database.positions(meaning(class_names()[synsets[at]]) for at in named)
    classes = {
        p: at for p, at in zip(positions, named, strict=True) if 0 <= p < corpus.training_texts
    }
    names = sorted(classes, key=lambda position: synsets[classes[position]])
    return np.array([classes[position] for position in names]), np.array(names)
