"""The photos that a run keeps out of training, and what they say about a model."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from scipy import stats

from clipdiet.data.disk_array import Positions, some
from clipdiet.data.metrics import agreement, ranks, recall_both_ways, top_k
from clipdiet.data.prompts import subjects
from clipdiet.data.split import Split
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.corpus.database import SplitName, TextKind
from clipdiet.distill.student.student import Student
from clipdiet.runtime.bundle import Figures, Origin
from clipdiet.runtime.encoder import Encoder, Vectors
from clipdiet.runtime.pixels import Pixels
from clipdiet.runtime.tokens import Tokenizer

# The level of the t-test that a gain has to pass.
SIGNIFICANCE = 0.05
MOST_QUERIES = 3000
_FEW_QUERIES = 200
_MOST_NAMES = 50


@dataclass(frozen=True, eq=False)
class Embedded:
    """One model's unit vectors of a held-out set, [photos, dim] and [queries, dim]."""

    photos: Vectors
    queries: Vectors
    names: Vectors | None = None
    """Those of the set's names, if it has any."""

    def cosines(self, other: "Embedded") -> dict[str, float]:
        """Each tower's mean cosine with the other model's."""
        pairs = {"image": (self.photos, other.photos), "text": (self.queries, other.queries)}
        return {tower: round(float((a * b).sum(1).mean()), 5) for tower, (a, b) in pairs.items()}


