import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.stats import mannwhitneyu
from typer.testing import CliRunner

from clipdiet.cli import app
from clipdiet.data.metrics import auroc
from clipdiet.errors import InputError
from clipdiet.pipeline.classify import classify
from clipdiet.pipeline.evaluate import evaluate_classifier
from tests.frames import SPOT, marked
from tests.surfaces import class_folders, save, surface

HOSTILE = "<img src=x onerror=alert(1)>"


def mask(centre, side=160, white=255):
    picture = Image.new("L", (160, 160))
    ImageDraw.Draw(picture).circle(centre, 8, white)
    return picture.resize((side, side), Image.Resampling.NEAREST)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("file")
    examples = save(folder / "examples", [surface("grain", seed) for seed in range(19)])
    classify(examples=examples, model="starter", export=folder / "parts.onnx")
    return folder / "parts.onnx"


@pytest.fixture
def frames(tmp_path):
    """One of the good frames is marked, and two of the bad ones are not."""
    save(tmp_path / "test/OK", [*(surface("grain", seed) for seed in range(4)), marked(9)])
    save(tmp_path / "test/spot", map(marked, range(6)))
    save(tmp_path / "test" / HOSTILE, [surface("grain", seed) for seed in (5, 6)])
    return tmp_path / "test"


def test_auroc_is_the_mann_whitney_statistic():
    good, bad = np.random.default_rng(0).integers(0, [[9], [12]], (2, 40))
    assert auroc(good, bad) == pytest.approx(mannwhitneyu(bad, good).statistic / 40**2)


def test_the_figures_the_curve_and_the_page(file, frames):
    (frames / "spot/broken.png").write_text("no picture")
    result = CliRunner().invoke(app, ["eval", str(frames), "--classifier", str(file), "--json"])
    found = json.loads(result.stdout)
    assert (found["frames"], found["scrap_rate"], found["escape_rate"]) == (13, 20, 25)
    assert {x["name"]: x["passed"] for x in found["kinds"]} == {HOSTILE: 2, "OK": 4, "spot": 0}
    defects = {x.path: x.defect for x in classify(frames, classifier=file).results if x.defect}
    sides = ([x for path, x in defects.items() if ("/OK/" in path) == own] for own in (1, 0))
    assert found["auroc"] == pytest.approx(100 * auroc(*sides)) and found["pixel_auroc"] is None
    at_limit = [point for point in found["curve"] if point["limit"] <= 1][-1]
    assert (at_limit["scrap_rate"], at_limit["escape_rate"]) == (20, 25)
    assert [row["path"] for row in found["skipped"]] == [str(frames / "spot/broken.png")]
    page = file.with_name("parts.eval.html").read_text()
    assert HOSTILE not in page and "&lt;img" in page and page.count("<figure>") == 13
    assert evaluate_classifier(frames, file, limit=3.9).escape_rate == 100
    table = CliRunner().invoke(app, ["eval", str(frames), "--classifier", str(file)]).stdout
    assert "Good parts scrapped   20.0%" in table


def test_masks_as_people_save_them(file, frames):
    shutil.rmtree(frames / HOSTILE)
    (frames / "OK/004.png").unlink()
    save(frames.parent / "masks/spot", [mask(SPOT)] * 6)
    clean = evaluate_classifier(frames, file)
    assert clean.pixel_auroc > 97 and not clean.skipped
    (odd := frames.parent / "odd/Spot").mkdir(parents=True)
    for number in range(6):
        mask(SPOT, 320, white=1).save(odd / f"00{number}_mask.BMP")
    found = evaluate_classifier(frames, file, masks=odd.parent)
    assert found.pixel_auroc == pytest.approx(clean.pixel_auroc, abs=0.2)
    elsewhere = save(frames.parent / "wrong/spot", [mask((30, 130))] * 5).parent
    found = evaluate_classifier(frames, file, masks=elsewhere)
    assert found.pixel_auroc < 80 and "no mask" in found.skipped[0].reason


def test_a_folder_without_good_frames_and_a_page_in_the_way(file, frames):
    (frames / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="Move it away"):
        evaluate_classifier(frames, file, html=frames / "mine.html")
    shutil.rmtree(frames / "OK")
    with pytest.raises(InputError, match="subfolder named good"):
        evaluate_classifier(frames, file)


def test_a_sorter_is_judged_by_its_labels(tmp_path):
    sorter = classify(examples=class_folders(tmp_path / "examples", 4)).classifier
    frames = class_folders(tmp_path / "frames", 2, names=("Grain", "streaks", "spots"))
    found = evaluate_classifier(frames, sorter, html=tmp_path / "page.html")
    assert (found.accuracy, found.auroc, found.scrap_rate) == (33.33, None, None)
    assert (tmp_path / "page.html").read_text().count("<figure>") == 4
