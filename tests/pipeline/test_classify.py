import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from clipdiet.devices import vela
from clipdiet.devices.profile import load_profile
from clipdiet.errors import CheckFailed, InputError
from clipdiet.export.formats import coreml_file, coreml_replay, onnx_file, tflite_file
from clipdiet.pipeline.classify import classify
from clipdiet.quant.graph import Graph
from clipdiet.runtime.card import read_card
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.pictures.depth import Levels
from clipdiet.runtime.pixels import load_pixels
from tests.frames import BLANKS, NEW, TRUTH, labels, share, strip
from tests.pictures import deepened, png, saved, tiff, wide_gamut
from tests.surfaces import class_folders, save, surface


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("examples"))


@pytest.fixture(scope="module")
def sorter(examples, tmp_path_factory):
    return classify(examples=examples, export=tmp_path_factory.mktemp("files") / "parts")


def test_examples_sort_new_pictures_and_reject_the_rest(sorter, sample_photos):
    assert np.mean(labels(sorter.classifier, NEW) == TRUTH) >= 0.9
    assert share(sorter.classifier, [*BLANKS, sample_photos / "chelsea.png"], None) == 1
    assert np.array_equal(sorter.classifier.card.trial.confusion, 8 * np.eye(3, 4))


def test_a_misfiled_example_shows_in_the_confusion(examples, tmp_path):
    shutil.copytree(examples, tmp_path, dirs_exist_ok=True)
    surface("spots", 50).save(tmp_path / "grain/misfiled.png")
    (tmp_path / "spots/broken.png").write_text("no picture")
    done = classify(examples=tmp_path)
    assert done.classifier.card.trial.confusion[0] == (8, 1, 0, 0)
    assert any("misfiled.png looks more like spots" in note for note in done.notes)
    assert [os.path.basename(file.path) for file in done.skipped] == ["broken.png"]


def test_one_example_a_class_works_and_says_that_it_is_few(tmp_path):
    done = classify(examples=class_folders(tmp_path, count=1))
    assert np.mean(labels(done.classifier, NEW) == TRUTH) >= 0.8 and "guess" in done.notes[0]
    assert share(done.classifier, BLANKS, None) == 1


def test_the_worst_tile_names_the_frame(sorter):
    found = sorter.classifier.classify(strip(0, 480))
    assert found.label == "streaks" and abs(found.tile.x - 480) <= 80
    assert sorter.classifier.using(good="streaks").classify(strip(0, 480)).label == "grain"
    clean = sorter.classifier.classify(strip(0))
    assert clean.label == "grain" and found.box == found.tile
    assert clean.defect <= sorter.classifier.limit < sorter.classifier.classify(BLANKS[0]).defect


def test_label_names(sample_photos, tmp_path):
    done = classify(labels="cat, cup_of_coffee,motorcycle", export=tmp_path / "names")
    photos = [sample_photos / name for name in ("chelsea.png", "coffee.png")]
    for classifier in (done.classifier, Classifier.load(tmp_path / "names.tflite")):
        assert list(labels(classifier, photos)) == ["cat", "cup_of_coffee"]
        assert share(classifier, [*BLANKS, *NEW[::10]], None) == 1
    assert "--examples" in done.notes[0]
    # Blanks are no match even for names that would describe them.
    assert share(classify(labels="wall,darkness,static noise").classifier, BLANKS, None) == 1


def test_the_teacher_classifies_but_is_not_exported(teacher, sample_photos, tmp_path):
    (result,) = classify(sample_photos / "chelsea.png", labels="cat,car", model=teacher).results
    assert result.label == "cat"
    with pytest.raises(InputError, match="cannot be exported"):
        classify(labels="cat", model=teacher, export=tmp_path / "a.onnx")


def test_frames_of_every_kind_and_none_raises(sorter, tmp_path):
    judge = sorter.classifier.classify
    grey = np.asarray(NEW[0])
    assert judge(grey) == judge(np.dstack([grey] * 3)) == judge(grey * np.uint16(257))
    assert judge(grey) == judge(NEW[0])
    os.mkfifo(tmp_path / "pipe.png")
    for bad in (b"", grey / 255, grey[:0], tmp_path / "absent", tmp_path / "pipe.png", "\0", None):
        result = judge(bad)
        assert (result.status, result.label, result.score) == ("error", None, None) and result.error


def twelve_bits(picture):
    return deepened(np.asarray(picture), 4095)


