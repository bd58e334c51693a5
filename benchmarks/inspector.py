"""Measure inspectors on real good and bad parts, beside a float nearest-patch search."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from embeddings import arguments, machine, print_table
from nearest_patch import NearestPatch
from PIL import Image, ImageEnhance, ImageFilter

from clipdiet.data.folders import list_folder
from clipdiet.data.metrics import auroc
from clipdiet.distill.corpus.augment import unsmoothed_bilinear
from clipdiet.export.formats import onnx_file
from clipdiet.inspection.features import FeatureExtractor
from clipdiet.inspection.masks import PixelCounts
from clipdiet.pipeline.classify import Classification, classify
from clipdiet.quant.graph import Graph, Input, Topology
from clipdiet.quant.reshape_graph import pruned
from clipdiet.runtime import Classifier, Model
from clipdiet.runtime.backends import Feed, Outputs, Runner, open_onnx
from clipdiet.runtime.pixels import load_frame

SETS = "bottle", "solar-mono", "solar-poly"
EXAMPLES, KNOWN, STRIP, STRIPS = 20, 10, 8, 20

picture = cache(load_frame)


@dataclass(frozen=True)
class Parts:
    """The pictures to learn from, and those to measure on."""

    folder: Path
    examples: list[Path]
    known: list[Path]
    good: list[Path]
    bad: list[Path]

    @classmethod
    def read(cls, folder: Path, validate: bool) -> "Parts":
        def sides(part: str) -> list[list[Path]]:
            photos = list_folder(folder / part).photos
            return [
                [x for x in photos if (x.parent.name == "good") == own] for own in (True, False)
            ]

        good, bad = sides("train")
        if validate:
            return cls(folder, good[::2], bad[::2], good[1::2], bad[1::2])
        return cls(folder, good, bad, *sides("test"))


class SharedTowers:
    """Runs a graph in two halves, and its tower only once for each picture, over all the draws."""

    def __init__(self) -> None:
        self.towers: dict[bytes, Callable[[bytes], Outputs]] = {}

    def runner(self, graph: Graph) -> Runner:
        head = [node for node in graph.topology.nodes if node.name.startswith("head")]
        read = [name for node in head for name in node.inputs if not name.startswith("head")]
        sources = dict(zip(("features", "patches"), dict.fromkeys(read), strict=False))
        sources = sources or graph.outputs
        tower = replace(
            pruned(graph, sources.values()),
            output_name="features",
            side_outputs={"patches": sources["patches"]},
        )
        run_tower = self._tower(tower)
        if not head:
            return Runner(lambda feed: run_tower(feed["pixels"].tobytes()))
        names = {value: name for name, value in sources.items()}
        topology = Topology(
            tuple(Input(name, graph.topology.shapes[value]) for name, value in sources.items()),
            tuple(replace(x, inputs=tuple(names.get(i, i) for i in x.inputs)) for x in head),
        )
        affines = {names.get(name, name): affine for name, affine in graph.affines.items()}
        alone = replace(graph, topology=topology, affines=affines)
        run_head = open_onnx(onnx_file.to_bytes(alone, "head"), 1).run

        def run(feed: Feed) -> Outputs:
            found = run_tower(feed["pixels"].tobytes())
            return run_head({x.name: found[x.name].reshape(1, *x.shape) for x in topology.inputs})

        return Runner(run)

    def _tower(self, tower: Graph) -> Callable[[bytes], Outputs]:
        key = hashlib.sha256(tower.to_bytes()).digest()
        if key not in self.towers:
            run = open_onnx(onnx_file.to_bytes(tower, "tower"), 1).run
            shape = 1, *tower.topology.inputs[0].shape
            self.towers[key] = cache(
                lambda pixels: run({"pixels": np.frombuffer(pixels, np.uint8).reshape(shape)})
            )
        return self.towers[key]


def failed(classifier: Classifier, frames: Iterable[Image.Image | np.ndarray]) -> float:
    """The percentage of `frames` that do not pass."""
    verdicts = list(classifier.classify_all(frames))
    assert not any(verdict.error for verdict in verdicts)
    return 100 * float(np.mean([verdict.label != "good" for verdict in verdicts]))


def means(rows: Sequence[Sequence[float]]) -> list[str]:
    return [f"{x:.1f}".replace("nan", "") for x in np.mean(rows, 0)]


class Bench:
    """Each measurement prints one table. A draw has the same examples in all of them."""

    def __init__(
        self, data: Path, model: str, validate: bool, draws: int, sizes: list[int]
    ) -> None:
        self.model, self.draws, self.sizes = Model.load(model), draws, sizes
        self.sets = {name: Parts.read(data / "parts" / name, validate) for name in SETS}
        self.peer = NearestPatch(self.model.manifest.origin.backbone)

    def drawn(self, paths: list[Path], count: int, turn: int) -> list[Path]:
        return [paths[i] for i in np.random.default_rng(turn).permutation(len(paths))[:count]]

    def learn(self, examples: Mapping[str, list[Path]], ship: bool, **options) -> Classification:
        """Fit an inspector. With `ship` it is exported too, and must judge as its file does."""
        with TemporaryDirectory() as scratch:
            for name, paths in examples.items():
                (folder := Path(scratch, "examples", name)).mkdir(parents=True)
                for path in paths:
                    shutil.copy(path, folder)
            file = Path(scratch, "parts.onnx")
            export = [file] if ship else []
            done = classify(examples=folder.parent, model=self.model, export=export, **options)
            if ship:
                frame = picture(examples["good"][0]).rotate(3)
                assert Classifier.load(file).classify(frame) == done.classifier.classify(frame)
        return done

    def quality(self, parts: Parts, classifier: Classifier, masks: bool = False) -> list[float]:
        """AUROC, false alarms, defects caught, and with `masks` the pixel AUROC."""
        paths = [*parts.good, *parts.bad]
        verdicts = list(classifier.classify_all(map(picture, paths)))
        sides = np.split(np.array([verdict.defect for verdict in verdicts]), [len(parts.good)])
        over = [100 * np.mean(side > classifier.limit) if len(side) else np.nan for side in sides]
        figures = [100 * auroc(*sides) if parts.bad else np.nan, *over]
        if not masks:
            return figures
        pixels = parts.bad and PixelCounts.open(parts.folder / "test", None, classifier)
        for path, verdict in zip(paths, verdicts, strict=True) if pixels else ():
            pixels.add(path, verdict, picture(path).size, path in parts.good)
        return [*figures, pixels.auroc() if pixels else np.nan]

    def peers_auroc(self, parts: Parts, examples: list[Path]) -> float:
        peer, bank = self.peer, self.peer.bank(examples)
        sides = (
            [peer.score(peer.patches(x), bank) for x in side] for side in (parts.good, parts.bad)
        )
        return 100 * auroc(*sides) if parts.bad else np.nan

    def alone(self) -> None:
        """Twenty good parts with 5% asked for, and the false alarms when the frames change."""
        rows = []
        for name, parts in self.sets.items():
            figures = []
            for turn in range(self.draws):
                examples = self.drawn(parts.examples, EXAMPLES, turn)
                classifier = self.learn({"good": examples}, True, false_alarm_rate=0.05).classifier
                changes = (
                    lambda x: ImageEnhance.Brightness(x).enhance(1.2),
                    lambda x: x.filter(ImageFilter.GaussianBlur(1)),
                    lambda x, size=classifier.card.image_size: unsmoothed_bilinear(x, size),
                )
                good = [picture(path) for path in parts.good]
                score, alarms, caught, pixel = self.quality(parts, classifier, masks=True)
                changed = [failed(classifier, map(change, good)) for change in changes]
                peer = self.peers_auroc(parts, examples)
                figures.append([score, peer, pixel, caught, alarms, *changed])
            rows.append([name, *means(figures)])
        header = ["AUROC", "Peer's", "Pixel AUROC", "Caught", "False alarms"]
        print_table(["", *header, "20% more light", "Blurred", "Bilinear"], rows)

    def layouts(self) -> None:
        """Known defects beside the good parts, tiled frames, and strips of whole pictures."""
        rows = []
        for name, parts in self.sets.items():
            found: dict[str, list] = {}
            for turn in range(self.draws):
                good = {"good": self.drawn(parts.examples, EXAMPLES, turn)}
                tiles = {"tile": picture(parts.good[0]).width // 2, "overlap": 0}
                ways = {"In 4 tiles": (good, tiles)}
                if parts.known:
                    known = {"defect": self.drawn(parts.known, KNOWN, turn)}
                    ways[f"With {KNOWN} known defects"] = good | known, {}
                for way, (examples, options) in ways.items():
                    done = self.learn(examples, False, false_alarm_rate=0.05, **options)
                    found.setdefault(way, []).append(self.quality(parts, done.classifier))
                classifier = self.learn(good, False, overlap=0).classifier
                chosen = (self.drawn(parts.good, STRIP, 100 * turn + i) for i in range(STRIPS))
                strips = (np.hstack([picture(path) for path in own]) for own in chosen)
                alarms = failed(classifier, strips)
                found.setdefault(f"Strips of {STRIP} parts", []).append([np.nan, alarms, np.nan])
            rows += [[name, way, *means(figures)] for way, figures in found.items()]
        print_table(["", "", "AUROC", "False alarms", "Caught"], rows)

    def counts(self) -> None:
        """Other numbers of examples, and the least that a draw catches if it may be exported."""
        rows = []
        for name, parts in self.sets.items():
            for count in self.sizes:
                figures, shipped = [], []
                for turn in range(self.draws if count < 100 else max(1, self.draws // 3)):
                    done = self.learn({"good": self.drawn(parts.examples, count, turn)}, False)
                    figures.append(self.quality(parts, done.classifier))
                    shipped += [] if done.proof.is_blind else [figures[-1][2]]
                least = f"{min(shipped, default=np.nan):.0f}"
                rows.append(
                    [name, count, *means(figures), f"{len(shipped)} of {len(figures)}", least]
                )
        header = ["Examples", "AUROC", "False alarms", "Caught", "May be exported", "Least caught"]
        print_table(["", *header], rows)

    def speed(self) -> None:
        """A solar cell from its file to its score, on one thread."""
        parts = self.sets["solar-mono"]
        examples, bank = parts.examples[:EXAMPLES], self.peer.bank(parts.examples[:EXAMPLES])
        with TemporaryDirectory() as scratch:
            for path in examples:
                shutil.copy(path, scratch)
            files = [Path(scratch, f"parts.{suffix}") for suffix in ("onnx", "tflite")]
            classify(examples=scratch, model=self.model, export=files)
            ways = {file.suffix: Classifier.load(file, 1).classify for file in files}
        ways["The peer, in torch"] = lambda path: self.peer.score(self.peer.extract(path), bank)
        times = {name: [] for name in ways}
        for path in parts.good[:30]:
            for name, way in ways.items():
                began = time.perf_counter()
                way(path)
                times[name].append(1e3 * (time.perf_counter() - began))
        *_, peer = medians = [np.median(own) for own in times.values()]
        rows = [
            [name, f"{ms:.1f}", f"{peer / ms:.1f}"] for name, ms in zip(ways, medians, strict=True)
        ]
        print_table(["", "ms a frame", "Times the peer's speed"], rows)


def main() -> None:
    parts = "alone", "layouts", "counts", "speed"
    parser = arguments(__doc__)
    parser.add_argument("--model", default="small")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--examples", type=int, nargs="+", default=[1, 4, 10, EXAMPLES, 100])
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--validate", action="store_true", help="on halves of train, not on test")
    given = parser.parse_args()
    torch.set_num_threads(1)
    print(machine(), end="\n\n")
    bench = Bench(given.data, given.model, given.validate, given.draws, given.examples)
    with patch.object(FeatureExtractor, "runner", staticmethod(SharedTowers().runner)):
        for part in given.only:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
