"""examples/web in headless Chromium, against the Python runtime."""

import json
import shutil
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from clipdiet.export.search_onnx import write_lookup
from clipdiet.runtime import Index
from clipdiet.runtime.pixels import load_pixels
from tests.sentences import AWKWARD
from tests.vocabularies import FOLLOWED, TEXTS, bundle_with, unigram

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
NPM = shutil.which("npm")
pytestmark = pytest.mark.skipif(not (CHROMIUM and NPM), reason="needs chromium and npm")

EXAMPLE = Path(__file__).parents[2] / "examples" / "web"
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
STEPS = ("Pixels", "Cleaned texts", "Token ids", "Image embedding", "Text embeddings")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "web"
    installed = shutil.ignore_patterns("bundle", "node_modules", "package-lock.json")
    shutil.copytree(EXAMPLE, folder, ignore=installed)
    install = [NPM, "install", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(install, cwd=folder, check=True, timeout=600)
    return folder


@pytest.fixture(scope="module")
def address(site):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        flags = [f"--disable-{feature}" for feature in QUIET]
        with playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as launched:
            yield launched


@pytest.fixture
def served(site, exported):
    """The page's bundle, which a test may change before it calls `visit`."""
    yield shutil.copytree(exported, site / "bundle")
    shutil.rmtree(site / "bundle")


@pytest.fixture
def visit(browser, address, served):
    def load():
        page.goto(address)
        page.wait_for_selector("#golden li, #error:not(:empty)")
        return page

    with browser.new_page() as page:
        page.set_default_timeout(120_000)
        yield load


def failed_steps(page):
    lines = page.locator("#golden li").all_inner_texts()
    assert tuple(line.split(":")[0] for line in lines) == STEPS
    return [step for step, line in zip(STEPS, lines, strict=True) if ": passed" not in line]


def choose(page, paths):
    page.set_input_files("#photos", paths)
    page.wait_for_selector("#status:has-text('Type what to look for')")


def search(page, query):
    page.fill("#query", query)
    page.wait_for_selector(f"#status:has-text('“{query}”')")
    scores = page.locator("#hits data").evaluate_all("all => all.map(data => +data.value)")
    return page.locator("#hits span").all_text_contents(), scores


def assert_searches_as_python(page, starter, codebook, sample_photos, tmp_path):
    # Python decodes a large JPEG at a reduced size, which gives slightly other pixels.
    # Chromium applies the grey profile of page.png up to 2 of 255 differently.
    paths = sorted(path for path in sample_photos.glob("*.png") if path.name != "page.png")
    choose(page, paths)
    with Index.create(tmp_path / "index", codebook) as index:
        index.add(np.arange(len(paths)), starter.encode_images(paths))
        for query, first in (("a cat", "chelsea.png"), ("a cup of coffee", "coffee.png")):
            scores, ids = index.search(starter.encode_texts([query]), k=len(paths))
            names, shown = search(page, query)
            wanted = {paths[i].name: score for i, score in zip(ids[0], scores[0], strict=True)}
            assert names[0] == first and shown == sorted(shown, reverse=True)
            # The index rounds its tables to integers, so a near tie may fall the other way.
            assert dict(zip(names, shown, strict=True)) == pytest.approx(wanted, abs=1e-4)


def test_the_page_searches_as_python_does(visit, starter, sample_photos, tmp_path):
    page = visit()
    requests = []
    assert failed_steps(page) == []
    page.on("request", lambda request: requests.append(request.url))
    assert_searches_as_python(page, starter, starter.codebook, sample_photos, tmp_path)
    assert requests and all(url.startswith("blob:") for url in requests)


def test_no_token_rows_and_no_trellis(visit, served, starter, sample_photos, tmp_path):
    manifest = json.loads((served / "manifest.json").read_text())
    del manifest["files"]["token_rows.u16"]
    (served / "manifest.json").write_text(json.dumps(manifest))
    table = np.fromfile(served / "tokens.i8", np.int8)
    rows = np.fromfile(served / "token_rows.u16", "<u2")
    table.reshape(rows.max() + 1, -1)[rows].tofile(served / "tokens.i8")
    (served / "token_rows.u16").unlink()
    codebook = replace(starter.codebook, fine=replace(starter.codebook.fine, signed=False))
    codebook.save(served)
    write_lookup(codebook, served / "lookup.onnx")
    assert_searches_as_python(visit(), starter, codebook, sample_photos, tmp_path)


def test_token_ids_and_codes_equal_pythons(visit, starter, sample_photos):
    texts = [
        *AWKWARD,
        "&lt;b&gt; <i>x</i> &#233; &amp;amp; &nbsp;",
        "cafe\u0301 \x00 nul",
        "a" * 99,
    ]
    vectors = starter.encode_images(sorted(sample_photos.glob("*.png")))
    ids, codes, hits = visit().evaluate(
        """async ([texts, vectors]) => {
            const bundle = await (await import("./bundle.js")).openBundle("bundle");
            const codes = vectors.map(bundle.encode);
            const large = Array(40000).fill(codes[0]).with(39000, codes[1]);
            const hits = await bundle.search(Float32Array.from(vectors[1]), large, 2);
            return [texts.map(bundle.tokenize), codes.map((code) => [...code]), hits];
        }""",
        [texts, vectors.tolist()],
    )
    assert ids == [row[:n].tolist() for row, n in zip(*starter.tokenizer(texts), strict=True)]
    assert codes == starter.codebook.encode(vectors).tolist()
    assert len(hits) == 2 and hits[0]["row"] == 39000


@pytest.mark.parametrize("kind", ["bicubic", "bilinear"])
def test_photos_are_upright_and_over_white(visit, sample_photos, tmp_path, kind):
    with Image.open(sample_photos / "chelsea.png") as cat:
        photo = cat.resize((301, 200))
        paths = [tmp_path / "clear.png", tmp_path / "plain.webp"]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation], exif.endian = orientation, "<>"[orientation % 2]
        for suffix in ("jpg", "png", "webp"):
            paths.append(tmp_path / f"{orientation}.{suffix}")
            photo.save(paths[-1], exif=exif, lossless=True)
    photo.save(paths[1], lossless=True)
    photo.putalpha(Image.linear_gradient("L").resize(photo.size))
    photo.save(paths[0])
    page = visit()
    choose(page, paths)
    found = page.locator("#photos").evaluate(
        """async ({ files }, kind) => {
            const { decode } = await import("./decode.js");
            const { resize } = await import("./pixels.js");
            const bitmaps = await Promise.all([...files].map(decode));
            return bitmaps.map((bitmap) => resize(bitmap, 224, kind).join());
        }""",
        kind,
    )
    for path, values in zip(paths, found, strict=True):
        difference = np.array(values.split(","), int) - load_pixels(path, 224, kind).ravel()
        rounded = path.suffix == ".jpg" or path.stem == "clear"
        assert np.abs(difference).max() <= (3 if rounded else 0), path.name


