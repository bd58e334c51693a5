"""The second model of the package."""

import shutil

import numpy as np
import pytest

from clipdiet.devices.check import check
from clipdiet.devices.profile import load_profile
from clipdiet.distill.recipe import load_recipe
from clipdiet.errors import InputError
from clipdiet.pipeline.index import index
from clipdiet.pipeline.search import search
from clipdiet.quant.towers import Towers
from clipdiet.runs.inputs import prepare
from clipdiet.runtime import Model
from clipdiet.runtime.bundle import SMALL, STARTER, Bundle
from tests.runtime.test_model import PAIRS


@pytest.fixture(scope="module")
def small():
    return Model.load("small")


def test_it_keeps_to_its_budget_and_has_no_float_operator(small):
    manifest = small.manifest
    assert not [*SMALL.glob("*.onnx"), *SMALL.glob("*.tflite")], "it is kept once, as graphs"
    assert manifest.parameters <= 28_000_000 and small.space == "ViT-B-16-SigLIP2/webli"
    assert manifest.image.float_operators == manifest.text.float_operators == ()


@pytest.mark.parametrize("device", ["ethos-u85", "hexagon"])
def test_an_npu_has_all_its_operators(device):
    for tower, graph in Towers.load(SMALL).graphs.items():
        operators = next(check(graph.topology, load_profile(device), tower, graph.wide))
        assert operators.subject == "operators" and operators.passed, operators.summary


def test_it_matches_sentences_to_photos(small, sample_photos):
    images = small.encode_images([sample_photos / name for name in PAIRS.values()])
    assert (small.encode_texts(list(PAIRS)) @ images.T).argmax(1).tolist() == list(range(5))
    np.testing.assert_array_equal(*small.encode_texts(["piza", "pizza"]))


def test_its_gallery_is_searched_and_mended_without_naming_it(sample_photos, tmp_path):
    gallery = tmp_path / "gallery"
    index(sample_photos, gallery, model="small")
    shutil.rmtree(gallery / "model")
    index(sample_photos, gallery)
    assert search(gallery, "a cat").hits[0].path.endswith("chelsea.png")


def test_only_a_bundle_of_the_user_s_hides_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()
    assert Bundle.open("small").folder == SMALL
    shutil.copytree(STARTER, tmp_path / "small", dirs_exist_ok=True)
    assert Bundle.open("small").manifest.origin.preset == "tiny"


@pytest.mark.parametrize(
    ("start", "settings", "is_adapted"),
    [
        ("small", {}, True),
        ("starter", {"preset": "small"}, True),
        ("none", {"preset": "small"}, False),
        ("starter", {"preset": "small", "teacher": "ViT-B-32/openai"}, False),
    ],
)
def test_a_build_starts_from_it_unless_it_asks_for_another(
    start, settings, is_adapted, small, sample_photos
):
    inputs = prepare([sample_photos], [], start, None, load_recipe(**settings))
    assert inputs.preset_name == "small" and bool(inputs.start) == is_adapted
    assert inputs.teacher == settings.get("teacher", small.space)


def test_it_is_no_start_for_another_preset(sample_photos):
    with pytest.raises(InputError, match="has the preset small, not tiny"):
        prepare([sample_photos], [], "small", None, load_recipe(preset="tiny"))
