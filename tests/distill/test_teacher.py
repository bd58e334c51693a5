import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

from clipdiet.distill.cache import Cache
from clipdiet.distill.teacher import Teacher, teacher_space
from clipdiet.errors import InputError
from tests.sentences import AWKWARD
from tests.vectors import draw


def test_the_teacher_is_open_clip_s_own(teacher, sample_photos):
    model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    square = Image.open(sample_photos / "astronaut.png")
    with torch.no_grad():
        image = model.eval().encode_image(preprocess(square)[None], normalize=True)
        texts = model.encode_text(open_clip.tokenize(AWKWARD), normalize=True)
    np.testing.assert_allclose(teacher.encode_images([square]), image, atol=1e-3)
    np.testing.assert_allclose(teacher.encode_texts(AWKWARD), texts, atol=1e-5)
    np.testing.assert_allclose(teacher.cached_texts(AWKWARD + AWKWARD[:2])[:-2], texts, atol=1e-3)


def test_both_names_of_the_default_teacher_are_one_space():
    assert teacher_space("ViT-B-32-quickgelu/openai") == teacher_space("ViT-B-32/openai")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Nope/openai", "no architecture"),
        ("ViT-B-32/nope", "openai"),
        ("local-dir:/nope", "no such"),
    ],
)
def test_an_unknown_teacher_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        Teacher(name)


def test_the_cache_resumes_and_is_shared():
    vectors, keys, asked = draw(10), [bytes([i]) for i in range(10)], []

    def compute(positions):
        asked.extend(positions)
        if asked == list(range(8)):
            raise KeyboardInterrupt
        return vectors[positions]

    with pytest.raises(KeyboardInterrupt):
        Cache("one", 64).fetch(keys, compute, 4, "")
    first = Cache("one", 64).fetch(keys, compute, 4, "")
    assert asked[8:] == [4, 5, 6, 7, 8, 9]
    np.testing.assert_allclose(first, vectors, atol=1e-3)
    np.testing.assert_array_equal(Cache("one", 64).fetch(keys[::-1], compute, 4, ""), first[::-1])
    assert len(asked) == 14
    Cache("another", 64).fetch(keys, compute, 4, "")
    assert len(asked) == 24
