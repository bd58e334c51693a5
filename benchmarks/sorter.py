"""Measure how `classify` sorts: by ten examples a class, and by label names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from embeddings import arguments, machine, print_table
from PIL import Image

from clipdiet.data.folders import list_folder
from clipdiet.pipeline.classify import classify
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import load_frame

Pictures = list[Image.Image]


@dataclass(frozen=True)
class Split:
    """A data set's pictures by class: those to learn from, and those to measure on."""

    examples: dict[str, Pictures]
    held_out: dict[str, Pictures]

    @classmethod
    def read(cls, folder: Path, validate: bool, every: int = 1) -> "Split":
        def classes(part: str) -> dict[str, Pictures]:
            return {c.name: read(c) for c in sorted((folder / part).iterdir())[::every]}

        train = classes("train")
        if not validate:
            return cls(train, classes("test"))
        return cls(*({name: p[half::2] for name, p in train.items()} for half in (0, 1)))


def read(folder: Path, most: int | None = None) -> Pictures:
    return [load_frame(path) for path in list_folder(folder).photos[:most]]


def labels(classifier: Classifier, pictures: Iterable[Image.Image]) -> np.ndarray:
    """The label of each picture, or an empty string for "none of these"."""
    results = list(classifier.classify_all(pictures))
    assert all(result.error is None for result in results)
    return np.array([result.label or "" for result in results])


def rejected(classifier: Classifier, pictures: Iterable[Image.Image]) -> float:
    """The share of `pictures` that are "none of these"."""
    return float(np.mean(labels(classifier, pictures) == ""))


def percent(values: Iterable[float]) -> list[str]:
    return [f"{100 * value:.1f}" for value in values]


