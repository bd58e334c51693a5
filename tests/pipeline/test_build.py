import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from clipdiet import progress
from clipdiet.data.metrics import recall_both_ways
from clipdiet.data.prompts import generated_prompts
from clipdiet.distill.continual import replay, synthetic
from clipdiet.distill.recipe import Stage, load_recipe
from clipdiet.distill.student.student import head_of
from clipdiet.distill.train import stages
from clipdiet.distill.train.trainer import Distiller
from clipdiet.errors import CheckFailed, InputError
from clipdiet.pipeline.build import build
from clipdiet.pipeline.calibrate import calibrate, calibrations
from clipdiet.pipeline.distill import distill
from clipdiet.pipeline.export import export
from clipdiet.pipeline.index import index
from clipdiet.pipeline.search import search
from clipdiet.quant.qat.network import pixel_input
from clipdiet.quant.towers import Towers
from clipdiet.runs import begin
from clipdiet.runs.folder import Run
from clipdiet.runs.held_out import HeldOutSet
from clipdiet.runtime import Model
from clipdiet.runtime.encoder import unit
from clipdiet.teachers.load import load_teacher
from tests.families import save_family
from tests.sentences import AWKWARD
from tests.toy_teachers import untrained_teacher


@pytest.fixture(scope="module")
def built(patterns, quick, tmp_path_factory):
    """A build from the backbone, and the activation scales before and after its INT8 steps."""
    scales, real = [], stages.Stages.int8

    def int8(self):
        def note(*_):
            scales.append(self.student.image.affines())

        note()
        patch.setattr(stages.Distiller, "on_train_end", note)
        return real(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages.Stages, "int8", int8)
        patch.setattr("clipdiet.runtime.bundle.FEWEST_MEASURED", 10)  # For the whole report.
        result = build(
            patterns, tmp_path_factory.mktemp("built") / "bundle", start=None, recipe=quick
        )
    return result, scales


def test_a_build_from_the_backbone(built):
    result, (calibrated, trained) = built
    assert result.verification.ok and result.formats == ("onnx", "tflite", "coreml")
    assert [Path(file.path).name for file in result.skipped] == ["broken.jpg"]
    assert sum(vars(result.photos).values()) == 120
    losses = Run.open(result.run).result().validation_losses
    assert list(losses) == ["head", "image", "text", "tune", "retext", "int8"]
    assert min(losses["text"]) < losses["text"][0]
    assert trained != calibrated, "the scales are learned"
    # On so few photos, it depends on the CPU's rounding whether the learned ones are better.
    shipped = Towers.load(Path(result.bundle)).image.affines
    kept = all(shipped[name] == calibrated[name] for name in shipped)
    assert kept == (min(losses["int8"]) == losses["int8"][0])
    assert not (Path(result.run) / "work").exists()


def test_the_figures_are_those_of_the_shipped_files_on_held_out_photos(built):
    result, _ = built
    held_out, model = (
        Run.open(result.run).held_out_set().only_held_out(),
        Model.load(result.bundle, "tflite"),
    )
    measured = recall_both_ways(
        model.encode_pixels(held_out.pixels), model.encode_texts(held_out.queries), held_out.owners
    )
    (stated,) = [
        figures for figures in model.manifest.figures if figures.model.startswith("tflite")
    ]
    assert (stated.text_to_image, stated.image_to_text) == measured
    assert stated.photos == result.photos.held_out == len(held_out.pixels)


def test_the_diagnostics_are_in_the_run_and_in_the_report(built):
    result, _ = built
    run = Run.open(result.run)
    seen, teacher = run.result().diagnostics, run.held_out_set().teacher
    cosines = (teacher.queries * teacher.photos[run.held_out_set().owners]).sum(1)
    assert seen.teacher.matched_mean == pytest.approx(cosines.mean(), abs=1e-4)
    assert sum(seen.student.matched) == pytest.approx(1, abs=0.01)
    assert set(seen.int8_error) == {"image", "text"} and len(seen.curves["tune"].training) == 2
    chart, page = (
        (run.folder / "result/diagnostics.svg").read_text(),
        Path(result.report).read_text(),
    )
    for stage in seen.curves:
        assert f"Stage: {stage}" in chart and f"The losses of the {stage} stage" in page
    assert "secret pattern &lt;b&gt;" in page and "<b>number" not in page


def test_the_bundle_holds_nothing_of_the_user_s(built):
    for path in Path(built[0].bundle).rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        assert not any(word in content for word in (b"secret-", b"secret pattern", b"pytest")), path


