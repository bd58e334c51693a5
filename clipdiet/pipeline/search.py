"""`clipdiet search`: the photos of a gallery that match a sentence or another photo."""

from dataclasses import dataclass
from pathlib import Path

from clipdiet.errors import InputError
from clipdiet.pipeline.index import gallery_model
from clipdiet.pipeline.models import ModelSource, load_model
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.catalogue import Catalogue
from clipdiet.runtime.index import Index
from clipdiet.runtime.kernel import kernel_name
from clipdiet.runtime.pixels import Photo
from clipdiet.storage import StrPath


@dataclass(frozen=True)
class Hit:
    path: str
    score: float
    """The cosine, as the photo's code estimates it."""


@dataclass(frozen=True)
class Found:
    hits: tuple[Hit, ...]
    kernel: str


def search(
    gallery: StrPath,
    text: str | None = None,
    *,
    image: Photo | None = None,
    k: int = 10,
    model: ModelSource | None = None,
    backend: Backend | None = None,
) -> Found:
    """The best `k` photos for `text` or for `image`.

    The query is embedded by the gallery's own towers, or by any `model` of the same space.
    """
    if (text is None) == (image is None):
        raise InputError("search needs either a text or --image, and not both")
    if text is not None and not text.strip():
        raise InputError("the text to search for is empty")
    folder = Path(gallery)
    with Index.open(folder) as codes, Catalogue.open(folder) as catalogue:
        encoder = load_model(model, backend) if model else gallery_model(folder, backend)
        query = (
            encoder.encode_texts([text or ""]) if image is None else encoder.encode_images([image])
        )
        (scores,), (ids,) = codes.search(query, min(k, max(1, len(codes))), encoder)
        paths = map(catalogue.path, ids.tolist())
        hits = [
            Hit(path, round(float(s), 5)) for path, s in zip(paths, scores, strict=True) if path
        ]
    return Found(tuple(hits), kernel_name())
