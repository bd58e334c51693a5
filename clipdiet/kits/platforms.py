"""What each platform's kit holds around the model."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

from clipdiet.devices.profile import Profile, measured_fields
from clipdiet.errors import InputError
from clipdiet.export import golden
from clipdiet.kits import templates
from clipdiet.kits.micro import write_micro
from clipdiet.kits.model import KitModel
from clipdiet.runtime.bundle import Format

PlatformName = Literal["android", "ios", "c"]

_PACKAGE = Path(__file__).parents[1]
# A wheel has the C library within the package, and a clone has it beside the package.
_NATIVE = next(filter(Path.is_dir, [_PACKAGE / "native"]), _PACKAGE.parent / "native")
_PUBLIC_HEADERS = ("clipdiet.h", "clipdiet_app.h")


@dataclass(frozen=True)
class Platform:
    formats: tuple[Format, ...]
    """Those that its glue can run. The first is the default."""
    model_folder: str
    write: Callable[[Path, KitModel, Profile | None], list[str]]
    """Writes the rest of the kit into a folder, and returns notes for the user."""


def _copy_library(folder: Path, *patterns: str) -> None:
    for pattern in ("*.[ch]", *patterns):
        for path in _NATIVE.glob(pattern):
            target = folder / path.relative_to(_NATIVE)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def _write_c(folder: Path, model: KitModel, profile: Profile | None) -> list[str]:
    _copy_library(folder / "clipdiet", "CMakeLists.txt", "onnxruntime/*.[ch]")
    file = model.classifier
    templates.copy(
        "c",
        folder,
        MODEL=f"model/{file.name}" if file else "model",
        FORMAT=model.kind,
        EXAMPLE_ARGUMENTS="" if file else 'example.idx "coloured shapes"',
    )
    templates.copy("c-classifier" if file else "c-search", folder)
    golden.picture(1, (160, 120)).save(folder / "sample.ppm")
    fields = templates.c_string(json.dumps(measured_fields("onnx"))[1:-1])
    remark = "/* The fields of a device profile that bench.c does not measure. */"
    (folder / "profile.h").write_text(f"{remark}\n#define PROFILE_FIELDS {fields}\n")
    notes = write_micro(folder / "micro", model, profile) if file else []
    kind = "rknn" if profile and profile.rknn else model.kind
    if kind != "onnx":
        notes.append(f"Its {kind} files need a cd_runtime of yours: see docs/c-library.md.")
    return notes


def _write_android(folder: Path, model: KitModel, profile: Profile | None) -> list[str]:
    _copy_library(folder / "src/main/cpp/clipdiet", "CMakeLists.txt", "onnxruntime/*.[ch]")
    if not (profile and profile.qnn):
        templates.copy("android", folder, QNN="", COMPILED_FOR="null")
        return []
    # The phone has to load the files with the release that compiled them.
    compiler = import_module("onnxruntime_qnn.build_and_package_info")
    packages = {
        "onnxruntime-android-qnn": compiler.__version__,
        "qnn-runtime": compiler.qnn_version,
    }
    lines = [
        f'    implementation("com.qualcomm.qti:{name}:{version}") {{ isTransitive = false }}\n'
        for name, version in packages.items()
    ]
    templates.copy("android", folder, QNN="".join(lines), COMPILED_FOR=f'"{profile.name}"')
    return [
        "For the NPU, add this to your app's build.gradle.kts: "
        "android.packaging.jniLibs.useLegacyPackaging = true"
    ]


def _write_ios(folder: Path, model: KitModel, profile: Profile | None) -> list[str]:
    target = folder / "Sources/CClipdiet"
    _copy_library(target)
    (target / "include").mkdir()
    for name in _PUBLIC_HEADERS:
        (target / name).rename(target / "include" / name)
    templates.copy("ios", folder)
    return []


PLATFORMS: Mapping[PlatformName, Platform] = {
    "android": Platform(("onnx",), "src/main/assets/clipdiet", _write_android),
    "ios": Platform(("coreml",), "Sources/Clipdiet/Model", _write_ios),
    "c": Platform(("onnx", "tflite", "coreml"), "model", _write_c),
}


def choose_format(
    name: PlatformName, wanted: tuple[Format, ...], profile: Profile | None
) -> Format:
    """The one format of a platform's kit. `wanted` are those that the user or a device named."""
    formats = PLATFORMS[name].formats
    if len(wanted) > 1:
        raise InputError(f"a kit holds one format, not {' and '.join(wanted)}")
    if name == "android" and profile and profile.rknn:
        raise InputError(
            f"{profile.name} has a runtime of its own. Export --for c, and bring that."
        )
    if wanted and wanted[0] not in formats:
        asker = f"{profile.name} takes" if profile else "--format asks for"
        raise InputError(
            f"the {name} kit runs {formats[0]} files, and {asker} {wanted[0]}. Leave that out, or "
            "export --for c and bring your own runtime."
        )
    return (*wanted, *formats)[0]
