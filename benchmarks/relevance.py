"""How often "nothing matches well" is wrong, on queries for present and for absent things.

With --fit it prints new weights for clipdiet/runtime/relevance.py instead. They come from the
photos of the training folders that the run of `starter.py` did not train on.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from embeddings import WORK, arguments, embeddings, print_table
from scipy import optimize, special

from clipdiet.data.folders import Sample, read_folders
from clipdiet.data.prompts import rival_prompts, subjects, with_article
from clipdiet.distill.teacher import Teacher
from clipdiet.pipeline.run import Run
from clipdiet.quant import train_codebook
from clipdiet.runtime import Codebook, Model, relevance
from clipdiet.runtime.encoder import Vectors

Photos = tuple[list[Sample], Vectors]
Trial = tuple[str, bool, np.ndarray]
"""The kind of query, whether its answer is in the gallery, and the evidence."""

KINDS = ("Main subjects", "Things in a scene", "Sentences", "Example photos")
GALLERIES, QUERIES = 36, 40


def trials(
    scenes: Photos, objects: Photos, encode: Callable[..., Vectors], codebook: Codebook
) -> Iterator[Trial]:
    rng, embed = np.random.default_rng(0), cache(lambda text: encode([text])[0])
    rivals, mean = encode(rival_prompts()), codebook.decoder.real[-1]
    stored_scenes, stored_objects = (
        codebook.decode(codebook.encode(x[1])) for x in (scenes, objects)
    )
    things = [thing for thing in subjects()["things"] if " " not in thing]
    # For each scene, how many of its five captions name each word.
    named = [
        Counter(w for c in s.captions for w in set(re.findall(r"([a-z]+?)s?\b", c.lower())))
        for s in scenes[0]
    ]
    labels = np.array([str(sample.label).replace("_", " ") for sample in objects[0]])

    def worded(nouns: object) -> list[Vectors]:
        forms = (
            [n, with_article(n), f"a photo of {with_article(n)}"]
            for n in rng.choice(nouns, QUERIES)
        )
        return [embed(str(rng.choice(form))) for form in forms]

    def captions(rows: np.ndarray) -> list[Vectors]:
        return [embed(scenes[0][row].captions[0]) for row in rng.choice(rows, QUERIES)]

    def ask(kind: int, present: bool, queries: object, gallery: Vectors) -> Iterator[Trial]:
        for query in queries:
            hits = gallery[np.argsort(-gallery @ query)[: relevance.CANDIDATES]]
            if kind == 3:
                evidence = relevance.example_evidence(query, hits, mean, len(gallery))
            else:
                evidence = relevance.text_evidence(query, hits, rivals, len(gallery))
            yield KINDS[kind], present, evidence

    for turn in range(GALLERIES):
        rows = rng.permutation(len(named))[: (25, 150, 1000)[turn % 3]]
        most = {t: max(named[row][t.removesuffix("s")] for row in rows) for t in things}
        yield from ask(1, True, worded([t for t in things if most[t] >= 3]), stored_scenes[rows])
        yield from ask(1, False, worded([t for t in things if not most[t]]), stored_scenes[rows])
        yield from ask(2, True, captions(rows), stored_scenes[rows])

        classes = rng.permutation(np.unique(labels))
        inside, outside = np.split(classes, [(10, 30, 60)[turn % 3]])
        each = (1, 3, 7)[turn // 3 % 3]
        held = np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:each] for c in inside])
        others = np.setdiff1d(np.arange(len(labels)), held)
        for present, names in ((True, inside), (False, outside)):
            yield from ask(0, present, worded(names), stored_objects[held])
            examples = rng.permutation(others[np.isin(labels[others], names)])[:QUERIES]
            yield from ask(3, present, objects[1][examples], stored_objects[held])
        yield from ask(2, False, captions(np.arange(len(named))), stored_objects[held])


def fit(seen: list[Trial]) -> tuple[float, ...]:
    x, sign = np.array([t[2] for t in seen]), np.array([1 if t[1] else -1 for t in seen])
    share = np.where(sign > 0, (sign < 0).mean(), (sign > 0).mean())  # Both errors count alike.
    found = optimize.minimize(lambda w: -share @ special.log_expit(sign * (x @ w)), 0 * x[0])
    return tuple(found.x.round(2).tolist())


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--fit", action="store_true")
    options, starter, teacher = parser.parse_args(), Model.load(), Teacher()
    side, known = "train" if options.fit else "test", embeddings(options.data)
    flickr, caltech = (
        read_folders([options.data / n / side])[0] for n in ("flickr8k", "caltech101")
    )
    ours = [starter.encode_images([s.path for s in samples]) for samples in (flickr, caltech)]
    theirs = [known.test_photos, known.objects]
    if options.fit:
        unseen = starter.encode_pixels(Run.open(WORK / "tiny.run").probe().pixels)
        rows = [np.flatnonzero((own @ unseen.T).max(1) > 0.9995) for own in ours]
        ours = [own[at] for own, at in zip(ours, rows, strict=True)]
        theirs = [known.photos[rows[0]], known.photos[len(flickr) + rows[1]]]
        flickr, caltech = [flickr[i] for i in rows[0]], [caltech[i] for i in rows[1]]
    models = {
        "starter": (ours, starter.encode_texts, starter.codebook),
        "teacher": (theirs, teacher.encode_texts, train_codebook(known.photos, known.prompts)),
    }
    seen = {
        name: list(trials((flickr, vectors[0]), (caltech, vectors[1]), *rest))
        for name, (vectors, *rest) in models.items()
    }
    if options.fit:
        for name, own in seen.items():
            for by_text in (True, False):
                weights = fit([trial for trial in own if (trial[0] != KINDS[3]) == by_text])
                print(f"    {by_text, name == 'teacher'}: {weights},")
        return

    def chance(trial: Trial, model: str = "starter") -> float:
        by_text = trial[0] != KINDS[3]
        return relevance.relevance(trial[2], np.zeros(1), by_text, model == "teacher")[0]

    def wrong(model: str, kinds: tuple[str, ...], present: bool) -> str:
        said = [chance(t, model) >= 0.5 for t in seen[model] if t[0] in kinds and t[1] == present]
        return f"{100 * np.mean(np.array(said) != present):.1f}"

    groups = {kind: (kind,) for kind in KINDS[:3]} | {
        "**All texts**": KINDS[:3],
        KINDS[3]: KINDS[3:],
    }
    print_table(
        ["Queries", *(f"{n}: {e}" for n in seen for e in ("present, missed", "absent, matched"))],
        [
            [name, *(wrong(model, kinds, present) for model in seen for present in (True, False))]
            for name, kinds in groups.items()
        ],
    )
    texts = np.array([(chance(t), t[1]) for t in seen["starter"] if t[0] != KINDS[3]])
    bands = np.minimum(4, 5 * texts[:, 0]).astype(int)
    print_table(
        ["Relevance", *(f"{b / 5:.1f} to {(b + 1) / 5:.1f}" for b in range(5))],
        [["Share present", *(f"{texts[bands == b, 1].mean():.2f}" for b in range(5))]],
    )


if __name__ == "__main__":
    main()
