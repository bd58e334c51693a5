import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from clipdiet.cli import app
from clipdiet.runtime import Model


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result


def test_the_demo_runs_the_whole_job_and_gains(tmp_path):
    tour = run("demo", "-o", tmp_path / "tour", "--json")
    built = tour["built"]
    assert built["formats"] == ["onnx", "tflite", "coreml"] and built["verification"]["ok"]
    assert not built["kept_start"] and built["photos"]["held_out"] >= 100
    (gain,) = [row for row in built["gain"] if "R@5" in row["measure"]]
    assert gain["after"] >= gain["before"] + 10
    first = {query: Path(hits[0]["path"]).name for query, hits in tour["searches"].items()}
    assert first["a cat"] == "chelsea.png" and first["cofee"] == "coffee.png"
    assert first["a yellow star on the grass"].startswith("yellow-star")
    verdict, _, rest = Path(built["report"]).read_text().partition("<h2>")
    assert all(x in verdict for x in ("times as small", "times as fast", "by its caption", "u55"))
    assert "bare name" in verdict and "with the teacher&#39;s photos" in rest
    assert 0 < rest.count(", framed") <= 6


def test_the_demo_on_a_few_photos_gives_no_figure(photos, tmp_path):
    printed = run("demo", photos, "-o", tmp_path / "tour", "--query", "a cup of coffee").stdout
    assert "photos were held out" in printed and "coffee.png" in printed
    page = (tmp_path / "tour/bundle.html").read_text()
    assert "accuracy is unknown" in page
    assert not any(word in page + printed for word in ("verlap", "framed", "R@5"))
    folder = tmp_path / "tour/bundle.run"
    assert "adapt" in run("distill", photos, "-o", folder, "--json")["validation_losses"]
    assert "1 - cosine" in run("calibrate", folder, photos).stdout


def test_index_and_search(photos, tmp_path):
    (photos / "bad\x1b[2J.jpg").write_text("no photo")
    printed = run("index", photos, "-o", tmp_path / "g").stdout
    assert "bad\\x1b[2J.jpg: not a picture" in printed and "21 photos" in printed
    hits = run("search", tmp_path / "g", "a cat", "-k", 2, "--json")["hits"]
    assert [list(hit) for hit in hits] == [["path", "score", "relevance"]] * 2
    assert hits[0]["path"] == str(photos / "chelsea.png")
    assert "Nothing matches well" in run("search", tmp_path / "g", "a submarine").stdout
    assert run("search", tmp_path / "g", "a", "cat", "-k", 2, "--json")["hits"] == hits
    assert "20 photos" in run("index", "-o", tmp_path / "g", "--forget", hits[0]["path"]).stdout
    assert "19 photos" in run("index", photos, "-o", tmp_path / "g", "--exclude", "cof*").stdout
    assert "cof*" in run("info", tmp_path / "g").stdout
    assert (
        "moon.png" in run("search", tmp_path / "g", "--image", photos / "moon.png", "-k", 1).stdout
    )


def test_embed_keeps_the_order_of_its_inputs(photos, starter, tmp_path):
    (tmp_path / "s.txt").write_text("a cat\n\na cat\n")
    (broken := tmp_path / "broken.jpg").write_text("no photo")
    inputs = [tmp_path / "s.txt", broken, photos / "moon.png", "--text", "a dog"]
    result = run("embed", *inputs, "-o", tmp_path / "e.npy", "--json")
    assert result["rows"] == ["a cat", "a cat", str(photos / "moon.png"), "a dog"]
    assert [file["path"] for file in result["skipped"]] == [str(broken)]
    texts, moon = (
        starter.encode_texts(["a cat", "a dog"]),
        starter.encode_images([photos / "moon.png"]),
    )
    np.testing.assert_array_equal(
        np.load(tmp_path / "e.npy"), [texts[0], texts[0], moon[0], texts[1]]
    )


def test_eval_on_captions_and_on_class_folders(photos, tmp_path):
    for label, name in {
        "cat": "chelsea.png",
        "coffee_cup": "coffee.png",
        "zebra": "motorcycle_left.png",
    }.items():
        (tmp_path / "classes" / label).mkdir(parents=True)
        shutil.copy(photos / name, tmp_path / "classes" / label)
    shutil.copy(photos / "chelsea.png", tmp_path / "classes/zebra/wrong.png")
    (tmp_path / "classes/zebra").rename(tmp_path / "classes/motorcycle")
    result = run("eval", tmp_path / "classes", "--teacher", "own", "--json")
    assert list(result["with_teacher"]) == ["teacher", "image tower", "text tower"]
    for scores in (result, *result["with_teacher"].values()):
        assert scores["top1"] == 75 and scores["by_name"]["names"] == 3
    assert result["by_name"]["first"] >= 66
    assert "teacher's photos" in run("eval", tmp_path / "classes", "--teacher", "own").stdout
    (photos / "captions.csv").write_text(
        "image,caption\nchelsea.png,a cat\nmoon.png,a cup of coffee\n"
    )
    result = run("eval", photos, "--json")
    assert (result["photos"], result["captions"], result["text_to_image"]["r1"]) == (21, 2, 50)


