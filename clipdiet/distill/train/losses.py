"""The losses. Each is one function of a step's outputs, and one weight in `recipe.Losses`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clipdiet.distill.recipe import Losses


@dataclass(frozen=True, eq=False)
class Embeddings:
    """One model's unit vectors, [photos, dim] and [texts, dim]."""

    photos: Tensor
    texts: Tensor

    @cached_property
    def scores(self) -> Tensor:
        """The cosine of every text with every photo, [texts, photos]."""
        return self.texts @ self.photos.T


@dataclass(frozen=True, eq=False)
class StepOutputs:
    """All that the losses see of a batch. Its first texts are captions of the photos `owners`."""

    student: Embeddings
    teacher: Embeddings
    owners: Tensor
    settings: Losses
    layer_features: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The student's features and the teacher's, for each layer that is being trained."""
    helpers: Mapping[str, nn.Module] = field(default_factory=dict)
    prototypes: Embeddings | None = None
    """The student's embeddings of made-up photos, and in the same order of their names."""

    @property
    def zero(self) -> Tensor:
        return self.student.photos.new_zeros(())


def match(step: StepOutputs) -> Tensor:
    """Keep each embedding where the teacher puts it."""
    return 1 - (step.student.photos * step.teacher.photos).sum(1).mean() + text_match(step)


def text_match(step: StepOutputs) -> Tensor:
    """Keep each text where the teacher puts it. Texts can come much nearer than photos can."""
    return 1 - (step.student.texts * step.teacher.texts).sum(1).mean()


def visible_match(step: StepOutputs) -> Tensor:
    """Keep each text where the teacher puts it, along the directions that tell photos apart."""
    if "metric" not in step.helpers:
        return step.zero
    ours, theirs = (step.helpers["metric"](x.texts) for x in (step.student, step.teacher))
    return 1 - F.cosine_similarity(ours, theirs).mean()


def ranking(step: StepOutputs) -> Tensor:
    """Rank photos for a text, and texts for a photo, as the teacher does.

    This is TinyCLIP's affinity mimicking (Wu et al., 2023, arXiv:2309.12314).
    """
    student, teacher = (x.scores / step.settings.temperature for x in (step.student, step.teacher))
    both_ways = [
        F.kl_div(s.log_softmax(1), t.log_softmax(1), reduction="batchmean", log_target=True)
        for s, t in ((student, teacher), (student.T, teacher.T))
    ]
    return (both_ways[0] + both_ways[1]) / 2


def pairs(step: StepOutputs) -> Tensor:
    """Find each caption's photo, and each photo's caption.

    This is CLIP's contrastive loss (Radford et al., 2021, arXiv:2103.00020).
    """
    if len(step.owners) == 0:
        return step.zero
    logits = step.student.scores[: len(step.owners)] / step.settings.temperature
    truth = F.one_hot(step.owners, logits.shape[1]).float()
    captioned = truth.any(0)
    smoothing = step.settings.label_smoothing
    by_text = F.cross_entropy(logits, truth, label_smoothing=smoothing)
    by_photo = F.cross_entropy(
        logits.T[captioned], F.normalize(truth.T[captioned], 1), label_smoothing=smoothing
    )
    return (by_text + by_photo) / 2 * captioned.sum() / min(step.student.scores.shape)


def prototypes(step: StepOutputs) -> Tensor:
    """Name made-up photos of a classifier's classes, and find each by its name."""
    if step.prototypes is None:
        return step.zero
    logits = step.prototypes.scores / step.settings.temperature
    truth = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, truth) + F.cross_entropy(logits.T, truth)) / 2


def relation(step: StepOutputs) -> Tensor:
    """Keep the distances among the photos, and among the texts."""
    ours, theirs = step.student, step.teacher
    modalities = ((ours.photos, theirs.photos), (ours.texts, theirs.texts))
    return torch.stack([F.mse_loss(a @ a.T, b @ b.T) for a, b in modalities]).sum()


def hard_negatives(step: StepOutputs) -> Tensor:
    """Put the teacher's best answer above the student's best of those that are clearly worse."""
    hinges, margin = [], step.settings.temperature
    for axis in (0, 1):
        best, at = step.teacher.scores.max(axis, keepdim=True)
        wrong = step.student.scores.masked_fill(step.teacher.scores > best - margin, -2)
        gap = step.student.scores.gather(axis, at) - wrong.amax(axis, keepdim=True)
        hinges.append(F.relu(1 - gap / margin).mean())
    return (hinges[0] + hinges[1]) / 2


def features(step: StepOutputs) -> Tensor:
    """Hold at each place of the picture what the teacher's inner layers hold there."""
    cosines = [
        F.cosine_similarity(a[..., :-1], b[..., :-1], 2).mean() for a, b in step.layer_features
    ]
    return 1 - torch.stack(cosines).mean() if cosines else step.zero


def attention(step: StepOutputs) -> Tensor:
    """Attend to the places that the teacher attends to."""
    cosines = [F.cosine_similarity(a[..., -1], b[..., -1]).mean() for a, b in step.layer_features]
    return 1 - torch.stack(cosines).mean() if cosines else step.zero


def alignment(step: StepOutputs) -> Tensor:
    """Close the gap between photos and texts, against a discriminator that tells them apart.

    A gradient reversal trains both at once (Ganin and Lempitsky, 2014, arXiv:1409.7495).
    """
    losses = []
    for sign, x in ((1, step.student.photos), (-1, step.student.texts)):
        reversed_gradient = 2 * x.detach() - x
        losses.append(F.softplus(sign * step.helpers["discriminator"](reversed_gradient)).mean())
    return (losses[0] + losses[1]) / 2


def codebook(step: StepOutputs) -> Tensor:
    """Rank as the teacher does, when the photos have been through the codebook."""
    compressed = step.helpers["quantizer"](step.student.photos)
    return ranking(replace(step, student=Embeddings(compressed, step.student.texts)))


Loss = Callable[[StepOutputs], Tensor]

VALIDATED: tuple[Loss, ...] = (match, visible_match, ranking, pairs)
"""Validation leaves out the others, which are means and not ends."""
ALL = (
    *(*VALIDATED, text_match, prototypes, relation, hard_negatives),
    *(features, attention, alignment, codebook),
)


def total(step: StepOutputs, losses: tuple[Loss, ...]) -> Tensor:
    """The sum of `losses`, each with its weight from the recipe."""
    weights = {loss: getattr(step.settings, loss.__name__) for loss in losses}
    return sum((weight * loss(step) for loss, weight in weights.items() if weight), step.zero)


class VisibleMetric(nn.Module):
    """Centres text embeddings, and stretches them along the directions in which photos differ."""

    mean: Tensor
    stretch: Tensor

    def __init__(self, photos: Tensor, texts: Tensor) -> None:
        """From a sample of the teacher's unit vectors of each, [n, dim]."""
        super().__init__()
        of_photos, of_texts = (torch.cov(x.T) for x in (photos, texts))
        # Texts count as much, since a run may have only a few photos.
        spread = of_photos / of_photos.trace() + of_texts / of_texts.trace()
        variances, axes = torch.linalg.eigh(spread)
        self.register_buffer("mean", texts.mean(0))
        self.register_buffer("stretch", axes * variances.clamp(min=1e-9) ** 0.25)

    def forward(self, texts: Tensor) -> Tensor:
        return (texts - self.mean) @ self.stretch


def discriminator(dim: int) -> nn.Module:
    """The classifier that `alignment` trains, [n, dim] to [n, 1]."""
    return nn.Sequential(nn.Linear(dim, 128), nn.ReLU(), nn.Linear(128, 1))
