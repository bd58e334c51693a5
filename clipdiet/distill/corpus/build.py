"""Make a run's corpus, or open the one that a stopped run left."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from clipdiet.cluster import RowWork
from clipdiet.data.disk_array import some
from clipdiet.data.sentences import Sentence
from clipdiet.data.shards import Source
from clipdiet.data.split import Split
from clipdiet.distill.corpus import texts
from clipdiet.distill.corpus.corpus import Corpus, CorpusFiles
from clipdiet.distill.corpus.database import TextKind
from clipdiet.distill.corpus.layer_features import LayerRecorder
from clipdiet.distill.corpus.photos import PhotoWriter
from clipdiet.distill.recipe import Recipe
from clipdiet.errors import Skipped
from clipdiet.runtime.pixels import Filter
from clipdiet.runtime.tokens import Vocabulary
from clipdiet.storage import replacing, sync
from clipdiet.teachers.teacher import Teacher

_MOST_VALIDATION_TEXTS = 3000


def build_corpus(
    folder: Path,
    sources: Sequence[Source],
    sentences: Callable[[CorpusFiles], Iterable[tuple[Sentence, TextKind]]],
    image_size: int,
    image_filter: Filter,
    vocabulary: Vocabulary,
    teacher: Teacher,
    recipe: Recipe,
) -> Corpus:
    """Write the corpus to `folder`, unless a finished one is there, and open it.

    `sentences` gives the texts that belong to no photo, once the photos are in the database.
    The first process does all the writing, and the others only help to run the teacher.
    """
    needs_layers = recipe.losses.need_layer_features
    recorder = LayerRecorder(teacher, recipe.hint_layers) if needs_layers else None
    files = CorpusFiles.at(folder, image_size, teacher.dim, recorder, vocabulary)
    photos = PhotoWriter(files, teacher, recorder, image_filter)
    summary = folder / "summary.pt"

    def write_and_open(run_on_photos: RowWork, run_on_texts: RowWork) -> Corpus:
        if summary.exists():
            return _open(files, summary)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        skipped = photos.decode(sources)
        count = len(photos.signatures)
        photos.embed(run_on_photos)
        splits = photos.split()
        photos.add_views(np.concatenate([split.train for split in splits]), recipe)
        texts.gather(files, splits, sentences(files), recipe)
        photos.embed(run_on_photos)
        photos.add_copies(recipe)
        texts.embed(files, teacher, run_on_texts)
        photos.remove_scratch_files()
        texts.find_nearest(files, count, teacher.device)
        _commit(summary, count, splits, skipped)
        return _open(files, summary)

    return teacher.cluster.first(write_and_open, photos.run_teacher, teacher.encode_texts)


def _commit(summary: Path, photos: int, splits: Sequence[Split], skipped: list[Skipped]) -> None:
    """Write the summary, which marks the corpus as finished, once all else is on the disk."""
    for path in summary.parent.iterdir():
        sync(path)
    tensors = [[torch.from_numpy(rows) for rows in vars(split).values()] for split in splits]
    with replacing(summary) as file:
        torch.save((photos, tensors, [asdict(entry) for entry in skipped]), file)


def _open(files: CorpusFiles, summary: Path) -> Corpus:
    photos, tensors, skipped = torch.load(summary, weights_only=True)
    own, general = (Split(*(rows.numpy() for rows in split)) for split in tensors)
    return Corpus(
        **vars(files),
        photos=photos,
        split=own,
        general=general,
        training_texts=files.database.count_training_texts(),
        validation_texts=some(files.database.validation_texts(), _MOST_VALIDATION_TEXTS),
        skipped=[Skipped(**entry) for entry in skipped],
    )
