import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clipdiet.errors import InputError
from clipdiet.pipeline.index import index
from clipdiet.pipeline.search import search
from clipdiet.runtime import Index
from clipdiet.runtime.catalogue import Catalogue


def best(gallery, text=None, **options):
    return Path(search(gallery, text, k=1, **options).hits[0].path).name


def test_a_refresh_touches_only_what_changed(photos, tmp_path):
    gallery = tmp_path / "gallery"
    assert index(photos, gallery).added == 21
    assert (best(gallery, "a cat"), best(gallery, image=photos / "coins.png")) == (
        "chelsea.png",
        "coins.png",
    )
    assert index(photos, gallery).added == 0

    (photos / "chelsea.png").rename(photos / os.fsdecode(b"caf\xe9.PNG"))
    shutil.move(photos / "coffee.png", photos / "moon.png")
    (photos / "broken.jpg").write_text("no photo")
    result = index(photos, gallery)
    assert (result.photos, result.added, result.removed) == (20, 2, 2)
    assert [Path(file.path).name for file in result.skipped] == ["broken.jpg"]
    assert (best(gallery, "a cat"), best(gallery, "a cup of coffee")) == (
        os.fsdecode(b"caf\xe9.PNG"),
        "moon.png",
    )
    assert len(search(gallery, "a cat", k=1000).hits) == 20


def test_an_absent_drive_is_not_a_deletion(photos, tmp_path):
    for name, photo in {
        "mounted": "chelsea.png",
        "linked": "coffee.png",
        "deleted": "moon.png",
    }.items():
        (photos / name / "album").mkdir(parents=True)
        (photos / photo).rename(photos / name / "album" / photo)
    (photos / "linked").rename(tmp_path / "drive")
    (photos / "linked").symlink_to(tmp_path / "drive")
    assert index(photos, tmp_path / "gallery").photos == 21
    for folder in (photos / "mounted/album", tmp_path / "drive", photos / "deleted"):
        shutil.rmtree(folder)
    result = index(photos, tmp_path / "gallery")
    assert result.removed == 1
    assert {Path(file.path).name for file in result.skipped} == {"chelsea.png", "coffee.png"}
    shutil.rmtree(photos)
    with pytest.raises(InputError, match="no such folder"):
        index(photos, tmp_path / "gallery")
    assert len(Index.open(tmp_path / "gallery")) == 20


def test_a_second_folder_joins_the_first(photos, tmp_path):
    (more := tmp_path / "photos-2").mkdir()
    (photos / "chelsea.png").rename(more / "cat.png")
    assert [index(folder, tmp_path / "gallery").photos for folder in (more, photos, more)] == [
        1,
        21,
        21,
    ]


@pytest.mark.parametrize(("owner", "method"), [(Index, "add"), (Catalogue, "stamp")])
def test_a_stop_between_the_two_stores_loses_nothing(photos, tmp_path, monkeypatch, owner, method):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(owner, method, lambda *arguments: 1 / 0)
        index(photos, tmp_path / "gallery")
    assert index(photos, tmp_path / "gallery").photos == 21
    assert best(tmp_path / "gallery", "a cat") == "chelsea.png"


def test_a_gallery_outlives_its_bundle(photos, bundle, tmp_path):
    index(photos, tmp_path / "gallery", bundle)
    before = search(tmp_path / "gallery", "a cat")
    shutil.rmtree(bundle)
    (tmp_path / "gallery").rename(tmp_path / "moved")
    assert (
        search(tmp_path / "moved", "a cat")
        == before
        == search(tmp_path / "moved", "a cat", backend="tflite")
    )


def test_the_teacher_indexes_and_the_student_asks(photos, teacher, tmp_path):
    index(photos, tmp_path / "gallery", teacher)
    assert (
        best(tmp_path / "gallery", "a cat", model="starter")
        == best(tmp_path / "gallery", "a cat")
        == "chelsea.png"
    )
    with pytest.raises(InputError, match="image tower"):
        index(photos, tmp_path / "gallery", "starter")


def test_another_code_size_is_trained_on_the_folder(photos, tmp_path):
    with pytest.raises(InputError, match="256 photos"):
        index(photos, tmp_path / "gallery", code_bytes=16)
    assert not (tmp_path / "gallery").exists()
    for i, cells in enumerate(np.random.default_rng(0).integers(0, 256, (240, 3, 3, 3), np.uint8)):
        Image.fromarray(cells).save(photos / f"{i}.png")
    assert index(photos, tmp_path / "gallery", code_bytes=16).code_bytes == 16
    assert best(tmp_path / "gallery", "a cat") == "chelsea.png"
    with pytest.raises(InputError, match="16-byte codes"):
        index(photos, tmp_path / "gallery", code_bytes=64)
