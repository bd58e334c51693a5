"""The order of training, from the image tower's head to both towers under INT8."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet import progress
from clipdiet.calibration.quantize import quantize_to_floor
from clipdiet.calibration.samples import Batches as Inputs
from clipdiet.calibration.search import Aim, search
from clipdiet.cluster import Cluster
from clipdiet.data.disk_array import DiskArray, Positions, some
from clipdiet.distill.corpus.batches import Batches
from clipdiet.distill.corpus.classifier import Classified, classify
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.corpus.layer_features import Adapters
from clipdiet.distill.recipe import Losses, Recipe, Stage
from clipdiet.distill.student.student import Student, head_of
from clipdiet.distill.train.calibration_inputs import photo_inputs, text_inputs, with_any_tokens
from clipdiet.distill.train.embedders import (
    Embedder,
    PhotoEmbedder,
    Precomputed,
    StandardisedHead,
    StreamEmbedder,
    TextEmbedder,
)
from clipdiet.distill.train.factored_table import FactoredTable
from clipdiet.distill.train.feature_cache import FeatureCache, cut_at
from clipdiet.distill.train.hubness import fit_hubness_correction, typical_rows
from clipdiet.distill.train.losses import VisibleMetric, discriminator
from clipdiet.distill.train.prototypes import Prototypes
from clipdiet.distill.train.trainer import Curve, Distiller, fit
from clipdiet.quant.pq.train import MIN_VECTORS, train_codebook
from clipdiet.quant.qat.network import Network
from clipdiet.quant.quantizer import ProductQuantizer
from clipdiet.runtime.encoder import Vectors
from clipdiet.storage import replacing

# With fewer photos, a warm start keeps its codebook and ranges. With fewer captioned photos, it
# keeps its text tower.
ENOUGH_PHOTOS = 1000
FLOAT_FILE = "float.pt"

_SAMPLE = 4096
_METRIC_SAMPLES = 20_000
_PROMPT_SHARE = 0.75
_MATCH_ALONE = Losses(
    match=100, text_match=0, visible_match=0, ranking=0, pairs=0, hard_negatives=0
)

Schedule = list[tuple[Callable[[], Curve | None], bool]]
"""Each step, and whether it runs."""


@dataclass(frozen=True)
class Plan:
    """Which parts of a student a run changes."""

    fresh: bool
    """Whether the student starts from a backbone, and not from a trained model."""
    train_text: bool
    keep_ranges: bool
    """Whether the starting model's activation ranges stay, for lack of photos to find new ones."""
    calibrate_only: bool
    """Whether the student is the teacher itself, which needs no training."""
    continual: bool
    """Whether the student is held to what the starting model knew."""
    aim: Aim
    """What calibration has to reach."""


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, at a third of the run time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**29)


