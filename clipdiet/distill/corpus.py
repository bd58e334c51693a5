"""Everything that a run trains on, with the teacher's answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clipdiet import progress
from clipdiet.data.folders import Sample
from clipdiet.data.metrics import top_k
from clipdiet.data.split import Split, layout, near_duplicate_groups, split
from clipdiet.distill.teacher import Teacher
from clipdiet.distill.vocabulary import tokenizer_json
from clipdiet.errors import InputError, UnreadablePhoto
from clipdiet.runtime.encoder import Skipped, Vectors
from clipdiet.runtime.pixels import Pixels, load_many
from clipdiet.runtime.tokens import Tokenizer

_APT = 16
_VALIDATION_EVERY = 100


@dataclass(frozen=True, eq=False)
class Decoded:
    """The readable photos, decoded once into a file that is mapped and not held in memory."""

    samples: list[Sample]
    digests: list[bytes]
    pixels: Pixels
    layouts: Vectors
    skipped: list[Skipped]


@dataclass(frozen=True, eq=False)
class Corpus:
    pixels: Pixels
    photo_targets: Vectors
    split: Split
    texts: list[str]
    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    text_targets: Vectors
    captions: list[list[int]]
    """For each photo, the positions of its captions among `texts`."""
    apt_texts: NDArray[np.int64]
    """For each photo, the training texts that the teacher finds nearest."""
    training_texts: NDArray[np.int64]
    validation_texts: NDArray[np.int64]


def decode(samples: Sequence[Sample], digests: Sequence[bytes], size: int, file: Path) -> Decoded:
    kept, layouts, skipped = [], [], []
    with file.open("wb") as out, progress.task("Reading photos", len(samples)) as advance:
        for position, pixels in enumerate(load_many((s.path for s in samples), size)):
            if isinstance(pixels, UnreadablePhoto):
                skipped.append(Skipped(pixels.path, pixels.reason))
            else:
                out.write(pixels.tobytes())
                kept.append(position)
                layouts.append(layout(pixels))
            advance(1)
    if not kept:
        raise InputError(f"none of the photos can be read ({skipped[0].path}: {skipped[0].reason})")
    mapped = np.memmap(file, np.uint8, "r", shape=(len(kept), size, size, 3))
    return Decoded(
        [samples[i] for i in kept], [digests[i] for i in kept], mapped, np.stack(layouts), skipped
    )


def build_corpus(photos: Decoded, sentences: Sequence[str], teacher: Teacher) -> Corpus:
    """`sentences` belong to no photo. Any that repeats a caption kept for measuring is dropped."""
    photo_targets = teacher.cached_photos([s.path for s in photos.samples], photos.digests)
    dealt = split(near_duplicate_groups(photo_targets, photos.layouts), photos.digests)

    def captions_of(side: list[int]) -> list[str]:
        return [caption for photo in side for caption in photos.samples[photo].captions]

    reserved = set(map(_letters, captions_of(dealt.validation + dealt.held_out)))
    free = [text for text in dict.fromkeys(sentences) if _letters(text) not in reserved]
    validation = captions_of(dealt.validation) + free[_VALIDATION_EVERY - 1 :: _VALIDATION_EVERY]
    del free[_VALIDATION_EVERY - 1 :: _VALIDATION_EVERY]
    training = list(dict.fromkeys(captions_of(dealt.train) + free))
    texts = list(dict.fromkeys(training + validation + captions_of(dealt.held_out)))
    position = {text: i for i, text in enumerate(texts)}

    text_targets = teacher.cached_texts(texts)
    ids, lengths = Tokenizer(tokenizer_json())(texts)
    return Corpus(
        pixels=photos.pixels,
        photo_targets=photo_targets,
        split=dealt,
        texts=texts,
        ids=ids,
        lengths=lengths,
        text_targets=text_targets,
        captions=[[position[text] for text in sample.captions] for sample in photos.samples],
        apt_texts=top_k(photo_targets, text_targets[: len(training)], _APT),
        training_texts=np.arange(len(training)),
        validation_texts=np.array([position[text] for text in validation], np.int64),
    )


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text.casefold())
