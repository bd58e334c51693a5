"""Adapt a model to steel defects, and measure the gain and what it forgets of Flickr8k."""

import shutil
import time
from pathlib import Path

import numpy as np
from embeddings import WORK, arguments, print_table, teacher_photos
from training_data import link

from clipdiet.cli.console import running
from clipdiet.data.folders import read_folders, spread
from clipdiet.data.metrics import agreement, recall_both_ways, top_k
from clipdiet.data.prompts import generated_prompts
from clipdiet.distill.corpus.corpus import NEAREST_TEXTS
from clipdiet.distill.recipe import Recipe
from clipdiet.pipeline.distill import distill
from clipdiet.runs.folder import Run
from clipdiet.runtime import Model
from clipdiet.runtime.bundle import Bundle
from clipdiet.teachers.cache import cached_texts
from clipdiet.teachers.load import load_teacher

REPLAYED = 1000


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--default-only", action="store_true", help="adapt in only the first way")
    options = parser.parse_args()
    data, start = options.data, options.model
    steel, flickr = (read_folders([data / x / "test"])[0] for x in ("steel-defects", "flickr8k"))
    captions = [text for sample in flickr for text in sample.captions]
    owners = np.repeat(np.arange(len(flickr)), [len(sample.captions) for sample in flickr])
    old = link(spread(read_folders([data / "flickr8k/train"])[0], REPLAYED), WORK / "replayed")

    teacher = load_teacher(Bundle.open(start).manifest.origin.space)
    prompts = generated_prompts()
    targets = teacher_photos(teacher, [sample.path for sample in steel])
    asked = cached_texts(teacher, prompts).astype(np.float32)
    nearest = np.unique(top_k(targets, asked, NEAREST_TEXTS))
    truth = top_k(asked[nearest], targets, 10)

    def measure(source: str | Path) -> list[object]:
        model = Model.load(source)
        new, photos = (model.encode_images([s.path for s in x]) for x in (steel, flickr))
        found = top_k(model.encode_texts([prompts[i] for i in nearest]), new, 10)
        there, back = recall_both_ways(photos, model.encode_texts(captions), owners)
        agreed = (new * targets).sum(1).mean(), agreement(found, truth).mean()
        return [*(f"{x:.3f}" for x in agreed), f"{there.r5:.1f}", f"{back.r5:.1f}"]

    ways = (
        ("Continual, with no old data", [], Recipe()),
        (f"Continual, replaying {REPLAYED:,} Flickr photos", [old], Recipe()),
        ("Plain fine-tuning", [], Recipe(continual=False)),
    )
    rows = [[f"`{start}`", *measure(start), ""]]
    for name, general, recipe in ways[:1] if options.default_only else ways:
        run, began = WORK / f"continual-{len(rows)}.run", time.process_time()
        shutil.rmtree(run, ignore_errors=True)
        with running(as_json=False):
            distill(data / "steel-defects/train", run, general=general, start=start, recipe=recipe)
        seconds = f"{time.process_time() - began:.0f}"
        rows.append([name, *measure(Run.open(run).student().folder), seconds])
    print(f"{len(steel)} steel photos and {len(nearest)} prompts; {len(flickr)} Flickr photos")
    new = ["Steel: cosine with the teacher", "Top-10 overlap"]
    print_table(["Model", *new, "Flickr: text to image R@5", "Image to text", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
