import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from clipdiet.devices import micro
from clipdiet.errors import CheckFailed, InputError
from clipdiet.export.formats import coreml_replay
from clipdiet.pipeline.bench import bench
from clipdiet.pipeline.classify import classify
from clipdiet.pipeline.devices import devices
from clipdiet.pipeline.drift import drift
from clipdiet.pipeline.verify import verify
from clipdiet.runtime.card import read_card, write_checksum
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.pixels import load_pixels
from clipdiet.runtime.tiles import Box
from tests.frames import BLANKS, NEW, SPOT, labels, marked, share, strip
from tests.surfaces import save, surface, washer

FRESH = [surface("grain", seed) for seed in range(100, 160)]


def learn(examples, frames=(), **options):
    """With the starter, which is far quicker than the default."""
    return classify(frames, examples=examples, model="starter", **options)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return save(tmp_path_factory.mktemp("good"), [surface("grain", seed) for seed in range(19)])


@pytest.fixture(scope="module")
def shipped(good, tmp_path_factory):
    return learn(good, export=tmp_path_factory.mktemp("files") / "parts")


def test_good_parts_alone(good):
    done = learn(good, false_alarm_rate=0.05)
    assert share(done.classifier, [surface("grain", s) for s in range(100, 160)], "good") >= 0.85
    assert share(done.classifier, [*NEW[10:], *BLANKS], None) == 1 and not done.notes
    with pytest.raises(InputError, match="at least 99 different good examples, and there are 19"):
        learn(good, false_alarm_rate=0.01)


def test_a_bad_part_among_the_good_ones_is_named_and_does_not_set_the_limit(good, tmp_path):
    surface("spots", 0).save(shutil.copytree(good, tmp_path / "good") / "bad.png")
    done = learn(tmp_path)
    (note,) = done.notes
    assert "bad.png" in note and "far out" in note
    assert share(done.classifier, map(marked, range(10)), None) >= 0.9


def test_a_crack_in_a_part_that_is_otherwise_always_the_same(tmp_path):
    save(tmp_path / "examples/washer", map(washer, range(10)))
    done = learn(tmp_path / "examples", export=tmp_path / "washers")
    assert share(done.classifier, map(washer, range(100, 130)), "washer") >= 0.8
    assert share(done.classifier, [washer(seed, True) for seed in range(100, 110)], None) == 1
    assert "estimate" in done.notes[0] and "give 19" in done.notes[0]


def test_a_blank_is_not_a_smooth_good_part(tmp_path):
    def faint(seed):
        shades = np.asarray(surface("spots", seed)) - 125.0
        return Image.fromarray((100 + 3 * (seed % 20) + shades * (1 + seed % 5) / 25).astype("u1"))

    classifier = learn(save(tmp_path, map(faint, range(20)))).classifier
    assert share(classifier, map(faint, range(100, 130)), "good") >= 0.8
    assert share(classifier, [Image.new("L", (160, 160), g) for g in range(90, 170, 7)], None) == 1


def test_near_copies_do_not_count(tmp_path):
    rng = np.random.default_rng(0)
    originals = [np.asarray(surface("grain", seed)) for seed in range(8)] * 3
    noisy = [np.clip(x + rng.normal(0, 2, x.shape), 0, 255).astype(np.uint8) for x in originals]
    copied = save(tmp_path / "copied", map(Image.fromarray, noisy))
    alone = save(tmp_path / "alone", map(Image.fromarray, noisy[:8]))
    with pytest.raises(InputError, match="there are 8, without 16 near-copies"):
        learn(copied, false_alarm_rate=0.05)
    fresh = [surface("grain", seed) for seed in range(100, 120)]
    passed = [share(learn(x).classifier, fresh, "good") for x in (copied, alone)]
    assert passed[0] == passed[1] > 0.5


def test_a_wide_frame_is_tiled_and_the_rate_is_the_frames(good, tmp_path):
    save(tmp_path, [strip(0, odd_at=800), *map(strip, range(1, 13))])
    done = learn(good, tmp_path)
    odd, *clean = done.results
    assert odd.label is None and len(odd.tiles) == 15 and abs(odd.tile.x - 800) <= 80
    assert sum(result.label != "good" for result in clean) <= 2
    assert "299 examples" in done.notes[0]
    alone = done.classifier.classify(strip(1).crop((0, 0, 160, 160)))
    assert clean[0].tiles[0].score > alone.score
    tall = done.classifier.classify(strip(0, 800).resize((160, 1280)))
    assert [tile.box.y for tile in tall.tiles] == list(range(0, 1121, 80))
    (refused,) = learn(good, odd.path, false_alarm_rate=0.05).results
    assert refused.status == "error" and "needs 299 examples" in refused.error


