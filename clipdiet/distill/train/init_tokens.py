"""The student's first token table, cut down from the teacher's."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from clipdiet.data.disk_array import chunks, some
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.presets import TextShape
from clipdiet.teachers import clip_tokenizer
from clipdiet.teachers.teacher import Teacher

_FEWEST_WORDS = 2000
_MOST_SAMPLES = 10_000
_PRIOR, _COMMON = 4, 15_000


def initial_table(
    teacher: Teacher, corpus: Corpus, shape: TextShape
) -> tuple[Tensor, NDArray, Tensor]:
    """Make a table for CLIP's tokens. The result is as that of `table_from_rows`."""
    table, wide = _whole_table(teacher, corpus, shape.token_width)
    kept, rows = _share_rows(F.normalize(wide), corpus, shape.token_rows)
    return table[kept], rows, wide[kept] / wide[kept].std()


def table_from_rows(
    teacher_rows: Tensor, corpus: Corpus, shape: TextShape
) -> tuple[Tensor, NDArray, Tensor]:
    """Make a table for the teacher's own tokens, from the principal components of their rows.

    Returns the table, the row of each token, and the teacher's rows of those tokens that have one.
    """
    standard = F.normalize(teacher_rows)
    standard -= standard.mean(0)
    standard /= standard.std()
    axes = torch.linalg.eigh(standard.T @ standard)[1][:, -shape.token_width :]
    table = standard @ axes
    table = F.pad(table / table.std(), (0, shape.token_width - table.shape[1])).clamp(-6, 6)
    kept, rows = _share_rows(F.normalize(table), corpus, shape.token_rows)
    return table[kept], rows, standard[kept]


def token_counts(corpus: Corpus, tokens: int) -> NDArray[np.int64]:
    """How often the training texts have each token."""
    counts = np.zeros(tokens, np.int64)
    for part in chunks(corpus.training_texts, 65_536):
        counts += np.bincount(corpus.ids[part].ravel(), minlength=tokens)
    return counts


def _share_rows(table: Tensor, corpus: Corpus, count: int) -> tuple[NDArray, NDArray[np.uint16]]:
    """The `count` tokens that get rows of their own, and the row of each token.

    They are those that the corpus uses most. Each of the others, which are mostly hashtags and
    rare names, takes the row that is nearest to what its own would be.
    """
    # A vocabulary numbers its tokens from the commonest on, after the single bytes.
    prior = _PRIOR * np.exp(-np.arange(len(table)) / _COMMON)
    kept = np.sort(np.argsort(-(token_counts(corpus, len(table)) + prior), kind="stable")[:count])
    others = np.setdiff1d(np.arange(len(table)), kept)
    rows = np.empty(len(table), np.uint16)
    rows[kept] = np.arange(len(kept))
    for part in chunks(others, 1024):
        rows[part] = torch.cdist(table[part], table[kept]).argmin(1)
    return kept, rows


def _whole_table(teacher: Teacher, corpus: Corpus, width: int) -> tuple[Tensor, Tensor]:
    """A row for every token, [vocabulary, width], with unit variance, and the rows that it narrows.

    The teacher's rows spread their variance over all their dimensions, so their own principal
    components keep little. What the teacher makes of a word is far more compact. Where the corpus
    has that, it is the word's row, and other rows are a linear prediction of it from the teacher's.
    """
    rows = F.normalize(teacher.token_embeddings())
    rows -= rows.mean(0)
    weights = torch.ones(len(rows))
    words = clip_tokenizer.whole_words()
    found = zip(words.values(), corpus.database.positions(words).tolist(), strict=True)
    known = {token: position for token, position in found if 0 <= position < corpus.training_texts}
    if len(known) >= _FEWEST_WORDS:
        tokens = list(known)
        x = rows[tokens]
        meanings, visual = _visual_meanings(corpus, list(known.values()))
        rows = rows @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ meanings)
        rows[tokens] = meanings
        weights = torch.zeros(len(rows)).index_copy(0, torch.tensor(tokens), visual / visual.mean())
    variances, axes = torch.linalg.eigh((rows.T * weights) @ rows)
    # Half whitened, so that the few largest components do not take all of the 8-bit range.
    table = rows @ (axes / variances.clamp(min=1e-9) ** 0.25)[:, -width:]
    return F.pad(table / table.std(), (0, width - table.shape[1])).clamp(-6, 6), rows


def _visual_meanings(corpus: Corpus, words: list[int]) -> tuple[Tensor, Tensor]:
    """The words' embeddings, stretched where photos and captions differ, and a weight for each.

    Most of the vocabulary is names and abstractions, which differ along directions that no photo
    has. Left alone, those would fill the table. A word weighs more the better some photo shows it.
    """
    photos = torch.from_numpy(corpus.photo_targets.unit(corpus.train[:_MOST_SAMPLES]))
    phrases = some(np.setdiff1d(np.arange(corpus.training_texts), words), _MOST_SAMPLES)
    spreads = [
        torch.cov(x.T) for x in (photos, torch.from_numpy(corpus.text_targets.unit(phrases)))
    ]
    variances, axes = torch.linalg.eigh(
        spreads[0] / spreads[0].trace() + 0.3 * spreads[1] / spreads[1].trace()
    )
    meanings = torch.from_numpy(corpus.text_targets.unit(words))
    meanings -= meanings.mean(0)
    shown = torch.cat(
        [(part @ (photos - photos.mean(0)).T).amax(1) for part in meanings.split(1024)]
    )
    return meanings @ (axes * variances.clamp(min=1e-6) ** 0.25), shown**4 + 1e-12
