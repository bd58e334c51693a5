"""The student's first token table, cut down from the teacher's."""

import torch
from torch import Tensor
from torch.nn import functional as F

from clipdiet.distill import vocabulary
from clipdiet.distill.corpus import Corpus
from clipdiet.distill.teacher import Teacher

_FEWEST_WORDS = 2000


def initial_table(teacher: Teacher, corpus: Corpus, width: int) -> Tensor:
    """[vocabulary, width], with unit variance.

    The teacher's rows spread their variance over all their dimensions, so their own principal
    components keep little. What the teacher makes of a word is far more compact. Where the corpus
    has that, a row becomes its principal components, and other rows a linear prediction of them.
    """
    rows = F.normalize(_teacher_rows(teacher))
    rows -= rows.mean(0)
    position = {corpus.texts[i]: i for i in corpus.training_texts}
    known = {token: position[w] for w, token in vocabulary.whole_words().items() if w in position}
    if len(known) >= _FEWEST_WORDS:
        tokens, meanings = list(known), torch.from_numpy(corpus.text_targets[list(known.values())])
        meanings -= meanings.mean(0)
        x = rows[tokens]
        rows = rows @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ meanings)
        rows[tokens] = meanings
    variances, axes = torch.linalg.eigh(rows.T @ rows)
    # Half whitened, so that the few largest components do not take all of the 8-bit range.
    table = rows @ (axes / variances.clamp(min=1e-6) ** 0.25)[:, -width:]
    return F.pad(table / table.std(), (0, width - table.shape[1])).clamp(-5, 5)


def _teacher_rows(teacher: Teacher) -> Tensor:
    """A row for each of CLIP's tokens: the mean of the teacher's own, if it has other tokens."""
    table, pieces = teacher.token_table(), vocabulary.pieces()
    if getattr(teacher.tokenizer, "vocab_size", None) == len(pieces):
        return table
    ids = teacher.tokenizer(pieces)
    # Markers and padding are what the empty text has too.
    content = ~torch.isin(ids, teacher.tokenizer([""]))
    return F.embedding_bag(ids, table, mode="sum", per_sample_weights=content.float())