def test_whole_frames_as_examples_are_cut_as_frames_are(tmp_path):
    save(tmp_path, map(strip, range(9)))
    done = learn(tmp_path, false_alarm_rate=0.1, region=(320, 0, 640, 160), overlap=0)
    assert done.classifier.card.trial.tiles == 4
    inside, outside = done.classifier.classify_all([strip(20, 640), strip(20, 0)])
    assert (inside.label, inside.tile) == (None, Box(640, 0, 160, 160))
    assert outside == done.classifier.classify(strip(20))
    assert "lies outside" in done.classifier.classify(NEW[0]).error


def test_the_box_and_the_heat_are_where_the_defect_is(shipped):
    for seed in range(5):
        verdict = shipped.classifier.classify(marked(seed))
        box, (tile,) = verdict.box, verdict.tiles
        assert verdict.label is None and tile.heat.max() >= verdict.defect > 1
        assert abs(box.x + box.width / 2 - SPOT[0]) < 15 and box.width < 70
        assert abs(box.y + box.height / 2 - SPOT[1]) < 15 and box.height < 70
    wide = strip(1)
    wide.paste(marked(0), (800, 0))
    assert abs(shipped.classifier.classify(wide).box.x - 800 - SPOT[0]) < 40


def test_light_and_focus_are_no_defects(shipped):
    changes = (
        lambda x: ImageEnhance.Brightness(x).enhance(1.2),
        lambda x: x.filter(ImageFilter.GaussianBlur(0.5)),
        lambda x: x.resize((224, 224), Image.Resampling.BILINEAR),
    )
    for change in changes:
        assert share(shipped.classifier, map(change, FRESH), "good") >= 0.85


def test_the_file_scores_the_examples_as_fitting_foresaw(shipped):
    foreseen = [score for *_, score in shipped.classifier.card.inspection.examples]
    found = [verdict.defect for verdict in shipped.classifier.classify_all(FRESH)]
    assert np.median(found) == pytest.approx(np.median(foreseen), rel=0.1)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_few_examples_rank_the_frames(tmp_path, count):
    done = learn(save(tmp_path, FRESH[:count]))
    defects = [[x.defect for x in done.classifier.classify_all(s)] for s in (FRESH[9:], NEW[10:])]
    assert max(defects[0]) < min(defects[1])
    assert ("guess" if count < 3 else "estimate") in done.notes[0]


def test_a_blind_inspector_is_not_exported(tmp_path):
    """These good parts are as marked as any defect."""

    def scribbled(seed):
        rng, picture = np.random.default_rng(seed), surface("grain", seed)
        for _ in range(seed * 7 % 12):
            corner = rng.integers(0, 130, 2)
            shape = getattr(ImageDraw.Draw(picture), rng.choice(["line", "ellipse", "rectangle"]))
            shape([*corner, *(corner + rng.integers(8, 60, 2))], fill=int(rng.integers(256)))
        return picture

    examples = save(tmp_path / "examples/good", map(scribbled, range(12)))
    assert learn(examples).proof.is_blind
    with pytest.raises(CheckFailed, match="made-up defects, so it is not exported"):
        learn(examples, export=tmp_path / "parts.onnx")
    assert not (tmp_path / "parts.onnx").exists()


def test_known_defects_that_it_cannot_see_stop_the_export(good, tmp_path):
    shutil.copytree(good, tmp_path / "examples/good")
    save(tmp_path / "examples/hairline", FRESH[:10])
    with pytest.raises(CheckFailed, match="of 10 known defects"):
        learn(tmp_path / "examples", export=tmp_path / "parts.onnx")
    # A class that looks like the good one must not take its frames.
    assert share(learn(tmp_path / "examples").classifier, FRESH[10:], "good") >= 0.88


