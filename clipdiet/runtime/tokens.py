"""Turn sentences into token ids, as the library of their model does."""

import html
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ftfy
import numpy as np
import tokenizers
from numpy.typing import NDArray

from clipdiet.runtime.spelling import Speller

CONTEXT_LENGTH = 77
# 75 tokens never take this many characters of ordinary text, and cleaning takes time.
MAX_CHARACTERS = 10_000


Cleaning = Literal["repair", "spaces", "lower", "underscores", "punctuation"]

_SURROGATE = re.compile("[\ud800-\udfff]")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_STEPS: dict[Cleaning, Callable[[str], str]] = {
    "repair": lambda text: html.unescape(html.unescape(ftfy.fix_text(text))),
    "spaces": lambda text: " ".join(text.split()),
    "lower": str.lower,
    "underscores": lambda text: text.replace("_", " "),
    "punctuation": lambda text: text.translate(_NO_PUNCTUATION),
}


@dataclass(frozen=True)
class TextSpec:
    """How a text tower takes its sentences. The defaults are CLIP's."""

    length: int = CONTEXT_LENGTH
    """The number of ids, with the markers and the padding."""
    cleaning: tuple[Cleaning, ...] = ("repair", "spaces", "lower")
    """What is done to a sentence before it is split, in order."""
    pad_id: int = 0
    """The token that fills the places after the end token."""


CLIP_TEXT = TextSpec()


def clean(text: str, spec: TextSpec = CLIP_TEXT) -> str:
    """Apply the cleaning steps of `spec`."""
    if "spaces" in spec.cleaning:
        text = text.lstrip()
    text = text[:MAX_CHARACTERS]
    for step in spec.cleaning:
        text = _STEPS[step](text)
    return text


class Tokenizer:
    """Cleans sentences and splits them into ids. A long one is cut, and keeps its end token."""

    def __init__(self, definition: str, spec: TextSpec = CLIP_TEXT, words: str = "") -> None:
        """`definition` is the text of a `tokenizer.json`, and `words` that of any `words.txt`."""
        self.spec = spec
        self._speller = Speller(words) if words else None
        loaded: Any = tokenizers.Tokenizer.from_str(definition)
        # Version 1 encodes only once compiled. Version 0, which transformers needs, at once.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def split(self, text: str) -> list[int]:
        """All the ids of a sentence, with the markers, and neither cut nor padded."""
        # The library refuses a lone surrogate, and not every spec repairs one.
        cleaned = _SURROGATE.sub("\ufffd", clean(text, self.spec))
        return self._tokenizer.encode(self._speller.mend(cleaned) if self._speller else cleaned).ids

    def __call__(self, texts: Sequence[str]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Tokenize into padded ids [n, length] and lengths [n].

        CLIP's padding is also its `!`, so it does not tell the length.
        """
        ids = np.full((len(texts), self.spec.length), self.spec.pad_id, np.int32)
        lengths = np.zeros(len(texts), np.int32)
        for row, text in enumerate(texts):
            *body, end = self.split(text)
            kept = [*body[: self.spec.length - 1], end]
            ids[row, : len(kept)] = kept
            lengths[row] = len(kept)
        return ids, lengths


@dataclass(frozen=True)
class Vocabulary:
    """All that turns a sentence into a text tower's token ids, as a bundle stores it."""

    definition: str
    """The text of a `tokenizer.json`."""
    spec: TextSpec = CLIP_TEXT
    words: str = ""
    """The text of a `words.txt`, by which typos are mended. Without one they stay."""

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.definition, self.spec, self.words)
