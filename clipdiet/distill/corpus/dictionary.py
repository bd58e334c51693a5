"""The words by which a student's bundle mends typos. None of them is from the user's texts."""

import re
from dataclasses import replace
from functools import cache

import wordfreq

from clipdiet.data import wordnet
from clipdiet.data.disk_array import some
from clipdiet.data.prompts import generated_prompts
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.corpus.database import TextKind
from clipdiet.distill.corpus.names import common_names, other_names
from clipdiet.runtime.spelling import SHORTEST, Speller
from clipdiet.runtime.tokens import Vocabulary, clean
from clipdiet.teachers.clip_tokenizer import whole_words

_COMMON_WORDS = 2000
# How often English has a form of one of WordNet's words, and any other word, such as a brand. Rarer
# ones are mostly typos themselves.
_RAREST_FORM, _RAREST_OTHER = 3e-8, 2.5e-7
_SAMPLE = 5000
# The share of the user's words that may be mended. More than that are no typos.
_MOST_MENDED = 0.02


def with_dictionary(corpus: Corpus) -> Vocabulary:
    """The corpus's vocabulary, with English words unless those would spoil the user's texts.

    They would where those are in another language, or full of a trade's own terms.
    """
    database, speller = corpus.database, Speller(english_words())
    rows = [some(database.of_kind(kind), _SAMPLE) for kind in (TextKind.CAPTION, TextKind.SENTENCE)]
    texts = [clean(text, corpus.vocabulary.spec) for part in rows for text in database.texts(part)]
    pairs = (zip(text.split(), speller.mend(text).split(), strict=True) for text in texts)
    changed = [before != after for words in pairs for before, after in words]
    suits = sum(changed) <= _MOST_MENDED * len(changed)
    return replace(corpus.vocabulary, words=english_words() if suits else "")


@cache
def english_words() -> str:
    """The text of `words.txt`. What people look for in photos comes before other words."""
    by_frequency = whole_words()
    shares = wordfreq.get_frequency_dict("en")
    forms = {form for form in wordnet.word_forms() if shares.get(form, 0) >= _RAREST_FORM}
    forms |= {word for word, share in shares.items() if share >= _RAREST_OTHER}
    tokens = [word for word in by_frequency if word in forms]

    def words_of(phrases: list[str]) -> list[str]:
        words = dict.fromkeys(re.findall("[a-z]+", " ".join(phrases)))
        return sorted(words, key=lambda word: by_frequency.get(word, 2**16))

    common = [*common_names(), *generated_prompts()]
    others = other_names(len(wordnet.things()))
    ordered = [
        *words_of(common),
        *words_of([wordnet.plural(name) for name in common_names()]),
        *tokens[:_COMMON_WORDS],
        *words_of(others),
        *tokens,
        *sorted(form for form in forms if re.fullmatch("[a-z]+", form)),
    ]
    return "".join(f"{word}\n" for word in dict.fromkeys(ordered) if len(word) >= SHORTEST - 1)
