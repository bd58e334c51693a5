"""The starter learns a new domain, with its real teacher, and the report shows it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from clipdiet.cli import app
from clipdiet.data.metrics import agreement, top_k
from clipdiet.data.prompts import generated_prompts
from clipdiet.runs.folder import Run
from clipdiet.runs.report import recall_by_bytes
from clipdiet.runtime import Model

HTML = '<img src=x onerror="document.title=1"><b>'


def drawings(folder, count, rng):
    """Line drawings, of which the starter has seen few."""
    folder.mkdir()
    for i in range(count):
        picture = Image.new("RGB", (96, 96), "white")
        for _ in range(rng.integers(1, 5)):
            shape = getattr(ImageDraw.Draw(picture), rng.choice(["ellipse", "rectangle", "line"]))
            box = np.sort(rng.integers(96, size=(2, 2)), 0).ravel().tolist()
            shape(box, fill=str(rng.choice(["red", "blue", "green", "black"])), width=2)
        picture.save(folder / f"{i}.png")
    return folder


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, sample_photos):
    """The folder of the build, and what the command printed."""
    folder = tmp_path_factory.mktemp("continual")
    photos = drawings(folder / "new", 100, np.random.default_rng(0))
    colours, shapes = ("red", "blue", "green", "black"), ("circle", "square", "line", "oval")
    lines = [f"{HTML} {'w' * 80}", *(f"a {c} {s}" for c in colours for s in shapes)]
    (folder / "texts.txt").write_text("\n".join(lines))
    options = ["--general", sample_photos, "--texts", folder / "texts.txt", "--format", "onnx"]
    arguments = ["build", photos, "-o", folder / "b", *options]
    with pytest.MonkeyPatch.context() as patch:  # 30 unseen photos are too few to prove a gain.
        patch.setattr("clipdiet.runs.held_out.SIGNIFICANCE", 0.5)
        patch.setattr("clipdiet.runtime.bundle.FEWEST_MEASURED", 10)  # And to show one.
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder, result.stdout


def test_the_gain_is_that_of_the_files_and_is_stated_everywhere(adapted, starter):
    folder, printed = adapted
    run, model = Run.open(folder / "b.run"), Model.load(folder / "b")
    held_out, result = run.held_out_set().only_held_out(), run.result()
    before, after = (held_out.embed(x) for x in (starter, model))
    (gain,) = result.gain
    assert (gain.before, gain.after) == tuple(
        held_out.figures("", x).overlap for x in (before, after)
    )
    assert gain.after >= gain.before  # The overlap of 15 photos can tie.
    assert (
        after.cosines(held_out.teacher)["image"] > before.cosines(held_out.teacher)["image"] + 0.03
    )
    stored = json.loads((folder / "b.run/result/result.json").read_text())["forgetting"]
    assert "general photos" in stored[0]["on"] and "synthetic" in stored[1]["on"]
    for text in (printed, (folder / "b.html").read_text()):
        assert all(cell in text for x in (gain, *result.forgetting) for cell in x.cells)


def test_old_photos_keep_their_answers(adapted, starter, sample_photos):
    model, photos = Model.load(adapted[0] / "b"), sorted(sample_photos.iterdir())
    texts = starter.encode_texts(generated_prompts())
    old, new = (top_k(x.encode_images(photos), texts, 10) for x in (starter, model))
    assert agreement(new, old).mean() > 0.8
    assert model.manifest.text == starter.manifest.text
    assert model.codebook.files == starter.codebook.files


def test_recall_against_bytes_ends_at_the_codebook_s_own(adapted):
    held_out, model = Run.open(adapted[0] / "b.run").held_out_set(), Model.load(adapted[0] / "b")
    seen, codebook = held_out.embed(model), model.codebook
    figures = recall_by_bytes(codebook, held_out, seen)
    assert list(figures) == [16, 32, 48, 64, 512]
    stored = codebook.decode(codebook.encode(seen.photos))
    found, exact = (top_k(seen.queries, x, figures[64].k) for x in (stored, seen.photos))
    assert figures[64].overlap == pytest.approx(agreement(found, exact).mean(), abs=1e-4)
    assert figures[16].overlap < figures[64].overlap <= figures[512].overlap == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_fits_a_phone_and_keeps_html_as_text(adapted):
    sync_api = pytest.importorskip("playwright.sync_api")
    quiet = [f"--disable-{x}" for x in ("gpu", "quic", "background-networking", "component-update")]
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.goto(Path(adapted[0] / "b.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.title() == "b" and HTML in page.inner_text("body")
        assert "not compiled" in page.inner_text("body") and "ethos-u55" in page.inner_text("body")