def test_the_examples_fix_the_white_level(tmp_path):
    examples = [twelve_bits(surface("grain", seed)) for seed in range(19)]
    examples[0][5, 5] = 65535
    folder = save(tmp_path / "good", map(Image.fromarray, examples))
    done = classify(examples=folder, model="starter", export=tmp_path / "parts.onnx")
    shipped = Classifier.load(tmp_path / "parts.onnx")
    assert shipped.card.levels == Levels(0, 4095)
    plain = np.asarray(NEW[0])
    streaked = np.asarray(NEW[-1])
    for judge in (done.classifier.classify, shipped.classify):
        for frame in (plain, streaked, plain // 4):
            deep = twelve_bits(Image.fromarray(frame))
            expected = judge(np.rint(deep * (255 / 4095)).astype(np.uint8))
            assert judge(deep) == judge(png(deep)) == judge(np.dstack([deep] * 3)) == expected
        assert judge(twelve_bits(NEW[0])).label == "good"
        # On scales of their own, these two would look just like a good part.
        assert judge(twelve_bits(NEW[0]) // 4).status == "none"
        assert judge(twelve_bits(NEW[0]) * 4).status == "none"


def test_a_version_1_classifier_reads_frames_as_it_learnt_to(sorter):
    card = replace(sorter.classifier.card, format_version=1)
    judge = Classifier(card, sorter.classifier._run).classify
    grey = np.asarray(NEW[0])
    wide, profile = wide_gamut(np.dstack([grey] * 3))
    assert judge(saved(wide, "PNG", icc_profile=profile)) == judge(wide)
    assert judge(tiff(grey * np.uint16(257), photometric="miniswhite")) == judge(grey)
    assert judge(tiff(grey.astype("f4"))) == judge(tiff(grey / np.float32(255))) == judge(grey)
    assert judge(twelve_bits(NEW[0])) == judge(np.rint(twelve_bits(NEW[0]) / 257).astype("u1"))


def test_a_half_written_frame_is_never_judged(sorter):
    content = saved(NEW[0], "JPEG")
    assert sorter.classifier.classify(content + bytes(99)).status == "match"
    for cut in (content[:-2], content[:-200], content[:-200] + bytes(9000)):
        result = sorter.classifier.classify(cut)
        assert (result.status, result.read) == ("error", False) and "truncated" in result.error


def test_the_files_decide_as_the_process_does(sorter, examples):
    frames = [*NEW, *BLANKS, strip(0, 480)]
    expected = list(sorter.classifier.classify_all(frames))
    for made in sorter.exported[:2]:
        assert made.mean_steps == 0
        assert list(Classifier.load(made.file).classify_all(frames)) == expected
    assert (
        list(classify(examples=examples, backend="tflite").classifier.classify_all(frames))
        == expected
    )
    replayed = Classifier(sorter.classifier.card, coreml_replay.runner(sorter.exported[2].file))
    assert list(labels(replayed, frames[::4])) == [result.label for result in expected[::4]]


def test_an_app_needs_only_the_file(sorter, examples):
    onnx_path, tflite_path, package = (made.file for made in sorter.exported)
    session = onnxruntime.InferenceSession(onnx_path)
    text = session.get_modelmeta().custom_metadata_map["clipdiet"]
    names = [*json.loads(text)["labels"], None]
    for picture, name in ((NEW[10], "spots"), (BLANKS[0], None)):
        (scores,) = session.run(["scores"], {"pixels": load_pixels(picture, 224)[None]})
        assert scores.dtype == np.uint8 and names[scores.argmax()] == name
    with open(tflite_path, "rb") as file:
        model = schema.ModelT.InitFromPackedBuf(file.read())

    def card_of(path):
        """The files' cards are the same, but that each has its own file's checksum."""
        return text.replace(json.loads(text)["checksum"], read_card(Path(path)).checksum, 1)

    assert model.buffers[model.metadata[0].buffer].data.tobytes().decode() == card_of(tflite_path)
    loaded = coreml_file.ct.models.MLModel(package, skip_model_load=True)
    assert loaded.user_defined_metadata["clipdiet"] == card_of(package)
    assert examples.name not in text and ".png" not in text


def test_ethos_u_takes_the_whole_classifier(sorter, tmp_path):
    model = shutil.copy(sorter.exported[1].file, tmp_path / "parts.tflite")
    (tmp_path / "out").mkdir()
    placement, *_ = vela.compile_model(model, load_profile("ethos-u55"), "image", tmp_path / "out")
    assert placement.value == 1


def test_our_onnx_encoding_is_the_onnx_packages(starter):
    content = onnx_file.to_bytes(Graph.from_bytes(starter.bundle.read("text.graph")), "text")
    assert content == onnx.load_from_string(content).SerializeToString()
    assert content == starter.bundle.read("text.onnx")


def test_a_wrong_file_is_not_shipped(examples, tmp_path, monkeypatch):
    def write(graph, path):
        weights = dict(graph.weights)
        name = next(name for name in weights if name.startswith("head"))
        weights[name] = replace(weights[name], bias=weights[name].bias + 1)
        path.write_bytes(tflite_file.to_bytes(replace(graph, weights=weights), "a"))

    monkeypatch.setattr(tflite_file, "write", write)
    with pytest.raises(CheckFailed, match="tflite"):
        classify(examples=examples, export=[tmp_path / "a.onnx", tmp_path / "a.tflite"])
    assert not list(tmp_path.iterdir())


def test_other_files_are_neither_replaced_nor_run(sorter, starter, tmp_path):
    (tmp_path / "mine.onnx").write_bytes(starter.bundle.read("image.onnx"))
    with pytest.raises(InputError, match="will not be replaced"):
        classify(labels="cat", export=tmp_path / "mine")
    with open(sorter.exported[0].file, "rb") as file:
        content = file.read()
    (tmp_path / "cut.onnx").write_bytes(content[9000:])
    (tmp_path / "new.onnx").write_bytes(content.replace(b'_version": 3', b'_version": 9'))
    causes = {"mine": "not a classifier", "cut": "damaged", "new": "Upgrade", "absent": "no such"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            Classifier.load(tmp_path / f"{name}.onnx")
