import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import open_clip
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clipdiet.errors import InputError, UnreadablePhoto
from clipdiet.runtime import Model
from clipdiet.runtime.bundle import STARTER
from tests.sentences import AWKWARD, REPAIRED

PAIRS = {
    "a cat": "chelsea.png",
    "a cup of coffee": "coffee.png",
    "a motorcycle": "motorcycle_left.png",
    "a brick wall": "brick.png",
    "a page of text": "page.png",
}


@pytest.fixture(scope="module")
def unmended(starter):
    return replace(starter.bundle.read_vocabulary(), words="").tokenizer()


def test_token_ids_equal_open_clip_s(unmended):
    texts = AWKWARD + REPAIRED
    ids, lengths = unmended(texts)
    np.testing.assert_array_equal(ids, open_clip.tokenize(texts))
    assert lengths[:3].tolist() == [2, 2, 3] and lengths.max() == 77


@given(st.text(st.characters(max_codepoint=0x2FFF), max_size=60))
def test_token_ids_equal_open_clip_s_on_any_text(unmended, text):
    np.testing.assert_array_equal(unmended([text])[0], open_clip.tokenize([text]))


def test_the_starter_keeps_to_its_budget(starter):
    assert not [*STARTER.glob("*.onnx"), *STARTER.glob("*.tflite")], "it is kept once, as graphs"
    assert starter.manifest.parameters <= 5_000_000


def test_the_starter_matches_sentences_to_photos(starter, sample_photos):
    images = starter.encode_images([sample_photos / name for name in PAIRS.values()])
    texts = starter.encode_texts(list(PAIRS))
    assert images.dtype == texts.dtype == np.float32 and images.shape == texts.shape == (5, 512)
    np.testing.assert_allclose(np.linalg.norm([images, texts], axis=2), 1, atol=1e-5)
    assert (texts @ images.T).argmax(1).tolist() == list(range(5))


@pytest.mark.parametrize(
    ("typed", "meant"), [("cofee", "coffee"), ("A Motorcylce.", "a motorcycle."), ("piza", "pizza")]
)
def test_a_typo_is_what_was_meant(starter, typed, meant):
    np.testing.assert_array_equal(*starter.encode_texts([typed, meant]))


def test_the_starter_lives_in_the_teacher_s_space(starter, teacher, sample_photos):
    paths = [sample_photos / name for name in PAIRS.values() if name != "page.png"]  # Photos only.
    for encode, items in (("encode_images", paths), ("encode_texts", list(PAIRS))):
        ours, theirs = (getattr(model, encode)(items) for model in (starter, teacher))
        assert (ours @ theirs.T).argmax(1).tolist() == list(range(len(items)))
        assert (ours * theirs).sum(1).mean() > 0.6


@pytest.mark.parametrize("backend", ["onnx", "tflite"])
@pytest.mark.parametrize(("name", "lowest"), [("starter", 0.9999), ("small", 0.99)])
def test_each_back_end_gives_the_golden_vectors_from_many_threads(name, lowest, backend):
    model = Model.load(name, backend)
    golden = json.loads(model.bundle.read("golden/expected.json"))
    picture = model.bundle.folder / "golden/picture.png"
    cases = [(model.encode_images, picture, golden["picture"], model.manifest.image)]
    cases += [(model.encode_texts, s["text"], s, model.manifest.text) for s in golden["sentences"]]

    def cosine(case):
        encode, item, expected, tower = case
        wanted = np.array(expected["embedding"]) - tower.output.zero_point
        return encode([item])[0] @ wanted / np.linalg.norm(wanted)

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(cosine, cases * 4)) > lowest


def test_inputs_of_every_kind(starter, sample_photos):
    path = sample_photos / "coffee.png"
    vectors = starter.encode_images([path, str(path), Image.open(path)])
    assert (vectors == starter.encode_images(path)).all()
    assert starter.encode_texts("a cat").shape == (1, 512)
    assert starter.encode_texts([]).shape == starter.encode_images([]).shape == (0, 512)
    with pytest.raises(UnreadablePhoto, match=r"nowhere\.jpg"):
        starter.encode_images([path, "nowhere.jpg"])
    with pytest.raises(InputError, match="must be a string"):
        starter.encode_texts([None])


@pytest.mark.parametrize(
    "name", ["image.onnx", "text.onnx", "tokens.i8", "tokenizer.json", "codebook.u8"]
)
def test_a_damaged_file_is_named(bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-1] + b"\xfe")
    with pytest.raises(InputError, match=f"{name} fails its checksum"):
        Model.load(bundle)
    (bundle / name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        Model.load(bundle)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 1}, "version 1, which is no longer read"),
        ({"format_version": 4}, "Upgrade clipdiet"),
        ({"format": "web-app"}, "not a clipdiet bundle"),
        ({"dim": "many"}, "dim"),
        ({"dim": 256}, "shapes"),
        ({"image_size": 100}, "shapes"),
        ({"files": {"../secret": ""}}, "outside the bundle"),
        ({"files": {"/etc/passwd": ""}}, "outside the bundle"),
        ({"files": {"a\\..\\..\\b": ""}}, "outside the bundle"),
    ],
)
def test_a_wrong_manifest_is_refused(bundle, change, cause):
    manifest = bundle / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        Model.load(bundle)


def test_arrays_are_photos(starter, sample_photos):
    cat = Image.open(sample_photos / "chelsea.png").convert("RGB")
    rgb = np.asarray(cat)
    grey = np.asarray(cat.convert("L"))
    expected = starter.encode_images([cat, cat.convert("L")])
    np.testing.assert_array_equal(starter.encode_images([rgb, grey]), expected)
    np.testing.assert_array_equal(starter.encode_images(rgb), expected[:1])
    np.testing.assert_array_equal(starter.encode_images(grey), expected[1:])
    batch = np.stack([rgb, np.dstack([grey] * 3)])
    np.testing.assert_array_equal(starter.encode_images(batch), expected)
    paths = np.array([str(sample_photos / "chelsea.png")])
    np.testing.assert_array_equal(starter.encode_images(paths), expected[:1])
    for unclear in (rgb / 255, rgb.transpose(2, 0, 1), np.stack([grey] * 2), grey[0], rgb[:0]):
        with pytest.raises(InputError, match=r"RGB \[h, w, 3\], not"):
            starter.encode_images(unclear)