class Bench:
    """The data and the random draws. Each measurement prints one table."""

    def __init__(self, data: Path, model: str, validate: bool, draws: int) -> None:
        self.model = Model.load(model)
        self.draws = draws
        self.rng = np.random.default_rng(0)
        self.steel = Split.read(data / "steel-defects", validate)
        self.objects = Split.read(data / "caltech101", validate, every=5)
        self.foreign = read(data / "flickr8k" / ("train" if validate else "test"), 1000)

    def draw(self, pictures: Sequence, count: int) -> list:
        return [pictures[i] for i in self.rng.permutation(len(pictures))[:count]]

    def learn(
        self, examples: Mapping[str, Pictures], suffixes: Sequence[str] = (), **options: object
    ) -> list[Classifier]:
        """Fit a classifier, export it for each of `suffixes`, and load those files.

        With no `suffixes`, the result is the classifier in this process.
        """
        with TemporaryDirectory() as scratch:
            for name, pictures in examples.items():
                folder = Path(scratch, "examples", name)
                folder.mkdir(parents=True)
                for i, picture in enumerate(pictures):
                    picture.save(folder / f"{i}.bmp")
            files = [Path(scratch, "parts" + suffix) for suffix in suffixes]
            done = classify(examples=folder.parent, model=self.model, export=files, **options)
            return [Classifier.load(file) for file in files] or [done.classifier]

    def blanks(self) -> Pictures:
        """Blank frames, of other greys, noises and sizes than a classifier is fitted with."""
        greys = [0, 255, *self.rng.integers(256, size=6)]
        arrays = [np.full((200, 200), grey) for grey in greys]
        for noise in (1, 3, 8, 20, 50):
            side = self.rng.choice([128, 200, 640])
            arrays.append(self.rng.normal(self.rng.integers(60, 200), noise, (side, side)))
        arrays.append(self.rng.uniform(0, 256, (200, 200, 3)))
        return [Image.fromarray(np.clip(array, 0, 255).astype(np.uint8)) for array in arrays]

    def classes(self) -> None:
        """Measure accuracy with ten examples a class, and what is rejected."""
        rows = []
        for title, split, suffixes, draws, rate in (
            ("Steel defects", self.steel, (".onnx", ".tflite"), self.draws, None),
            ("Steel defects at a rate of 0.1", self.steel, (".onnx",), 6, 0.1),
            ("Caltech objects", self.objects, (".onnx",), max(1, self.draws // 4), None),
        ):
            names = list(split.examples)
            figures = []
            truth = np.repeat(names, [len(split.held_out[name]) for name in names])
            held_out = [picture for name in names for picture in split.held_out[name]]
            for turn in range(draws):
                examples = {name: self.draw(split.examples[name], 10) for name in names}
                files = self.learn(examples, suffixes, false_alarm_rate=rate)
                found = [labels(file, held_out) for file in files]
                assert all((other == found[0]).all() for other in found)
                foreign = self.foreign[turn % 4 :: 4]
                absent = names[turn % len(names)]
                fewer = {name: group for name, group in examples.items() if name != absent}
                (without,) = self.learn(fewer, false_alarm_rate=rate)
                figures.append(
                    [
                        np.mean(found[0] == truth),
                        np.mean(found[0] == ""),
                        rejected(files[0], foreign),
                        rejected(files[0], self.blanks()),
                        rejected(without, split.held_out[absent]),
                    ]
                )
            right, *others = percent(np.mean(figures, 0))
            worst = percent([np.min(figures, 0)[0]])[0]
            rows.append([f"{title}, {len(names)} classes, {draws} draws", right, worst, *others])
        rejections = ("Own", "Flickr", "Blanks", "Class left out")
        print_table(["", "Right", "Worst draw", *(f"{x}: rejected" for x in rejections)], rows)

    def with_good(self) -> None:
        """Take each steel class in turn as the good one, which makes an inspector."""
        steel, figures = self.steel, []
        for good in [*steel.examples] * max(1, self.draws // 10):
            examples = {name: self.draw(own, 10) for name, own in steel.examples.items()}
            (file,) = self.learn(examples, [".onnx"], good=good)
            found = {name: labels(file, own) for name, own in steel.held_out.items()}
            alarms = np.mean(found.pop(good) != good)
            bad = [(np.mean(own == good), np.mean(own == name)) for name, own in found.items()]
            figures.append([alarms, *np.mean(bad, 0)])
        header = ["False alarms", "Other classes passed", "Other classes named"]
        print_table(header, [percent(np.mean(figures, 0))])

    def names(self) -> None:
        """Measure zero-shot classifiers, which are made from label names."""
        rows = []
        for title, split, count in (
            ("Caltech objects", self.objects, 2),
            ("Caltech objects", self.objects, 10),
            ("Steel defects", self.steel, 6),
        ):
            figures = []
            for _ in range(1 if count == len(split.held_out) else max(1, self.draws // 2)):
                chosen = self.draw(list(split.held_out), count)
                classifier = classify(labels=chosen, model=self.model).classifier
                found = {name: labels(classifier, group) for name, group in split.held_out.items()}
                others = [np.mean(found[name] == "") for name in found if name not in chosen]
                figures.append(
                    [
                        np.mean([np.mean(found[name] == name) for name in chosen]),
                        np.mean([np.mean(found[name] == "") for name in chosen]),
                        np.mean(others) if others else np.nan,
                        rejected(classifier, self.blanks()),
                    ]
                )
            cells = [cell.replace("nan", "") for cell in percent(np.mean(figures, 0))]
            rows.append([f"{title}, {count} names", *cells])
        rejections = ("Own", "Other classes", "Blanks")
        print_table(["", "Right", *(f"{x}: rejected" for x in rejections)], rows)


def main() -> None:
    parts = ("classes", "with_good", "names")
    parser = arguments(__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--validate", action="store_true", help="on halves of train, not on test")
    given = parser.parse_args()
    print(machine(), end="\n\n")
    bench = Bench(given.data, given.model, given.validate, given.draws)
    for part in given.only:
        bench.rng = np.random.default_rng(parts.index(part))
        getattr(bench, part)()


if __name__ == "__main__":
    main()
