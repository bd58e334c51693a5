"""The package as users get it: installed into a new environment, with no torch."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.sentences import AWKWARD, REPAIRED
from tests.videos import film, pan

ROOT = Path(__file__).parents[1]

NEWEST_PYTHON = os.environ.get("CLIPDIET_NEWEST_PYTHON")
EXTRAS = ["photos", "tflite", "video"]
RUNTIME_TESTS = [
    "tests/runtime/pictures/test_decoders.py",
    "tests/runtime/test_pixels.py",
    "tests/gallery/video/test_reader.py",
    "tests/gallery/test_gallery.py",
    "tests/gallery/test_long_pictures.py",
]
NEED_THE_BUILD_EXTRA = [
    "tests/gallery/test_gallery.py::test_a_gallery_outlives_its_bundle",
    "tests/gallery/test_gallery.py::test_the_teacher_indexes_and_the_student_asks",
]
# In place of the usual fixture, which needs the build extra.
PHOTOS_FIXTURE = """
@pytest.fixture(scope="session")
def sample_photos():
    import pathlib
    return pathlib.Path({folder!r})
"""
TOKENIZE = """
import json, sys
from clipdiet.runtime import Model
print(Model.load("starter").tokenizer(json.load(sys.stdin))[0].tolist())
"""


def call(*command, **options):
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, timeout=1500, **options)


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
    for name in (
        "pyproject.toml",
        "setup.py",
        "MANIFEST.in",
        "README.md",
        "LICENSE",
        "LICENSE-STARTER",
    ):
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
        assert target.stat().st_size < 45e6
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
        for kit in ("starter -o a --for android", "small -o c --for c", "parts.onnx -o p --for c"):
            if "parts" in kit:
                succeed(
                    scripts / "clipdiet",
                    "classify",
                    "--labels=a,b",
                    "--export=parts.onnx",
                    **outside,
                )
            succeed(scripts / "clipdiet", "export", *kit.split(), **outside)
        kit_sources = {path.name for path in (tmp_path / "c/clipdiet").rglob("*")}
        assert kit_sources == {path.name for path in (ROOT / "native").rglob("*")}
        train = "import numpy as n, clipdiet.quant as q; q.train_codebook(n.random.rand(300, 48))"
        succeed(scripts / "python", "-c", train, **outside)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="tflite-runtime ended with Python 3.11")
def test_the_golden_vectors_pass_on_tflite_runtime_with_numpy_1(source, exported, tmp_path):
    succeed(sys.executable, "-m", "venv", tmp_path)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside, old = dict(cwd=tmp_path, env=environment), ["tflite-runtime==2.14.*", "numpy==1.26.*"]
    succeed(tmp_path / "bin/pip", "install", "--no-compile", source, *old, **outside)
    refused = call(
        tmp_path / "bin/clipdiet", "embed", "--text=a", "-oa.npy", "--backend=tflite", **outside
    )
    assert refused.returncode == 2 and "clipdiet export" in refused.stderr
    command = [tmp_path / "bin/clipdiet", "bench", exported, "--runs", "2", "--json"]
    results = json.loads(succeed(*command, **outside))["results"]
    cosines = {r["backend"]: r["measured"]["golden"]["lowest_cosine"] for r in results}
    # Its own kernels rescale in fixed point, where XNNPACK and onnxruntime use float32.
    assert cosines["onnx"] >= 0.999 and cosines["tflite"] >= 0.99


def uv(*arguments):
    return succeed(sys.executable, "-m", "uv", *arguments)


class Environment:
    """A new environment with clipdiet and pytest in it, and the tests beside it."""

    def __init__(self, python, source, photos, folder):
        self.source, self.photos, self.folder = source, photos, folder
        self.scripts = folder / "env/bin"
        uv("venv", "--python", python, folder / "env")
        self.pip("install", "--no-deps", source)
        self.pip("install", "hypothesis", "pytest", "pytest-timeout")
        compiled = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "tests", folder / "tests", ignore=compiled)
        shutil.copy(source / "pyproject.toml", folder)
        (folder / "tests/pipeline/conftest.py").unlink()  # Its fixtures are for training.
        with (folder / "tests/conftest.py").open("a") as file:
            file.write(PHOTOS_FIXTURE.format(folder=str(photos)))

    def pip(self, *arguments):
        return uv("pip", *arguments, "--python", self.scripts / "python")

    def install(self, extras, *options):
        """Add the dependencies that pyproject.toml declares. Returns every installed version."""
        declared = ["-r", self.source / "pyproject.toml", *(f"--extra={x}" for x in extras)]
        self.pip("install", *declared, "--only-binary", ":all:", *options)
        self.pip("check")
        listed = json.loads(self.pip("list", "--format", "json"))
        versions = {canonicalize_name(p["name"]): Version(p["version"]) for p in listed}
        assert "torch" not in versions
        return versions

    def run(self, script, *arguments, **options):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return succeed(self.scripts / script, *arguments, cwd=self.folder, env=variables, **options)

    def answer(self, *arguments):
        return json.loads(self.run("clipdiet", *arguments, "--json"))

    def check_token_ids(self, tokenizer):
        texts = AWKWARD + REPAIRED
        ids = json.loads(self.run("python", "-c", TOKENIZE, input=json.dumps(texts)))
        np.testing.assert_array_equal(ids, tokenizer(texts)[0])

    def check_commands(self):
        library = shutil.copytree(self.photos, self.folder / "library")
        film(library / "rocket.mp4", pan(library / "rocket.jpg", 3))
        (library / "rocket.jpg").unlink()
        self.answer("index", library, "-o", "gallery")
        for query, backend, name in [
            ("a cat", "tflite", "chelsea.png"),
            ("a rocket", "onnx", "rocket.mp4"),
        ]:
            found = self.answer("search", "gallery", query, "--backend", backend)
            assert Path(found["hits"][0]["path"]).name == name and found["kernel"] != "numpy"
        judged = self.answer("classify", library / "chelsea.png", "--labels", "rocket,cat")
        assert judged["results"][0]["label"] == "cat"
        # Exporting takes onnx's checker and its reader, besides its message classes.
        self.answer("classify", "--labels", "rocket,cat", "--export", "classifier.onnx")
        self.answer("bench", "--runs", "2")  # It checks the golden vectors on each back end.
        assert "--migrate" in self.run("clipdiet", "index", "--help")

    def check_tests(self):
        left_out = [f"--deselect={name}" for name in NEED_THE_BUILD_EXTRA]
        self.run("pytest", "-q", "--tb=short", "--show-capture=no", *RUNTIME_TESTS, *left_out)


def above_their_bounds(lines, versions):
    """The requirements whose lower bound was not installed, and so would go untested."""
    names = []
    for required in map(Requirement, lines):
        (bound,) = [Version(s.version).release for s in required.specifier if s.operator == ">="]
        if versions[canonicalize_name(required.name)].release[: len(bound)] != bound:
            names.append(required.name)
    return names


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="old releases have no wheels for it")
def test_the_runtime_at_its_lower_bounds(source, starter, sample_photos, tmp_path):
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    extras, lowest = project["optional-dependencies"], ["--resolution", "lowest-direct"]
    oldest = Environment(sys.executable, source, sample_photos, tmp_path)
    versions = oldest.install(["tflite", "video"], *lowest)
    lines = project["dependencies"] + extras["tflite"] + extras["video"]
    assert above_their_bounds(lines, versions) == []
    oldest.check_token_ids(starter.tokenizer)
    oldest.check_commands()
    # This extra comes second, since its libraries need a newer NumPy than the rest.
    assert above_their_bounds(extras["photos"], oldest.install(EXTRAS, *lowest)) == []
    oldest.check_tests()


@pytest.mark.skipif(not NEWEST_PYTHON, reason="CLIPDIET_NEWEST_PYTHON names no Python")
def test_the_runtime_on_the_newest_python_beside_transformers(
    source, starter, sample_photos, tmp_path
):
    newest = Environment(NEWEST_PYTHON, source, sample_photos, tmp_path)
    newest.install(EXTRAS, "transformers")
    # To settle a conflict, a resolver takes an old transformers before it fails.
    assert "transformers" not in newest.pip("list", "--outdated")
    newest.check_token_ids(starter.tokenizer)
    newest.check_commands()
    newest.check_tests()
