"""One stage of training under Lightning: AdamW, warm-up, cosine decay, early stopping, resuming."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn

from clipdiet import progress
from clipdiet.distill.batches import Batch, Batches
from clipdiet.distill.losses import total_loss
from clipdiet.distill.recipe import Recipe, Stage
from clipdiet.distill.sides import Fixed
from clipdiet.storage import replacing

# The learning rate of each kind of parameter, against the stage's. A weight's scale moves every
# weight of its channel across the grid at once, whereas an activation's has far to go.
_RATES = {"direction": 1, "weight": 1, "table": 1, "bias": 0.2, "log_scale": 0.2, "log_scales": 5}
_DIVERGED = 1e30  # JSON has no NaN.


class Distiller(L.LightningModule):
    """`photos` and `texts` each turn positions in the corpus into unit vectors."""

    def __init__(
        self, photos: nn.Module, texts: nn.Module, batches: Batches, stage: Stage, recipe: Recipe
    ) -> None:
        super().__init__()
        self.photos, self.texts = photos, texts
        self.teacher_photos = Fixed(batches.corpus.photo_targets)
        self.teacher_texts = Fixed(batches.corpus.text_targets)
        self.batches, self.stage, self.recipe = batches, stage, recipe
        self.history: list[float] = []
        """The validation loss before training, and after each epoch."""
        self.best: dict[str, Any] = {}
        self.advance: progress.Advance = lambda steps: None

    def loss(self, batch: Batch) -> Tensor:
        student = self.photos(batch.photos), self.texts(batch.texts)
        teacher = self.teacher_photos(batch.photos), self.teacher_texts(batch.texts)
        return total_loss(student, teacher, batch.paired, self.recipe.losses)

    def training_step(self, _: int) -> Tensor:
        # Everything random follows from the step's number, so a resumed run repeats no batch.
        torch.manual_seed(self.recipe.seed * 2**32 + self.global_step)
        self.advance(1)
        return self.loss(self.batches.training(self.global_step))

    def validation_step(self, _: int) -> None:
        loss = float(self.loss(self.batches.validation).nan_to_num(_DIVERGED, _DIVERGED))
        if not self.history or loss < min(self.history):
            self.best = {name: value.detach().clone() for name, value in self.named_parameters()}
        self.history.append(loss)
        self.log("validation_loss", loss, batch_size=1)

    def on_train_start(self) -> None:
        self.advance(self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(history=self.history, best=self.best)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history, self.best = checkpoint["history"], checkpoint["best"]

    def configure_optimizers(self) -> Any:
        groups = []
        for name, parameter in self.named_parameters():
            decay = self.recipe.weight_decay if name.endswith(("direction", "table")) else 0
            rate = self.stage.learning_rate * max(_RATES.get(part, 0) for part in name.split("."))
            groups.append({"params": [parameter], "weight_decay": decay, "lr": rate})
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        total = self.stage.epochs * self.batches.steps
        warm_up = max(1.0, self.recipe.warm_up * total)

        def factor(step: int) -> float:
            return min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / total)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class _DurableCheckpoints(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


def fit(distiller: Distiller, checkpoint: Path, description: str) -> list[float]:
    """Train, from `checkpoint` if it exists, and leave the best weights in place.

    The weights that the stage began with compete too. Returns the validation losses.
    """
    stage, steps = distiller.stage, distiller.batches.steps
    if stage.epochs == 0:
        return []
    saver = ModelCheckpoint(
        checkpoint.parent,
        checkpoint.stem,
        save_on_train_epoch_end=True,
        enable_version_counter=False,
    )
    with _quiet_lightning(), progress.task(description, stage.epochs * steps) as advance:
        distiller.advance = advance
        trainer = L.Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=1,
            max_epochs=stage.epochs,
            callbacks=[EarlyStopping("validation_loss", patience=distiller.recipe.patience), saver],
            plugins=[_DurableCheckpoints()],
            num_sanity_val_steps=0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
        )
        resumed = checkpoint if checkpoint.exists() else None
        try:
            if not resumed:
                trainer.validate(distiller, range(1), verbose=False)
            trainer.fit(distiller, range(steps), range(1), ckpt_path=resumed, weights_only=True)
        except SystemExit as stop:  # Lightning's answer to Ctrl-C and to SIGTERM.
            raise KeyboardInterrupt from stop
    with torch.no_grad():
        for name, parameter in distiller.cpu().named_parameters():
            parameter.copy_(distiller.best[name])
    return distiller.history


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
