"""The C library through ctypes: with other runtimes, and as the twin of Python's rules."""

import ctypes as ct
import hashlib
import json
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clipdiet.export.formats import open_file
from clipdiet.runtime import Classifier
from clipdiet.runtime.backends import Runner
from clipdiet.runtime.bundle import Port
from clipdiet.runtime.card import Card, Inspection, LeaveOneOut, format_of, write_checksum
from clipdiet.runtime.tiles import Box, Layout
from tests.c_library import program, shared_library
from tests.frames import marked


def struct(**fields):
    return type("Struct", (ct.Structure,), {"_fields_": list(fields.items())})


SIZE, TEXT, POINTER = ct.c_size_t, ct.c_char_p, ct.c_void_p
Tensor = struct(
    name=TEXT, type=ct.c_int, shape=ct.POINTER(ct.c_int64), rank=SIZE, data=POINTER, bytes=SIZE
)
Load = ct.CFUNCTYPE(ct.c_int, POINTER, TEXT, TEXT, ct.POINTER(POINTER))
Run = ct.CFUNCTYPE(ct.c_int, POINTER, ct.POINTER(Tensor), SIZE, ct.POINTER(Tensor), SIZE)
Runtime = struct(
    format=TEXT,
    compiled_for=TEXT,
    real_outputs=ct.c_bool,
    exact=ct.c_bool,
    context=POINTER,
    load=Load,
    run=Run,
    unload=POINTER,
)
Picture = struct(pixels=POINTER, width=ct.c_int, height=ct.c_int, format=ct.c_int, stride=SIZE)
Verdict = struct(
    label=TEXT, score=ct.c_float, defect=ct.c_float, box=ct.c_int * 4, tile=ct.c_int * 4
)


@cache
def library():
    loaded = ct.CDLL(shared_library())
    loaded.cd_error.restype = TEXT
    return loaded


def as_array(tensor):
    memory = (ct.c_char * tensor.bytes).from_address(tensor.data)
    return np.frombuffer(memory, ["u1", "i1", "f4"][tensor.type]).reshape(
        tensor.shape[: tensor.rank]
    )


def runtime(suffix, open_runner, exact=False):
    """A cd_runtime over Python's runners. `open_runner` takes a path."""
    runners = [None]

    def load(_, path, fingerprint, network):
        network[0] = len(runners)
        runners.append(open_runner(Path(path.decode())))
        return 0

    def run(network, inputs, input_count, outputs, output_count):
        found = runners[network].run({x.name.decode(): as_array(x) for x in inputs[:input_count]})
        if isinstance(found, bytes):
            return library().cd_runtime_failed(found)
        for tensor in outputs[:output_count]:
            as_array(tensor)[:] = found[tensor.name.decode()]
        return 0

    is_real = suffix == "mlpackage"
    return Runtime(suffix.encode(), None, is_real, exact, None, Load(load), Run(run), None)


def real_runtime(suffix):
    return runtime(suffix, lambda path: open_file(format_of(path), path), suffix == "tflite")


def call(name, *arguments):
    if getattr(library(), name)(*arguments):
        raise RuntimeError(library().cd_error().decode())


def opened(kind, path, through):
    call(f"cd_{kind}_open", bytes(path), through, ct.byref(handle := POINTER()))
    return handle


def judged(handle, grey):
    pixels, verdict = np.ascontiguousarray(grey), Verdict()
    frame = Picture(pixels.ctypes.data, pixels.shape[1], pixels.shape[0], 2, 0)
    call("cd_classify", handle, frame, ct.byref(verdict))
    return verdict


def assert_alike(verdict, expected):
    assert (verdict.label and verdict.label.decode()) == expected.label
    assert (Box(*verdict.box), Box(*verdict.tile)) == (expected.box, expected.tile)
    assert verdict.defect == pytest.approx(expected.defect)
    assert verdict.score == pytest.approx(expected.score, rel=1e-3, abs=1e-30)


KITS = {"tflite": ("c", "tflite", "model"), "mlpackage": ("ios", None, "Sources/Clipdiet/Model")}


@pytest.mark.parametrize("suffix", KITS)
def test_litert_and_core_ml_give_the_golden_vectors(suffix, kit_of):
    platform, formats, folder = KITS[suffix]
    through, cosine = real_runtime(suffix), ct.c_double()
    bundle = opened("bundle", kit_of("starter", platform, formats) / folder, through)
    call("cd_bundle_check", bundle, ct.byref(cosine))
    library().cd_bundle_close(bundle)
    assert 0.98 < cosine.value <= 1
    with pytest.raises(RuntimeError, match=f"has no image.{suffix}"):
        opened("bundle", kit_of("starter") / "model", through)


@pytest.mark.parametrize("suffix", KITS)
def test_litert_and_core_ml_classify_as_in_python(suffix, classifier_of, kit_of):
    platform, formats, folder = KITS[suffix]
    path = kit_of(classifier_of("inspector"), platform, formats) / folder / f"classifier.{suffix}"
    through = real_runtime(suffix)
    handle = opened("classifier", path, through)
    call("cd_classifier_check", handle)
    card = Classifier.load(classifier_of("inspector")).card
    expected = Classifier(card, open_file(format_of(path), path)).classify(marked(0))
    assert_alike(judged(handle, marked(0)), expected)
    with pytest.raises(RuntimeError, match=f"takes .{suffix} files"):
        opened("classifier", classifier_of("inspector"), through)


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (b"the NPU is asleep", "the NPU is asleep"),
        ({"embedding": np.nan}, "not finite"),
        ({"embedding": 1}, "image tower's cosine"),
    ],
)
def test_a_faulty_runtime_is_found_out(found, cause, kit_of):
    through = runtime("mlpackage", lambda path: Runner(lambda feed: found))
    bundle = opened("bundle", kit_of("starter", "ios") / KITS["mlpackage"][2], through)
    with pytest.raises(RuntimeError, match=cause):
        call("cd_bundle_check", bundle, None)


