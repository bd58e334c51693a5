"""Accelerators, the harness, and the choice among bundles."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from clipdiet.devices.golden import check_golden
from clipdiet.devices.profile import load_profile
from clipdiet.errors import CpuFallback, InputError
from clipdiet.pipeline.bench import bench
from clipdiet.pipeline.devices import devices
from clipdiet.runtime import Accelerator, Model, latency, load_within
from clipdiet.runtime.backends import Runner, undelegated
from clipdiet.runtime.bundle import Bundle
from clipdiet.storage import write_record

# A TfLiteDelegate whose Prepare takes no operator.
DELEGATE = """
static int prepare(void *context, void *delegate) { return 0; }
static void *delegate[8] = {0, (void *)prepare};
void *tflite_plugin_create_delegate(void) { return delegate; }
void tflite_plugin_destroy_delegate(void *delegate) {}
"""


@pytest.mark.parametrize(
    ("provider", "cause"),
    [("NnapiExecutionProvider", "has only"), ("QNNExecutionProvider", "emulates")],
)
def test_a_provider_that_leaves_the_work_to_the_cpu_says_so(starter, provider, cause):
    with pytest.warns(CpuFallback, match=cause):
        model = Model.load(accelerator=provider)
    assert (model.encode_texts("a cat") @ starter.encode_texts("a cat").T) > 0.98
    assert cause in model.fallback and starter.fallback is None


def test_a_delegate_that_takes_nothing_says_so(tmp_path):
    library = tmp_path / "delegate.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=DELEGATE.encode(), check=True
    )
    with pytest.warns(CpuFallback, match="CONV_2D"):
        assert check_golden(Model.load(backend="tflite", accelerator=Accelerator(str(library)))).ok
    with pytest.raises(InputError, match="not a delegate"):
        Model.load(backend="tflite", accelerator=str(tmp_path / "missing.so"))
    (
        with_xnnpack := Interpreter(model_content=Bundle.open("starter").read("image.tflite"))
    ).allocate_tensors()
    assert "CONV_2D" not in undelegated(with_xnnpack) and Model.load(backend="tflite").exact


def test_the_golden_check_notices_a_wrong_result_and_a_race():
    model, calls = Model.load(), []
    real = model._text

    def racing(feed):
        calls.append(None)
        return {"embedding": real(feed) ^ np.uint8(len(calls) > 12)}

    model._text = Runner(racing)
    assert check_golden(model).faults == ("several threads at once get other results",)
    model._text = Runner(lambda feed: {"embedding": real(feed)[:, ::-1]})
    assert "text tower's cosine" in check_golden(model).faults[0]


def test_bench_gives_a_profile_that_estimates_latency(exported, sample_photos, tmp_path):
    file = tmp_path / "here.toml"
    found = bench([exported], backend="tflite", runs=3, photos=sample_photos, save_profile=file)
    (result,) = found.results
    assert found.ok and result.measured.golden.lowest_cosine >= 0.999
    assert result.measured.image.p50_ms <= result.measured.image.p95_ms
    assert load_profile(file).format == "tflite" and json.dumps(found.profile)
    latency = next(f for f in devices(exported, [file]).findings if f.subject == "latency")
    assert latency.value == pytest.approx(result.measured.image.p50_ms, rel=0.01)
    with pytest.raises(InputError, match="already exists"):
        bench(save_profile=file)
    broken = bench(backend="tflite", accelerator=Accelerator(str(tmp_path / "missing.so")))
    assert not broken.ok and "not a delegate" in broken.results[0].error


def test_the_best_bundle_within_the_budget_is_loaded(bundle, exported, monkeypatch):
    manifest = Bundle.open(bundle).manifest
    better = (replace(manifest.figures[0], overlap=0.99), *manifest.figures[1:])
    write_record(bundle / "manifest.json", replace(manifest, figures=better))
    cost = {bundle: 30, exported: 5}  # A clock that a busy machine cannot upset.
    monkeypatch.setattr(
        latency, "milliseconds", lambda work, *_: [cost[work.func.__self__.bundle.folder]]
    )
    assert [load_within([exported, bundle], ms).bundle.folder for ms in (40, 10)] == [
        bundle,
        exported,
    ]
    with pytest.raises(InputError, match=r"takes 5\.0 ms: raise the budget"):
        load_within([exported, bundle], 1)
