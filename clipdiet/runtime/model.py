"""`Model`: a loaded bundle, which embeds photos and sentences without torch."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from clipdiet.errors import CpuFallback, Damaged, InputError
from clipdiet.runtime.backends import (
    Accelerator,
    Backend,
    Feed,
    Runner,
    open_coreml,
    open_onnx,
    open_tflite,
)
from clipdiet.runtime.bundle import (
    SUFFIXES,
    TOKEN_ROWS_FILE,
    TOKEN_TABLE_FILE,
    Bundle,
)
from clipdiet.runtime.encoder import Encoder, Vectors, as_texts, unit
from clipdiet.runtime.pixels import Pixels
from clipdiet.runtime.pq.codebook import CENTROIDS_FILE, TRANSFORMS_FILE, Codebook
from clipdiet.runtime.score_scale import CLIP_SCALE, STUDENT_SCALE, ScoreScale
from clipdiet.runtime.tokens import Tokenizer
from clipdiet.storage import StrPath


class Model(Encoder):
    """Runs a bundle's two towers. Threads may share it.

    It reads its files once, so those of a rebuilt bundle cannot mix in.
    """

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        threads: int | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        manifest = bundle.manifest
        if backend not in SUFFIXES:
            raise InputError(f"backend must be one of {', '.join(SUFFIXES)}, not {backend!r}")
        if backend not in manifest.formats:
            raise InputError(
                f"{bundle.folder}: has no {backend} files, only {', '.join(manifest.formats)}. "
                f"`clipdiet export` writes the other formats from it."
            )
        self.bundle = bundle
        self.manifest = manifest
        self.backend = backend
        self.dim = manifest.dim
        self.image_size = manifest.image_size
        self.image_filter = manifest.image_filter
        self.space = manifest.origin.space
        self.image_tower = manifest.image.fingerprint
        with ThreadPoolExecutor(1) as pool:  # The tokenizer takes longer to load than the towers.
            tokenizer = pool.submit(bundle.read_vocabulary().tokenizer)
            self._image = self._open("image", threads, accelerator)
            self._text = self._open("text", threads, accelerator)
        self.tokenizer = tokenizer.result()
        self.exact = self._image.exact and self._text.exact
        self.fallback = _describe_fallback({"image": self._image, "text": self._text})
        """None unless an accelerator was asked for, and does not do all the work."""
        if self.fallback:
            warnings.warn(self.fallback, CpuFallback, stacklevel=3)
        self._table = _read_token_table(bundle)
        if manifest.text_spec.pad_id >= len(self._table):
            raise Damaged(f"{bundle.folder}: the bundle is damaged (its pad_id is no token)")
        names = (CENTROIDS_FILE, TRANSFORMS_FILE) if manifest.codebook else ()
        self._codebook_files = [bundle.read(name) for name in names]
        self._rivals = bundle.read_rivals()

    @classmethod
    def load(
        cls,
        source: StrPath = "starter",
        backend: Backend | None = None,
        threads: int | None = None,
        accelerator: Accelerator | str | None = None,
    ) -> "Model":
        """Load a bundle's folder, `starter` or `small`. `backend` is ONNX if the bundle has it."""
        bundle = Bundle.open(source)
        target = Accelerator(accelerator) if isinstance(accelerator, str) else accelerator
        return cls(bundle, backend or (*bundle.manifest.formats, "onnx")[0], threads, target)

    def _open(self, tower: str, threads: int | None, accelerator: Accelerator | None) -> Runner:
        name = tower + SUFFIXES[self.backend]
        if self.backend == "coreml":
            self.bundle.check()
            return open_coreml(self.bundle.folder / name, accelerator)
        opener = open_onnx if self.backend == "onnx" else open_tflite
        return opener(self.bundle.read(name), threads, accelerator)

    @cached_property
    def codebook(self) -> Codebook:
        """The bundle's codebook, from which an `Index` is created."""
        return Codebook.from_files(*self._codebook_files)

    @property
    def score_scale(self) -> ScoreScale:
        usual = CLIP_SCALE if self.manifest.origin.has_teachers_image_tower else STUDENT_SCALE
        return self.manifest.score_scale or usual

    @property
    def rivals(self) -> Vectors | None:
        return self._rivals

    def encode_pixels(self, pixels: Pixels) -> Vectors:
        expected = (self.image_size, self.image_size, 3)
        if pixels.dtype != np.uint8 or pixels.shape[1:] != expected:
            raise InputError(f"pixels must be uint8 [n, {', '.join(map(str, expected))}]")
        outputs = [self._image({"pixels": photo[None]}) for photo in pixels]
        return self._unit_vectors(outputs, self.manifest.image.output.zero_point)

    def encode_texts(self, texts: Sequence[str]) -> Vectors:
        outputs = map(self._text, text_feeds(as_texts(texts), self.tokenizer, self._table))
        return self._unit_vectors(outputs, self.manifest.text.output.zero_point)

    def _unit_vectors(self, outputs: Iterable[np.ndarray], zero_point: int) -> Vectors:
        steps = np.array(list(outputs), np.float32).reshape(-1, self.dim)
        return unit(steps if self.backend == "coreml" else steps - zero_point)


def _describe_fallback(towers: dict[str, Runner]) -> str | None:
    on_cpu = [f"{name} tower: {run.fallback}" for name, run in towers.items() if run.fallback]
    return f"work fell back to the CPU ({'; '.join(on_cpu)})" if on_cpu else None


def _read_token_table(bundle: Bundle) -> np.ndarray:
    """The embedding of each token id, int8 [vocabulary, width]. A whole table is not copied."""
    width = bundle.manifest.text.inputs[0].shape[-1]
    table = np.frombuffer(bundle.read(TOKEN_TABLE_FILE), np.int8).reshape(-1, width)
    if TOKEN_ROWS_FILE in bundle.manifest.files:  # Tokens share rows.
        return table[np.frombuffer(bundle.read(TOKEN_ROWS_FILE), np.uint16)]
    return table


def text_feeds(texts: Sequence[str], tokenizer: Tokenizer, table: np.ndarray) -> Iterator[Feed]:
    """The text tower's inputs for each sentence."""
    for ids, length in zip(*tokenizer(texts), strict=True):
        mask = (np.arange(len(ids)) < length).astype(np.uint8)
        yield {"tokens": table[ids][None], "mask": mask[None]}
