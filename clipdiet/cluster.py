"""The processes that share a run: those that `torchrun` started, or this one alone."""

import atexit
import gc
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import lightning as L
import numpy as np
import torch
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy
from numpy.typing import NDArray

from clipdiet.errors import ClipdietError

T = TypeVar("T")
Precision = Literal["auto", "32-true", "bf16-mixed", "16-mixed"]
RowWork = Callable[[Any], NDArray]
"""A function from a sequence of items to an array with a row for each."""

# The others wait while the first process decodes the whole data set.
TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class _Request:
    """The first process asks the others to run their part of `items` through a shared function."""

    number: int
    items: Any


class Cluster:
    """This process's place among those of a run, with its device and precision.

    Every process has to make the same calls in the same order. All see one file system.
    """

    def __init__(self, precision: Precision = "auto") -> None:
        self.precision = precision
        self._leading = False
        cuda = torch.cuda.is_available()
        launched = TorchElasticEnvironment.detect()
        if precision == "auto" and cuda:
            precision = "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
        self.size = int(os.environ["WORLD_SIZE"]) if launched else 1
        devices = int(os.environ["LOCAL_WORLD_SIZE"]) if launched else 1
        self.settings: dict[str, Any] = {
            "accelerator": "cuda" if cuda else "cpu",
            "devices": devices,
            "num_nodes": self.size // devices,
            "precision": "32-true" if precision == "auto" else precision,
        }
        self.environment = TorchElasticEnvironment() if launched else LightningEnvironment()
        strategy = DDPStrategy(timeout=TIMEOUT) if self.size > 1 else "auto"
        with quiet_lightning():
            self.fabric = L.Fabric(**self.settings, strategy=strategy, plugins=[self.environment])
            if self.size > 1:
                self.fabric.launch()
                atexit.register(_leave)
        self.device = self.fabric.device
        self.rank = self.fabric.global_rank

    def first(self, step: Callable[..., T], *shared: RowWork) -> T:
        """Run a whole `step` in the first process alone. All get its result, or its error.

        `step` is called with one function for each of `shared`. That function gives the same rows,
        but divides the items among all processes, which wait for such calls until the step ends.
        Within such a step the others are waiting already, so there it is a plain call.
        """
        if self.size == 1 or self._leading:
            return step(*shared)
        outcome = self._lead(step, shared) if self.rank == 0 else self._follow(shared)
        if isinstance(outcome, ClipdietError):
            raise outcome
        return outcome

    def update(self, module: torch.nn.Module, step: Callable[[], T]) -> T:
        """Run `step`, which changes `module`, in the first process, and copy the change to all."""
        result, state = self.first(lambda: (step(), module.state_dict()))
        module.load_state_dict(state)
        return result

    def exists(self, path: Path) -> bool:
        """Whether the first process sees `path`. A network file system may tell each otherwise."""
        return self.first(path.exists)

    def _lead(self, step: Callable[..., Any], shared: Sequence[RowWork]) -> Any:
        def ask_all(number: int, items: Any) -> NDArray:
            self.fabric.broadcast(_Request(number, items))
            return self._divide(shared[number], items)

        self._leading = True
        try:
            outcome = step(*(partial(ask_all, number) for number in range(len(shared))))
        except ClipdietError as error:
            outcome = error
        finally:
            self._leading = False
        return self.fabric.broadcast(outcome)

    def _follow(self, shared: Sequence[RowWork]) -> Any:
        while isinstance(message := self.fabric.broadcast(None), _Request):
            self._divide(shared[message.number], message.items)
        return message

    def _divide(self, work: RowWork, items: Any) -> NDArray:
        start = len(items) * self.rank // self.size
        stop = len(items) * (self.rank + 1) // self.size
        ours = work(items[start:stop]) if stop > start else None
        parts: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(parts, ours)
        return np.concatenate([part for part in parts if part is not None])


def _leave() -> None:
    """End the process group, since a gloo thread that outlives Python aborts the process.

    The threads end with the last reference to the group, and Lightning ends only NCCL's.
    """
    if torch.distributed.is_initialized():
        gc.collect()  # A finished stage's DDP wrapper holds one.
        torch.distributed.destroy_process_group()


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and warnings, which are not about anything that a user set."""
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
