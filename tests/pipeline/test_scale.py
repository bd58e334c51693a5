"""Shards, general data, every loss, other teachers and students, and several processes."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import webdataset
from PIL import Image

from clipdiet.cluster import Cluster
from clipdiet.distill.corpus import photos
from clipdiet.distill.corpus.batches import Batches
from clipdiet.distill.recipe import Augment, Losses, Stage
from clipdiet.errors import InputError
from clipdiet.pipeline.build import build
from clipdiet.runs.begin import begin
from clipdiet.runs.folder import Run
from clipdiet.runs.inputs import prepare
from clipdiet.runtime import Model
from clipdiet.teachers.load import load_teacher
from tests.processes import TORCHRUN, started
from tests.toy_teachers import untrained_teacher


def write_shards(folder, samples, each=50):
    """As img2dataset does, with its two side files."""
    folder.mkdir()
    for number, start in enumerate(range(0, len(samples), each)):
        with webdataset.TarWriter(str(folder / f"{number:05d}.tar")) as shard:
            for i, (photo, caption) in enumerate(samples[start : start + each], start):
                shard.write({"__key__": f"{i:09d}", "jpg": photo, "txt": caption, "json": {}})
        (folder / f"{number:05d}.parquet").write_bytes(b"PAR1")
        (folder / f"{number:05d}_stats.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def general(tmp_path_factory, patterns):
    """300 other pictures without captions, and near-copies of all of `patterns`."""
    rng, samples = np.random.default_rng(1), []
    pictures = [Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)) for _ in range(300)]
    for picture in pictures + [Image.open(patterns / f"{i}.png") for i in range(120)]:
        picture.resize((48, 40), Image.Resampling.NEAREST).save(file := io.BytesIO(), "BMP")
        samples.append((file.getvalue(), ""))
    return write_shards(tmp_path_factory.mktemp("general") / "shards", samples)


def corpus_of(data, recipe, work, general=()):
    work.mkdir()
    return begin(prepare([data], general, None, None, recipe), work, Cluster())[0].corpus


def test_shards_give_the_corpus_that_a_folder_gives(patterns, quick, tmp_path):
    samples = [
        ((patterns / f"{i}.png").read_bytes(), f"secret pattern <b>number</b> {i}")
        for i in range(120)
    ]
    shards = write_shards(tmp_path / "shards", [*samples, (b"no photo", "broken")])
    a, b = (corpus_of(data, quick, tmp_path / f"{i}") for i, data in enumerate((patterns, shards)))
    for side in ("train", "validation", "held_out"):
        rows = [getattr(corpus.split, side) for corpus in (a, b)]
        np.testing.assert_array_equal(a.pixels[rows[0]], b.pixels[rows[1]])
        np.testing.assert_array_equal(a.captions_of(rows[0]), b.captions_of(rows[1]))
    np.testing.assert_array_equal(a.ids[:], b.ids[:])
    assert [entry.path for entry in b.skipped] == [f"{shards}/00002.tar/000000120"]

    os.truncate(shards / "00001.tar", 3000)
    with pytest.raises(InputError, match=r"00001\.tar: not a whole WebDataset shard"):
        build(shards, tmp_path / "bundle", start=None, recipe=quick)
    assert not (tmp_path / "bundle.run").exists()


@pytest.mark.parametrize("grouped", [20_000, 100])
def test_general_data_fills_four_fifths_and_leaks_nothing(
    patterns, general, quick, tmp_path, monkeypatch, grouped
):
    monkeypatch.setattr(photos, "_GROUPED", grouped)
    corpus = corpus_of(patterns, quick, tmp_path / "work", [general])
    batches = Batches(corpus, 50, 0, quick.domain_share)
    drawn = [batches.training(step).photos for step in range(4 * batches.steps)]
    assert np.mean([np.isin(x, corpus.split.train).mean() for x in drawn]) == pytest.approx(
        0.2, 0.05
    )
    assert set(np.concatenate(drawn)) == set(corpus.train) and len(corpus.general.train) > 200
    trained = {pixels.tobytes() for pixels in corpus.pixels[corpus.train]}
    reserved = np.concatenate([corpus.split.held_out, corpus.split.validation])
    assert not trained & {pixels.tobytes() for pixels in corpus.pixels[reserved]}


def test_general_data_does_not_change_how_one_camera_s_photos_are_split(general, quick, tmp_path):
    rng = np.random.default_rng(2)
    scene = rng.integers(0, 200, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
    (camera := tmp_path / "camera").mkdir()
    for i in range(60):
        part = rng.integers(0, 40, (8, 8, 3)).repeat(4, 0).repeat(4, 1)
        Image.fromarray((scene + part).astype(np.uint8)).save(camera / f"{i}.png")
    alone, beside = (
        corpus_of(camera, quick, tmp_path / f"{i}", x).split for i, x in enumerate(([], [general]))
    )
    assert len(alone.held_out) == 9
    np.testing.assert_array_equal(alone.held_out, beside.held_out)


def test_every_view_and_wording_has_the_teacher_s_answer_for_itself(patterns, quick, tmp_path):
    augment = Augment(views=2, mixup=0.3, rewordings=1, synonyms=0.4, deletion=0.3)
    corpus = corpus_of(patterns, replace(quick, augment=augment), tmp_path / "work")
    teacher, train = load_teacher(quick.teacher), corpus.train
    assert corpus.views == 3 and (corpus.pixels[train] != corpus.pixels[train + 120]).any()
    actual = teacher.encode_pixels(corpus.pixels[:])
    np.testing.assert_allclose(corpus.photo_targets[:], actual, atol=2e-3)
    captions = np.concatenate(corpus.captions_of(train))
    assert len(captions) > 1.5 * len(train) and captions.max() < corpus.training_texts
    actual = teacher.encode_texts(corpus.database.texts(captions))
    np.testing.assert_allclose(corpus.text_targets[captions], actual, atol=2e-3)
    batch = Batches(corpus, 80, 0, 0.2).training(0)
    mixed = corpus.mixed[batch.photos]
    assert mixed.any() and not mixed[batch.owners].any()


def test_a_transformer_trains_on_vit_l_14_with_every_loss(patterns, quick, tmp_path):
    config = open_clip.get_model_config("ViT-L-14")
    config["vision_cfg"] |= {"layers": 2, "image_size": 56, "width": 128}
    config["text_cfg"] |= {"layers": 1, "width": 96}
    (tmp_path / "teacher").mkdir()
    weights = dict.fromkeys(("relation", "hard_negatives", "features", "attention"), 0.5)
    recipe = replace(
        quick,
        teacher=untrained_teacher(tmp_path / "teacher", config),
        preset="small",
        backbone="vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        hint_layers=(1, 2),
        drop_path=0.1,
        precision="bf16-mixed",
        losses=Losses(**weights, alignment=0.1, codebook=0.1, label_smoothing=0.1),
        text=Stage(epochs=0.1, batch_size=64, learning_rate=0.01),
        image=Stage(epochs=0.5, batch_size=8, learning_rate=1e-3, depth=0.5),
        **dict.fromkeys(("tune", "retext", "head"), replace(quick.tune, epochs=0)),
        int8=Stage(epochs=0.25, batch_size=8, learning_rate=1e-4, depth=0.7),
    )
    built = build(patterns, tmp_path / "bundle", recipe=recipe, formats="onnx")
    model, curves = Model.load(built.bundle), Run.open(built.run).result().diagnostics.curves
    assert model.dim == model.codebook.dim == 768 and model.manifest.origin.preset == "small"
    assert model.manifest.image.float_operators == ()
    before, after = curves["image"].validation
    assert after != before and max(after, *curves["image"].training) < 2 * before


@pytest.fixture(scope="module")
def command(patterns, toy_teacher, tmp_path_factory):
    """Without dropout, nothing random depends on the number of processes."""
    recipe = tmp_path_factory.mktemp("recipe") / "recipe.toml"
    recipe.write_text(
        "image_size = 32\nvocabulary_words = 0\nnouns = 0\ndropout = 0\nbalance = 0\n"
        "drift = 0.5\n"  # Enough that a warm start leaves out no stage.
        "head = { epochs = 1, batch_size = 31 }\n"
        "text = { epochs = 0.06, batch_size = 301, learning_rate = 0.01 }\n"
        "tune = { epochs = 3, batch_size = 31, learning_rate = 1e-4, depth = 0.3 }\n"
        "int8 = { epochs = 0.25, batch_size = 31, depth = 0.1 }\n"
        + "".join(f"{stage}.epochs = 0\n" for stage in ("image", "retext"))
    )
    return [patterns, "--teacher", toy_teacher, "--recipe", recipe, "--json"]


def environment(folder):
    return os.environ | {"CLIPDIET_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}


def printed(call, folder):
    done = subprocess.run(call, env=environment(folder), check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def assert_trained_alike(run, other, stages):
    ours, theirs = (Run.open(folder).result().validation_losses for folder in (run, other))
    for stage in stages:
        assert ours[stage] == pytest.approx(theirs[stage], rel=1e-4)
        assert theirs[stage][-1] != theirs[stage][0]


@pytest.fixture(scope="module")
def alone(command, tmp_path_factory):
    """The run of one process."""
    folder = tmp_path_factory.mktemp("alone")
    call = [sys.executable, "-m", "clipdiet", "distill", *command, "--from", "none"]
    losses = printed([*call, "-o", folder / "run"], folder)["validation_losses"]
    assert losses == Run.open(folder / "run").result().validation_losses
    return folder / "run"


def test_two_processes_that_are_killed_midway_train_as_one_does(command, alone, tmp_path):
    two = [*TORCHRUN, "-m", "clipdiet", "build", *command, "--from", "none"]
    two += ["-o", tmp_path / "two", "--format", "onnx"]
    with started(two, env=environment(tmp_path)) as first:
        while first.poll() is None and not (tmp_path / "two.run/work/tune.ckpt").exists():
            time.sleep(0.02)
        family = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
        for process in (first.pid, *map(int, family)):
            os.kill(process, signal.SIGKILL)
    assert not Run(tmp_path / "two.run").finished
    shutil.rmtree(tmp_path / "cache")
    assert printed(two, tmp_path)["verification"]["ok"]
    assert_trained_alike(tmp_path / "two.run", alone, ("head", "text", "tune"))


def test_two_processes_hold_to_the_starting_model_as_one_does(command, alone, tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import clipdiet.cli, clipdiet.runs.begin as begin\n"
        "begin.ENOUGH_PHOTOS = 50\n"  # Or only the head would change, in the first process.
        "clipdiet.cli.main()"
    )
    for name, launcher in (("one", [sys.executable]), ("two", TORCHRUN)):
        call = [*launcher, program, "distill", *command, "--from", alone, "-o", tmp_path / name]
        printed(call, tmp_path)
    assert_trained_alike(tmp_path / "two", tmp_path / "one", ("adapt", "text", "tune"))
