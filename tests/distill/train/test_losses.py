from dataclasses import fields, replace

import open_clip
import pytest
import torch
from torch.nn import functional as F

from clipdiet.distill.recipe import Losses
from clipdiet.distill.train import losses
from clipdiet.distill.train.losses import Embeddings, StepOutputs
from clipdiet.quant.quantizer import ProductQuantizer
from tests.vectors import draw

TEACHER = Embeddings(torch.tensor(draw(40)), torch.tensor(draw(60, kind="text")))
FEATURES = torch.rand(40, 49, 9, generator=torch.Generator().manual_seed(0))


def outputs(student, features=FEATURES, **helpers):
    owners = TEACHER.scores[:30].argmax(1)
    helpers["metric"] = losses.VisibleMetric(TEACHER.photos, TEACHER.texts)
    named = Embeddings(student.photos, student.texts[:40])
    return StepOutputs(student, TEACHER, owners, Losses(), [(features, FEATURES)], helpers, named)


def test_every_weight_of_the_recipe_is_a_loss():
    weights = {field.name for field in fields(Losses)} - {"temperature", "label_smoothing"}
    assert weights == {loss.__name__ for loss in losses.ALL}


@pytest.mark.parametrize("loss", [x for x in losses.ALL if x not in (losses.alignment,)])
def test_descent_on_each_loss_lowers_it(loss, codebook):
    torch.manual_seed(0)
    free = [
        (x + 0.1 * torch.randn_like(x)).requires_grad_() for x in (*vars(TEACHER).values(),)[:2]
    ]
    features, quantizer = torch.rand_like(FEATURES, requires_grad=True), ProductQuantizer(codebook)
    optimizer, values = torch.optim.Adam([*free, features], 0.01), []
    for _ in range(40):
        optimizer.zero_grad()
        value = loss(outputs(Embeddings(*map(F.normalize, free)), features, quantizer=quantizer))
        value.backward()
        optimizer.step()
        values.append(value.item())
    assert values[-1] < 0.7 * values[0]


@pytest.mark.parametrize(
    "name",
    ["match", "text_match", "ranking", "relation", "hard_negatives", "features", "attention"],
)
def test_the_teacher_itself_has_no_loss(name):
    assert float(getattr(losses, name)(outputs(TEACHER))) == pytest.approx(0, abs=1e-5)


def test_with_one_caption_a_photo_the_pair_loss_is_open_clip_s():
    both = Embeddings(TEACHER.photos, TEACHER.texts[:40])
    ours = replace(outputs(both), owners=torch.arange(40))
    theirs = open_clip.ClipLoss()(both.photos, both.texts, torch.tensor(50.0))
    torch.testing.assert_close(losses.pairs(ours), theirs)
    assert losses.pairs(replace(ours, settings=Losses(label_smoothing=0.1))) != theirs


def test_the_discriminator_and_the_towers_pull_opposite_ways():
    def gap_after(trained):
        torch.manual_seed(0)
        judge, shift = losses.discriminator(64), torch.zeros(64, requires_grad=True)
        optimizer = torch.optim.Adam([*judge.parameters(), *[shift][:trained]], 0.003)
        for _ in range(100):
            optimizer.zero_grad()
            student = Embeddings(TEACHER.photos + shift, TEACHER.texts)
            (value := losses.alignment(outputs(student, discriminator=judge))).backward()
            optimizer.step()
        return (student.photos.mean(0) - student.texts.mean(0)).norm().item(), value.item()

    (gap, easy), (smaller, hard) = gap_after(False), gap_after(True)
    assert smaller < 0.8 * gap and easy < 0.1 < hard
