"""Make a classifier's image tower from a timm backbone alone, calibrated on the user's examples."""

import hashlib

import numpy as np
import torch

from clipdiet import progress
from clipdiet.calibration.quantize import quantize
from clipdiet.calibration.samples import photo_batches
from clipdiet.distill.student.architectures import image_network
from clipdiet.distill.student.student import head_of
from clipdiet.distill.student.timm_models import timm_terms
from clipdiet.inspection import synthetic
from clipdiet.inspection.task import Task
from clipdiet.inspection.tower import ImageTower
from clipdiet.quant.reshape_graph import pruned
from clipdiet.runtime.bundle import Ingredient

# Patches of 14, 16 and 32 pixels all divide it.
_SIZE = 224
_TILES = 16
# Calibration weighs each error by its effect on the output, which is a random projection here.
_DIM = 256


def backbone_tower(name: str, task: Task) -> ImageTower:
    """The 8-bit tower of the timm model `name`, as far as its pooled features."""
    with torch.random.fork_rng(), progress.task("Calibrating the backbone", 1) as advance:
        torch.manual_seed(0)
        network = image_network(name, _SIZE, _DIM)
        tiles = list(task.some_tiles(_TILES, _SIZE, "bicubic"))
        # The ranges must hold defects and other light too.
        changes = synthetic.damaged, synthetic.recaptured
        varied = [changes[turn % 2](tiles[turn % len(tiles)], turn // 2) for turn in range(_TILES)]
        pictures = np.random.default_rng(0).permutation(np.concatenate([*tiles, *varied]))
        quantize(network, photo_batches(pictures))
        advance(1)
    graph = pruned(network.to_graph(), head_of(network.topology).inputs)
    fingerprint = hashlib.sha256(graph.to_bytes()).hexdigest()
    ingredients = (Ingredient("backbone", name, timm_terms(name)),)
    return ImageTower(graph, _SIZE, "bicubic", fingerprint, ingredients)
