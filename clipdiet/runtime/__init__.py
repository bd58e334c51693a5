"""Run a bundle and search an index, with neither torch nor faiss."""

from clipdiet.runtime.backends import Accelerator
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.index.index import Index
from clipdiet.runtime.index.updates import Updates
from clipdiet.runtime.kernel import kernel_name
from clipdiet.runtime.latency import load_within
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import load_pixels
from clipdiet.runtime.pq.codebook import Codebook

__all__ = [
    "Accelerator",
    "Classifier",
    "Codebook",
    "Index",
    "Model",
    "Updates",
    "kernel_name",
    "load_pixels",
    "load_within",
]