def test_devices_bench_and_drift_in_words(sample_photos):
    assert len(run("devices").stdout.splitlines()) == 9
    assert "operators on the NPU" in run("devices", "starter", "--device", "ethos-u65").stdout
    assert "starter, onnx   ok" in run("bench", "--backend", "onnx", "--runs", 2).stdout
    assert "The limit is" in run("drift", "starter", sample_photos).stdout


def test_the_version():
    assert run("--version").stdout == f"clipdiet {version('clipdiet')}\n"


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.ones(2**60, np.uint8), lambda: pytest.importorskip("torch").ones(2**58)],
    ids=["numpy", "torch"],
)
def test_running_out_of_memory_gets_one_message(photos, tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(Model, "encode_pixels", lambda *arguments: allocate())
    assert "out of memory" in run("index", photos, "-o", tmp_path / "g", status=2).stderr


def test_a_table_that_is_passed_over_is_named(photos):
    (photos / "notes.csv").write_text("kind,count\ncat,1\n")
    assert "notes.csv" in run("eval", photos, status=2).stderr
    assert "notes.csv" in run("verify", "starter", "--data", photos).stdout


def test_a_failed_check_exits_with_1(bundle):
    (bundle / "text.tflite").write_bytes(b"spoiled")
    assert "text.tflite fails its checksum" in run("verify", bundle, status=1).stderr
    assert run("verify", bundle, "--json", status=1)["ok"] is False
    assert "text.tflite fails its checksum" in run("info", bundle, status=1).stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("index nowhere -o out", "nowhere: no such folder"),
        ("build nowhere -o out", "nowhere: no such folder"),
        ("demo nowhere -o out", "nowhere: no such folder"),
        ("eval nowhere", "nowhere: no such folder"),
        ("index empty -o out", "empty: holds no photos"),
        ("distill empty -o out", "empty: holds no photos"),
        ("index unreadable -o out", "none of the photos can be read"),
        ("index photos -o out --model damaged", "damaged: the bundle is damaged"),
        ("build photos -o out --from damaged", "damaged: the bundle is damaged"),
        ("export damaged -o out", "damaged: the bundle is damaged"),
        ("verify photos", "photos: not a clipdiet bundle"),
        ("build photos -o out --from none --backbone resnet10t", "max_pool2d"),
        ("build photos -o out --format onnx,pdf", "'pdf'"),
        ("build photos -o out --texts nowhere.txt", "nowhere.txt"),
        ("index photos -o out --code-bytes 7", "not 7"),
        ("index photos -o out --fps 0", "fps must be"),
        ("index photos -o out --predictor mine/manifest.json", "not a predictor"),
        ("index photos -o out --update-every 2", "an update takes"),
        ("index photos -o out --retrain", "takes 256 photos"),
        ("predictor photos -o out", "no video"),
        ("search mine cat --html mine/manifest.json", "something else"),
        ("index photos -o mine", "mine: already holds"),
        ("build photos -o mine", "mine: not a clipdiet bundle"),
        ("distill photos -o mine", "mine: not a clipdiet run"),
        ("export starter -o mine", "mine: not a clipdiet bundle"),
        ("demo -o mine", "mine: already holds"),
        ("embed photos -o mine/manifest.json", "not a .npy file"),
        ("calibrate mine photos", "mine: not a clipdiet run"),
        ("search mine cat", "mine: not a clipdiet index"),
        ("search mine", "either a text or --image"),
        ("info photos", "photos: not a bundle, run"),
        ("info nowhere", "nowhere: no such file"),
        ("index -o out", "name a folder"),
        ("index -o out --forget photos", "out: no such gallery"),
        ("index photos -o out --exclude *", "holds no photos"),
        ("eval photos", "needs captions"),
        ("build photos -o out --device toaster", "no device"),
        ("export starter -o out --floor 2", "from 0 to 1"),
        ("bench damaged", "damaged: the bundle is damaged"),
        ("verify starter --data unreadable", "none of the photos can be read"),
        ("drift starter unreadable", "none of the photos can be read"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(
    photos, bundle, tmp_path, monkeypatch, command, cause
):
    monkeypatch.chdir(tmp_path)
    for folder in ("empty", "mine", "unreadable"):
        os.mkdir(folder)
    Path("mine/manifest.json").write_text('{"name": "my web app"}')
    Path("unreadable/a.jpg").write_text("no photo")
    (bundle.rename("damaged") / "image.onnx").write_bytes(b"")

    def state():
        return {path: path.is_file() and path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    before, result = state(), run(*command.split(), status=2)
    (message,) = [line for line in result.stderr.splitlines() if ": done in" not in line]
    assert cause in message and result.stdout == "" and state() == before
