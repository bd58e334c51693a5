"""Run a bundle and search an index, with neither torch nor faiss."""

from clipdiet.runtime.backends import Accelerator
from clipdiet.runtime.choice import load_within
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.codebook import Codebook
from clipdiet.runtime.index import Index
from clipdiet.runtime.kernel import kernel_name
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import load_pixels
from clipdiet.runtime.updates import Updates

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
