"""What `export --for` writes, and that the C kit builds with CMake alone."""

import json
import plistlib
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from typer.testing import CliRunner

from clipdiet.cli import app as cli
from clipdiet.devices import micro
from clipdiet.errors import InputError
from clipdiet.pipeline.kit import export_kit
from clipdiet.runtime import Classifier
from clipdiet.runtime.pixels import load_frame, load_pixels
from tests.apps import first_example, run
from tests.c_library import need
from tests.frames import marked
from tests.kits.conftest import LABELS
from tests.surfaces import surface

STRICT = "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def build(kit, folder, *flags):
    need("cmake", "cc")
    run("cmake", "-S", kit, "-B", folder, STRICT, *flags)
    run("cmake", "--build", folder, "--parallel", 2)
    return run("ctest", "--test-dir", folder, "--verbose")


@pytest.fixture(scope="module")
def built(kit_of, onnxruntime_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    log = build(kit_of("starter"), folder, f"-DONNXRUNTIME_ROOT={onnxruntime_root}")
    assert "pass, at cosine" in log and "out of 2" in log
    return folder


def test_the_guide_s_example_is_the_kit_s(built, kit_of, sample_photos, tmp_path):
    kit = kit_of("starter")
    assert first_example("c-library.md", "c") == (kit / "example.c").read_text()
    for name in ("rocket.jpg", "chelsea.png"):
        load_frame(sample_photos / name).save(tmp_path / f"{name}.ppm")
    command = [built / "example", kit / "model", "index", "a cat"]
    assert run(*command, "rocket.jpg.ppm", "chelsea.png.ppm", cwd=tmp_path).startswith("5 ")
    refused = subprocess.run(
        [*command, sample_photos / "rocket.jpg"], capture_output=True, cwd=tmp_path
    )
    assert refused.returncode == 2 and b"rocket.jpg: not a whole binary PPM" in refused.stderr


def test_without_onnxruntime_it_builds_and_checks_the_rest(kit_of, tmp_path):
    hidden = "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF", "-DCMAKE_BUILD_TYPE=Debug"
    assert "No network was run" in build(kit_of("siglip"), tmp_path, *hidden)


def test_a_classifier_s_kit_builds(classifier_of, kit_of, onnxruntime_root, tmp_path):
    flags = f"-DONNXRUNTIME_ROOT={onnxruntime_root}", "-DCMAKE_BUILD_TYPE=Debug"
    log = build(kit_of(classifier_of("inspector")), tmp_path, *flags)
    assert "The golden outputs pass" in log and "out of 2" in log


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return list(map(shape, value)) if isinstance(value, list) else type(value)


def bench(built, *arguments):
    done = subprocess.run(
        [built / "clipdiet-bench", *arguments, "--runs", "2"], capture_output=True
    )
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("name", ["starter", "inspector"])
def test_the_harness_gives_the_json_of_bench(name, built, kit_of, classifier_of):
    source = classifier_of(name) if name == "inspector" else name
    model = kit_of(source) / ("model/classifier.onnx" if name == "inspector" else "model")
    status, ours = bench(built, model)
    arguments = ["bench", str(source), "--runs=2", "--backend=onnx", "--json"]
    theirs = json.loads(CliRunner().invoke(cli, arguments).stdout)
    for found in (ours, theirs):
        found["results"][0]["measured"]["cold_start_ms"] += 0.0
    assert status == 0 and shape(ours) == shape(theirs)
    assert [ours[key] for key in ("ok", "machine", "kernel")] == [*theirs.values()][:3]
    golden, expected = (found["results"][0]["measured"]["golden"] for found in (ours, theirs))
    assert golden["lowest_cosine"] == pytest.approx(expected["lowest_cosine"], abs=1e-5)


def test_the_harness_fails_on_other_results_and_names_errors(
    built, kit_of, classifier_of, tmp_path
):
    model = shutil.copytree(kit_of("starter") / "model", tmp_path / 'a "model"')
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["image_filter"] = "bilinear"
    (model / "manifest.json").write_text(json.dumps(manifest))
    status, found = bench(built, model)
    faults = found["results"][0]["measured"]["golden"]["faults"]
    assert (status, found["ok"], faults) == (1, False, ["the picture resizes to other pixels"])

    model = shutil.copytree(kit_of(classifier_of("inspector")) / "model", tmp_path / "inspector")
    load_pixels(surface("grain", 50), 224).tofile(model / "classifier.onnx.golden")
    faults = bench(built, model / "classifier.onnx")[1]["results"][0]["measured"]["golden"][
        "faults"
    ]
    assert "steps from the simulation" in faults[0]
    status, found = bench(built, model / "classifier.onnx", "--accelerator", "Nonesuch")
    assert status == 1 and "provider" in found["results"][0]["error"].lower()


DECIDE = """
#include <stdio.h>
#include "classifier.h"
int main(void) {
    uint8_t scores[CLASSIFIER_CLASSES + 1];
    FILE *file = fopen("array.tflite", "wb");
    fwrite(classifier_model, 1, sizeof classifier_model, file);
    fclose(file);
    while (fread(scores, sizeof scores, 1, stdin)) {
        int best = classifier_decide(scores);
        puts(best < CLASSIFIER_CLASSES ? classifier_labels[best] : "None");
    }
    return (uintptr_t)classifier_model % 16 != 0;
}
"""


@pytest.mark.parametrize("name", ["starter", "inspector"])
def test_the_array_runs_in_tflite_micro(name, classifier_of, kit_of, sample_photos, tmp_path):
    folder = kit_of(classifier_of(name)) / "micro"
    (tmp_path / "main.c").write_text(DECIDE)
    run("cc", "-std=c99", f"-I{folder}", "main.c", folder / "classifier.c", cwd=tmp_path)
    run("./a.out", cwd=tmp_path, input="")
    frames = [surface("grain", 50), marked(0)]
    if name == "starter":
        frames = [sample_photos / "chelsea.png", Image.new("L", (99, 99))]
    runs = [
        micro.run(tmp_path / "array.tflite", {"pixels": load_pixels(x, 224)[None]}) for x in frames
    ]
    scores = b"".join(outputs[0].tobytes() for outputs, _ in runs)
    labels = subprocess.run(["./a.out"], cwd=tmp_path, input=scores, capture_output=True).stdout
    expected = [Classifier.load(classifier_of(name)).classify(frame).label for frame in frames]
    assert labels.decode().splitlines() == list(map(str, expected))
    assert expected == [LABELS[0] if name == "starter" else "good", None]
    header = (folder / "classifier.h").read_text()
    assert ".AddConv2D()" in header and int(header.split("ARENA_BYTES ")[1].split()[0]) > runs[0][1]


def test_for_ethos_u_the_array_is_the_compiled_file(classifier_of, kit_of):
    kit = kit_of(classifier_of("inspector"), "c", None, "ethos-u55")
    (compiled,) = (kit / "model/ethos-u55").iterdir()
    header = (kit / "micro/classifier.h").read_text()
    assert (
        f"MODEL_BYTES {compiled.stat().st_size}\n" in header
        and "((resolver).AddEthosU())" in header
    )


def test_each_kit_holds_only_what_its_platform_ships(kit_of):
    shared = {"manifest.json", "tokenizer.bin", "tokens.i8", "token_rows.u16", "words.txt"}
    shared |= {"codebook.u8", "codebook.bin", "rivals.f16"}
    shared |= {"golden/pixels.u8", "golden/halved.u8", "golden/expected.json"}
    android, ios = (kit_of("starter", platform) for platform in ("android", "ios"))
    for folder in (android / "src/main/assets/clipdiet", kit_of("starter") / "model"):
        assert names(folder) == shared | {"image.onnx", "text.onnx"}
    towers = {name.partition("/")[0] for name in names(ios / "Sources/Clipdiet/Model") - shared}
    assert towers == {"image.mlpackage", "text.mlpackage"}
    assert "qualcomm" not in (android / "build.gradle.kts").read_text()
    assert not any("onnx" in path.name for path in ios.rglob("*"))


def test_the_swift_package_s_c_target_compiles_and_its_privacy_is_declared(kit_of):
    sources = kit_of("starter", "ios") / "Sources"
    run("cc", "-fsyntax-only", f"-I{sources}/CClipdiet/include", *sources.glob("CClipdiet/*.c"))
    privacy = plistlib.loads((sources / "Clipdiet/PrivacyInfo.xcprivacy").read_bytes())
    (declared,) = privacy["NSPrivacyAccessedAPITypes"]
    assert list(declared.values()) == ["NSPrivacyAccessedAPICategoryFileTimestamp", ["C617.1"]]


def test_the_command_prints_the_size_and_loads_no_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from clipdiet.cli import main; main()"
    arguments = ["export", "starter", "-o", tmp_path / "kit", "--for", "Android"]
    printed = run(sys.executable, "-c", script, *arguments)
    size = sum(path.stat().st_size for path in (tmp_path / "kit").rglob("*") if path.is_file())
    assert float(printed.split("files: ")[1].split()[0]) == pytest.approx(size / 1e6, abs=0.06)


def test_a_run_makes_a_kit(stored):
    kit = export_kit(stored / "run", stored / "kit", "c", floor=0)
    assert kit.model_bytes and (stored / "kit/model/rivals.f16").exists()


def test_writing_a_kit_again_keeps_what_is_the_user_s(siglip, classifier_of, tmp_path):
    kit = tmp_path / "kit"
    export_kit(siglip, kit, "c")
    whole = (kit / "model/tokens.i8").read_bytes()
    (kit / "build").mkdir()
    for name in ("example.c", "build/photos.idx", "model/classifier.onnx", "model/tokens.i8"):
        (kit / name).write_text("mine")
    assert export_kit(siglip, kit, "c").notes == ("Kept your changes to example.c.",)
    assert (kit / "model/tokens.i8").read_bytes() == whole
    for name in ("example.c", "build/photos.idx", "model/classifier.onnx"):
        assert (kit / name).read_text() == "mine"
    before = {name: (kit / name).read_bytes() for name in names(kit)}
    with pytest.raises(InputError, match=r"example\.c: is not as clipdiet wrote it"):
        export_kit(classifier_of("siglip"), kit, "c")
    assert before == {name: (kit / name).read_bytes() for name in names(kit)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("starter -o new --for ios --format onnx", "runs coreml files"),
        ("starter -o new --for android --device ethos-u55", "ethos-u55 takes tflite"),
        ("starter -o new --for c --format onnx,tflite", "one format"),
        ("gone -o new --for c", "no such bundle"),
        ("notes.onnx -o new --for c", "not a classifier"),
        ("notes.onnx -o new", "Add --for"),
        ("starter -o mine --for c", "will not be replaced"),
        ("starter -o android --for c", "holds a kit for android"),
    ],
)
def test_bad_input_leaves_the_disk_as_it_was(arguments, cause, kit_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mine", "android"):
        (tmp_path / name).mkdir()
    for name in ("notes.onnx", "mine/notes.txt"):
        (tmp_path / name).write_text("mine")
    shutil.copy(kit_of("starter", "android") / "kit.json", tmp_path / "android")
    before = set(tmp_path.rglob("*"))
    result = CliRunner().invoke(cli, ["export", *arguments.split()])
    assert result.exit_code == 2 and cause in result.stderr
    assert set(tmp_path.rglob("*")) == before
