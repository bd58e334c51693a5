import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from clipdiet.pipeline.classify import classify
from clipdiet.pipeline.kit import export_kit
from tests.apps import App, first_example, run
from tests.c_library import ROOT, lacking, need, program
from tests.surfaces import class_folders, save, surface

LABELS = ['"cat"', "rocket", "café 🌅 ??/"]


@pytest.fixture(scope="session")
def tools():
    """A conda environment with kotlin and onnxruntime-cpp."""
    if not os.environ.get("CLIPDIET_KIT_TOOLS"):
        lacking("CLIPDIET_KIT_TOOLS")
    return Path(os.environ["CLIPDIET_KIT_TOOLS"])


@pytest.fixture(scope="session")
def onnxruntime_root(tools, tmp_path_factory):
    """Laid out as a release is. The library is Python's own, so that both round alike."""
    root = tmp_path_factory.mktemp("onnxruntime")
    (root / "include").symlink_to(next(tools.glob("include/**/onnxruntime_c_api.h")).parent)
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (root / "lib").mkdir()
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (root / "lib" / name).symlink_to(library)
    return root


@pytest.fixture(scope="session")
def siglip(tmp_path_factory, sample_photos):
    """A tiny untrained SigLIP2 as a bundle: Gemma's tokenizer, no mask, and a teacher's tower."""
    from clipdiet.calibration.quantize import quantize
    from clipdiet.calibration.search import Aim, search
    from clipdiet.data.prompts import rival_prompts
    from clipdiet.distill.student.from_teacher import whole_teacher
    from clipdiet.export.bundle import Contents, write_bundle
    from clipdiet.quant.pq.train import train_codebook
    from clipdiet.quant.qat.network import pixel_input
    from clipdiet.runtime.bundle import Origin
    from clipdiet.runtime.encoder import unit
    from clipdiet.runtime.score_scale import ScoreScale
    from clipdiet.teachers.load import load_teacher
    from tests.families import save_family
    from tests.operators import small_pixels

    folder = tmp_path_factory.mktemp("siglip")
    teacher = load_teacher(save_family("siglip2", folder / "teacher"))
    student, pixels = whole_teacher(teacher), small_pixels(sample_photos)
    search(student.image, [pixel_input(pixels)] * 2, Aim(0.98, None), "")
    tokens = teacher.vocabulary.tokenizer()(rival_prompts())
    quantize(student.text.network, student.text.batches(*tokens))
    vectors = unit(np.random.default_rng(0).normal(size=(300, 32)))
    contents = Contents(
        student.to_towers(),
        teacher.vocabulary,
        Origin(teacher.space, "full", "siglip2", ()),
        train_codebook(vectors, None, 16, distill=False),
        image_filter="bilinear",
        score_scale=ScoreScale(10, 0.1, 2.5),
        rivals=teacher.rivals,
    )
    return write_bundle(folder / "bundle", contents, ["onnx"]).folder


@pytest.fixture(scope="session")
def source_of(request):
    return lambda name: request.getfixturevalue("siglip") if name == "siglip" else name


@pytest.fixture(scope="session")
def classifier_of(source_of, tmp_path_factory):
    """The file of a model's classifier by label names, or of the starter's sorter or inspector."""

    @cache
    def file(name):
        folder = tmp_path_factory.mktemp("classifier")
        path = folder / "parts.onnx"
        if name == "sorter":
            classify(examples=class_folders(folder / "examples"), export=path)
        elif name == "inspector":
            good = save(folder / "good", [surface("grain", seed) for seed in range(10)])
            classify(examples=good, model="starter", export=path)
        else:
            classify(labels=LABELS, model=source_of(name), export=path)
        return path

    return file


@pytest.fixture(scope="session")
def kit_of(source_of, tmp_path_factory):
    """The folder of a kit. Tests that change one copy it."""

    @cache
    def kit(source, platform="c", formats=None, device=None):
        folder = tmp_path_factory.mktemp("kit") / "kit"
        export_kit(source_of(source), folder, platform, formats, device=device)
        return folder

    return kit


@pytest.fixture(scope="session")
def c_driver(onnxruntime_root):
    libraries, onnx = onnxruntime_root / "lib", ROOT / "native/onnxruntime"
    flags = onnx / "onnx.c", f"-I{onnx}", f"-isystem{onnxruntime_root / 'include'}"
    flags += f"-L{libraries}", "-lonnxruntime", f"-Wl,-rpath,{libraries}"
    return program("c-sanitized", "app_driver.c", flags), {}


@pytest.fixture(scope="session")
def jni_library(kit_of, onnxruntime_root, tmp_path_factory):
    """The Android kit's native half, built by its own CMakeLists.txt."""
    need("cmake", "cc", "javac")
    build = tmp_path_factory.mktemp("jni")
    flags = f"-DONNXRUNTIME_ROOT={onnxruntime_root}", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
    home = {"JAVA_HOME": str(Path(shutil.which("javac")).resolve().parents[1])}
    sources = kit_of("starter", "android") / "src/main/cpp"
    run("cmake", "-S", sources, "-B", build, *flags, env=os.environ | home)
    run("cmake", "--build", build, "--parallel", 2)
    return build / "libclipdiet_jni.so"


@pytest.fixture(scope="session")
def kotlin_driver(tools, kit_of, jni_library, onnxruntime_root, tmp_path_factory):
    """The kit's classes but for Android.kt, with the guide's example."""
    folder = tmp_path_factory.mktemp("kotlin")
    (folder / "Example.kt").write_text(first_example("android.md", "kotlin"))
    sources = [x for x in kit_of("starter", "android").rglob("*.kt") if x.name != "Android.kt"]
    sources += [folder / "Example.kt", Path(__file__).with_name("Driver.kt")]
    flags = "-Werror", "-include-runtime", "-d", folder / "app.jar"
    run(tools / "bin/kotlinc", *sources, *flags, env=os.environ | {"CONDA_PREFIX": str(tools)})
    java = ["java", "-Xcheck:jni", f"-Djava.library.path={jni_library.parent}"]
    environment = {"LD_LIBRARY_PATH": str(onnxruntime_root / "lib"), "LC_ALL": "C.UTF-8"}
    return [*java, "-cp", folder / "app.jar", "DriverKt"], environment


def _app(driver, tmp_path_factory):
    app = App(*driver, tmp_path_factory.mktemp("app"))
    yield app
    app.end()


@pytest.fixture(params=["c", "kotlin"])
def app(request, tmp_path_factory):
    yield from _app(request.getfixturevalue(f"{request.param}_driver"), tmp_path_factory)


@pytest.fixture
def c_app(c_driver, tmp_path_factory):
    yield from _app(c_driver, tmp_path_factory)


@pytest.fixture
def kotlin_app(kotlin_driver, tmp_path_factory):
    yield from _app(kotlin_driver, tmp_path_factory)
