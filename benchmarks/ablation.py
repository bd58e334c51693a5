"""What each loss and stage is worth, on validation photos of four domains.

Every run trains `tiny` in float, and differs from the default in one thing. Runs are kept, so the
script resumes. Name some of them to run only those.
"""

import json
import pickle
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from embeddings import WORK, arguments, print_table, teacher_photos, teacher_texts
from training_data import Validation, write_texts

from clipdiet.cluster import Cluster
from clipdiet.distill.recipe import Recipe, load_recipe
from clipdiet.distill.student.student import Student
from clipdiet.distill.train.feature_cache import cut_at
from clipdiet.distill.train.stages import Stages, keep_freed_memory
from clipdiet.quant.qat.network import pixel_input
from clipdiet.runs.begin import begin
from clipdiet.runs.inputs import prepare
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.pixels import load_many
from clipdiet.teachers.load import load_teacher

PHOTOS, SEEDS, DEPTH = 12_000, 3, 0.4
FOLDER = WORK / "ablation"
BASE = {
    "nouns": 8200,
    "vocabulary_words": 12_000,
    "head": {"epochs": 3},
    "image": {"epochs": 0, "depth": DEPTH},
    "text": {"epochs": 1},
    "tune": {"epochs": 1.5},
}
CHANGES = {
    "without `match`": {"losses": {"match": 0}},
    "without `ranking`": {"losses": {"ranking": 0}},
    "without `pairs`": {"losses": {"pairs": 0}},
    "without `prototypes`": {"losses": {"prototypes": 0}},
    "without `hard_negatives`": {"losses": {"hard_negatives": 0}},
    "without `balance`": {"balance": 0},
    "without the `tune` stage": {"tune": {"epochs": 0}},
    "with the `image` stage": {"image": {"epochs": 2}},
    "`relation` 30": {"losses": {"relation": 30}},
    "`alignment` 0.3": {"losses": {"alignment": 0.3}},
    "`label_smoothing` 0.1": {"losses": {"label_smoothing": 0.1}},
}
"""These start from the default's text tower."""
TEXT_CHANGES = {"without `visible_match`": {"losses": {"visible_match": 0}}}


def recipe_with(change: dict, seed: int = 0) -> Recipe:
    merged = {k: BASE.get(k, {}) | v if isinstance(v, dict) else v for k, v in change.items()}
    return load_recipe(**BASE | {"seed": seed} | merged)


def kept(name: str, make):
    """The result of `make`, which is called only once."""
    if not (file := FOLDER / f"{name}.pickle").exists():
        file.write_bytes(pickle.dumps(make()))
    return pickle.loads(file.read_bytes())


class Bench:
    """One corpus, with the outputs of the backbone's frozen layers, that all runs share."""

    def __init__(self, data: Path) -> None:
        keep_freed_memory()
        self.validation = held = Validation.carve(data, PHOTOS)
        texts = write_texts(data, FOLDER / "texts.txt", 0, 40_000, BASE["nouns"])
        inputs = prepare([held.train], [], None, texts, recipe_with({}))
        self.stages = begin(inputs, FOLDER, Cluster())[0]
        teacher = load_teacher()
        self.teacher = teacher_photos(teacher, held.paths), teacher_texts(teacher, held.texts)
        self.tokens = self.stages.corpus.vocabulary.tokenizer()(held.texts)
        self.cut = cut_at(self.stages.student.image.topology, DEPTH)
        self.halfway = kept("halfway", self._halfway)

    @torch.no_grad()
    def _halfway(self) -> torch.Tensor:
        network = self.stages.student.image
        pixels = load_many(self.validation.paths, network.topology.shapes["pixels"][0])
        parts = (network.compute(pixel_input(x[None]), [self.cut]) for x in pixels)
        return torch.cat([part[self.cut] for part in parts])

    def train(self, student: Student, recipe: Recipe, steps: list[str]) -> Student:
        stages: Stages = replace(self.stages, student=deepcopy(student), recipe=recipe)
        for step in steps:
            (FOLDER / f"{step}.ckpt").unlink(missing_ok=True)
            torch.manual_seed(recipe.seed)
            getattr(stages, step)()
        return stages.student.eval()

    @torch.no_grad()
    def photos(self, student: Student) -> Vectors:
        parts = [student.image({self.cut: x}) for x in self.halfway.split(16)]
        return unit(torch.cat(parts).numpy())

    def run(self, recipe: Recipe, text_tower: str = "default") -> list[float]:
        own = recipe if text_tower != "default" else recipe_with({})
        start = kept(text_tower, lambda: self.train(self.stages.student, own, ["text"]))
        student = self.train(start, recipe, ["head", "image", "tune", "balance"])
        texts = student.encode_tokens(*self.tokens)
        return self.validation.score(self.photos(student), texts, self.teacher)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("runs", nargs="*")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    runs = {f"seed {seed}": (recipe_with({}, seed), "default") for seed in range(SEEDS)}
    runs |= {name: (recipe_with(change), "default") for name, change in CHANGES.items()}
    runs |= {name: (recipe_with(change), name) for name, change in TEXT_CHANGES.items()}
    file, bench = FOLDER / "results.json", Bench(options.data)
    results = json.loads(file.read_text()) if file.exists() else {}
    for name in options.runs or runs:
        if name not in results:
            results[name] = bench.run(*runs[name])
            file.write_text(json.dumps(results))
    base = np.array([results.pop(f"seed {seed}") for seed in range(SEEDS)])
    spreads = zip(base.mean(0), base.std(0, ddof=1), strict=True)
    rows = [[f"The default, {SEEDS} seeds", *(f"{mean:.1f} ± {sd:.1f}" for mean, sd in spreads)]]
    rows += [[name, *(f"{x:+.1f}" for x in own - base.mean(0))] for name, own in results.items()]
    print_table(["Run", *Validation.HEADER], rows)


if __name__ == "__main__":
    main()
