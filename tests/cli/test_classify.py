import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from clipdiet.cli import app
from tests.frames import SPOT, marked
from tests.processes import started
from tests.surfaces import class_folders, save, surface

FORMULA = "=cmd()"
UNDECODABLE = os.fsdecode(b"gr\xfcn\x1b[2J")
RUNTIME_ONLY = """
import sys
for name in ("torch", "scipy", "faiss", "ai_edge_litert", "coremltools"):
    sys.modules[name] = None
from clipdiet.cli import main
main()
"""


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["classify", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def start(*arguments):
    command = [sys.executable, "-c", RUNTIME_ONLY, "classify", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    return started(command, text=True, env=environment, **pipes)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("examples"), names=("good", FORMULA, UNDECODABLE))


@pytest.fixture(scope="module")
def file(examples, tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "parts.onnx"
    printed = run("--examples", examples, "--model", "starter", "--export", path).stdout
    assert (
        "16 of 16 known defects" in printed and "equal scores" in printed and "\x1b" not in printed
    )
    return path


@pytest.fixture
def frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    surface("spots", 100).save("+a;=1.png")
    surface("streaks", 100).save(f"b\n{UNDECODABLE}.png")
    Image.new("L", (99, 99)).save("c.png")
    (tmp_path / "d.png").write_text("no picture")
    surface("grain", 100, (480, 160)).save("e.png")
    return "."


def test_json(file, frames):
    result = run(frames, "--classifier", file, "--json", status=1)
    rows = json.loads(result.stdout)["results"]
    assert [(row["status"], row["label"]) for row in rows] == [
        *(("match", FORMULA), ("match", UNDECODABLE)),
        *(("none", None), ("error", None), ("match", "good")),
    ]
    assert all(os.path.exists(row["path"]) for row in rows) and len(rows[4]["tiles"]) == 5
    assert rows[3]["score"] is None and "not a picture" in rows[3]["error"]
    assert rows[2]["score"] < 0.5 < rows[0]["score"] and "1 of 5 frames" in result.stderr
    assert (
        rows[4]["defect"] <= 1 < rows[0]["defect"] and rows[3]["defect"] is rows[3]["box"] is None
    )
    assert set(rows[0]["box"]) == {"x", "y", "width", "height"}
    run("d.png", "--classifier", file, status=2)


def test_csv_and_table_keep_names_as_text(file, frames):
    printed = run(frames, "--classifier", file, "--csv", status=1).stdout
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert (rows[0]["path"], rows[0]["label"]) == ("'+a;=1.png", "'=cmd()")
    assert [row["status"] for row in rows] == ["match", "match", "none", "error", "match"]
    assert float(rows[0]["defect"]) > 1 and rows[0]["box"].count(",") == 3
    table = run(frames, "--classifier", file, status=1).stdout
    assert [line.split()[0] for line in table.splitlines()[-3:]] == ["(none", "ERROR", "good"]
    assert all(line.isprintable() for line in (printed + table).split("\n"))


def test_heat_maps_keep_the_frames_places_and_show_the_defect(file, tmp_path):
    for name, frame in (("a", marked(0)), ("b", surface("grain", 100))):
        save(tmp_path / "frames" / name, [frame])
    run(tmp_path / "frames/a", tmp_path / "frames/b", "--classifier", file, "--heatmaps", tmp_path)
    bad, good = (np.asarray(Image.open(tmp_path / x / "000.png.heat.jpg"), int) for x in "ab")
    redness = [picture[..., 0] - picture[..., 2] for picture in (bad, good)]
    assert redness[0][SPOT[::-1]] > 80 and redness[0][140, 20] < 30 and redness[1].mean() < 20


def test_a_saved_classifier_takes_another_layout(file, frames):
    options = ("--roi", "160,0,320,160", "--tile", "160", "--overlap", "0", "--json")
    (row,) = json.loads(run("e.png", "--classifier", file, *options).stdout)["results"]
    assert [tile["x"] for tile in row["tiles"]] == [160, 320]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (".", "give one of"),
        ("--labels a", "give pictures"),
        ("absent.png --labels a", "no such file"),
        (". --labels a,,b", "empty"),
        (". --labels a,A", "twice"),
        (". --labels a --good b", "not among"),
        (". --labels a --false-alarm-rate 0.1", "from --examples"),
        (". --examples . --false-alarm-rate 5", "0.05 is 5%"),
        (". --examples . --false-alarm-rate 0.05", "at least 19"),
        (". --labels a --roi 1,2,3", "X,Y,WIDTH,HEIGHT"),
        (". --labels a --tile big", "SIDE"),
        (". --labels a --csv --json", "choose one"),
        (". --labels a --export a.pt", ".onnx"),
        (". --examples . --limit 7", "from 0.02 to 3.96"),
        (". --examples . --limit 1 --false-alarm-rate 0.1", "choose one"),
        (". --examples . --model small --backbone resnet18", "choose one"),
        (". --labels a --size 224", "go with --examples"),
        (". --examples . --heatmaps heat", "taken for frames"),
        ("c.png --examples . --heatmaps c.png", "is a file"),
        ("c.png --labels a --heatmaps heat", "needs an inspector"),
        ("c.png --labels a --watch", "takes folders"),
        ("- . --labels a", "stdin"),
    ],
)
def test_bad_usage_gets_one_message(frames, arguments, cause):
    (line,) = run(*arguments.split(), status=2).stderr.splitlines()
    assert cause in line


def test_paths_on_stdin_are_answered_one_by_one_by_the_runtime_alone(examples, frames):
    with start("-", "--examples", examples, "--model", "starter", "--json") as process:
        for name, status in (("c.png", "none"), ("absent.png", "error"), ("e.png", "match")):
            print(name, file=process.stdin, flush=True)
            row = json.loads(process.stdout.readline())
            assert (row["path"], row["status"]) == (name, status)
        assert not process.communicate()[0] and process.returncode == 1


@pytest.fixture
def background_job():
    """As under `make test &`."""
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_watched_folder(file, tmp_path, background_job):
    with start(tmp_path, "--watch", "--classifier", file, "--csv") as process:
        assert "status" in process.stdout.readline()
        save(tmp_path, [surface("grain", 100)])
        assert '"match","good"' in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 0


def test_the_base_install_learns_and_exports_onnx(frames):
    with start("c.png", "--labels", "cat") as process:
        assert "none of these" in process.communicate()[0]
    with start("--labels", "cat", "--export", "a.onnx") as process:
        assert "Wrote a.onnx" in process.communicate()[0] and process.returncode == 0
    good = save(Path("good"), [surface("grain", seed) for seed in range(4)])
    with start("--examples", good, "--export", "b.onnx") as process:
        assert "Wrote b.onnx" in process.communicate()[0] and process.returncode == 0
    with start("--labels", "cat", "--export", "a.tflite") as process:
        assert ".[build]" in process.communicate()[1] and process.returncode == 2
