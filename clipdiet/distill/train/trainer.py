"""One stage of training under Lightning: warm-up, cosine decay, early stopping, resuming."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet import progress
from clipdiet.cluster import TIMEOUT, Cluster, quiet_lightning
from clipdiet.data.disk_array import Positions
from clipdiet.distill.corpus.batches import Batch, Batches
from clipdiet.distill.recipe import Recipe, Stage
from clipdiet.distill.train import losses
from clipdiet.distill.train.embedders import (
    Embedder,
    PhotoEmbedder,
    Precomputed,
    StandardisedHead,
    StreamEmbedder,
)
from clipdiet.distill.train.losses import Embeddings, StepOutputs
from clipdiet.distill.train.muon import MuonAdamW, is_matrix
from clipdiet.distill.train.prototypes import Prototypes
from clipdiet.storage import replacing

# The learning rate of each kind of parameter, against the stage's. A weight's scale moves every
# weight of its channel across the grid at once, whereas an activation's has far to go.
_RATES = {"direction": 1, "weight": 1, "table": 10, "bias": 0.2, "log_scale": 0.2, "log_scales": 5}
_MUON_RATE = 5
_REPLAY_WEIGHT = 60
_PROTOTYPES = 2  # For each photo of a batch.
_DIVERGED = 1e30  # JSON has no NaN.
# A longer epoch is cut into rounds, each of which ends with validation and a checkpoint.
_LONGEST_ROUND = 500

DrawRows = Callable[[int, np.random.Generator], Positions]
"""A function that picks so many rows at random."""


@dataclass(frozen=True)
class Curve:
    """The losses of one stage, round by round."""

    training: list[float]
    """The mean loss of each round."""
    validation: list[float]
    """The loss before training, and after each round."""


class Distiller(L.LightningModule):
    """The loss and the optimizer of one stage.

    `embedders` are named by their role. `photos` and `texts` are the student's. `teacher_photos`
    and `teacher_texts` give the targets, which are the teacher's own unless they are passed.
    `helpers` are the modules that some losses need.
    """

    def __init__(
        self,
        embedders: Mapping[str, Embedder],
        helpers: Mapping[str, nn.Module],
        batches: Batches,
        stage: Stage,
        recipe: Recipe,
    ) -> None:
        super().__init__()
        teacher = {
            "teacher_photos": Precomputed(batches.corpus.photo_targets),
            "teacher_texts": Precomputed(batches.corpus.text_targets),
        }
        # A stopped run's checkpoint has its weights under this attribute's name.
        self.sides = nn.ModuleDict({**teacher, **embedders})
        self.helpers = nn.ModuleDict(helpers)
        self.batches, self.stage, self.recipe = batches, stage, recipe
        self.kept = [
            parameter
            for name, parameter in self._trained().items()
            if stage.keep_weights and name.endswith(("direction", "log_scale"))
        ]
        """The weights that this stage alone does not train."""
        for parameter in self.kept:
            parameter.requires_grad_(False)
        wanted = math.ceil(stage.epochs * batches.steps)
        self.rounds = math.ceil(wanted / min(batches.steps, _LONGEST_ROUND))
        self.round_steps = math.ceil(wanted / self.rounds)
        self.curve = Curve([], [])
        self.best: dict[str, Any] = {}
        """The trained parameters as they were at the lowest validation loss."""
        self.advance: progress.Advance = lambda steps: None
        self._losses: list[Tensor] = []
        self._replayed: dict[str, DrawRows] = {}

    def embedder(self, role: str) -> nn.Module:
        return self.sides[role]

    def replay(self, role: str, now: Embedder, start: Embedder, draw: DrawRows) -> None:
        """Add a loss that keeps `now` near `start` on old data, whose rows `draw` picks."""
        self.sides.update({f"old_{role}": now, f"start_{role}": start})
        self._replayed[role] = draw

    def loss(self, batch: Batch, which: tuple[losses.Loss, ...]) -> Tensor:
        """The weighted sum of the losses `which` on `batch`."""
        student = self._embed_batch(batch, "photos", "texts")
        layer_features = self._layer_features(batch)
        prototypes = self._prototypes() if losses.prototypes in which else None
        with torch.autocast(self.device.type, enabled=False):
            outputs = StepOutputs(
                student,
                self._embed_batch(batch, "teacher_photos", "teacher_texts"),
                torch.from_numpy(batch.owners).to(self.device),
                self.recipe.losses,
                layer_features,
                dict(self.helpers),
                prototypes,
            )
            return losses.total(outputs, which)

    def _embed_batch(self, batch: Batch, photos: str, texts: str) -> Embeddings:
        return Embeddings(self._embed(photos, batch.photos), self._embed(texts, batch.texts))

    def _prototypes(self) -> Embeddings | None:
        made_up, student = dict(self.helpers).get("prototypes"), self.embedder("photos")
        if not (isinstance(made_up, Prototypes) and isinstance(student.head, StandardisedHead)):
            return None
        rng = np.random.default_rng([self.recipe.seed, 3, self.global_step])
        features, names = made_up.draw(_PROTOTYPES * self.stage.batch_size, rng)
        return Embeddings(F.normalize(student.head(features).float()), self._embed("texts", names))

    def _layer_features(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """The student's from its last call, each with the teacher's."""
        student = self.embedder("photos")
        if not (isinstance(student, PhotoEmbedder) and student.layer_features):
            return []
        theirs = student.read(self.batches.corpus.layer_features, self._share(batch.photos))
        return [(ours, theirs[:, layer]) for layer, ours in student.layer_features.items()]

    def _share(self, positions: Positions) -> Positions:
        """This process's part of a batch. All are equally long, so the last may start over."""
        size = self.trainer.world_size
        return np.resize(positions, (size, math.ceil(len(positions) / size)))[self.global_rank]

    def _embed(self, role: str, positions: Positions) -> Tensor:
        """Every process sees the whole batch's vectors, so the loss is that of a single one."""
        embedder = self.embedder(role)
        if self.trainer.world_size == 1 or isinstance(embedder, Precomputed):
            return embedder(positions)
        parts: Any = self.all_gather(embedder(self._share(positions)), sync_grads=self.training)
        return parts.flatten(0, 1)[: len(positions)]

    def training_step(self, _: int) -> Tensor:
        # Everything random follows from the step's number, so a resumed run repeats no batch.
        seed = np.random.SeedSequence([self.recipe.seed, self.global_step, self.global_rank])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self.advance(1)
        loss = self.loss(self.batches.training(self.global_step), losses.ALL)
        self._losses.append(loss.detach())
        if isinstance(photos := self.embedder("photos"), StreamEmbedder):
            loss = loss + self.recipe.losses.match * photos.error
        rng = np.random.default_rng([self.recipe.seed, 2, self.global_step])
        for role, draw in self._replayed.items():
            rows = draw(self.stage.batch_size // 2, rng)
            now = self._embed(f"old_{role}", rows)
            start = self._embed(f"start_{role}", rows)
            loss = loss + _REPLAY_WEIGHT * (now - start).square().sum(1).mean()
        return loss

    def validation_step(self, _: int) -> None:
        loss = _finite(self.loss(self.batches.validation, losses.VALIDATED))
        if loss < min(self.curve.validation, default=math.inf):
            self.best = {name: value.detach().clone() for name, value in self._trained().items()}
        self.curve.validation.append(loss)
        if self._losses:
            self.curve.training.append(_finite(torch.stack(self._losses).mean()))
            self._losses.clear()
        self.log("validation_loss", loss, batch_size=1)

    def on_train_start(self) -> None:
        self.advance(self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(curve=vars(self.curve), best=self.best)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curve = Curve(**checkpoint["curve"])
        self.best = checkpoint["best"]

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    def configure_optimizers(self) -> Any:
        groups: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
        for name, parameter in self._trained().items():
            of_text = name.startswith("sides.texts")
            is_weight = name.endswith("direction")
            orthogonal = is_weight and is_matrix(parameter)
            rate = (of_text and self.stage.text_learning_rate) or self.stage.learning_rate
            rate *= _MUON_RATE if orthogonal else max(_RATES.get(x, 0) for x in name.split("."))
            key = rate, self.recipe.weight_decay * is_weight, orthogonal
            groups.setdefault(key, []).append(parameter)
        optimizer = MuonAdamW(
            [
                {"params": group, "lr": rate, "weight_decay": decay, "orthogonal": orthogonal}
                for (rate, decay, orthogonal), group in groups.items()
            ]
        )
        total = self.rounds * self.round_steps
        warm_up = max(1.0, self.recipe.warm_up * total)

        def rate_factor(step: int) -> float:
            return min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / total)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def _finite(loss: Tensor) -> float:
    return float(loss.nan_to_num(_DIVERGED, _DIVERGED))


class _DurableCheckpoints(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


def fit(
    distiller: Distiller, checkpoint: Path, title: str, cluster: Cluster, float32: bool
) -> Curve:
    """Train, from `checkpoint` if it exists, and leave the best weights in place.

    The weights that the stage began with compete too. `float32` turns mixed precision off.
    """
    rounds = distiller.rounds
    steps = distiller.round_steps
    saver = ModelCheckpoint(
        checkpoint.parent,
        checkpoint.stem,
        save_on_train_epoch_end=True,
        enable_version_counter=False,
    )
    patience = distiller.recipe.patience * math.ceil(distiller.batches.steps / steps)
    ddp_options = {"timeout": TIMEOUT, "find_unused_parameters": True, "broadcast_buffers": False}
    with quiet_lightning(), progress.task(title, rounds * steps) as advance:
        distiller.train()
        distiller.advance = advance
        trainer = L.Trainer(
            **cluster.settings | ({"precision": "32-true"} if float32 else {}),
            strategy=DDPStrategy(**ddp_options) if cluster.size > 1 else "auto",  # type: ignore[arg-type]
            max_epochs=rounds,
            callbacks=[EarlyStopping("validation_loss", patience=patience), saver],
            plugins=[_DurableCheckpoints(), cluster.environment],
            num_sanity_val_steps=0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
        )
        resumed = checkpoint if cluster.exists(checkpoint) else None
        try:
            if not resumed:
                trainer.validate(distiller, range(1), verbose=False)
            trainer.fit(distiller, range(steps), range(1), ckpt_path=resumed, weights_only=True)
        except SystemExit as stop:  # Lightning's answer to Ctrl-C and to SIGTERM.
            raise KeyboardInterrupt from stop
    with torch.no_grad():
        for name, parameter in distiller.cpu().eval().named_parameters():
            parameter.copy_(distiller.best.get(name, parameter))
    for parameter in distiller.kept:
        parameter.requires_grad_(True)
    return distiller.curve