def test_known_defects_raise_their_kind_and_are_named(good, shipped, tmp_path):
    shutil.copytree(good, tmp_path / "examples/good")
    save(tmp_path / "examples/dent", [marked(seed, 0.45) for seed in range(20, 28)])
    save(tmp_path / "examples/streaks", [surface("streaks", seed) for seed in range(8)])
    done = learn(tmp_path / "examples", export=tmp_path / "parts.onnx")
    faint = [marked(seed, 0.45) for seed in range(20)]
    before, after = (
        np.mean([x.defect for x in own.classifier.classify_all(faint)]) for own in (shipped, done)
    )
    assert after > 1.1 * before and not done.proof.synthetic
    frames = [*faint, *NEW[20:], *FRESH, *BLANKS]
    found = labels(done.classifier, frames)
    assert np.mean(found[:20] == "dent") >= 0.8 and np.mean(found[20:30] == "streaks") >= 0.8
    assert "good" not in found[:30]
    assert np.mean(found[30:-4] == "good") >= 0.88 and not any(found[-4:])

    # An app that takes the highest score gets the same, at any limit.
    middle = float(np.median([x.defect for x in done.classifier.classify_all(FRESH)]))
    moved = classify(classifier=tmp_path / "parts.onnx", limit=middle, export=tmp_path / "b.onnx")
    for name, classifier in (("parts", done.classifier), ("b", moved.classifier)):
        assert by_an_app(tmp_path / f"{name}.onnx", frames) == list(labels(classifier, frames))
    assert 0.5 <= share(moved.classifier, FRESH, "good") < 0.8


def by_an_app(path, frames):
    session = onnxruntime.InferenceSession(path)
    card = json.loads(session.get_modelmeta().custom_metadata_map["clipdiet"])
    found = []
    for frame in frames:
        pixels = load_pixels(frame, card["image_size"])[None]
        scores, defect, heat = session.run(["scores", "defect", "heatmap"], {"pixels": pixels})
        found.append([*card["labels"], None][scores.argmax()])
        assert (found[-1] == "good") == (defect.item() / 64 <= card["inspection"]["limit"])
        assert heat.shape == (1, 14, 14)
    return found


def test_the_three_files_judge_alike(shipped):
    frames = [*FRESH[:6], *map(marked, range(3)), BLANKS[1]]
    expected = list(shipped.classifier.classify_all(frames))
    onnx_file, tflite_file, package = (made.file for made in shipped.exported)
    for file in (onnx_file, tflite_file):
        assert list(Classifier.load(file).classify_all(frames)) == expected
    replayed = Classifier(shipped.classifier.card, coreml_replay.runner(package))
    defects = [[x.defect for x in own] for own in (replayed.classify_all(frames), expected)]
    assert defects[0] == pytest.approx(defects[1], rel=0.2)


def test_a_file_takes_another_limit_and_format_without_its_examples(shipped, tmp_path):
    first = shipped.exported[0].file
    done = classify(classifier=first, false_alarm_rate=0.4, export=tmp_path / "tight.tflite")
    tight = Classifier.load(tmp_path / "tight.tflite")
    assert tight.limit == done.classifier.limit < 1 and verify(tmp_path / "tight.tflite").ok
    assert 0.35 <= share(tight, FRESH, "good") <= 0.8
    assert tight.classify(marked(0)).defect == shipped.classifier.classify(marked(0)).defect
    with pytest.raises(CheckFailed, match="not exported"):
        classify(classifier=first, limit=3.9, export=tmp_path / "blind.onnx")
    with pytest.raises(InputError, match="at least 99"):
        classify(classifier=first, false_alarm_rate=0.01)
    with pytest.raises(InputError, match="learn it again"):
        classify(classifier=first, good="other")


def test_ethos_u55_and_tflite_micro_take_it_whole(shipped):
    found = {x.subject: x for x in devices(shipped.exported[0].file, ["ethos-u55"]).findings}
    assert all(finding.passed for finding in found.values()) and found["placement"].value == 1
    if not micro.is_installed():
        pytest.skip("tflite-micro has no wheel for this platform")
    assert 500 < found["TFLite Micro"].value < 2048
    for frame in (FRESH[0], marked(0)):
        feed = {"pixels": load_pixels(frame, 224)[None]}
        (_, defect, heat), _ = micro.run(shipped.exported[1].file, feed)
        verdict = shipped.classifier.classify(frame)
        assert defect.item() / 64 == pytest.approx(verdict.defect, rel=0.2)
        assert np.abs(heat[0] / 64 - verdict.tiles[0].heat).mean() < 0.08


