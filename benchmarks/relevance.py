"""How often a search says "nothing matches well", for present and for absent things.

With --fit it prints new calibrations for clipdiet/gallery/relevance.py, and their figures on the
training folders that they come from.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from embeddings import arguments, print_table
from numpy.typing import NDArray
from relevance_trials import (
    EXAMPLE,
    JUDGE,
    KINDS,
    Collection,
    embed_texts,
    labelled,
    model_labelled,
    trials,
)
from scipy import optimize, special

from clipdiet.cluster import Cluster
from clipdiet.data.prompts import rival_prompts
from clipdiet.gallery import relevance
from clipdiet.gallery.relevance import RelevanceModel
from clipdiet.runtime import Codebook, Model
from clipdiet.runtime.encoder import Encoder
from clipdiet.teachers.load import load_teacher

# The share of right first hits that may get "none": for one kind of query in one collection or at
# one size, and for one kind in one collection at one size. Smaller groups than _FEWEST are noise.
_GROUP_LIMIT, _CELL_LIMIT, _FEWEST = 0.03, 0.05, 100


@dataclass(frozen=True)
class Results:
    """One entry a trial."""

    collection: NDArray
    kind: NDArray
    size: NDArray
    present: NDArray
    first: NDArray
    fit: NDArray
    items: NDArray

    def where(self, chosen: NDArray) -> "Results":
        return Results(*(column[chosen] for column in vars(self).values()))

    def groups(self, *columns: NDArray) -> Iterator[NDArray]:
        """The trials with a right first hit, by kind of query and by the values of `columns`."""
        columns = (self.kind, *columns)
        for values in product(*map(np.unique, columns)):
            chosen = np.all([c == v for c, v in zip(columns, values, strict=True)], 0) & self.first
            if chosen.sum() >= _FEWEST:
                yield chosen

    def weights(self) -> NDArray:
        """Present and absent count alike at each size, and no collection outweighs the others."""
        cells = np.stack([self.collection, self.kind, self.size, self.present], 1)
        _, cell, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
        weights = 1 / np.maximum(counts, 300)[cell]
        for size, present in product(np.unique(self.size), (True, False)):
            chosen = (self.size == size) & (self.present == present)
            weights[chosen] /= weights[chosen].sum()
        return weights


def run(collections: dict[str, Collection], encoder: Encoder, shipped: Codebook) -> Results:
    of_teacher = not isinstance(encoder, Model)
    rivals, rows = embed_texts(encoder, rival_prompts()), []
    for name, collection in collections.items():
        for trial in trials(collection, encoder, shipped):
            found = trial.search
            if trial.kind == EXAMPLE:
                seen = relevance.example_evidence(found.query, found.hits, found.mean, found.items)
            else:
                seen = relevance.text_evidence(found.query, found.hits, rivals, found.items)
                seen = relevance.as_fitted(seen, encoder.score_scale, of_teacher)
            size = str(trial.size or "Most")
            rows.append((name, trial.kind, size, trial.present, trial.first, seen.fit, seen.items))
    return Results(*map(np.array, zip(*rows, strict=True)))


def fit(seen: Results) -> RelevanceModel:
    """A logistic regression, and then the highest threshold that keeps every limit."""
    x = np.stack([seen.fit, np.log(seen.items), np.ones(len(seen.fit))], 1)
    sign, weights = np.where(seen.present, 1, -1), seen.weights()
    found = optimize.minimize(lambda w: -weights @ special.log_expit(sign * (x @ w)), 0 * x[0])
    calibration = RelevanceModel(*found.x.round(2).tolist(), none_below=0)
    chances = calibration.chance(seen.fit, seen.items)
    limits = [
        *((group, _GROUP_LIMIT) for group in seen.groups(seen.collection)),
        *((group, _GROUP_LIMIT) for group in seen.groups(seen.size)),
        *((group, _CELL_LIMIT) for group in seen.groups(seen.collection, seen.size)),
    ]
    highest = min(np.quantile(chances[group], limit, method="lower") for group, limit in limits)
    return replace(calibration, none_below=int(100 * highest) / 100)


def report(name: str, seen: Results, of_teacher: bool) -> None:
    chances, verdicts = [], []
    for kind, fit, items in zip(seen.kind, seen.fit, seen.items.tolist(), strict=True):
        evidence, by_text = relevance.Evidence(fit, 1, items), bool(kind != EXAMPLE)
        chances.append(relevance.relevance(evidence, np.zeros(1), by_text, of_teacher)[0])
        verdicts.append(relevance.verdict(chances[-1], by_text, of_teacher))
    said = np.array(verdicts)

    def share(chosen: NDArray, verdict: str) -> float:
        return round(100 * float(np.mean(said[chosen] == verdict)), 1)

    def row(kind: str) -> list[object]:
        own = seen.kind == kind
        first, absent = own & seen.first, own & ~seen.present
        cells = [cell for cell in seen.groups(seen.collection, seen.size) if own[cell].all()]
        worst = max(share(cell, "none") for cell in cells)
        rest = (share(first, "unsure"), share(absent, "none"), share(absent, "unsure"))
        return [kind, share(first, "none"), worst, *rest]

    header = ["Ranks first: none", "The same, at worst", "Ranks first: unsure"]
    print_table([name, *header, "Absent: none", "Absent: unsure"], list(map(row, KINDS)))
    bands, weights = np.minimum(4, 5 * np.array(chances)).astype(int), seen.weights()
    present = [np.average(seen.present, weights=weights * (bands == band)) for band in range(5)]
    print_table(
        ["Relevance", *(f"{band / 5:.1f} to {(band + 1) / 5:.1f}" for band in range(5))],
        [[f"{name}: share present", *(f"{value:.2f}" for value in present)]],
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    starter, cluster = Model.load(), Cluster("bf16-mixed")
    collections = labelled(options.data, "train" if options.fit else "test")
    if options.fit:
        collections |= model_labelled(options.data, load_teacher(JUDGE, cluster))
    for name, encoder in {"`starter`": starter, "Teacher": load_teacher(cluster=cluster)}.items():
        seen, of_teacher = run(collections, encoder, starter.codebook), encoder is not starter
        for by_text in (True, False) if options.fit else ():
            calibration = fit(seen.where((seen.kind != EXAMPLE) == by_text))
            relevance.MODELS[by_text, of_teacher] = calibration
            print(f"    {by_text, of_teacher}: {calibration},")
        report(name, seen, of_teacher)


if __name__ == "__main__":
    main()
