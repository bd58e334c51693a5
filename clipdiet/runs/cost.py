"""Say at the start of a run what it will cost, from the teacher's speed on this machine."""

import logging
import time
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch

from clipdiet.calibration.samples import CALIBRATION_PHOTOS
from clipdiet.data.sentences import Sentence
from clipdiet.runs.folder import TeacherCost
from clipdiet.runs.inputs import RunInputs
from clipdiet.runtime.latency import milliseconds
from clipdiet.teachers.teacher import Teacher

_log = logging.getLogger(__name__)

_TIMED = 8
# What it takes to calibrate, export and measure one of the teacher's towers, in passes of the
# teacher over the calibration set.
_PASSES_TO_QUANTIZE = 14
# Training runs at about this share of the speed of a large matrix product.
_EFFICIENCY = 0.3
# A text student's multiplications for a sentence of the usual length.
_TEXT_MULTIPLICATIONS = 15e6


def announce_cost(
    inputs: RunInputs, teacher: Teacher, prompts: Sequence[Sentence], trains_text: bool
) -> None:
    """Log the work that lies ahead, with its time and the room on the disk."""
    if not _log.isEnabledFor(logging.INFO):
        return
    census, recipe = inputs.census, inputs.recipe
    photos = census.photos * (1 + recipe.augment.views)
    taught, embedded = set(), set()
    for sentence in chain(inputs.sentences_to_embed(), prompts):
        taught.add(hash(sentence.text))
        embedded.add(hash(sentence.twin or sentence.text))
    texts, new_texts = (census.captions + len(own) for own in (taught, embedded))

    pixels = np.zeros((_TIMED, teacher.image_size, teacher.image_size, 3), np.uint8)
    a_photo = _seconds(lambda: teacher.encode_pixels(pixels)) / _TIMED
    sample = [sentence.text for sentence in prompts[:: max(1, len(prompts) // (4 * _TIMED))]]
    a_text = _seconds(lambda: teacher.encode_texts(sample)) / len(sample)
    teaching = (photos * a_photo + new_texts * a_text) / teacher.cluster.size

    quantized = a_text * inputs.is_new_full
    quantized += a_photo * (inputs.preset is None and not inputs.quantized_image)
    rest = _PASSES_TO_QUANTIZE * CALIBRATION_PHOTOS * quantized
    multiplications = _multiplications(inputs, photos, texts * trains_text)
    rest += multiplications / (_EFFICIENCY * _rate(teacher.device) * teacher.cluster.size)
    size = (inputs.preset or teacher).image_size
    stored = photos * 3 * size**2 + texts * 2 * teacher.dim
    _log.info(
        f"The teacher embeds {photos:,} photos and {new_texts:,} sentences: about "
        f"{_duration(teaching)}, less what its cache holds. The rest takes roughly "
        f"{_duration(rest)}. The corpus needs {stored / 1e6:,.0f} MB on the disk."
    )


def teacher_cost(teacher: Teacher) -> TeacherCost:
    pixels = np.zeros((1, teacher.image_size, teacher.image_size, 3), np.uint8)
    times = milliseconds(lambda: teacher.encode_pixels(pixels), runs=5, patience=1000)
    parameters = sum(parameter.numel() for parameter in teacher.model.parameters())
    return TeacherCost(parameters, float(np.median(times)), teacher.device.type)


def _multiplications(inputs: RunInputs, photos: int, texts: int) -> float:
    """Those of training. A step backwards costs twice as much as one forwards."""
    recipe = inputs.recipe
    if inputs.preset is None:
        return 3 * _TEXT_MULTIPLICATIONS * texts * recipe.sentences.epochs * inputs.is_new_base
    stages = recipe.image, recipe.tune, recipe.int8
    passes: float = 1 + recipe.augment.copies + bool(inputs.classifier)
    passes += 3 * sum(stage.epochs * stage.depth for stage in stages)
    of_images = inputs.topologies["image"].multiplications * photos * passes
    return of_images + 3 * _TEXT_MULTIPLICATIONS * texts * recipe.text.epochs


def _rate(device: torch.device) -> float:
    """Multiplications a second."""
    x = torch.ones(1024, 1024, device=device)
    return len(x) ** 3 / min(_seconds(lambda: float((x @ x)[0, 0])) for _ in range(3))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes / 60:.1f} hours" if minutes >= 100 else f"{minutes} min"
