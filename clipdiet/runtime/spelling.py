"""Mend a word that is one slip of the finger away from a word that the text tower knows.

A tokenizer cuts a misspelt word into pieces that have nothing to do with it, and a small text tower
has no room to learn them all.
"""

import string
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import groupby

# Only words of so many letters, all from a to z, are mended.
SHORTEST, LONGEST = 4, 24
# And only among a text's first words. Later ones are past the last token.
MOST_WORDS = 77

_LETTERS = frozenset(string.ascii_lowercase)


class Speller:
    """Holds a bundle's `words.txt`: one word a line, those that people most likely mean first."""

    def __init__(self, words: str) -> None:
        self._words = f"\n{words}\n"
        self._mended = lru_cache(maxsize=8192)(self._mend_word)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        words = self._words.split()
        return dict(zip(words, range(len(words)), strict=True))

    def mend(self, text: str) -> str:
        """A cleaned text, with each unknown word replaced by its likeliest neighbour, if any."""
        parts = []
        words = 0
        for is_word, characters in groupby(text, str.isalpha):
            part = "".join(characters)
            words += is_word
            parts.append(self._mended(part) if is_word and words <= MOST_WORDS else part)
        return "".join(parts)

    def _mend_word(self, word: str) -> str:
        if not (SHORTEST <= len(word) <= LONGEST and _LETTERS.issuperset(word)):
            return word
        if f"\n{word}\n" in self._words:  # A query without a typo need not wait for `_ranks`.
            return word
        known = self._ranks.keys() & _neighbours(word)
        return min(known, key=self._ranks.__getitem__, default=word)


def _neighbours(word: str) -> Iterator[str]:
    """What `word` becomes if a letter is left out, added or changed, or two are swapped."""
    for at in range(len(word) + 1):
        before, after = word[:at], word[at:]
        yield before + after[1:]
        yield before + after[1:2] + after[:1] + after[2:]
        for letter in _LETTERS:
            yield before + letter + after
            yield before + letter + after[1:]
