"""Make a zero-shot classifier from label names alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from clipdiet.data.folders import spread
from clipdiet.data.prompts import subjects, with_article
from clipdiet.errors import InputError
from clipdiet.inspection.features import FeatureExtractor
from clipdiet.inspection.fit import FittedClassifier, attach_head, good_class
from clipdiet.inspection.tower import ImageTower
from clipdiet.inspection.zero_shot import zero_shot_head
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.encoder import Encoder, Vectors, unit
from clipdiet.runtime.tiles import Layout

_TEMPLATES = (
    "a photo of {a_name}.",
    "a close-up photo of {a_name}.",
    "a cropped photo of {a_name}.",
    "a picture of {a_name}",
    "an image of {a_name}",
    "a photo of the {name}.",
    "{name}",
)
_BACKGROUND_TEXTS = 256
_USE_EXAMPLES = (
    "Label names suit everyday objects, and are near chance on industrial parts and textures. "
    "For those, put about ten pictures of each class in a folder of its own, and use --examples."
)


def from_labels(
    labels: str | Sequence[str],
    encoder: Encoder,
    *,
    layout: Layout,
    good: str | None,
    backend: Backend | None,
) -> FittedClassifier:
    """Fit a classifier to `labels`: a list of names, or one string with commas between them."""
    names = _parse_labels(labels)
    good = good_class(names, good)
    extractor = FeatureExtractor(ImageTower.of(encoder), "embedding", backend)
    label_vectors = _embed_labels(encoder, names)
    background = encoder.encode_texts(_background_texts())
    head = zero_shot_head(
        label_vectors, background, extractor.blanks, extractor.zero_point, encoder.score_scale
    )
    fitted = attach_head(extractor, head, labels=tuple(names), good=good, layout=layout)
    return replace(fitted, notes=(_USE_EXAMPLES,))


def _parse_labels(labels: str | Sequence[str]) -> list[str]:
    given = labels.split(",") if isinstance(labels, str) else labels
    names = [name.strip() for name in given]
    if not names or not all(map(_as_words, names)):
        raise InputError("a label is empty. Write them as --labels cat,dog")
    for name, count in Counter(map(str.casefold, names)).items():
        if count > 1:
            raise InputError(f"the label {name!r} is given twice")
    return names


def _as_words(name: str) -> str:
    return name.replace("_", " ").strip().lower()


def _embed_labels(encoder: Encoder, names: Sequence[str]) -> Vectors:
    """Each label's mean over the prompt templates, as unit vectors [labels, dim]."""
    prompts = []
    for words in map(_as_words, names):
        has_article = words.split()[0] in ("a", "an", "the")
        a_name = words if has_article else with_article(words)
        prompts += [template.format(name=words, a_name=a_name) for template in _TEMPLATES]
    vectors = encoder.encode_sentences(prompts).reshape(len(names), len(_TEMPLATES), -1)
    return unit(vectors.mean(1))


def _background_texts() -> list[str]:
    """Prompts about everyday things and scenes, from which a label has to stand out."""
    things = [*map(with_article, subjects()["things"]), *subjects()["scenes"]]
    return [f"a photo of {thing}." for thing in spread(things, _BACKGROUND_TEXTS)]