def test_the_device_chooses_the_model_and_the_examples_the_size(tmp_path, starter):
    examples = save(tmp_path, [surface("grain", seed, (420, 420)) for seed in range(4)])
    done = classify(examples=examples, device="ethos-u55")
    card = done.classifier.card
    assert (card.image_tower, card.image_size) == (starter.image_tower, 256) and done.findings
    with pytest.raises(CheckFailed, match=r"does not fit ethos-u55 .*SRAM"):
        classify(examples=examples, device="ethos-u55", size=384)
    with pytest.raises(InputError, match="multiple of 32"):
        learn(examples, size=230)


def test_small_is_the_default_and_exports(tmp_path):
    examples = save(tmp_path / "good", [surface("grain", seed, (230, 230)) for seed in range(6)])
    done = classify(examples=examples, export=tmp_path / "parts")
    assert done.classifier.card.inspection.heatmap.shape == (1, 10, 10)
    assert any("dinov2" in ingredient.name for ingredient in done.classifier.card.ingredients)
    clean = [surface("grain", seed, (230, 230)) for seed in range(100, 105)]
    for made in done.exported[:2]:
        file = Classifier.load(made.file)
        assert share(file, clean, "good") >= 0.8 and share(file, [marked(0), *BLANKS], None) == 1


def test_a_backbone_alone_carries_only_its_own_terms(good, tmp_path):
    backbone = "mobilenetv3_large_100.ra_in1k"
    classify(examples=good, backbone=backbone, export=tmp_path / "parts.onnx")
    file = Classifier.load(tmp_path / "parts.onnx")
    (ingredient,) = file.card.ingredients
    assert ingredient.name == backbone and "apache" in ingredient.terms
    assert share(file, FRESH, "good") >= 0.85 and share(file, map(marked, range(9)), None) == 1


def test_the_teacher_inspects_by_its_embedding(teacher, tmp_path, sample_photos):
    classifier = classify(examples=save(tmp_path, FRESH[:4]), model=teacher).classifier
    assert list(labels(classifier, [FRESH[0], sample_photos / "chelsea.png"])) == ["good", None]


def test_verify_and_bench_take_the_file_and_see_a_changed_one(shipped, good, tmp_path):
    files = [made.file for made in shipped.exported]
    assert all(verify(file, good).ok for file in files)
    (outcome,) = bench([files[1]], runs=2).results
    assert outcome.ok and outcome.measured.image.p50_ms > 0 and outcome.measured.text is None

    model = onnx.load(files[0])
    last = next(node for node in reversed(model.graph.node) if node.op_type == "Conv")
    source = next(node for node in model.graph.node if node.output[0] == last.input[2])
    bias = next(x for x in model.graph.initializer if x.name == source.input[0])
    bias.raw_data = (np.frombuffer(bias.raw_data, np.int32) + 3000).tobytes()
    onnx.save(model, changed := tmp_path / "changed.onnx")
    assert "checksum" in verify(changed).faults[0]
    stated = read_card(changed).checksum.encode()
    changed.write_bytes(changed.read_bytes().replace(b'"%b"' % stated, b'"00000000"'))
    write_checksum(changed)
    assert "bias" in verify(changed).faults[0]
    assert "scores" in bench([changed], backend="onnx", runs=2).results[0].measured.golden.faults[0]


@pytest.mark.parametrize(
    ("change", "moved"),
    [
        (lambda x: x, set()),
        (lambda x: ImageEnhance.Brightness(x).enhance(1.3), {"brightness"}),
        (lambda x: x.filter(ImageFilter.GaussianBlur(1.5)), {"sharpness", "difference"}),
    ],
)
def test_drift_names_what_moved_and_ignores_a_few_defects(shipped, tmp_path, change, moved):
    frames = save(tmp_path, map(change, [*FRESH[:24], *map(marked, range(6))]))
    found = drift(shipped.exported[0].file, frames)
    assert found.drifted == bool(moved) and found.flagged >= 6
    assert moved <= {shift.trait for shift in found.shifts if shift.moved}


def test_the_examples_themselves_have_not_drifted(shipped, good):
    assert not drift(shipped.exported[0].file, good).drifted