class Stopped(Exception):
    pass


@contextmanager
def stopping(title, steps):
    """Stop a run once the task `title` has made `steps` steps. Yields each task's steps."""
    made = {}

    @contextmanager
    def display(description, total):
        def advance(count):
            made[description] = made.get(description, 0) + count
            if description == title and made[description] >= steps:
                raise Stopped

        yield advance

    with progress.showing(display):
        yield made


def test_a_stopped_run_resumes_to_the_same_student(built, patterns, quick, tmp_path):
    with stopping("Training in float", 6), pytest.raises(Stopped):
        distill(patterns, tmp_path / "run", start=None, recipe=quick)
    with pytest.raises(InputError, match="has not finished"):
        export(tmp_path / "run", tmp_path / "bundle")
    moved = shutil.copytree(patterns, tmp_path / "moved")
    with stopping(None, 0) as made:
        distill(moved, tmp_path / "run", start=None, recipe=quick)
    assert not {"Training the text tower", "Training the head", "Teacher: photos"} & set(made)
    resumed, straight = (
        Run.open(tmp_path / "run").student().manifest,
        Model.load(built[0].bundle).manifest,
    )
    assert (resumed.image, resumed.text) == (straight.image, straight.text)
    with stopping(None, 0) as made:
        distill(moved, tmp_path / "run", start=None, recipe=quick)
    assert list(made) == ["Checking files"]


@pytest.fixture
def bare(patterns, tmp_path):
    return shutil.copytree(patterns, tmp_path / "bare", ignore=shutil.ignore_patterns("*.csv"))


def test_fine_tuning_on_few_bare_photos_changes_only_the_image_weights(
    built, bare, quick, tmp_path, monkeypatch
):
    monkeypatch.setattr(HeldOutSet, "prefers", lambda *arguments: True)
    seen = set()

    def spy(corpus, *arguments, real=stages.Batches, **options):
        batches = real(corpus, *arguments, **options)
        seen.update(p for step in range(batches.steps) for p in batches.training(step).photos)
        assert not set(batches.validation.photos) & {*corpus.split.train, *corpus.split.held_out}
        assert seen == set(corpus.split.train)
        return batches

    monkeypatch.setattr(stages, "Batches", spy)
    (tmp_path / "queries.txt").write_text("red\n\ngreen squares\nred\n")
    result = build(
        bare,
        tmp_path / "b",
        start=built[0].bundle,
        texts=tmp_path / "queries.txt",
        recipe=replace(quick, continual=False),
        formats="onnx",
    )
    before, after = (Towers.load(Path(r.bundle)) for r in (built[0], result))
    assert after.fingerprint("text") == before.fingerprint("text")
    assert after.fingerprint("image") != before.fingerprint("image")
    assert after.image.affines == before.image.affines
    assert Model.load(result.bundle).codebook.files == Model.load(built[0].bundle).codebook.files
    assert "text tower is kept" in result.notes[0] and "fewer than 1000 photos" in result.notes[1]
    assert {f.queries for f in result.figures} == {2} and result.figures[0].text_to_image is None


def test_fine_tuning_on_enough_photos_gives_new_ranges(built, bare, quick, tmp_path, monkeypatch):
    monkeypatch.setattr(HeldOutSet, "prefers", lambda *arguments: True)
    monkeypatch.setattr(begin, "ENOUGH_PHOTOS", 100)
    distill(bare, tmp_path / "run", start=built[0].run, recipe=replace(quick, continual=False))
    before, after = (
        Towers.load(Path(built[0].bundle)),
        Towers.load(Run.open(tmp_path / "run").student().folder),
    )
    assert after.image.affines != before.image.affines
    assert after.fingerprint("text") == before.fingerprint("text")


