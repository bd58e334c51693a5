"""The package as users get it: installed into a new environment, with no torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.videos import film, pan

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def succeed(*command, **options):
    done = call(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, without what has been built in it."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("clipdiet", "native"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        succeed("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    succeed(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("route", ["wheel", "git", "no compiler"])
def test_index_and_search_work_straight_away(source, scripts, sample_photos, tmp_path, route):
    target, environment = f"git+{source.as_uri()}", os.environ.copy()
    environment.pop("PYTHONPATH", None)
    if route == "wheel":  # By way of the source distribution, so that it is tested too.
        succeed(sys.executable, "-m", "build", "--outdir", tmp_path, source)
        (target,) = tmp_path.glob("*.whl")
    elif route == "no compiler":
        environment["CC"] = "false"
    outside = dict(cwd=tmp_path, env=environment)
    succeed(scripts / "pip", "uninstall", "--yes", "clipdiet", **outside)
    succeed(scripts / "pip", "install", "--no-cache-dir", "--no-compile", target, **outside)
    assert all(
        call(scripts / "python", "-c", f"import {name}").returncode for name in ("torch", "faiss")
    )

    succeed(scripts / "clipdiet", "index", sample_photos, "-o", "gallery", **outside)
    found = json.loads(
        succeed(scripts / "clipdiet", "search", "gallery", "a cat", "--json", **outside)
    )
    assert Path(found["hits"][0]["path"]).name == "chelsea.png"
    assert (found["kernel"] == "numpy") == (route == "no compiler")
    if route == "wheel":
        for command, extra in [
            ("build . -o b", "build"),
            ("search gallery cat --backend tflite", "tflite"),
        ]:
            refused = call(scripts / "clipdiet", *command.split(), **outside)
            assert refused.returncode == 2 and f".[{extra}]" in refused.stderr
        shutil.copytree(sample_photos, tmp_path / "good")
        classify = ["classify good --examples good", "classify good/moon.png --labels moon,cat"]
        film(tmp_path / "good/a.mp4", pan(sample_photos / "moon.png", 3))
        assert ".[video]" in succeed(scripts / "clipdiet", "index", "good", "-o", "g", **outside)
        for command in ("devices", "bench --runs 2", "search gallery cat --html s.html", *classify):
            succeed(scripts / "clipdiet", *command.split(), **outside)
        train = "import numpy as n, clipdiet.quant as q; q.train_codebook(n.random.rand(300, 48))"
        succeed(scripts / "python", "-c", train, **outside)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="tflite-runtime ended with Python 3.11")
def test_the_golden_vectors_pass_on_tflite_runtime_with_numpy_1(source, tmp_path):
    succeed(sys.executable, "-m", "venv", tmp_path)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside, old = dict(cwd=tmp_path, env=environment), ["tflite-runtime==2.14.*", "numpy==1.26.*"]
    succeed(tmp_path / "bin/pip", "install", "--no-compile", source, *old, **outside)
    command = [tmp_path / "bin/clipdiet", "bench", "--runs", "2", "--json"]
    results = json.loads(succeed(*command, **outside))["results"]
    cosines = {r["backend"]: r["measured"]["golden"]["lowest_cosine"] for r in results}
    # Its own kernels rescale in fixed point, where XNNPACK and onnxruntime use float32.
    assert cosines["onnx"] >= 0.999 and cosines["tflite"] >= 0.99
