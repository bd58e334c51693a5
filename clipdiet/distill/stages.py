"""The order of training: the text tower, the head, both in float, calibration, both under INT8."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from clipdiet import progress
from clipdiet.calibration.ranges import calibrate
from clipdiet.calibration.weights import equalize, round_weights
from clipdiet.distill.batches import Batches
from clipdiet.distill.corpus import Corpus
from clipdiet.distill.recipe import Recipe, Stage
from clipdiet.distill.sides import Fixed, Head, Photos, Texts
from clipdiet.distill.student import Student, pixel_input
from clipdiet.distill.trainer import Distiller, fit
from clipdiet.storage import replacing

Curve = list[float]

CALIBRATION_PHOTOS = 256
_CALIBRATION_TEXTS = 2048


@dataclass(frozen=True)
class Plan:
    fresh: bool
    """Whether the student starts from a backbone, and not from a trained model."""
    train_text: bool
    keep_ranges: bool


def train(
    student: Student, corpus: Corpus, plan: Plan, recipe: Recipe, folder: Path
) -> dict[str, Curve]:
    """Train `student` in place, resuming from `folder`. Returns each stage's validation losses."""
    stages = _Stages(student, corpus, plan, recipe, folder)
    steps: dict[str, Callable[[], Curve]] = {"text": stages.text} if plan.train_text else {}
    steps["head"] = stages.head
    if not plan.keep_ranges:
        steps |= {"tune": stages.tune, "calibrate": stages.calibrate}
    steps["int8"] = stages.int8

    saved, curves = folder / "stages.pt", {}
    if saved.exists():
        state, curves = torch.load(saved, weights_only=True)
        student.load_state_dict(state)
    student.image.log_scales.requires_grad_(not plan.keep_ranges)
    for name, step in steps.items():
        student.image.int8 = plan.keep_ranges or name == "int8"
        student.text.network.int8 = not plan.train_text or name == "int8"
        if name not in curves:
            curves[name] = step()
            with replacing(saved) as file:
                torch.save((student.state_dict(), curves), file)
    return {name: curve for name, curve in curves.items() if curve}


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, at a third of the run time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**29)


@dataclass
class _Stages:
    student: Student
    corpus: Corpus
    plan: Plan
    recipe: Recipe
    folder: Path

    def text(self) -> Curve:
        photos, texts = Fixed(self.corpus.photo_targets), Texts(self.student.text, self.corpus)
        return self._fit("text", self.recipe.text, photos, texts, "Training the text tower")

    def head(self) -> Curve:
        network, corpus = self.student.image, self.corpus
        last = network.topology.output
        layer, (source,), train = network.conv(last.name), last.inputs, corpus.split.train

        def features(rows: np.ndarray) -> Tensor:
            return network.compute(pixel_input(corpus.pixels[rows]), [source])[source].flatten(1)

        head = Head(layer, _in_chunks(features, len(corpus.pixels), 16, "Features"), train)
        if self.plan.fresh:
            # At a length of sqrt(dim), the weights' scales stay clear of the bottom of fp16.
            targets = torch.from_numpy(corpus.photo_targets[train])
            head.regress(train, targets * targets.shape[1] ** 0.5)
        curve = self._fit("head", self.recipe.head, head, self._frozen_texts(), "Training the head")
        head.write_to(layer)
        return curve

    def tune(self) -> Curve:
        return self._fit("tune", self.recipe.tune, *self._towers(), "Training in float")

    def calibrate(self) -> Curve:
        corpus, rng = self.corpus, np.random.default_rng(self.recipe.seed)
        photos = rng.permutation(corpus.split.train)[:CALIBRATION_PHOTOS]
        jobs = {self.student.image: [pixel_input(corpus.pixels[c]) for c in _chunks(photos, 16)]}
        if self.plan.train_text:
            texts, tower = (
                rng.permutation(corpus.training_texts)[:_CALIBRATION_TEXTS],
                self.student.text,
            )
            texts = texts[np.argsort(corpus.lengths[texts], kind="stable")]
            with torch.no_grad():
                inputs = [tower.input(corpus.ids[c], corpus.lengths[c]) for c in _chunks(texts, 64)]
            jobs[tower.network] = inputs
        with progress.task("Calibrating", 3 * len(jobs)) as advance:
            for network, batches in jobs.items():
                for step in (equalize, round_weights, calibrate):
                    step(network, batches)
                    advance(1)
        return []

    def int8(self) -> Curve:
        return self._fit("int8", self.recipe.int8, *self._towers(), "Training under INT8")

    def _towers(self) -> tuple[nn.Module, nn.Module]:
        photos = Photos(self.student.image, self.corpus.pixels)
        texts = (
            Texts(self.student.text, self.corpus) if self.plan.train_text else self._frozen_texts()
        )
        return photos, texts

    def _frozen_texts(self) -> Fixed:
        side, count = Texts(self.student.text, self.corpus), len(self.corpus.texts)
        return Fixed(_in_chunks(side, count, 1024, "Embedding sentences").numpy())

    def _fit(
        self, name: str, stage: Stage, photos: nn.Module, texts: nn.Module, title: str
    ) -> Curve:
        batches = Batches(self.corpus, stage.batch_size, self.recipe.seed, by_text=name == "text")
        distiller = Distiller(photos, texts, batches, stage, self.recipe)
        return fit(distiller, self.folder / f"{name}.ckpt", title)


def _chunks(positions: np.ndarray, size: int) -> list[np.ndarray]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


@torch.no_grad()
def _in_chunks(
    function: Callable[[np.ndarray], Tensor], count: int, size: int, title: str
) -> Tensor:
    parts = []
    with progress.task(title, count) as advance:
        for rows in _chunks(np.arange(count), size):
            parts.append(function(rows))
            advance(len(rows))
    return torch.cat(parts)
