"""`search --in`, `--after` and `--before`, and the dates that they go by."""

import json
import os
import sqlite3
import time
from datetime import date, datetime
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from typer.testing import CliRunner

from clipdiet.cli import app
from clipdiet.errors import InputError
from clipdiet.gallery.dates import taken
from clipdiet.pipeline.index import index
from clipdiet.pipeline.search import search
from tests.pictures import dng, saved
from tests.videos import film, pan

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
ON_DISK, SHOT = datetime(2025, 5, 5, 5), datetime(2019, 7, 4, 23, 30, 15)
MODIFIED = int(ON_DISK.timestamp()) * 10**9
Tag = ExifTags.Base


def exif(original="2019:07:04 23:30:15"):
    fields = Image.Exif()
    fields[Tag.DateTime] = "2021:01:01 00:00:00"  # When it was edited.
    fields[ExifTags.IFD.Exif] = {Tag.DateTimeOriginal: original}
    return fields


def date_of(folder, name, content):
    (folder / name).write_bytes(content)
    return taken(str(folder / name), MODIFIED)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_exif_comes_before_the_name_and_the_time_of_editing(kind, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "IMG_20200101.img", kind, exif=exif().tobytes())
    assert taken(str(path), MODIFIED) == SHOT


@pytest.mark.parametrize("compressed", [False, True])
def test_jpeg_xl(compressed, tmp_path):
    body = bytes(4) + exif().tobytes()[6:]
    box = b"brobExif" + imagecodecs.brotli_encode(body) if compressed else b"Exif" + body
    content = (
        imagecodecs.jpegxl_encode(PIXELS, usecontainer=True) + (len(box) + 4).to_bytes(4) + box
    )
    assert date_of(tmp_path, "a.jxl", content) == SHOT


def test_raw(tmp_path):
    (path := tmp_path / "a.dng").write_bytes(dng(PIXELS, date="2019:07:04 23:30:15"))
    assert taken(str(path), MODIFIED) == SHOT
    assert date_of(tmp_path, "b.raf", b"FUJIFILMCCD-RAW " + exif().tobytes()) == SHOT


def test_a_screenshot_s_xmp(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    xmp = "<photoshop:DateCreated>2019-07-04T23:30:15+02:00</photoshop:DateCreated>"
    chunks.add_itxt("XML:com.adobe.xmp", xmp)
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png", pnginfo=chunks)
    assert taken(str(path), MODIFIED) == SHOT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("IMG_20190704_233015.jpg", SHOT),
        ("PXL_20190704_233015123.jpg", SHOT),
        ("Screenshot 2019-07-04 at 23.30.15.png", SHOT),
        ("Screenshot_2019-07-04-23-30-15.png", SHOT),
        ("20190704233015.jpg", SHOT),
        ("IMG-20190704-WA0001.jpg", datetime(2019, 7, 4)),
        ("2019070412_a3f.jpg", ON_DISK),
        ("20191399.jpg", ON_DISK),
        ("20990704.jpg", ON_DISK),
        ("holiday.jpg", ON_DISK),
    ],
)
def test_without_metadata_the_name_counts_and_then_the_disk(name, expected, tmp_path):
    assert date_of(tmp_path, name, saved(PIXELS, "JPEG")) == expected


def test_blank_or_damaged_metadata_is_passed_over(tmp_path):
    blank = saved(PIXELS, "JPEG", exif=exif("0000:00:00 00:00:00"))
    assert date_of(tmp_path, "a.jpg", blank) == datetime(2021, 1, 1)
    assert date_of(tmp_path, "b.jpg", saved(PIXELS, "JPEG", exif=b"Exif\0\0MM\0*bad")) == ON_DISK
    assert date_of(tmp_path, "c.mp4", b"no video") == ON_DISK


