"""The C library's resize, tokenizer and encoder against Python's. tests/runtime/index has more."""

import json
import shutil
import struct
import subprocess
import sys
import unicodedata
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from clipdiet.distill.corpus.names import common_names, misspelt
from clipdiet.errors import InputError
from clipdiet.quant.towers import Towers
from clipdiet.runtime import Index, Updates, load_pixels
from clipdiet.runtime.bundle import STARTER
from clipdiet.runtime.model import text_feeds
from clipdiet.runtime.pq.codebook import aligned
from tests.c_library import program
from tests.sentences import AWKWARD
from tests.vectors import draw


def resize(library, pixels, size, padding=0, *kind):
    height, width, channels = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (0, padding)))
    reply = library.call(
        "resize", width, height, rows.shape[1], channels, size, *kind, data=rows.tobytes()
    )
    return np.frombuffer(reply, np.uint8).reshape(size, size, 3)


@pytest.mark.parametrize(
    "shape", [(1, 1), (224, 224), (100, 37), (225, 900), (1001, 223), (3, 4000)]
)
def test_resize_equals_python_s(library, shape):
    rgba = np.random.default_rng(0).integers(0, 256, (*shape, 4), np.uint8)
    expected = load_pixels(Image.fromarray(rgba[..., :3]), 224)
    np.testing.assert_array_equal(resize(library, rgba[..., :3], 224), expected)
    np.testing.assert_array_equal(resize(library, rgba, 224, padding=12), expected)
    bilinear = load_pixels(Image.fromarray(rgba[..., :3]), 224, "bilinear")
    np.testing.assert_array_equal(resize(library, rgba, 224, 0, 1), bilinear)


def test_resize_refuses_what_is_no_picture(library):
    for shape in ((4, 0, 3), (4, 4, 2)):
        with pytest.raises(InputError):
            resize(library, np.zeros(shape, np.uint8), 8)


def tokenize(library, text):
    data = (text if isinstance(text, bytes) else text.encode()) + b"\0"
    return np.frombuffer(library.call("tokenize", len(data), data=data), np.int32).tolist()


def python_ids(model, text):
    (ids,), (length,) = model.tokenizer([text])
    return ids[:length].tolist()


def test_the_golden_vectors(library, starter):
    golden = STARTER / "golden"
    picture = np.asarray(Image.open(golden / "picture.png"))
    assert (
        resize(library, picture, starter.image_size).tobytes()
        == (golden / "pixels.u8").read_bytes()
    )
    library.call("text", STARTER)
    for sentence in json.loads((golden / "expected.json").read_text())["sentences"]:
        assert tokenize(library, sentence["cleaned"]) == sentence["ids"]
        zero_point = starter.manifest.text.output.zero_point
        data = bytes(sentence["embedding"])
        vector = np.frombuffer(library.call("unit", len(data), zero_point, data=data), np.float32)
        np.testing.assert_allclose(vector, starter.encode_texts([sentence["text"]])[0], atol=1e-6)


def test_the_text_tower_s_inputs_equal_python_s(library, starter):
    library.call("text", STARTER)
    table = Towers.load(STARTER).embeddings
    for text, feed in zip(AWKWARD, text_feeds(AWKWARD, starter.tokenizer, table), strict=True):
        data = text.encode() + b"\0"
        inputs = library.call("inputs", len(data), data=data)
        assert inputs == feed["tokens"].tobytes() + feed["mask"].tobytes(), text


def test_every_character_is_cleaned_and_split_as_in_python(library, starter):
    library.call("text", STARTER)
    assigned = [
        c
        for c in map(chr, range(1, sys.maxunicode))
        if unicodedata.category(c) not in ("Cn", "Cs", "Co")
    ]
    # Accents that compose with the letter before them are among what the library leaves out.
    for character in assigned[:1500] + assigned[1500::53]:
        text = f"x1{character}2 q{character}q"
        if unicodedata.is_normalized("NFC", text) and character not in "ÂÃ":
            assert tokenize(library, text) == python_ids(starter, text), ascii(character)


def test_any_plain_text_is_split_as_in_python(library, starter):
    library.call("text", STARTER)

    @settings(max_examples=150)
    @given(st.text("abdelmrstvDOG'’.!-  \t\n019日🙂", max_size=200))
    def check(text):
        assert tokenize(library, text) == python_ids(starter, text)

    check()


