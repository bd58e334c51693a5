"""The names of things that a student is taught, and the ways in which people type them."""

import hashlib
import string
from collections.abc import Iterator
from functools import cache

import numpy as np
from timm.data import ImageNetInfo
from wordfreq import word_frequency

from clipdiet.data import wordnet
from clipdiet.data.prompts import prompt, subjects, wordings
from clipdiet.data.sentences import Sentence
from clipdiet.teachers.from_open_clip import IMAGENET_CLASSES

_TYPOS = 2
_SHORTEST_MISSPELT = 4


@cache
def class_names() -> dict[str, str]:
    """The name of each ImageNet class that is a thing, by its WordNet id. People are left out."""
    thousand = zip(ImageNetInfo().label_names(), IMAGENET_CLASSES, strict=True)
    return wordnet.usual_names() | {synset: name.lower() for synset, name in thousand}


def common_names() -> list[str]:
    """Everyday things, and ImageNet's 1,000 classes."""
    return list(dict.fromkeys([*subjects()["things"], *map(str.lower, IMAGENET_CLASSES)]))


def other_names(count: int) -> list[str]:
    """So many more from WordNet: those that ImageNet has many photos of, then the commonest."""
    photographed = map(wordnet.usual_names().get, ImageNetInfo("imagenet-12k").label_names())
    common = set(common_names())
    things = sorted(wordnet.things(), key=lambda name: (" " in name, -word_frequency(name, "en")))
    names = dict.fromkeys([*filter(None, photographed), *things])
    return [name for name in names if name not in common][:count]


def meaning(name: str) -> str:
    """The text that the teacher embeds for a name. It does better than the bare name."""
    return prompt(name, 0)


def taught_names(count: int) -> Iterator[Sentence]:
    """The wordings of the common names and of `count` others. Each is taught the name's meaning."""
    for name in common_names():
        many = wordnet.plural(name)
        typos = [misspelt(name, seed) for seed in range(_TYPOS)]
        yield from _with_twins(name, [*wordings(name), many, f"photos of {many}", *typos])
    for turn, name in enumerate(other_names(count)):
        yield from _with_twins(
            name, [name, wordnet.plural(name) if turn % 2 else prompt(name, turn // 2)]
        )


def _with_twins(name: str, others: list[str]) -> Iterator[Sentence]:
    twin = meaning(name)
    yield Sentence(twin, always_trains=True)
    yield from (Sentence(text, twin, always_trains=True) for text in others if text != twin)


def misspelt(name: str, seed: int) -> str:
    """`name` with one letter left out, added or changed, or two swapped. A short name stays."""
    places = [at for at, letter in enumerate(name) if letter.isalpha()]
    if len(places) < _SHORTEST_MISSPELT:
        return name
    rng = np.random.default_rng([seed, *hashlib.sha256(name.encode()).digest()])
    while True:
        at, letter = rng.choice(places), rng.choice(list(string.ascii_lowercase))
        before, own, after = name[:at], name[at], name[at + 1 :]
        swapped = after[0] + own + after[1:] if after[:1].isalpha() else own + after
        typed = before + (after, letter + own + after, letter + after, swapped)[rng.integers(4)]
        if typed != name:
            return typed