def test_names_stay_text_and_unreadable_files_are_listed(visit, sample_photos, tmp_path):
    name, broken = '"><img src=x onerror=alert(1)>&amp;猫.png', "<b>broken.jpg"
    shutil.copy(sample_photos / "chelsea.png", tmp_path / name)
    (tmp_path / broken).write_bytes(b"not a photo")
    page = visit()
    choose(page, [tmp_path / broken, tmp_path / name])
    assert search(page, "<b>a cat")[0] == [name]
    assert broken in page.inner_text("#skipped")
    assert page.locator("img").count() == 1 and page.locator("b").count() == 0


@pytest.mark.parametrize("step", STEPS)
def test_a_damaged_golden_vector_fails_its_step(visit, served, step):
    expected = json.loads((served / "golden/expected.json").read_text())
    pixels = bytearray((served / "golden/pixels.u8").read_bytes())
    sentence = expected["sentences"][3]
    match step:
        case "Pixels":
            pixels[-1] ^= 1
        case "Cleaned texts":
            sentence["cleaned"] += "s"
        case "Token ids":
            sentence["ids"][1] += 1
        case "Image embedding":
            expected["picture"]["embedding"][0] ^= 64
        case "Text embeddings":
            sentence["embedding"][0] ^= 64
    (served / "golden/pixels.u8").write_bytes(pixels)
    (served / "golden/expected.json").write_text(json.dumps(expected))
    page = visit()
    # One step in one pixel is enough to change how the tower rounds.
    assert set(failed_steps(page)) - ({"Image embedding"} if step == "Pixels" else set()) == {step}
    assert page.is_disabled("#photos") and "golden vectors fail" in page.inner_text("#error")


def test_a_missing_file_is_named(visit, served):
    (served / "text.onnx").unlink()
    assert "bundle/text.onnx is missing" in visit().inner_text("#error")


def test_a_version_1_bundle_is_refused(visit, served):
    manifest = json.loads((served / "manifest.json").read_text())
    (served / "manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))
    assert "has version 1, and this page reads only versions 2 and 3" in visit().inner_text(
        "#error"
    )


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_page_follows_the_bundles_text_input(visit, served, name):
    shutil.rmtree(served)
    tokenizer = bundle_with(FOLLOWED[name](), served).read_vocabulary().tokenizer()
    page = visit()
    assert failed_steps(page) == []
    ids = page.evaluate(
        """async (texts) => {
            const bundle = await (await import("./bundle.js")).openBundle("bundle");
            return texts.map(bundle.tokenize);
        }""",
        TEXTS,
    )
    assert ids == [row[:n].tolist() for row, n in zip(*tokenizer(TEXTS), strict=True)]


def test_a_tokenizer_that_the_page_cannot_follow_is_named(visit, served):
    shutil.rmtree(served)
    bundle_with(unigram(), served)
    assert "cannot follow the bundle's Unigram tokenizer" in visit().inner_text("#error")
