"""Choose the codebook of a new gallery: a model's own, or one trained on the photos."""

from heapq import nsmallest
from itertools import chain
from pathlib import Path
from zlib import crc32

from clipdiet.data.prompts import few_prompts, generated_prompts
from clipdiet.data.walk import Exclusions, Walk, is_photo
from clipdiet.errors import InputError
from clipdiet.gallery.embedding import PhotoEmbedder
from clipdiet.quant.pq.train import MIN_VECTORS, train_codebook, usual_code_bytes
from clipdiet.runtime.bundle import Bundle
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.model import Model
from clipdiet.runtime.pq.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook

_TRAINING_PHOTOS = 4000


def choose_codebook(
    embedder: PhotoEmbedder,
    root: Path,
    exclusions: Exclusions,
    code_bytes: int | None,
    retrain: bool = False,
) -> Codebook:
    """The model's own if it has that size, and otherwise one trained on the photos in `root`."""
    encoder = embedder.encoder
    ready = None if retrain else _ready_codebook(encoder)
    if ready and code_bytes not in (None, ready.code_bytes):
        ready = None
    if ready and isinstance(encoder, Model):
        return ready
    photos = filter(is_photo, chain.from_iterable(Walk(exclusions).media(root)))
    sample = nsmallest(_TRAINING_PHOTOS, photos, key=lambda path: crc32(ascii(path).encode()))
    # A student's codebook knows only the directions that the student puts out, so a teacher's
    # gallery is better served by its own, given enough photos to train one.
    if ready and len(sample) < 4 * MIN_VECTORS:
        return ready
    if len(sample) < MIN_VECTORS:
        raise InputError(
            f"training a codebook takes {MIN_VECTORS} photos, and there are {len(sample)}. "
            "Use a bundle's own, without --code-bytes and --retrain."
        )
    vectors = embedder.sample(sorted(sample))
    is_student = isinstance(encoder, Model) and encoder.manifest.origin.preset != "full"
    queries = encoder.encode_sentences(generated_prompts() if is_student else few_prompts())
    return train_codebook(vectors, queries, code_bytes or usual_code_bytes(encoder.dim))


def _ready_codebook(encoder: Encoder) -> Codebook | None:
    """A bundle's own, or for a teacher that of its student in the package."""
    if isinstance(encoder, Model):
        return encoder.codebook
    student = Bundle.in_package(lambda manifest: manifest.origin.space == encoder.space)
    if student is None:
        return None
    return Codebook.from_files(student.read(CENTROIDS_FILE), student.read(TRANSFORMS_FILE))
