from pathlib import Path

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from clipdiet.cluster import Cluster
from clipdiet.errors import InputError
from clipdiet.teachers.cache import cached_texts
from clipdiet.teachers.load import load_teacher, teacher_space
from clipdiet.teachers.names import find_checkpoint
from tests.families import LENGTH, SIZE, save_family
from tests.sentences import AWKWARD


@pytest.fixture(scope="module")
def exact():
    return load_teacher(cluster=Cluster("32-true"))


def test_the_teacher_is_open_clip_s_own(exact, sample_photos):
    teacher = exact
    model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    square = Image.open(sample_photos / "astronaut.png")
    with torch.no_grad():
        image = model.eval().encode_image(preprocess(square)[None], normalize=True)
        texts = model.encode_text(open_clip.tokenize(AWKWARD), normalize=True)
    np.testing.assert_allclose(teacher.encode_images([square]), image, atol=1e-3)
    np.testing.assert_allclose(teacher.encode_texts(AWKWARD), texts, atol=1e-5)
    np.testing.assert_allclose(cached_texts(teacher, AWKWARD + AWKWARD[:2])[:-2], texts, atol=1e-3)


def test_sentences_that_begin_alike_get_their_own_embeddings(exact):
    teacher = exact
    words = ["a", "a dog", "a dog", "a dog runs", "a photo of a dog", "a photo of", "dog a", "b"]
    texts = [f"{start} {end}" for start in words for end in ("", "on a beach at night " * 4)]
    with torch.no_grad():
        expected = teacher.model.encode_text(open_clip.tokenize(texts), normalize=True)
    np.testing.assert_allclose(teacher.encode_texts(texts), expected, atol=1e-5)


def test_both_names_of_the_default_teacher_are_one_space():
    assert teacher_space("ViT-B-32-quickgelu/openai") == teacher_space("ViT-B-32/openai")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Nope", "no architecture"),
        ("ViT-B-32/nope", "openai"),
        ("local-dir:/nope", "no such"),
    ],
)
def test_an_unknown_teacher_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        load_teacher(name)


@pytest.mark.parametrize("family", ["transformers-clip", "transformers-siglip2"])
def test_a_model_saved_by_transformers_embeds_as_it_does_there(family, sample_photos, tmp_path):
    folder = save_family(family, tmp_path / "private")
    is_clip = family.endswith("clip")
    kind = transformers.CLIPImageProcessor if is_clip else transformers.SiglipImageProcessor
    size = {"height": SIZE, "width": SIZE}
    processor = kind(size=size, do_center_crop=False, image_mean=[0.3, 0.4, 0.6])
    processor.save_pretrained(folder)
    photo, texts = Image.open(sample_photos / "chelsea.png"), ["a cat", "two dogs on a beach"]
    if is_clip:  # It was saved without its tokenizer.
        ids = open_clip.tokenize(texts)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right")
        ids = torch.tensor(tokenizer(texts, padding="max_length", max_length=LENGTH).input_ids)
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(folder)
        wanted = model(input_ids=ids, **processor(photo, return_tensors="pt"))
    loaded = load_teacher(folder)
    np.testing.assert_allclose(loaded.encode_images([photo]), wanted.image_embeds, atol=2e-3)
    np.testing.assert_allclose(loaded.encode_texts(texts), wanted.text_embeds, atol=1e-5)
    assert "private" not in loaded.space and teacher_space(f"local-dir:{folder}") == loaded.space


def test_a_folder_that_would_give_wrong_embeddings_is_refused(tmp_path):
    folder = Path(save_family("transformers-siglip2", tmp_path / "model"))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="no tokenizer"):
        load_teacher(str(folder))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    halved = {name: weight for name, weight in weights.items() if "text_model" not in name}
    safetensors.torch.save_file(halved, tmp_path / "halved", {"format": "pt"})
    (tmp_path / "halved").replace(folder / "model.safetensors")
    with pytest.raises(InputError, match="weights lack text_model"):
        load_teacher(str(folder))
    transformers.BertConfig().save_pretrained(folder)
    with pytest.raises(InputError, match="model_type is bert"):
        load_teacher(str(folder))


def test_the_terms_are_those_of_the_model_card(tmp_path):
    folder = save_family("tinyclip", tmp_path / "model")
    assert "model card" in find_checkpoint(folder).terms
    Path(folder, "README.md").write_text("---\nlicense: apache-2.0\n---\nA model.")
    assert find_checkpoint(folder).terms.startswith("apache-2.0")


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="this CPU has no bfloat16")
def test_a_batch_in_bfloat16_stays_close(teacher, sample_photos):
    photos = sorted(sample_photos.iterdir())[:8]
    alone = np.vstack([teacher.encode_images([photo]) for photo in photos])
    assert (teacher.encode_images(photos) * alone).sum(1).min() > 0.999
