"""The teacher's own towers, for `full` and `base`, as networks that can be put in 8 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from clipdiet.distill.student.architectures import fold_normalisation
from clipdiet.distill.student.student import Student, TextTower
from clipdiet.errors import InputError
from clipdiet.quant.graph import Input, Topology
from clipdiet.quant.lowering import outliers
from clipdiet.quant.lowering.builder import GraphBuilder
from clipdiet.quant.lowering.pooled_token import only_the_pooled_token
from clipdiet.quant.lowering.reshapes import Unsupported
from clipdiet.quant.lowering.trace import lower
from clipdiet.quant.qat.network import Network, pixel_input
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.teachers.teacher import Teacher
from clipdiet.teachers.towers import TeacherImageTower, TeacherTextTower

# They differ from their first word on, and in length.
_SENTENCES = ["a cat", "Two boats lie on the shore, at night."]
# On a GPU the teacher computes in 16 bits.
_LEAST_COSINE = 0.999
_PASSES = (
    outliers.gain_after_patches,
    outliers.gains_around_activations,
    outliers.gains_through_attention,
)


def whole_teacher(teacher: Teacher) -> Student:
    """The teacher's towers as a float student. Raises InputError for what cannot be lowered."""
    ids, lengths = teacher.vocabulary.tokenizer()(_SENTENCES)
    table = teacher.token_table()
    image = image_tower(teacher)
    with _lowering(teacher, "text"):
        text = _text_network(teacher, table[ids], lengths)
    student = Student(image, TextTower(text, table, None)).eval()
    _compare(teacher, "text", student.encode_tokens(ids, lengths), teacher.encode_texts(_SENTENCES))
    return student


def image_tower(teacher: Teacher) -> Network:
    """The teacher's image tower, in float. Raises InputError if it cannot be lowered."""
    port = Input("pixels", (teacher.image_size, teacher.image_size, 3))
    with _lowering(teacher, "image"):
        network = lower(TeacherImageTower(teacher), (port,), (*_PASSES, _normalise_before_padding))
        fold_normalisation(network, teacher.mean, teacher.deviation)
    pixels = np.random.default_rng(0).integers(0, 256, (1, *port.shape), np.uint8)
    with torch.no_grad():
        lowered = unit(network.eval()(pixel_input(pixels)).numpy())
    _compare(teacher, "image", lowered, teacher.encode_pixels(pixels))
    return network


def _compare(teacher: Teacher, tower: str, lowered: Vectors, original: Vectors) -> None:
    cosine = (lowered * original).sum(1).min()
    if not cosine >= _LEAST_COSINE:
        cause = f"once lowered, it has a cosine of {cosine:.4f} with the original"
        raise _refusal(teacher, tower, cause)


def _normalise_before_padding(graph: GraphBuilder, topology: Topology) -> None:
    """Give the normalisation a layer of its own where the first convolution pads.

    Pixels are padded with a mid grey, and the teacher pads with its mean, which may be black.
    """
    (stem,) = topology.readers["pixels"]
    if any(stem.padding):
        layer = graph.emit("conv", ["pixels"], graph.shapes["pixels"])
        graph.weights[layer] = torch.eye(3).view(3, 3, 1, 1), torch.zeros(3)
        graph.redirect(stem.name, "pixels", layer)


def _text_network(teacher: Teacher, embedded: Tensor, lengths: np.ndarray) -> Network:
    """`embedded` [sentences, length, width] and `lengths` are examples of the tower's input."""
    _, length, width = embedded.shape
    ports = Input("tokens", (1, length, width)), Input("mask", (1, length, 1))
    mask = torch.tensor(np.arange(length) < lengths[:, None]).float()
    texts = {"tokens": embedded[:, None], "mask": mask[:, None, :, None]}
    start_token = partial(outliers.start_token_as_constants, texts=texts)
    # The image tower keeps all its tokens: one from each of a few photos calibrates badly.
    return lower(TeacherTextTower(teacher), ports, (start_token, only_the_pooled_token, *_PASSES))


@contextmanager
def _lowering(teacher: Teacher, tower: str) -> Iterator[None]:
    """Have the teacher on the CPU, and turn a failure into one message."""
    teacher.model.cpu()
    try:
        yield
    except Unsupported as error:
        raise _refusal(teacher, tower, str(error)) from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Tracing fails in many ways.
        reason = str(error).strip().partition("\n")[0]
        raise _refusal(teacher, tower, f"it cannot be traced ({reason})") from error
    finally:
        teacher.model.to(teacher.device)


def _refusal(teacher: Teacher, tower: str, cause: str) -> InputError:
    return InputError(
        f"the {tower} tower of {teacher.name} cannot be put in 8 bits: {cause}. "
        f"Distil it, with --preset {'base' if tower == 'text' else 'small'}."
    )