def test_null_is_refused_by_name():
    for name, arguments in {
        "cd_bundle_open": (None, Runtime(), ct.byref(POINTER())),
        "cd_classifier_open": (b"a", Runtime(), None),
        "cd_photos_open": (None, b"a", ct.byref(POINTER())),
        "cd_embed_text": (None, b"a", None),
        "cd_classify": (None, Picture(), ct.byref(Verdict())),
        "cd_photos_compact": (None,),
    }.items():
        with pytest.raises(RuntimeError, match=rf"{name}: \w+ is NULL"):
            call(name, *arguments)


def test_sha_256_is_hashlib_s():
    content, digest = np.random.default_rng(0).bytes(300), ct.create_string_buffer(32)
    for size in range(len(content)):
        library().cd_sha256(struct(data=TEXT, size=SIZE)(content, size), digest)
        assert digest.raw == hashlib.sha256(content[:size]).digest()


def port(name, *shape):
    return Port(name, "uint8", shape, 0.125, 100)


TRIAL = LeaveOneOut((9, 9), ((8, 1, 0), (0, 9, 0)), 0.3, 2, False)
INSPECTION = Inspection(1.1, port("defect", 1, 1), port("heatmap", 1, 5, 6), (), ())
PLAIN = Card(
    labels=("dent", "gut ✓"),
    image_size=4,
    output=port("scores", 1, 3),
    layout=Layout(),
    allowances=(0, 2, 3),
    image_tower="",
)
CARDS = [
    PLAIN,
    replace(PLAIN, good="gut ✓"),
    replace(PLAIN, trial=TRIAL),
    replace(PLAIN, trial=replace(TRIAL, strict=True), good="dent"),
    replace(PLAIN, trial=replace(TRIAL, strict=True), good="gut ✓", inspection=INSPECTION),
    replace(PLAIN, trial=TRIAL, good="gut ✓", inspection=INSPECTION),
]
SIDES, PLACES = st.integers(16, 90), st.integers(0, 20)
LAYOUTS = st.builds(
    Layout,
    st.none() | st.builds(Box, PLACES, PLACES, SIDES, SIDES),
    st.none() | st.tuples(SIDES, SIDES),
    st.sampled_from([0, 0.1, 1 / 3, 0.5, 0.9]),
    st.sampled_from([None, (0.4, 1.0, 2.5), (2 / 3, 4 / 3, 1.5)]),
)


def test_the_verdict_follows_python_s_rules(tmp_path):
    """On outputs of a few values, so that ties are common."""
    path, outcomes = tmp_path / "card.onnx", set()

    @settings(max_examples=300)
    @given(st.sampled_from(CARDS), LAYOUTS, st.integers(20, 200), st.integers(20, 200))
    def check(card, layout, width, height):
        def run(feed):
            rng = np.random.default_rng(feed["pixels"].ravel())
            drawn = {p.name: rng.integers(98, 104, p.shape, np.uint8) for p in card.ports}
            return drawn | ({"defect": drawn["defect"] + 68} if card.inspection else {})

        card = replace(card, layout=layout)
        path.write_text(f"{{ some bytes {card.to_json()} and more")
        write_checksum(path)
        through = runtime("onnx", lambda path: Runner(run))
        handle = opened("classifier", path, through)
        frame = np.random.default_rng(width).integers(0, 256, (height, width), np.uint8)
        expected = Classifier(card, Runner(run)).classify(frame)
        if expected.error:
            with pytest.raises(RuntimeError) as refusal:
                judged(handle, frame)
            assert str(refusal.value)[:40] == expected.error[:40]
        else:
            assert_alike(judged(handle, frame), expected)
        outcomes.add((expected.status, expected.label))
        library().cd_classifier_close(handle)

    check()
    assert len(outcomes) == 4


def test_fuzzed_manifests_and_cards_break_no_loader(kit_of, tmp_path, pytestconfig):
    model = shutil.copytree(kit_of("siglip") / "model", tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["files"] = dict.fromkeys(manifest["files"], "0" * 64)
    (model / "manifest.json").write_text(json.dumps(manifest))
    golden = {"scores": (0, 1, 2), "defect": (3,), "heatmap": (1,) * 30}
    for name, card in {"a": CARDS[3], "b": CARDS[5]}.items():
        layout = Layout(Box(1, 1, 50, 30), (16, 20) if name == "a" else None)
        changed = replace(card, format_version=1, golden=golden, layout=layout)  # No checksum.
        (model / f"{name}.onnx").write_text(changed.to_json())
        (model / f"{name}.onnx.golden").write_bytes(bytes(48))
    command = program("c-sanitized", "fuzz_app.c", ("-Wl,--wrap=fsync,--wrap=cd_sha256",))
    rounds = pytestconfig.getoption("fuzz_rounds")
    done = subprocess.run([*command, rounds], cwd=model, check=True, stdout=subprocess.PIPE)
    counts = list(map(int, done.stdout.split()))
    assert min(counts) > sum(counts) / 10