@dataclass
class Stages:
    """Trains a student in place. A run stores each step's progress and losses by its name."""

    student: Student
    corpus: Corpus
    plan: Plan
    recipe: Recipe
    folder: Path
    """Where checkpoints and cached features go."""
    cluster: Cluster
    _: KW_ONLY
    teacher_rows: Tensor | None = None
    """For each row of a new token table, the teacher's wider one, standardised."""
    classifier: str | None = None
    """The second teacher of a new image tower."""

    def schedule(self) -> Schedule:
        if self.plan.calibrate_only:
            return [(self.calibrate, True)]
        new_ranges = not self.plan.keep_ranges
        return [
            (self.head, True),
            (self.image, new_ranges),
            (self.text, self.plan.train_text),
            (self.tune, new_ranges),
            (self.retext, self.plan.train_text),
            (self.balance, new_ranges),
            (self.calibrate, new_ranges),
            (self.int8, True),
        ]

    def train(self) -> dict[str, Curve]:
        """Run the steps that a stopped run has not finished, and return each stage's losses."""
        student, plan = self.student, self.plan
        steps = {step.__name__: step for step, wanted in self.schedule() if wanted}
        saved = self.folder / "stages.pt"
        finished = {}
        if self.cluster.exists(saved):
            state, finished = torch.load(saved, weights_only=True)
            student.load_state_dict(state)
        student.image.log_scales.requires_grad_(not plan.keep_ranges)
        student.image.drop_path = self.recipe.drop_path
        for name, step in steps.items():
            student.image.int8 = plan.keep_ranges or name == "int8"
            student.text.network.int8 = not plan.train_text or name == "int8"
            if name not in finished:
                torch.manual_seed(self.recipe.seed)
                curve = step()
                finished[name] = vars(curve) if curve else None
                self.cluster.first(lambda: save_weights((student.state_dict(), finished), saved))
        student.eval()
        return {name: Curve(**curve) for name, curve in finished.items() if curve}

    def head(self) -> Curve | None:
        """Train the image tower's head alone. A new head starts from a ridge regression."""
        self._cache_later_inputs(self._cache, self.student.image)
        stage = replace(self.recipe.head, depth=0)
        return self._fit_image("head", stage, "Training the head", with_text=False)

    def image(self) -> Curve | None:
        """Train the last layers of the image tower, against fixed texts."""
        title = "Training the image tower"
        return self._fit_image("image", self.recipe.image, title, with_text=False)

    def text(self) -> Curve | None:
        """Train the text tower to score photos as the teacher's texts do.

        A new tower gets the teacher's photos, and one that was trained before the student's.
        """
        if self.plan.fresh:
            return self._fit_new_text_tower("text")
        return self._fit_text("text", ("photos", "teacher_photos"), "Training the text tower")

    def tune(self) -> Curve | None:
        """Train both towers together."""
        with_text = self.plan.train_text
        return self._fit_image("tune", self.recipe.tune, "Training in float", with_text)

    def retext(self) -> Curve | None:
        """Train the text tower once more, on the tuned image tower's embeddings."""
        return self._fit_text("retext", ("photos",), "Training the text tower again")

    def balance(self) -> None:
        """Fit the hubness correction."""
        self.student.eval()
        if self.recipe.balance:
            features = self._cache.features(self.student.image)
            self.cluster.update(self.student, lambda: self._correct_hubness(features))

    def calibrate(self) -> None:
        """Save the float student, and quantize the towers that were trained."""
        self.cluster.update(self.student.eval(), self._calibrate)

    def int8(self) -> Curve | None:
        """Quantization-aware training, of the weights and of any new ranges."""
        stage = self.recipe.int8
        if not stage.epochs:
            return None
        network = self.student.image
        recipe = self.recipe
        cut = cut_at(network.topology, stage.depth)
        rows = self._cache.photos(network, cut)
        embedders: dict[str, Embedder] = {}
        if not self.plan.keep_ranges:  # All that is left to learn is to stay the float student.
            target = self.student.float_student(self.folder / FLOAT_FILE).requires_grad_(False)
            embedders["teacher_photos"] = Precomputed(self._cache.vectors(target.image))
            embedders["teacher_texts"] = TextEmbedder(target.text, self.corpus)
            recipe = replace(recipe, losses=_MATCH_ALONE)
            network.drop_path = 0
            # The image stage has left the float student's tokens at its cut on the disk.
            stream = cut_at(network.topology, recipe.image.depth)
            if stream in network.topology.wide and recipe.image.depth < stage.depth:
                exact = self._cache.photos(target.image, stream)
                embedders["photos"] = StreamEmbedder(network, cut, rows, stream, exact)
        if "photos" not in embedders:
            embedders["photos"] = PhotoEmbedder(network, cut, rows, None, self._adapters(recipe))
        embedders["texts"] = self._texts(self.plan.train_text)
        return self._fit("int8", stage, embedders, "Training under INT8", recipe)

    @torch.no_grad()
    def float_vectors(self, photos: Positions) -> Vectors:
        """A new float student's embeddings of some photos, from features that are at hand."""
        network = self.student.float_student(self.folder / FLOAT_FILE).image
        features = torch.from_numpy(self._cache.features(network)[photos]).float()
        return F.normalize(network({head_of(network.topology).inputs[0]: features})).numpy()

    @cached_property
    def _cache(self) -> FeatureCache:
        return FeatureCache(self.corpus, self.folder, self.cluster)

    def _cache_later_inputs(self, cache: FeatureCache, network: Network) -> None:
        """The later stages' inputs lie on the way to the head's, so one pass gives them all."""
        if self.plan.keep_ranges:
            return
        for stage in (self.recipe.image, self.recipe.tune):
            if stage.epochs:
                cache.photos(network, cut_at(network.topology, stage.depth))

    def _correct_hubness(self, features: DiskArray) -> None:
        corpus, recipe = self.corpus, self.recipe
        photos, queries = typical_rows(corpus, np.random.default_rng(recipe.seed))
        tokens = (rows[queries].astype(np.int32) for rows in (corpus.ids, corpus.lengths))
        fit_hubness_correction(
            self.student.image,
            torch.from_numpy(features[photos]).flatten(1).float(),
            torch.from_numpy(self.student.encode_tokens(*tokens)),
            recipe.balance,
            recipe.losses.temperature,
        )

    def _calibrate(self) -> None:
        corpus, text, seed = self.corpus, self.student.text, self.recipe.seed
        inputs = {"image": photo_inputs(corpus, seed), "text": text_inputs(corpus, text, seed)}
        if self.plan.calibrate_only:  # There the float student is the teacher.
            inputs["text"] = with_any_tokens(inputs["text"], text, seed)
            for tower, network in self.student.networks.items():
                search(network, inputs[tower], self.plan.aim, f"Calibrating the {tower} tower")
            return
        save_weights(self.student.state_dict(), self.folder / FLOAT_FILE)
        towers = ("image", "text") if self.plan.train_text else ("image",)
        with progress.task("Calibrating", len(towers)) as advance:
            for tower in towers:
                self._quantize(tower, inputs[tower])
                advance(1)

    def _quantize(self, tower: str, batches: Inputs) -> None:
        quantize_to_floor(self.student.networks[tower], batches, self.plan.aim, tower)

    def _texts(self, trained: bool) -> Embedder:
        tower = self.student.text
        return (
            TextEmbedder(tower, self.corpus) if trained else Precomputed(self._cache.texts(tower))
        )

    def _adapters(self, recipe: Recipe) -> Adapters | None:
        if not recipe.losses.need_layer_features:
            return None
        return Adapters(self.student.image.topology, len(recipe.hint_layers))

    def _fit_text(self, name: str, roles: tuple[str, ...], title: str) -> Curve | None:
        """Train the text tower, with the student's photo embeddings in each of `roles`."""
        stage: Stage = getattr(self.recipe, name)
        if not stage.epochs:
            return None
        photos: Embedder = Precomputed(self._cache.vectors(self.student.image))
        embedders = dict.fromkeys(roles, photos) | {"texts": self._texts(trained=True)}
        return self._fit(name, stage, embedders, title)

    def _fit_new_text_tower(self, name: str) -> Curve | None:
        assert self.teacher_rows is not None
        table = FactoredTable(
            self.student.text, self.teacher_rows, self.corpus, self.recipe.dropout / 2
        )
        stage: Stage = getattr(self.recipe, name)
        curve = self._fit_to_teacher(name, stage, table, "Training the text tower")
        table.fold()
        return curve

    def _fit_to_teacher(self, name: str, stage: Stage, texts: Embedder, title: str) -> Curve | None:
        """Train the text tower against the teacher's own embeddings of the photos."""
        if not stage.epochs:
            return None
        corpus = self.corpus
        losses = replace(self.recipe.losses, text_match=0, pairs=0, hard_negatives=0)
        recipe = replace(self.recipe, losses=replace(losses, alignment=0, codebook=0))
        batches = Batches(
            corpus, stage.batch_size, recipe.seed, recipe.domain_share, True, _PROMPT_SHARE
        )
        embedders = {"photos": Precomputed(corpus.photo_targets), "texts": texts}
        distiller = Distiller(embedders, {"metric": self._metric}, batches, stage, recipe)
        return self._run(name, distiller, title)

    @cached_property
    def _metric(self) -> VisibleMetric:
        corpus = self.corpus
        photos = corpus.photo_targets.unit(corpus.train[:_METRIC_SAMPLES])
        texts = corpus.text_targets.unit(some(np.arange(corpus.training_texts), _METRIC_SAMPLES))
        return VisibleMetric(torch.from_numpy(photos), torch.from_numpy(texts))

    @cached_property
    def _classified(self) -> Classified:
        name = self.classifier
        assert name
        return self.cluster.first(lambda: classify(name, self.corpus, self.cluster.device))

    def _fit_image(self, name: str, stage: Stage, title: str, with_text: bool) -> Curve | None:
        network, corpus = self.student.image, self.corpus
        regress = name == "head" and self.plan.fresh
        if not (stage.epochs or regress):
            return None
        layer = network.conv(head_of(network.topology).name)
        cut = cut_at(network.topology, stage.depth)
        rows = self._cache.photos(network, cut)
        features = self._cache.features(network)
        train = np.random.default_rng(0).permutation(corpus.train)
        sample = torch.from_numpy(features[train[:_SAMPLE]]).flatten(1).float()
        head = StandardisedHead(layer, sample, self.recipe.dropout)
        if regress:
            head.regress(features, corpus.photo_targets, train)
        curve = None
        if stage.epochs:
            photos = PhotoEmbedder(network, cut, rows, head, self._adapters(self.recipe))
            # Until the text tower has been trained, the fixed texts are the teacher's.
            untrained = self.plan.train_text and not (with_text or self.plan.continual)
            texts = Precomputed(corpus.text_targets) if untrained else self._texts(with_text)
            helpers: dict[str, nn.Module] = {}
            if self.classifier and self.recipe.losses.prototypes:
                helpers["prototypes"] = Prototypes(self._classified, features, head)
            if self.plan.fresh and with_text:
                helpers["metric"] = self._metric
            embedders = {"photos": photos, "texts": texts}
            curve = self._fit(name, stage, embedders, title, helpers=helpers)
        head.write_to(layer)
        return curve

    @cached_property
    def _quantizer(self) -> nn.Module:
        """A codebook of the teacher's embeddings, whose space the student shares."""
        corpus = self.corpus
        sample = corpus.train[:_SAMPLE]
        photos = corpus.photo_targets.unit(np.resize(sample, max(MIN_VECTORS, len(sample))))
        rng = np.random.default_rng(0)
        texts = corpus.text_targets.unit(rng.integers(corpus.training_texts, size=_SAMPLE))
        codebook = self.cluster.first(lambda: train_codebook(photos, texts))
        return ProductQuantizer(codebook).requires_grad_(False)

    def _fit(
        self,
        name: str,
        stage: Stage,
        embedders: dict[str, Embedder],
        title: str,
        recipe: Recipe | None = None,
        helpers: dict[str, nn.Module] | None = None,
    ) -> Curve | None:
        recipe = recipe or self.recipe
        if isinstance(embedders["photos"], Precomputed):
            recipe = replace(recipe, losses=replace(recipe.losses, codebook=0))
        helpers = helpers or {}
        if recipe.losses.codebook:
            helpers["quantizer"] = self._quantizer
        if recipe.losses.alignment:
            helpers["discriminator"] = discriminator(self.corpus.text_targets.shape[0])
        by_text = name == "text"
        batches = Batches(self.corpus, stage.batch_size, recipe.seed, recipe.domain_share, by_text)
        return self._run(name, Distiller(embedders, helpers, batches, stage, recipe), title)

    def _run(self, name: str, distiller: Distiller, title: str) -> Curve | None:
        float32 = self.student.image.int8  # Rounding to 8 bits needs more than bfloat16 has.
        return fit(distiller, self.folder / f"{name}.ckpt", title, self.cluster, float32)


def save_weights(state: object, path: Path) -> None:
    """Store what `torch.load` reads back, atomically."""
    with replacing(path) as file:
        torch.save(state, file)
