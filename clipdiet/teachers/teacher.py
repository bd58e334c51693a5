"""What clipdiet needs from a teacher. Each library of models has one adapter that provides it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.cluster import Cluster
from clipdiet.data.prompts import rival_prompts
from clipdiet.errors import InputError
from clipdiet.runtime.encoder import Encoder, Vectors, as_texts, unit
from clipdiet.runtime.pixels import Pixels
from clipdiet.runtime.score_scale import ScoreScale
from clipdiet.runtime.tokens import Vocabulary
from clipdiet.teachers import clip_tokenizer
from clipdiet.teachers.cache import TeacherCache, cached_texts
from clipdiet.teachers.measure_scale import distance_and_lead
from clipdiet.teachers.names import Checkpoint

_PHOTOS_AT_ONCE = 32
_TEXTS_AT_ONCE = 1024
# bfloat16 pays for a batch of a real model. A single query keeps all its digits.
_BFLOAT16_BATCH = 8
_BFLOAT16_PARAMETERS = 20_000_000


@dataclass(frozen=True)
class TextLayers:
    """The layers at which a library's text tower is entered and pooled."""

    embedding: nn.Embedding
    """The token table."""
    final_norm: nn.Module | None
    """The last LayerNorm, if the embedding is taken at the end token. None if at a fixed place."""


class Teacher(Encoder):
    """A pretrained image-text model whose embeddings a student learns. `load_teacher` makes one.

    `space` goes into bundles, so local weights appear in it by their digest, never by their path.
    """

    model: nn.Module
    """The library's own, for inference."""
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    """The image tower takes `(pixels / 255 - mean) / deviation`."""

    def __init__(self, name: str, checkpoint: Checkpoint, cluster: Cluster | None) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.space = self.image_tower = checkpoint.space
        self._may_round = cluster is None or cluster.precision == "auto"
        self.cluster = cluster or Cluster("32-true")
        """It gives the device and the precision that the teacher runs in."""
        self.device = self.cluster.device

    @abstractmethod
    def image_features(self, pixels: Tensor) -> Tensor:
        """The library's image tower: normalised [n, 3, size, size] to [n, dim], of any length."""

    @abstractmethod
    def text_features(self, ids: Tensor) -> Tensor:
        """The library's text tower: ids [n, length] to [n, dim], of any length."""

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """The library's own token ids, padded, [n, length]."""

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """`tokenize` as data, for a bundle. Raises InputError if it cannot be put that way."""

    @property
    @abstractmethod
    def text_layers(self) -> TextLayers:
        """Raises InputError for a text tower that is of neither kind."""

    @abstractmethod
    def token_table(self) -> Tensor:
        """The input embeddings of the teacher's own tokens, [vocabulary, width]."""

    @property
    def logit_scale(self) -> float:
        """The factor from cosines to logits. Both libraries store its logarithm by this name."""
        return round(float(self.model.get_parameter("logit_scale").exp()), 1)

    @cached_property
    def rivals(self) -> Vectors:
        return unit(cached_texts(self, rival_prompts()).astype(np.float32))

    @cached_property
    def score_scale(self) -> ScoreScale:
        cache = TeacherCache(f"{self.space}|score scale", width=2)
        (row,) = cache.fetch([b""], lambda _: np.array([distance_and_lead(self, self.rivals)]))
        return ScoreScale(self.logit_scale, round(float(row[0]), 3), round(float(row[1]), 2))

    def token_embeddings(self) -> Tensor:
        """The input embedding of each of CLIP's tokens, which students use, [tokens, width].

        Where the teacher has another tokenizer, a token's row is the sum of its pieces' rows.
        """
        table = self.token_table()
        pieces = clip_tokenizer.pieces()
        if len(table) == len(pieces):
            return table
        # A word has other pieces at a text's start, which the teacher has seen less often.
        ids = self.tokenize([f"a {piece}" for piece in pieces])
        content = ~torch.isin(ids, self.tokenize(["a"]))
        return F.embedding_bag(ids, table, mode="sum", per_sample_weights=content.float())

    def encode_pixels(self, pixels: Pixels) -> Vectors:
        return self._in_batches(self._embed_pixels, pixels, _PHOTOS_AT_ONCE)

    def encode_texts(self, texts: Sequence[str]) -> Vectors:
        return self._in_batches(self._embed_texts, as_texts(texts), _TEXTS_AT_ONCE)

    def _embed_pixels(self, pixels: Pixels) -> Tensor:
        batch = torch.tensor(pixels, device=self.device) / 255
        batch = (batch - batch.new_tensor(self.mean)) / batch.new_tensor(self.deviation)
        return self.image_features(batch.permute(0, 3, 1, 2))

    def _embed_texts(self, texts: Sequence[str]) -> Tensor:
        parts = self.tokenize(texts).split(96)
        return torch.cat([self.text_features(ids.to(self.device)) for ids in parts])

    @torch.no_grad()
    def _in_batches(self, embed: Callable, items: Sequence[str] | Pixels, size: int) -> Vectors:
        vectors = np.empty((len(items), self.dim), np.float32)
        for start in range(0, len(items), size):
            with self._precision(len(items)):
                features = embed(items[start : start + size])
            vectors[start : start + size] = F.normalize(features.float()).cpu().numpy()
        return vectors

    def _precision(self, items: int) -> AbstractContextManager:
        if items >= _BFLOAT16_BATCH and self._gains_from_bfloat16:
            return torch.autocast("cpu", torch.bfloat16)
        return self.cluster.fabric.autocast()

    @cached_property
    def _gains_from_bfloat16(self) -> bool:
        is_large = sum(p.numel() for p in self.model.parameters()) >= _BFLOAT16_PARAMETERS
        is_free = self._may_round and self.device.type == "cpu"
        return is_large and is_free and torch.cpu._is_avx512_bf16_supported()

    @contextmanager
    def _loading(self, cause: str) -> Iterator[None]:
        """Turn whatever the hub, a file reader or torch raises into one message."""
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"teacher {self.name}: {cause} ({reason})") from error