def test_enough_photos_train_both_towers_within_the_drift(
    built, patterns, quick, tmp_path, monkeypatch
):
    monkeypatch.setattr(HeldOutSet, "prefers", lambda *arguments: True)
    monkeypatch.setattr(begin, "ENOUGH_PHOTOS", 100)
    monkeypatch.setattr(replay, "_HELD_SENTENCES", 500)
    monkeypatch.setattr(replay, "_PRICE", 0)
    monkeypatch.setattr(Distiller, "on_train_end", lambda self: self.best.clear())  # No undoing.
    wild = {name: replace(getattr(quick, name), learning_rate=0.03) for name in ("image", "text")}
    recipe = replace(quick, head=replace(quick.head, epochs=0), **wild)
    old, drifts = Model.load(built[0].bundle), []
    rng, calibrate = np.random.default_rng(5), stages.Stages.calibrate
    pixels, texts = np.stack([*synthetic.crops(300, 32, rng)]), synthetic.sentences(200, rng)

    def scores(student):
        head = head_of(student.image.topology).name
        photos = student.image.compute(pixel_input(pixels), [head])[head].flatten(1).detach()
        return student.encode_tokens(*old.tokenizer(texts)) @ unit(photos.numpy()).T

    @wraps(calibrate)
    def measuring(self):
        then, now = scores(self.replay.start), scores(self.student.unrounded())
        drifts.append((now - then).std() / then.var(1).mean() ** 0.5)
        calibrate(self)

    monkeypatch.setattr(stages.Stages, "calibrate", measuring)
    with stopping("Training the text tower", 2), pytest.raises(Stopped):
        distill(patterns, tmp_path / "run", start=built[0].run, recipe=recipe)
    result = distill(patterns, tmp_path / "run", start=built[0].run, recipe=recipe)
    assert {"image", "text"} <= set(result.validation_losses)
    assert drifts == [pytest.approx(recipe.drift, rel=0.3)]
    assert "earlier run" in result.forgetting[0].on and "old one is kept" in result.notes[-1]
    student = Run.open(tmp_path / "run").student().folder
    before, after = Towers.load(Path(built[0].bundle)), Towers.load(student)
    assert [t for t in after.graphs if after.fingerprint(t) == before.fingerprint(t)] == []
    assert all(
        x.scale > 0.98 * before.image.affines[n].scale for n, x in after.image.affines.items()
    )
    assert Model.load(student).codebook.files == old.codebook.files


def test_a_worse_model_is_never_handed_back(built, bare, quick, tmp_path, monkeypatch):
    def ruin(self):
        with torch.no_grad():
            self.student.image.conv(head_of(self.student.image.topology).name).direction.neg_()
        return {}

    monkeypatch.setattr(stages.Stages, "train", ruin)
    result = build(bare, tmp_path / "b", start=built[0].bundle, recipe=quick, formats="onnx")
    assert result.kept_start and "kept unchanged" in result.notes[-1]
    assert Model.load(result.bundle).image_tower == Model.load(built[0].bundle).image_tower


def test_a_stage_that_gets_worse_stops_early_and_is_undone(
    built, bare, quick, tmp_path, monkeypatch
):
    real, long = Distiller.training_step, Stage(epochs=9, batch_size=32, learning_rate=0.05)
    monkeypatch.setattr(Distiller, "training_step", lambda self, _: -real(self, _))
    recipe = replace(quick, head=long, int8=replace(long, epochs=0), patience=2, continual=False)
    result = distill(bare, tmp_path / "run", start=built[0].bundle, recipe=recipe)
    (losses,) = result.validation_losses.values()
    assert len(losses) < 9 and min(losses) == losses[0]
    assert "head stage never improved" in " ".join(result.diagnostics.advice)
    trained, _, start = result.figures
    assert trained.overlap == pytest.approx(start.overlap, abs=0.02)


def test_calibrate_keeps_better_ranges_and_drops_worse(built, bare, tmp_path):
    run = shutil.copytree(built[0].run, tmp_path / "run")
    before = Run.open(run).student().manifest.image
    report = calibrate(run, bare, "percentile")
    assert report.photos + report.compared_on <= built[0].photos.train + 1
    assert (Run.open(run).student().manifest.image != before) == report.adopted
    assert not report.adopted or report.error_after < report.error_before
    assert Run.open(run).result().calibrations[0].method == "percentile"
    (held := tmp_path / "held").mkdir()
    for i, pixels in enumerate(Run.open(run).held_out_set().pixels):
        Image.fromarray(pixels).save(held / f"{i}.png")
    with pytest.raises(InputError, match="besides those that the run keeps"):
        calibrate(run, held)


def test_calibration_runs_compare_every_method_on_both_towers(built, patterns, tmp_path):
    run, texts = shutil.copytree(built[0].run, tmp_path / "run"), tmp_path / "texts.txt"
    texts.write_text("a cat")
    kept = len(set(Run.open(run).held_out_set().queries))
    cause = rf"need 300 different sentences.*without {kept} that.*Give more"
    with pytest.raises(InputError, match=cause):
        calibrate(run, patterns, texts=texts)
    texts.write_text("\n".join(generated_prompts()[:400]))
    best = calibrate(run, patterns, "all", texts=texts, wide=2, device="ethos-u55")
    assert [report.method for report in best.tried] == ["mse", "percentile", "entropy", "minmax"]
    assert calibrations(run) == best.tried and sum(r.adopted for r in best.tried) <= 1
    assert len({r.error_after for r in best.tried}) > 1 and best.text_error_after is not None
    worst = best.sensitivity["image"]
    assert worst[0].value >= worst[-1].value and 0 < len(best.wide) <= 4