@pytest.fixture
def in_tokyo(monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_a_video_s_own_time_zone_comes_before_this_machine_s(in_tokyo, tmp_path):
    utc = {"creation_time": "2019-07-04T14:30:15Z"}
    apple = {"creation_time": "2019-07-05T06:30:15Z"}
    apple["com.apple.quicktime.creationdate"] = "2019-07-04T23:30:15-0700"
    for name, fields in (("a.mp4", utc), ("b.mov", apple)):
        frames = [Image.fromarray(PIXELS)] * 2
        film(tmp_path / name, frames, metadata=fields, movflags="use_metadata_tags")
        assert taken(str(tmp_path / name), MODIFIED) == SHOT


@pytest.fixture(scope="module")
def library(sample_photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    cat, rocket = (
        Image.open(sample_photos / x).convert("RGB") for x in ("chelsea.png", "rocket.jpg")
    )
    for name, picture, when in [
        ("pets/cat.jpg", cat, "2019:07:04 23:30:15"),
        ("pets/2020/cat2.jpg", cat.rotate(5), "2020:01:01 00:00:00"),
        ("pets and more/wide.jpg", cat.resize((900, 300)), "2020:06:30 12:00:00"),
        ("space/rocket.jpg", rocket, "2021:01:01 00:00:00"),
    ]:
        (folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / "photos" / name, exif=exif(when))
    fields = {"creation_time": "2020-03-15T12:00:00Z"}
    film(folder / "photos/space/launch.mp4", pan(sample_photos / "rocket.jpg", 3), metadata=fields)
    index(folder / "photos", folder / "gallery")
    return folder


def found(gallery, **scope):
    return {Path(hit.path).stem for hit in search(gallery, "a cat", k=1000, **scope).hits}


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        ({"after": "2020", "before": "2021"}, {"cat2", "wide", "launch"}),
        ({"after": "2020/6"}, {"wide", "rocket"}),
        ({"after": date(2019, 7, 4), "before": "20190705"}, {"cat"}),
        ({"before": "2019-07-04 23:30"}, set()),
        ({"before": datetime(2020, 1, 1, 0, 0, 0, 1)}, {"cat", "cat2"}),
        ({"within": "photos/pets"}, {"cat", "cat2"}),
        ({"within": ["photos/pets/2020/", "photos/space"]}, {"cat2", "rocket", "launch"}),
        ({"within": "photos/space", "before": "2021"}, {"launch"}),
        ({"within": "."}, {"cat", "cat2", "wide", "rocket", "launch"}),
    ],
)
def test_a_search_is_narrowed(library, scope, expected, monkeypatch):
    monkeypatch.chdir(library)
    assert found("gallery", **scope) == expected


def test_the_command_fills_k_from_the_files_that_are_left(library):
    narrowed = ["--in", str(library / "photos/space"), "--after", "2021"]
    arguments = ["search", str(library / "gallery"), "a cat", "-k1", "--json", *narrowed]
    (hit,) = json.loads(CliRunner().invoke(app, arguments).stdout)["hits"]
    assert Path(hit["path"]).name == "rocket.jpg"


@pytest.mark.parametrize(
    ("scope", "cause"),
    [
        ({"after": "04/07/2019"}, "year first"),
        ({"before": "2019-02-30"}, "--before 2019-02-30"),
        ({"after": "2020-01-01", "before": "2020-01-01"}, "give the next"),
        ({"within": "nowhere"}, "no such folder"),
        ({"within": "gallery"}, "holds nothing of it"),
    ],
)
def test_a_bad_scope_names_its_cause(library, scope, cause, monkeypatch):
    monkeypatch.chdir(library)
    with pytest.raises(InputError, match=cause):
        found("gallery", **scope)


def test_a_gallery_without_dates_reads_them_from_its_files(stored):
    (path := stored / "old.jpg").write_bytes(saved(PIXELS, "JPEG", exif=exif()))
    with sqlite3.connect(stored / "gallery/photos.sqlite") as db:
        db.execute("UPDATE photos SET path = ? WHERE id = 3", (os.fsencode(path),))
    db.close()
    assert found(stored / "gallery", before="2020") == {"old"}
