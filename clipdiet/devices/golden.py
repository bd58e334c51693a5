"""Hold a loaded model or classifier to its golden vectors."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from clipdiet.runtime.bundle import lowest_cosine
from clipdiet.runtime.card import INEXACT_STEPS
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.encoder import unit
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import Pixels, load_pixels

_THREADS = 4
_RACE = "several threads at once get other results"


@dataclass(frozen=True)
class Golden:
    """The result of `check_golden`."""

    ok: bool
    lowest_cosine: float | None
    """None for a classifier."""
    faults: tuple[str, ...]


def check_golden(model: Model) -> Golden:
    """Check pixels, token ids and embeddings, and then that threads get the same embeddings."""
    bundle = model.bundle
    faults = []
    expected = json.loads(bundle.read("golden/expected.json"))
    picture = bundle.read("golden/picture.png")
    pixels = load_pixels(picture, model.image_size, model.image_filter)[None]
    if pixels.tobytes() != bundle.read("golden/pixels.u8"):
        faults.append("the picture resizes to other pixels")
    texts = [sentence["text"] for sentence in expected["sentences"]]
    ids = [row[:length].tolist() for row, length in zip(*model.tokenizer(texts), strict=True)]
    if ids != [sentence["ids"] for sentence in expected["sentences"]]:
        faults.append("a sentence has other token ids")

    def embed(turn: int = 0) -> dict[str, np.ndarray]:
        # Each thread starts at another sentence, so that a shared buffer would show.
        order = np.roll(np.arange(len(texts)), turn)
        embedded = model.encode_texts([texts[i] for i in order])[np.argsort(order)]
        return {"image": model.encode_pixels(pixels), "text": embedded}

    alone = embed()
    cosines = []
    for name, entries in (("image", [expected["picture"]]), ("text", expected["sentences"])):
        tower = getattr(model.manifest, name)
        wanted = np.array([entry["embedding"] for entry in entries], np.float32)
        cosines.append(float((unit(wanted - tower.output.zero_point) * alone[name]).sum(1).min()))
        floor = lowest_cosine(model.backend, tower.exact and model.exact)
        if not cosines[-1] >= floor:
            faults.append(f"the {name} tower's cosine is {cosines[-1]:.4f}, below {floor}")
    with ThreadPoolExecutor(_THREADS) as pool:
        together = list(pool.map(embed, range(_THREADS)))
    if not all(np.array_equal(found[name], alone[name]) for found in together for name in alone):
        faults.append(_RACE)
    return Golden(not faults, round(min(1.0, *cosines), 6), tuple(faults))


def check_classifier(classifier: Classifier, golden: Pixels) -> Golden:
    """Check each output for the `golden` pixels, and then that threads get the same outputs."""
    inputs = [golden, golden // 2] * _THREADS
    alone = [classifier.outputs(pixels) for pixels in inputs[:2]] * _THREADS
    faults = []
    for name, expected in classifier.card.golden.items():
        steps = np.abs(alone[0][name].ravel() - expected).mean()
        # One picture's noise can be well above the mean of many.
        if not steps <= 2 * INEXACT_STEPS:
            faults.append(f"its output {name} is {steps:.1f} steps from the simulation's")
    with ThreadPoolExecutor(_THREADS) as pool:
        pairs = zip(pool.map(classifier.outputs, inputs), alone, strict=True)
        if not all(np.array_equal(a[name], b[name]) for a, b in pairs for name in a):
            faults.append(_RACE)
    return Golden(not faults, None, tuple(faults))
