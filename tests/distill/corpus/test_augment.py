import numpy as np
import pytest
import torch
from PIL import Image

from clipdiet.data import wordnet
from clipdiet.distill.corpus.augment import recaptured, reword, unsmoothed_bilinear, view
from clipdiet.distill.recipe import Augment

SEEDS = [bytes([i]) * 32 for i in range(40)]


def test_no_view_loses_a_corner_of_the_frame():
    photo = np.full((64, 64, 3), 20, np.uint8)
    corners = np.ix_([0, 1, 2, -3, -2, -1], [0, 1, 2, -3, -2, -1])
    photo[corners] = 120
    views = [view(photo, photo, seed, Augment(magnitude=9))[0] for seed in SEEDS]
    assert all(np.array_equal(x, x[::-1]) and np.array_equal(x, x[:, ::-1]) for x in views)
    assert sum(x[corners].min() > x[8:-8, 8:-8].max() for x in views) > 35  # Some are solarised.
    assert len({x.tobytes() for x in views}) > 10
    assert np.array_equal(views[0], view(photo, photo, SEEDS[0], Augment())[0])


def test_a_mixed_view_says_so_and_is_mostly_its_own_photo():
    dark, light = (np.full((8, 8, 3), value, np.uint8) for value in (0, 200))
    for seed in SEEDS:
        pixels, mixed = view(dark, light, seed, Augment(rand_augment=0, mixup=0.5))
        assert (20 <= pixels.mean() <= 100) if mixed else (pixels == 0).all()


def test_rewording():
    text = "a small child on a couch"
    swapped = {reword(text, seed, Augment(synonyms=0.5, deletion=0)) for seed in SEEDS}
    assert any("little" in x for x in swapped) and any("sofa" in x for x in swapped)
    assert all(x.startswith("a ") and " on a " in x for x in swapped)
    cut = [reword(text, seed, Augment(synonyms=0, deletion=0.5)).split() for seed in SEEDS]
    assert np.mean([len(x) for x in cut]) == pytest.approx(3, abs=0.5)
    assert all(x and set(x) <= set(text.split()) for x in cut)


def test_the_nouns_are_of_things_that_can_be_seen():
    things = wordnet.things()[:30_000]
    assert {"teapot", "giraffe", "mailbox", "golf ball"} <= set(things)
    assert not {"justice", "Canis familiaris", "canis familiaris"} & set(things)


def test_a_recaptured_photo_is_the_whole_frame_in_another_light():
    photo = np.full((64, 64, 3), 60, np.uint8)
    photo[:8, :8] = photo[-8:, -8:] = 160
    copies = np.stack([recaptured(photo, 32, seed, mirror=0) for seed in SEEDS]).mean(3)
    assert copies.shape[1:] == (32, 32) and copies[:, 16, 16].std() > 5
    assert (np.minimum(copies[:, 1, 1], copies[:, -2, -2]) > 1.8 * copies[:, 16, 16]).all()


def test_the_unsmoothed_resize_is_torch_s():
    photo = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)
    x = torch.tensor(photo).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(x, (16, 16), mode="bilinear")[0].permute(1, 2, 0)
    np.testing.assert_allclose(unsmoothed_bilinear(Image.fromarray(photo), 16), expected, atol=1.01)
