"""Measure a student that starter.py has trained, as its exported INT8 files."""

import csv
import io
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from embeddings import WORK, arguments, print_table, teacher_photos, teacher_texts
from PIL import Image, ImageEnhance
from rendered import render
from timm.data import ImageNetInfo
from training_data import PHOTOS

from clipdiet.calibration.quantize import quantize
from clipdiet.calibration.samples import CALIBRATION_PHOTOS, photo_batches
from clipdiet.calibration.search import Aim, search
from clipdiet.data import wordnet
from clipdiet.data.folders import read_folders, spread
from clipdiet.data.metrics import search_by_name
from clipdiet.data.questions import CLASS_PROMPT, Questions
from clipdiet.distill.corpus.augment import unsmoothed_bilinear
from clipdiet.distill.corpus.generated import for_student
from clipdiet.distill.corpus.names import misspelt
from clipdiet.distill.recipe import load_recipe
from clipdiet.distill.student.student import Student
from clipdiet.export.bundle import Contents, load_as_onnx
from clipdiet.runs.fidelity import FLOOR
from clipdiet.runs.folder import Run
from clipdiet.runtime import Model
from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.pixels import Pixels, load_many, load_pixels
from clipdiet.teachers.from_open_clip import IMAGENET_CLASSES
from clipdiet.teachers.load import load_teacher

# Training has the seeds 0 and 1.
TYPO_SEEDS = 100, 101, 102
IMAGENET = 1
"""Its place among the test sets."""
ORIGINAL = 500
"""About the size that Flickr8k's photos had."""


def pixels_of(paths: list[Path], size: int) -> Pixels:
    return np.stack(list(load_many(paths, size)))


def training_photos(data: Path, count: int) -> list[Path]:
    samples = read_folders([data / name for name in PHOTOS])[0]
    return list(np.random.default_rng(0).permutation([s.path for s in spread(samples, count)]))


def test_sets(data: Path) -> list[tuple[list[Path], Questions]]:
    """Flickr8k, ImageNet and Caltech 101."""
    flickr, caltech = (read_folders([data / x / "test"])[0] for x in ("flickr8k", "caltech101"))
    labels = [str(sample.label) for sample in caltech]
    with (data / "imagenet/test/classes.csv").open() as file:
        rows = list(csv.DictReader(file))
    prompts = list(map(CLASS_PROMPT.format, IMAGENET_CLASSES))
    imagenet = Questions(prompts, False, np.array([int(row["class"]) for row in rows]), {})
    return [
        ([sample.path for sample in flickr], Questions.from_captions(flickr)),
        ([data / "imagenet/test" / row["image"] for row in rows], imagenet),
        ([sample.path for sample in caltech], Questions.from_labels(labels, sorted({*labels}))),
    ]


@dataclass(frozen=True)
class Vectorised:
    """One model's photos and texts of each test set that it was run on."""

    photos: list[Vectors | None]
    texts: list[Vectors | None]


