"""Gather a run's sentences, embed them with the teacher, and find those nearest each photo."""

import hashlib
import re
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from clipdiet import progress
from clipdiet.cluster import RowWork
from clipdiet.data.disk_array import chunks, some
from clipdiet.data.sentences import Sentence
from clipdiet.data.split import Split
from clipdiet.distill.corpus.augment import reword
from clipdiet.distill.corpus.corpus import NEAREST_TEXTS, CorpusFiles
from clipdiet.distill.corpus.database import SplitName, TextKind
from clipdiet.distill.recipe import Recipe
from clipdiet.teachers.cache import cached_texts
from clipdiet.teachers.teacher import Teacher

_VALIDATION_EVERY = 100
_MOST_CANDIDATES = {
    TextKind.PROMPT: 100_000,
    TextKind.SENTENCE: 15_000,
    TextKind.CAPTION: 15_000,
}
_CHUNK = 1024


def gather(
    files: CorpusFiles,
    splits: Sequence[Split],
    sentences: Iterable[tuple[Sentence, TextKind]],
    recipe: Recipe,
) -> None:
    """Number all texts: the captions, the `sentences` that belong to no photo, and rewordings.

    A text that repeats a caption which is kept for measuring is dropped. A translation goes where
    its twin does.
    """
    with files.database.adding_texts(splits) as pool:
        reserved = {_letters(text) for text in pool.reserved_captions()}
        for sentence, kind in sentences:
            meaning = sentence.twin or sentence.text
            if not (reserved and reserved & {_letters(sentence.text), _letters(meaning)}):
                side = SplitName.TRAIN if sentence.always_trains else _split_of(meaning)
                pool.add(sentence, kind, side)
        if recipe.augment.rewordings:
            pool.add_variants(lambda text: _variant(text, reserved, recipe))
        pool.finish(files.captions, files.caption_ends)


def embed(files: CorpusFiles, teacher: Teacher, encode: RowWork) -> None:
    """Write each text's token ids and teacher embedding. `encode` does those not in the cache."""
    tokenizer = files.vocabulary.tokenizer()
    count = files.database.count_texts()
    with progress.task("Teacher: sentences", count) as advance:
        for part in chunks(count, _CHUNK * teacher.cluster.size):
            texts = files.database.texts(part)
            files.text_targets.append(cached_texts(teacher, files.database.twins(texts), encode))
            ids, lengths = tokenizer(texts)
            files.ids.append(ids)
            files.lengths.append(lengths)
            advance(len(part))


def find_nearest(files: CorpusFiles, photos: int, device: torch.device) -> None:
    """Write, for each photo, the training texts that the teacher puts nearest to it.

    Half are prompts, which a whole sentence about the photo would otherwise always beat.
    """
    prompts, *others = (
        some(files.database.without_twins(kind), most) for kind, most in _MOST_CANDIDATES.items()
    )
    sentences = np.concatenate(others)
    groups = [prompts, sentences] if len(sentences) else [prompts]
    count = NEAREST_TEXTS // len(groups)
    tables = [torch.from_numpy(files.text_targets.unit(group)).to(device) for group in groups]
    with progress.task("Matching sentences to photos", photos) as advance:
        for part in chunks(photos, 256):
            vectors = torch.from_numpy(files.photo_targets.unit(part)).to(device)
            found = []
            for positions, table in zip(groups, tables, strict=True):
                best = (vectors @ table.T).topk(min(count, len(table))).indices.cpu().numpy()
                found.append(positions[best[:, np.arange(count) % best.shape[1]]])
            files.nearest_texts.append(np.hstack(found))
            advance(len(part))


def _split_of(text: str) -> SplitName:
    """Single words always train, since nothing else could teach them."""
    chosen = " " in text and int.from_bytes(_seed(text, 0)) % _VALIDATION_EVERY == 0
    return SplitName.VALIDATION if chosen else SplitName.TRAIN


def _variant(text: str, reserved: set[str], recipe: Recipe) -> str | None:
    seed = _seed(text, recipe.seed + 1)
    if int.from_bytes(seed) / 2**256 >= recipe.augment.rewordings:
        return None
    changed = reword(text, seed, recipe.augment)
    return None if _letters(changed) in reserved else changed


def _seed(text: str, number: int) -> bytes:
    return hashlib.sha256(f"{number} {text}".encode()).digest()


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text.casefold())