def test_the_full_preset_is_the_teacher_by_calibration_alone(patterns, toy_teacher, tmp_path):
    recipe = load_recipe(preset="full", teacher=toy_teacher)
    result = build(patterns, tmp_path / "full", recipe=recipe)
    assert result.verification.ok and Run.open(result.run).result().validation_losses == {}
    model, teacher, photos = (
        Model.load(result.bundle),
        load_teacher(toy_teacher),
        [patterns / "7.png"],
    )
    assert model.encode_images(photos) @ teacher.encode_images(photos).T > 0.99
    assert (model.encode_texts(AWKWARD) * teacher.encode_texts(AWKWARD)).sum(1).min() > 0.99
    again = distill(patterns, tmp_path / "again", start=result.bundle, recipe=recipe)
    assert list(again.validation_losses) == ["adapt"]


def test_a_teacher_that_cannot_be_lowered_is_refused_before_any_work(patterns, tmp_path):
    config = {
        "embed_dim": 96,
        "vision_cfg": {"image_size": 32, "width": 8, "head_width": 8, "layers": [1, 1, 1, 1]},
        "text_cfg": {"width": 64, "heads": 2, "layers": 1},
    }
    (tmp_path / "resnet").mkdir()
    recipe = load_recipe(preset="full", teacher=untrained_teacher(tmp_path / "resnet", config))
    with stopping("Teacher: photos", 1), pytest.raises(InputError, match="avg_pool2d"):
        build(patterns, tmp_path / "refused", recipe=recipe)


def test_a_multilingual_teacher_is_trimmed_and_searches_a_gallery(patterns, tmp_path):
    name = save_family("siglip2", tmp_path / "teacher")
    recipe = load_recipe(preset="full", teacher=name, languages=["en", "de"])
    result = build(patterns, tmp_path / "full", recipe=recipe, formats=["onnx"])
    model, teacher = Model.load(result.bundle), load_teacher(name)
    texts = ["A dog_on a BEACH!", "ein Hund läuft", "Собака"]
    assert (model.encode_texts(texts) * teacher.encode_texts(texts)).sum(1).min() > 0.99
    kept = len(Towers.load(Path(result.bundle)).token_table)
    assert kept < len(teacher.token_table()) and model.encode_texts(["一只狗"]).any()
    index(patterns, tmp_path / "gallery", result.bundle)
    scores = model.encode_images([patterns / "7.png"]) @ model.encode_texts(texts[:1]).T
    hits = {
        Path(hit.path).name: hit.score for hit in search(tmp_path / "gallery", texts[0], k=200).hits
    }
    assert hits["7.png"] == pytest.approx(scores.item(), abs=0.02)
    with pytest.raises(InputError, match="--preset full"):
        distill(patterns, tmp_path / "tiny", recipe=load_recipe(languages=["de"]))


def test_a_file_below_the_floor_is_not_shipped(built, tmp_path):
    lowest = min(built[0].fidelity["onnx"].values())
    assert 0.98 <= lowest < 1
    with pytest.raises(CheckFailed, match=r"onnx keeps a mean cosine.*below the floor"):
        export(built[0].run, tmp_path / "bundle", "onnx", floor=(1 + lowest) / 2)
    assert os.listdir(tmp_path) == []


def test_bad_input_leaves_nothing_behind(patterns, quick, tmp_path):
    (same := tmp_path / "same").mkdir()
    for i in range(20):
        (same / f"{i}.png").write_bytes((patterns / "0.png").read_bytes() + bytes(i))
    with pytest.raises(InputError, match="only 1 different scenes"):
        build(same, tmp_path / "out", start=None, recipe=quick)
    with pytest.raises(InputError, match="--from none"):
        build(patterns, tmp_path / "out", recipe=quick)
    with pytest.raises(InputError, match="inside the bundle"):
        build(patterns, tmp_path / "out", run=tmp_path / "out/run")
    (same / "out.html").write_text("mine")
    with pytest.raises(InputError, match="the report goes here"):
        build(patterns, same / "out", start=None, recipe=quick)
    assert os.listdir(tmp_path) == ["same"]
