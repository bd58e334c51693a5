"""The texts that a run makes up for itself, so that it needs none from the user."""

import json
import re
from collections.abc import Iterator

from clipdiet.data import wordnet
from clipdiet.data.prompts import few_prompts, generated_prompts, prompt, wordings
from clipdiet.data.sentences import Sentence
from clipdiet.distill.corpus.names import meaning, taught_names
from clipdiet.distill.recipe import Recipe
from clipdiet.runtime.tokens import Vocabulary
from clipdiet.teachers.clip_tokenizer import whole_words
from clipdiet.teachers.from_open_clip import IMAGENET_CLASSES

# A token that is a whole word: after SentencePiece's mark, before CLIP's, or Chinese or Japanese.
_WORD = re.compile(r"▁([^\W\d_]{3,})|([a-z]{3,})</w>|([\u30a0-\u30ff\u4e00-\u9fff]{2,})")


def for_calibration() -> list[Sentence]:
    """For a text tower that is the teacher's, and needs ranges and a codebook alone."""
    return list(map(Sentence, few_prompts()))


def for_student(recipe: Recipe, with_vocabulary: bool) -> list[Sentence]:
    """For `tiny` and `small`: prompts and ImageNet's classes or, if asked, a whole vocabulary.

    Captions hold a few thousand words. A text tower that trains learns the others from these.
    """
    if not with_vocabulary:
        return list(map(Sentence, [*generated_prompts(), *map(meaning, _objects())]))
    words = list(whole_words())[: recipe.vocabulary_words]
    return [*taught_names(recipe.nouns), *map(Sentence, [*generated_prompts(), *words])]


def for_base(recipe: Recipe, vocabulary: Vocabulary) -> list[Sentence]:
    """For `base`: prompts, names of things, and the words of the teacher's own `vocabulary`.

    The teacher is slow, so it embeds one wording of a name, and the others are taught the same.
    """
    sentences = list(map(Sentence, generated_prompts()))
    for turn, name in enumerate(_objects()):
        sentences += _with_twin(prompt(name, turn), wordings(name))
    for turn, noun in enumerate(wordnet.things()[: recipe.nouns]):
        sentences += _with_twin(prompt(noun, turn), [noun])
    return sentences + list(map(Sentence, _words(vocabulary)[: recipe.vocabulary_words]))


def _objects() -> list[str]:
    return [name.lower() for name in IMAGENET_CLASSES]


def _with_twin(embedded: str, others: list[str]) -> Iterator[Sentence]:
    yield Sentence(embedded)
    yield from (Sentence(other, embedded) for other in others if other != embedded)


def _words(vocabulary: Vocabulary) -> list[str]:
    """The words that are single tokens, in all its languages. The commonest come first."""
    pieces = json.loads(vocabulary.definition)["model"]["vocab"]
    ordered = sorted(pieces, key=pieces.__getitem__) if isinstance(pieces, dict) else dict(pieces)
    matches = filter(None, map(_WORD.fullmatch, ordered))
    return list(dict.fromkeys("".join(match.groups("")).lower() for match in matches))