class Bench:
    def __init__(self, data: Path, preset: str, spare_teacher: bool) -> None:
        self.data, self.preset, self.spare_teacher = data, preset, spare_teacher
        self.run = Run.open(WORK / f"{preset}.run")
        self.contents = Contents.read(self.run.student())
        self.model = Model.load(self.run.student_folder)
        self.teacher = load_teacher(self.model.space)
        self.paths, self.questions = zip(*test_sets(data), strict=True)
        self.pixels = [pixels_of(paths, self.model.image_size) for paths in self.paths]
        self.ours = self.embed(self.model.encode_pixels, self.model.encode_texts)

    @cached_property
    def theirs(self) -> Vectorised:
        photos, texts = [None] * 3, [None] * 3
        for at in [IMAGENET] if self.spare_teacher else range(3):
            photos[at] = teacher_photos(self.teacher, self.paths[at])
            texts[at] = self.questions[at].embed(partial(teacher_texts, self.teacher))
        return Vectorised(photos, texts)

    def embed(self, photos: Callable, texts: Callable) -> Vectorised:
        return Vectorised([*map(photos, self.pixels)], [q.embed(texts) for q in self.questions])

    def scores(self, photos: Vectorised, texts: Vectorised) -> list:
        parts = zip(self.questions, photos.photos, texts.texts, strict=True)
        return [None if x is None or y is None else own.score(x, y) for own, x, y in parts]

    def accuracy(self) -> None:
        towers = {"teacher": self.theirs, "student": self.ours}
        rows = []
        for image, text in (
            *((x, x) for x in towers),
            ("student", "teacher"),
            ("teacher", "student"),
        ):
            flickr, imagenet, caltech = self.scores(towers[image], towers[text])
            if flickr is None:
                rows.append([image, text, "", f"{imagenet.top1:.1f}", "", "", ""])
                continue
            recalls = " / ".join(f"{r:.1f}" for r in vars(flickr.text_to_image).values())
            figures = (
                imagenet.top1,
                caltech.top1,
                flickr.by_name.precision,
                caltech.by_name.precision,
            )
            rows.append([image, text, recalls, *(f"{x:.1f}" for x in figures)])
        header = ["Image tower", "Text tower", "Flickr8k R@1 / 5 / 10", "ImageNet", "Caltech"]
        print_table([*header, "Flickr8k by name", "Caltech by name"], rows)

    def int8(self) -> None:
        """The float student, the better of the two calibrations of it, and what ships."""
        in_float = Student.from_towers(self.contents.towers).float_student(self.run.float_weights)
        tokenizer = self.model.tokenizer
        exact = self.embed(in_float.encode_pixels, lambda x: in_float.encode_tokens(*tokenizer(x)))
        photos = pixels_of(training_photos(self.data, CALIBRATION_PHOTOS), self.model.image_size)
        texts = in_float.text.batches(*tokenizer(spread(self.training_texts(), 2048)))
        found = {"Float": exact}
        searched = partial(search, aim=Aim(FLOOR, ()), title="")
        for name, method in (("a student", quantize), ("`full`", searched)):
            student = deepcopy(in_float)
            method(student.image, photo_batches(photos))
            method(student.text.network, [*np.random.default_rng(0).permutation(texts)])
            model = load_as_onnx(replace(self.contents, towers=student.to_towers()), WORK)
            found[f"Calibration alone, as for {name}"] = self.embed(
                model.encode_pixels, model.encode_texts
            )
        rows = []
        for name, own in (found | {"Quantization-aware, as shipped": self.ours}).items():
            flickr, *named = self.scores(own, own)
            pairs = (own.photos, exact.photos), (own.texts, exact.texts)
            errors = [1 - (np.vstack(a) * np.vstack(b)).sum(1).mean() for a, b in pairs]
            figures = flickr.text_to_image.r5, *(scores.top1 for scores in named)
            rows.append([name, *(f"{x:.1f}" for x in figures), *(f"{x:.4f}" for x in errors)])
        print_table(["", "R@5", "ImageNet", "Caltech", "Image error", "Text error"], rows)

    def training_texts(self) -> list[str]:
        recipe = load_recipe(Path(__file__).with_name(f"{self.preset}.toml"))
        samples = read_folders([self.data / "flickr8k/train"])[0]
        texts = (WORK / f"{self.preset}.txt").read_text("utf-8").splitlines()
        texts += [sentence.text for sentence in for_student(recipe, with_vocabulary=True)]
        return texts + [text for sample in samples for text in sample.captions]

    def names(self) -> None:
        """ImageNet's top-1 with the teacher's photos, by how the right class is asked for."""
        photos, truth = self.theirs.photos[IMAGENET], self.questions[IMAGENET].answers
        names = [name.lower() for name in IMAGENET_CLASSES]
        unmended = replace(self.contents.vocabulary, words="")
        plain = load_as_onnx(replace(self.contents, vocabulary=unmended), WORK)
        towers = partial(teacher_texts, self.teacher), self.model.encode_texts, plain.encode_texts

        def top1(texts: list[str], asked=slice(None), spared=self.spare_teacher) -> list[float]:
            found = ((photos[asked] @ encode(texts).T).argmax(1) for encode in towers[spared:])
            return [np.nan] * spared + [100 * float(np.mean(x == truth[asked])) for x in found]

        def prompts(names: list[str]) -> list[str]:
            return [CLASS_PROMPT.format(name) for name in names]

        typos = [top1(prompts([misspelt(name, seed) for name in names])) for seed in TYPO_SEEDS]
        others = self._untaught_synonyms()
        has_other = np.isin(truth, list(others))
        renamed = prompts([others.get(at, name) for at, name in enumerate(names)])
        rows = {
            '"a photo of a {name}."': top1(prompts(IMAGENET_CLASSES), spared=False),
            "The bare name": top1(names),
            "The plural": top1([*map(wordnet.plural, names)]),
            "One typo in each name": np.mean(typos, 0),
            f"{len(others)} classes by a name that was never taught, "
            f"{has_other.sum()} photos": top1(renamed, has_other, spared=False),
        }
        header = ["Asked as", "Teacher", "Student", "Without `words.txt`"]
        print_table(header, [[name, *(f"{x:.1f}" for x in row)] for name, row in rows.items()])

    def _untaught_synonyms(self) -> dict[int, str]:
        """For the classes that have one, a name of WordNet's that is in no training text."""
        taught = " ".join(self.training_texts()).lower()
        info, found = ImageNetInfo(), {}
        for at in range(len(IMAGENET_CLASSES)):
            lemmas = info.index_to_description(at, detailed=False).split(", ")
            if untaught := [x for x in lemmas if x.islower() and x not in taught]:
                found[at] = untaught[0]
        return found

    def cameras(self) -> None:
        """Flickr8k's R@5, when the photos come by another way."""
        size = self.model.image_size

        def jpeg(photo: Image.Image) -> Pixels:
            photo.save(file := io.BytesIO(), "JPEG", quality=30)
            return load_pixels(file.getvalue(), size)

        def exposed(factor: float, photo: Image.Image) -> Pixels:
            return load_pixels(ImageEnhance.Brightness(photo).enhance(factor), size)

        ways = {
            "Bicubic, as trained": lambda photo: load_pixels(photo, size),
            "Bilinear": lambda photo: load_pixels(photo, size, "bilinear"),
            "Bilinear without smoothing, as OpenCV": lambda x: unsmoothed_bilinear(x, size),
            "JPEG quality 30": jpeg,
            "30% darker": partial(exposed, 0.7),
            "30% brighter": partial(exposed, 1.3),
        }
        large = [
            Image.open(path).convert("RGB").resize((ORIGINAL,) * 2, Image.Resampling.LANCZOS)
            for path in self.paths[0]
        ]
        rows = []
        for name, way in ways.items():
            photos = self.model.encode_pixels(np.stack([way(photo) for photo in large]))
            found = self.questions[0].score(photos, self.ours.texts[0]).text_to_image
            rows.append([name, f"{found.r5:.1f}"])
        print_table(["Photos", "R@5"], rows)

    def documents(self) -> None:
        """Newly drawn screenshots and papers, among all the test photos."""
        folder = render(WORK / "rendered-test", 120, self.paths[2], seed=1)
        samples = read_folders([folder])[0]
        drawn = self.model.encode_pixels(
            pixels_of([s.path for s in samples], self.model.image_size)
        )
        rows = []
        for name in ("screenshot", "receipt", "document", "recipt"):
            meant = name.replace("recipt", "receipt")
            shown = np.flatnonzero([meant in sample.captions for sample in samples])
            gallery = np.vstack([drawn, *self.ours.photos])
            found = search_by_name(self.model.encode_texts([name]), gallery, [shown])
            rows.append([name, len(shown), f"{found.precision:.0f}"])
        print_table(["Query", "Pictures", "R-precision"], rows)


PARTS = "accuracy", "names", "cameras", "documents", "int8"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--preset", choices=("tiny", "small"), default="tiny")
    parser.add_argument("--only", choices=PARTS, action="append")
    spare = "run the teacher on ImageNet's prompts and photos alone"
    parser.add_argument("--spare-teacher", action="store_true", help=spare)
    options = parser.parse_args()
    bench = Bench(options.data, options.preset, options.spare_teacher)
    print(f"{options.preset}: {bench.model.manifest.parameters:,} parameters\n")
    for part in options.only or PARTS:
        getattr(bench, part)()


if __name__ == "__main__":
    main()
