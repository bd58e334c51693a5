"""The C calls under ASan and the Kotlin class under -Xcheck:jni, against Python."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime_qnn
import pytest
from PIL import Image

from clipdiet.pipeline.index import index
from clipdiet.pipeline.search import search
from clipdiet.runtime import Classifier, Index, Model
from clipdiet.runtime.pixels import load_frame
from tests.apps import Refused, run
from tests.frames import BLANKS, marked, strip
from tests.surfaces import KINDS, surface

MODELS = ["starter", "small", "siglip"]
TEXTS = ["a cat", "a rocket on its pad", "Crème brûlée 🌅", "piza", "far too long " * 40]
PIXELS = np.random.default_rng(0).integers(0, 256, (90, 121, 3), np.uint8)


@pytest.fixture(scope="module")
def pictures(sample_photos, tmp_path_factory):
    """By their files, from which Python decodes the very same pixels."""
    folder, found = tmp_path_factory.mktemp("pictures"), {}
    for number, path in enumerate(sorted(sample_photos.iterdir())[:12]):
        picture = load_frame(path).resize((200 + number, 150))
        picture.save(folder / f"{path.stem}.png")
        found[folder / f"{path.stem}.png"] = picture
    return found


@pytest.fixture
def model(kit_of, tmp_path):
    return shutil.copytree(kit_of("starter") / "model", tmp_path / "model")


def assert_found_alike(found, expected, paths):
    verdict, ids, scores, relevances = found
    assert [str(paths[key]) for key in ids] == [hit.path for hit in expected.hits]
    np.testing.assert_allclose(scores, [hit.score for hit in expected.hits], atol=2e-4)
    np.testing.assert_allclose(relevances, [hit.relevance for hit in expected.hits], atol=3e-3)
    assert verdict == expected.verdict


@pytest.mark.parametrize("name", MODELS)
def test_it_finds_what_python_finds(app, name, source_of, kit_of, pictures, tmp_path):
    paths, gallery = list(pictures), tmp_path / "gallery"
    encoder = Model.load(source_of(name))
    index(paths[0].parent, gallery, model=encoder)
    app.call("open", kit_of(name) / "model", tmp_path / "index")
    app.call("check")
    assert app.search("a cat")[:2] == ("none", [])
    for key, picture in enumerate(pictures.values()):
        app.add(key, picture)
    for text in TEXTS:
        assert_found_alike(app.search(text, 5), search(gallery, text, k=5, model=encoder), paths)
    example = pictures[paths[3]].rotate(3)
    expected = search(gallery, image=example, k=30, model=encoder)
    assert_found_alike(app.search(example, 30), expected, paths)
    expected = search(gallery, "a cat", model=encoder, within=paths[2:5])
    assert_found_alike(app.search("a cat", allowed=[4, 2, 3]), expected, paths)
    assert app.search("a cat", allowed=[])[:2] == ("none", [])


@pytest.mark.parametrize("name", [*MODELS, "sorter", "inspector"])
def test_it_classifies_as_python_does(app, name, classifier_of, kit_of, pictures, tmp_path):
    classifier = Classifier.load(classifier_of(name))
    (tmp_path / "model").mkdir()
    shutil.copy(classifier_of(name), tmp_path / "model/classifier.onnx")
    app.call("open", tmp_path / "model", tmp_path / "index")
    frames = [*pictures.values()][:6] if name in MODELS else [surface(x, 99) for x in KINDS]
    labels = set()
    for frame in [*frames, marked(0), strip(1, 700).crop((400, 0, 1000, 160)), BLANKS[1]]:
        expected = classifier.classify(frame)
        label, score, defect, limit, *boxes = app.classify(
            frame, "GREY" if frame.mode == "L" else "RGB"
        )
        assert (label, *boxes) == (expected.label, str(expected.box), str(expected.tile))
        assert (defect, limit) == pytest.approx((expected.defect, classifier.limit))
        assert score == pytest.approx(expected.score, rel=1e-3, abs=1e-30)
        labels.add(label)
    assert len(labels) > 1 or name == "siglip"


def test_photos_are_replaced_removed_listed_and_compacted(app, model, starter, tmp_path):
    folder = tmp_path / "índex 🌅"
    app.call("open", model, folder)
    for key in (2**40, 7, 3, 7):
        app.add(key, np.roll(PIXELS, key % 50, 0) if key != 3 else PIXELS // 2)
    with Index.open(folder) as opened:
        codes = {
            key: code for ids, found in opened.items() for key, code in zip(ids, found, strict=True)
        }
    app.call("remove", "3,99")
    app.call("compact")
    app.call("open", model, folder)
    assert app.ids() == [7, 2**40]
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    assert bytes(codes[3][16:]) not in stored and bytes(codes[7][16:]) in stored
    with Index.open(folder) as opened:
        opened.check()
        opened.check_model(starter)


def test_every_pixel_format_shows_the_same_picture(app, model, starter, tmp_path):
    alpha = np.random.default_rng(1).integers(0, 256, (*PIXELS.shape[:2], 1), np.uint8)
    rgba = np.dstack([PIXELS, alpha])
    premultiplied = np.dstack([np.rint(PIXELS * (alpha / 255)).astype(np.uint8), alpha])
    given = [
        (PIXELS, "RGB", PIXELS),
        (PIXELS[..., ::-1], "BGR", PIXELS),
        (PIXELS[..., 0], "GREY", PIXELS[..., 0]),
        (rgba, "RGBA", Image.fromarray(rgba)),
        (premultiplied, "RGBA_PREMULTIPLIED", Image.fromarray(rgba)),
    ]
    app.call("open", model, tmp_path / "index")
    for key, (pixels, kind, shown) in enumerate(given):
        app.add(2 * key, pixels, kind, 7)
        app.add(2 * key + 1, load_frame(shown))
    with Index.open(tmp_path / "index") as opened:
        np.testing.assert_array_equal(
            opened.vectors(range(0, 10, 2)), opened.vectors(range(1, 10, 2))
        )


def test_an_index_of_another_model_is_refused(app, model, kit_of, starter, codebook, tmp_path):
    app.call("open", kit_of("siglip") / "model", tmp_path / "other")
    Index.create(tmp_path / "unnamed", codebook).close()
    retrained = json.loads((model / "manifest.json").read_text())
    retrained["image"]["fingerprint"] = "0" * 32
    app.call("open", model, tmp_path / "same")
    (model / "manifest.json").write_text(json.dumps(retrained))
    for name in ("other", "unnamed", "same"):
        with pytest.raises(Refused, match=f"MODEL: .*{name}: holds the photos of another model"):
            app.call("open", model, tmp_path / name)
    Index.create(tmp_path / "ours", starter.codebook).close()
    app.call("open", model, tmp_path / "ours")


def test_a_gallery_is_searched_but_not_changed(app, model, pictures, tmp_path):
    index(next(iter(pictures)).parent, tmp_path / "gallery")
    app.call("open", model, tmp_path / "gallery")
    assert len(app.search("a cat", 3)[1]) == 3
    for call in (("add", 1, *app.picture(PIXELS)), ("remove", 1)):
        with pytest.raises(Refused, match="is a gallery"):
            app.call(*call)


def test_bad_arguments_name_their_cause(app, model, tmp_path):
    app.call("open", model, tmp_path / "index")
    *_, file = app.picture(PIXELS)
    for call, cause in [
        (("add", -1, *app.picture(PIXELS)), "an id must be 0 or more, not -1"),
        (("add", 1, 0, 5, 0, 0, file), "0x5 picture is empty"),
        (("add", 1, 5, -5, 0, 0, file), "5x-5 picture is empty"),
        (("add", 1, 2**21, 1, 0, 0, file), "too large"),
        (("add", 1, 10, 10, 0, 29, file), "stride that is shorter than a row"),
        (("add", 1, 10, 10, 0, -1, file), "too long a stride"),
        (("text", 5, "all", "  "), "the text to search for is empty"),
        (("text", 0, "all", "a cat"), "k must be from 1"),
        (("text", -1, "all", "a cat"), "k must be from 1"),
        (("classify", *app.picture(PIXELS)), "classifier"),
    ]:
        with pytest.raises(Refused, match=f"INVALID: .*{cause}"):
            app.call(*call)
    assert app.ids() == []
    app.call("close")
    with pytest.raises(Refused, match="INVALID"):
        app.ids()


def test_damage_names_its_file(app, model, classifier_of, tmp_path):
    shutil.copy(classifier_of("starter"), model / "classifier.onnx")
    for path in sorted(path for path in model.iterdir() if path.is_file()):
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[0 if path.suffix == ".json" else len(whole) // 2] ^= 4
        for content in (flipped, whole[:-9], b""):
            path.write_bytes(content)
            with pytest.raises(Refused, match=f"DAMAGED: .*{path.name}"):
                app.call("open", model, tmp_path / "index")
        path.write_bytes(whole)
    assert not (tmp_path / "index").exists()
    (model / "words.txt").unlink()
    with pytest.raises(Refused, match=r"words\.txt is missing"):
        app.call("open", model, tmp_path / "index")


def test_other_folders_are_refused_and_left_alone(app, model, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    with pytest.raises(Refused, match=r"EXISTS: .*mine"):
        app.call("open", model, tmp_path / "mine")
    with pytest.raises(Refused, match=r"IO: .*no manifest\.json"):
        app.call("open", tmp_path / "mine", tmp_path / "index")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]
    manifest = model / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(Refused, match="VERSION"):
        app.call("open", model, tmp_path / "index")


def test_the_released_files_give_python_s_answers(c_app, stored, kit_of, tmp_path):
    with pytest.raises(Refused, match="rivals"):
        c_app.call("open", stored / "bundle", tmp_path / "index")
    model = shutil.copytree(kit_of(stored / "bundle") / "model", tmp_path / "model")
    shutil.copy(stored / "classifier.onnx", model)
    c_app.call("open", model, stored / "gallery")  # Its codebook has two generations.
    photos = [
        hit.path
        for hit in search(stored / "gallery", "a", k=999, missing=True).hits
        if hit.start is None
    ]
    expected = search(stored / "gallery", "a dog", missing=True, within=photos).hits
    *_, scores, relevances = c_app.search("a dog")
    np.testing.assert_allclose(scores, [hit.score for hit in expected], atol=2e-4)
    np.testing.assert_allclose(relevances, [hit.relevance for hit in expected], atol=3e-3)
    classifier = Classifier.load(stored / "classifier.onnx")
    for name in KINDS:
        frame = load_frame(stored / f"frames/{name}.png")
        assert c_app.classify(frame)[0] == classifier.classify(frame).label


def test_kotlin_refuses_a_buffer_that_is_too_short(kotlin_app, model, tmp_path):
    kotlin_app.call("open", model, tmp_path / "index")
    width, height, *rest = kotlin_app.picture(PIXELS)
    for size in ((width, height + 1), (width + 1, height)):
        with pytest.raises(Refused, match="buffer is too short"):
            kotlin_app.call("add", 1, *size, *rest)


def test_kotlin_can_be_closed_while_threads_use_it(kotlin_app, model, tmp_path):
    kotlin_app.call("open", model, tmp_path / "index")
    assert kotlin_app.call("race", *kotlin_app.picture(PIXELS)) == ["it has been closed"]


def test_the_android_guide_s_example(kotlin_app, kit_of, sample_photos, tmp_path):
    model = kit_of("starter", "android") / "src/main/assets/clipdiet"
    rocket, cat = (load_frame(sample_photos / name) for name in ("rocket.jpg", "chelsea.png"))
    pictures = *kotlin_app.picture(rocket), *kotlin_app.picture(cat)
    assert kotlin_app.call("example", model, tmp_path / "index", *pictures)[0] == "1"


def test_the_jni_library_suits_pages_of_16_kb(jni_library):
    loads = [x.split() for x in run("readelf", "-lW", jni_library).splitlines() if " LOAD " in x]
    assert loads and {int(words[-1], 16) for words in loads} == {16384}


def test_kotlin_loads_the_compiled_files_through_qnn(kotlin_app, kit_of, tmp_path):
    kit = shutil.copytree(kit_of("starter", "android", None, "hexagon"), tmp_path / "kit")
    model, libraries = kit / "src/main/assets/clipdiet", Path(onnxruntime_qnn.__file__).parent
    assert f"android-qnn:{onnxruntime_qnn.__version__}" in (kit / "build.gradle.kts").read_text()
    (reason,) = kotlin_app.call("open", model, tmp_path / "index", tmp_path)
    assert reason.startswith("all, since the accelerator failed")
    kotlin_app.call("check")
    for tower in ("image", "text"):  # So only the compiled files can serve.
        (model / f"{tower}.onnx").unlink()
    (reason,) = kotlin_app.call("open", model, tmp_path / "index", libraries)
    assert reason == "all, since the provider has no device here but the CPU"  # It is emulated.
    kotlin_app.call("check")