@dataclass(frozen=True, eq=False)
class HeldOutSet:
    """The held-out photos, then the validation photos, with queries and the teacher's vectors."""

    pixels: Pixels
    held_out_count: int
    queries: list[str]
    owners: NDArray[np.int64]
    """The photo that each query was chosen for, or -1 for a query of the user's."""
    captioned: bool
    """Whether the queries are true captions of their owners."""
    teacher: Embedded
    names: tuple[str, ...] = ()
    """Bare names of everyday things, which the teacher sees in the held-out photos."""

    @classmethod
    def of(cls, corpus: Corpus, split: Split, unseen: bool = False) -> "HeldOutSet":
        """The photos that `split` reserves, with queries for them.

        The queries are captions, else the user's sentences, else the prompts nearest the photos.
        With `unseen` they are captions, or else texts that were kept out of training.
        """
        count = len(split.held_out)
        photos = np.concatenate([split.held_out, split.validation])
        captions = corpus.captions_of(photos)
        captioned = 2 * sum(len(own) > 0 for own in captions[:count]) >= count
        if captioned:
            asked = [(text, owner) for owner, own in enumerate(captions) for text in own]
        elif unseen and len(corpus.validation_texts):
            asked = _validation_texts(corpus)
        else:
            asked = _users_sentences(corpus) or _nearest_prompts(corpus, photos)
        texts, owners = np.array(asked, np.int64).T.copy()
        names = _names_shown(corpus, split.held_out)
        asked_for = (corpus.text_targets.unit(rows) for rows in (texts, names))
        teacher = Embedded(corpus.photo_targets.unit(photos), *asked_for)
        queries, bare = corpus.database.texts(texts), tuple(corpus.database.texts(names))
        return cls(corpus.pixels[photos], count, queries, owners, captioned, teacher, bare)

    def only_held_out(self) -> "HeldOutSet":
        """The set without the validation photos and their queries."""
        asked = self.owners < self.held_out_count
        return replace(
            self,
            pixels=self.pixels[: self.held_out_count],
            queries=[query for query, kept in zip(self.queries, asked, strict=True) if kept],
            owners=self.owners[asked],
            teacher=self.held_out_part(self.teacher),
        )

    def with_few_queries(self) -> "HeldOutSet":
        """The set for a text tower that is slow. Each photo keeps one of its captions."""
        if self.captioned:
            kept = np.unique(self.owners, return_index=True)[1]
        else:
            kept = some(np.arange(len(self.queries)), _FEW_QUERIES)
        teacher = replace(self.teacher, queries=self.teacher.queries[kept])
        queries = [self.queries[at] for at in kept]
        return replace(self, queries=queries, owners=self.owners[kept], teacher=teacher)

    def held_out_part(self, embedded: Embedded) -> Embedded:
        """The rows of `embedded` that belong to `only_held_out`."""
        return Embedded(
            embedded.photos[: self.held_out_count],
            embedded.queries[self.owners < self.held_out_count],
            embedded.names,
        )

    def embed(self, model: Encoder) -> Embedded:
        return self.embedded(model.encode_pixels(self.pixels), model.encode_texts)

    def embedded(self, photos: Vectors, embed_texts: Callable[[list[str]], Vectors]) -> Embedded:
        """A model's vectors of the photos, with what it makes of the queries and the names."""
        queries, names = np.split(embed_texts([*self.queries, *self.names]), [len(self.queries)])
        return Embedded(photos, queries, names if self.names else None)

    def embed_student(self, student: Student, tokenizer: Tokenizer, origin: Origin) -> Embedded:
        """The embeddings of a float `student`. An image tower that was never trained is not run."""
        is_teachers = origin.has_teachers_image_tower and not origin.is_trained_on
        photos = self.teacher.photos if is_teachers else student.encode_pixels(self.pixels)
        return self.embedded(photos, lambda texts: student.encode_tokens(*tokenizer(texts)))

    def figures(self, name: str, embedded: Embedded) -> Figures:
        """A model's overlap with the teacher, and its recall if the queries are captions."""
        truth, agreed = self._agreement(embedded)
        overlap = round(float(agreed.mean()), 4)
        figures = Figures(name, len(self.pixels), len(self.queries), truth.shape[1], overlap)
        if embedded.names is not None and self.teacher.names is not None:
            found = (top_k(x.names, x.photos, figures.k) for x in (embedded, self.teacher))  # type: ignore[arg-type]
            figures = replace(figures, name_overlap=round(float(agreement(*found).mean()), 4))
        if not self.captioned:
            return figures
        there, back = recall_both_ways(embedded.photos, embedded.queries, self.owners)
        return replace(figures, text_to_image=there, image_to_text=back)

    def quality(self, embedded: Embedded) -> float:
        """The held-out headline: text-to-image R@5 with captions, and the overlap without."""
        figures = self.only_held_out().figures("", self.held_out_part(embedded))
        return figures.text_to_image.r5 if figures.text_to_image else figures.overlap

    def prefers(self, new: Embedded, old: Embedded) -> bool:
        """Whether `new` beats `old` by more than chance, photo by photo, and loses no quality."""
        gains = self._credit(new) - self._credit(old)
        if not gains.any() or self.quality(new) < self.quality(old):
            return False
        needed = stats.t.isf(SIGNIFICANCE, len(gains) - 1) * gains.std(ddof=1) / len(gains) ** 0.5
        return bool(gains.mean() > needed)

    def _agreement(self, embedded: Embedded) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        # The first 10 of a dozen photos would agree whatever the model did.
        k = min(10, max(1, len(self.pixels) // 4))
        truth = top_k(self.teacher.queries, self.teacher.photos, k)
        return truth, agreement(top_k(embedded.queries, embedded.photos, k), truth)

    def _credit(self, embedded: Embedded) -> NDArray[np.floating]:
        """For each photo, how well it is found by the queries that should find it."""
        count = len(self.pixels)
        if self.captioned:
            found = ranks(embedded.queries, embedded.photos, self.owners, np.arange(count))
            return np.bincount(self.owners, 1 / (1 + found), count).astype(np.float64)
        truth, agreed = self._agreement(embedded)
        return np.bincount(truth[agreed], minlength=count).astype(np.float64)

    def save(self, path: Path) -> None:
        rest = json.dumps([self.held_out_count, self.queries, self.captioned, *self.names]).encode()
        vectors = {name: x for name, x in vars(self.teacher).items() if x is not None}
        arrays = {"pixels": self.pixels, "owners": self.owners, **vectors}
        # `save_file` would give it the mode of a temporary file, not the umask's.
        path.write_bytes(safetensors.numpy.save({**arrays, "rest": np.frombuffer(rest, np.uint8)}))

    @classmethod
    def load(cls, path: Path) -> "HeldOutSet":
        arrays = safetensors.numpy.load_file(path)
        count, queries, captioned, *names = json.loads(arrays["rest"].tobytes())
        teacher = Embedded(arrays["photos"], arrays["queries"], arrays.get("names"))
        return cls(
            arrays["pixels"], count, queries, arrays["owners"], captioned, teacher, (*names,)
        )


def _names_shown(corpus: Corpus, photos: Positions) -> Positions:
    """The positions of the everyday things that suit the most of `photos` best."""
    positions = corpus.database.positions(subjects()["things"])
    positions = positions[positions >= 0]
    best = top_k(corpus.photo_targets.unit(photos), corpus.text_targets.unit(positions), 1)
    counts = np.bincount(best[:, 0])
    return positions[np.argsort(-counts, kind="stable")[: min(_MOST_NAMES, (counts > 0).sum())]]


def _users_sentences(corpus: Corpus) -> list[tuple[int, int]]:
    """The positions of the user's sentences, each with -1 for its owner."""
    sentences = corpus.database.of_kind(TextKind.SENTENCE)
    return [(text, -1) for text in some(sentences, MOST_QUERIES)]


def _validation_texts(corpus: Corpus) -> list[tuple[int, int]]:
    """The positions of the user's sentences that did not train, or else of such prompts."""
    sentences = corpus.database.of_kind(TextKind.SENTENCE, SplitName.VALIDATION)
    enough = len(sentences) >= _FEW_QUERIES
    return [(text, -1) for text in some(sentences if enough else corpus.validation_texts, 1000)]


def _nearest_prompts(corpus: Corpus, photos: Positions) -> list[tuple[int, int]]:
    """The positions of the prompts nearest to `photos`, each with the first photo that has it."""
    prompts = set(corpus.database.of_kind(TextKind.PROMPT).tolist())
    owners: dict[int, int] = {}
    for owner, nearest in enumerate(corpus.nearest_texts[photos].tolist()):
        for text in prompts.intersection(nearest):
            owners.setdefault(text, owner)
    return sorted(owners.items())
