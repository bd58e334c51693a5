"""The losses. Every argument is a batch of unit vectors, [batch, dim]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from clipdiet.distill.recipe import Losses


def match_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Keep each embedding where the teacher puts it."""
    return 1 - (student * teacher).sum(1).mean()


def ranking_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Rank photos for a text, and texts for a photo, like the teacher. Logits [texts, photos]."""
    both_ways = [
        F.kl_div(s.log_softmax(1), t.log_softmax(1), reduction="batchmean", log_target=True)
        for s, t in ((student, teacher), (student.T, teacher.T))
    ]
    return (both_ways[0] + both_ways[1]) / 2


def pair_loss(logits: Tensor, paired: int) -> Tensor:
    """Text i is a true caption of photo i, for each i below `paired`. Logits [texts, photos]."""
    truth = torch.arange(paired, device=logits.device)
    by_text = F.cross_entropy(logits[:paired], truth, reduction="sum")
    by_photo = F.cross_entropy(logits[:paired, :paired].T, truth, reduction="sum")
    return (by_text + by_photo) / (2 * logits.shape[1])


def total_loss(
    student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor], paired: int, weights: Losses
) -> Tensor:
    """`student` and `teacher` are each (photos, texts)."""
    ours, theirs = (texts @ photos.T / weights.temperature for photos, texts in (student, teacher))
    match = match_loss(student[0], teacher[0]) + match_loss(student[1], teacher[1])
    return (
        weights.match * match
        + weights.ranking * ranking_loss(ours, theirs)
        + weights.pairs * pair_loss(ours, paired)
    )