def test_typos_are_mended_as_in_python(library, starter):
    library.call("text", STARTER)
    names = common_names()[::9]
    typed = [misspelt(name, seed=7) for name in names]
    found = [tokenize(library, text) for text in typed]
    assert found == [python_ids(starter, text) for text in typed]
    assert (
        np.mean([ids == python_ids(starter, x) for ids, x in zip(found, names, strict=True)]) > 0.8
    )


def test_bytes_that_are_not_utf_8_become_the_replacement_character(library, starter):
    library.call("text", STARTER)
    for broken in (b"\xff", b"\xe2\x82", b"\xed\xa0\x80", b"\xe0\x80\x80"):
        assert tokenize(library, b"a " + broken) == python_ids(starter, "a \ufffd")


def test_encoding_equals_python_s(library, starter, sample_photos):
    vectors = np.vstack([starter.encode_images(sorted(sample_photos.iterdir())), draw(30, 512)])
    library.call("codebook", STARTER)
    reply = library.call("encode", *vectors.shape, data=vectors.tobytes())
    # The two add in different orders, so a near tie may fall either way.
    assert (
        np.mean(np.frombuffer(reply, np.uint8) == starter.codebook.encode(vectors).ravel()) > 0.995
    )


def test_a_table_with_a_row_for_each_token_needs_no_map(library, starter, tmp_path):
    shutil.copy(STARTER / "tokenizer.bin", tmp_path)
    Towers.load(STARTER).embeddings.tofile(tmp_path / "tokens.i8")
    replies = []
    for folder in (STARTER, tmp_path):
        library.call("text", folder)
        replies.append(library.call("inputs", 12, data=b"a xylophone\0"))
    assert replies[0] == replies[1]


def test_damaged_text_files_are_refused(library, tmp_path):
    for name in (names := ("tokenizer.bin", "tokens.i8", "token_rows.u16")):
        for intact in names:
            shutil.copy(STARTER / intact, tmp_path)
        (tmp_path / name).write_bytes((STARTER / name).read_bytes()[:-1])
        with pytest.raises(InputError, match="damaged"):
            library.call("text", tmp_path)


def test_fuzzed_files_break_no_loader(codebook, tmp_path, small_limits, pytestconfig):
    seed, work = tmp_path / "seed", tmp_path / "work"
    with Index.create(seed, codebook) as index:
        index.add(np.arange(600), draw(600))
        index.updates = Updates(100, 0.3)
        index.add(np.arange(580, 680), draw(100, seed=1)[:, ::-1])
        index.add(np.arange(670, 730), draw(60, seed=3)[:, ::-1])
        index.add([3, 700, 701], draw(3, seed=2))
        index.remove([5, 700])
        assert index.drift().generations == 2
    (seed / "updates.sqlite").unlink()  # The C library does not read it.
    # A tokenizer small enough that damage often falls on what a sentence uses.
    pairs = np.array([68 << 16 | 69, 72 << 16 | 339, 85 << 16 | 340], "<u4")
    runs = np.array([0, 32 << 2 | 3, 33 << 2, 48 << 2 | 2, 58 << 2 | 1], "<u4")
    arrays = pairs, np.array([512, 513, 514], "<u2"), runs, np.array([73, 105, 0, 0], "<u4")
    header = struct.pack("<8s5I", b"CDTOKENS", 1, 517, 3, 5, 1)
    body = b"".join(map(aligned, [header, *(array.tobytes() for array in arrays)]))
    (seed / "tokenizer.bin").write_bytes(body + struct.pack("<I", zlib.crc32(body)))
    (seed / "tokens.i8").write_bytes(bytes(100 * 4))
    (seed / "token_rows.u16").write_bytes((np.arange(517, dtype="<u2") % 100).tobytes())
    (seed / "words.txt").write_text("dog\npizza\npita\npi\n")
    work.mkdir()
    command = [*program("c-sanitized", "fuzz.c"), seed, work, pytestconfig.getoption("fuzz_rounds")]
    opened, refused = map(
        int, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    )
    assert min(opened, refused) > (opened + refused) / 10
