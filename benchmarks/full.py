"""The `full` preset from 300 COCO photos: its cost, sizes, and accuracy beside the teacher."""

import csv
import resource
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from embeddings import WORK, arguments, machine, print_table
from training_data import link

from clipdiet.cli.console import running
from clipdiet.data.folders import read_folders, spread
from clipdiet.data.metrics import ranks, recall
from clipdiet.distill.recipe import load_recipe
from clipdiet.pipeline.build import Built, build
from clipdiet.runtime import Model
from clipdiet.runtime.bundle import SUFFIXES, TOKEN_FILES, Bundle
from clipdiet.runtime.encoder import Encoder
from clipdiet.teachers import DEFAULT_TEACHER
from clipdiet.teachers.from_open_clip import IMAGENET_CLASSES
from clipdiet.teachers.load import load_teacher

PHOTOS = 300


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def accuracy(model: Encoder, data: Path, languages: list[str]) -> dict[str, float]:
    """Text-to-image recall on Flickr8k, with one caption a photo, and top-1 on ImageNet."""
    samples = read_folders([data / "flickr8k/test"])[0]
    photos = model.encode_readable([sample.path for sample in samples]).vectors
    rows = {sample.path.name: row for row, sample in enumerate(samples)}
    asked = defaultdict(list, en=[(s.captions[0], row) for row, s in enumerate(samples)])
    for row in read_rows(data / "languages/test/flickr8k.csv"):
        asked[row["language"]].append((row["caption"], rows[row["image"]]))
    figures = {}
    for language in languages:
        texts, owners = zip(*asked[language], strict=True)
        found = ranks(
            model.encode_sentences(texts), photos, np.array(owners), np.arange(len(photos))
        )
        figures[f"R@1, {language}"] = recall(found).r1
        figures[f"R@5, {language}"] = recall(found).r5

    labelled = read_rows(data / "imagenet/test/classes.csv")
    objects = model.encode_readable([data / "imagenet/test" / row["image"] for row in labelled])
    names = model.encode_sentences([f"a photo of a {name}." for name in IMAGENET_CLASSES])
    right = (objects.vectors @ names.T).argmax(1) == [int(row["class"]) for row in labelled]
    return figures | {"ImageNet top-1": 100 * float(right.mean())}


def coco_photos(data: Path) -> Path:
    return link(spread(read_folders([data / "general/coco"])[0], PHOTOS), WORK / "coco-photos")


def timed_build(photos: Path, bundle: Path, **options: object) -> Built:
    started, cpu_started = time.perf_counter(), time.process_time()
    built = build(photos, bundle, **options)
    minutes = (time.perf_counter() - started) / 60
    cpu_minutes = (time.process_time() - cpu_started) / 60
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{machine()}: {minutes:.1f} minutes, {cpu_minutes:.1f} of CPU time, {peak:.1f} GB\n")
    return built


def print_sizes(built: Built) -> None:
    bundle = Bundle.open(built.bundle)
    files = {name: (bundle.folder / name).stat().st_size for name in bundle.manifest.files}
    rows = []
    for kind, suffix in SUFFIXES.items():
        towers = ("image" + suffix, "text" + suffix)
        size = sum(n for name, n in files.items() if name.startswith((*TOKEN_FILES, *towers)))
        rows.append([kind, f"{size / 1e6:.1f}", *built.fidelity[kind].values()])
    print_table(["Format", "MB, with the tokens", "Image cosine with float", "Text"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--teacher", default=DEFAULT_TEACHER)
    parser.add_argument("--languages", default="", help="such as en,de,fr,cs,zh,ar")
    options = parser.parse_args()
    languages = options.languages.replace(",", " ").split()
    recipe = load_recipe(preset="full", teacher=options.teacher, languages=languages)
    bundle = WORK / f"full-{options.teacher.replace('/', '-')}"
    with running(as_json=False):
        built = timed_build(coco_photos(options.data), bundle, recipe=recipe)
        print_sizes(built)
        both = load_teacher(options.teacher), Model.load(bundle)
        teacher, ours = (accuracy(one, options.data, languages or ["en"]) for one in both)
    rows = [[n, f"{x:.1f}", f"{ours[n]:.1f}", f"{ours[n] / x:.1%}"] for n, x in teacher.items()]
    print_table(["", "Teacher", "INT8, as ONNX", "Kept"], rows)


if __name__ == "__main__":
    main()
