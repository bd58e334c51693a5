import shutil
from itertools import chain
from pathlib import Path

import pytest

from clipdiet.errors import InputError
from clipdiet.gallery.video.reader import Video
from clipdiet.pipeline.index import index
from clipdiet.pipeline.predictor import train_predictor
from clipdiet.pipeline.search import search
from tests.videos import film, pan

SCENES = {"a cat": "chelsea.png", "a cup of coffee": "coffee.png", "a rocket": "rocket.jpg"}


def scenes(photos, frames=30, share=0.05):
    return chain.from_iterable(pan(photos / name, frames, share) for name in SCENES.values())


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    return tmp_path / "clips"


@pytest.mark.parametrize(
    ("name", "codec", "predictor"),
    [("a.MP4", "libx264", None), ("a.mkv", "libx264", "lstm"), ("a.m2ts", "libx264", None)],
)
def test_each_scene_is_one_hit_with_its_time(
    sample_photos, clips, tmp_path, name, codec, predictor
):
    path, gallery = film(clips / name, scenes(sample_photos), codec=codec), tmp_path / "gallery"
    result = index(path, gallery, predictor=predictor)
    assert (result.photos, result.videos) == (0, 1) and 3 <= result.frames < 18
    for number, query in enumerate(SCENES):
        hits = search(gallery, query).hits
        assert len(hits) == 3 and hits[0].path == str(path)
        assert (hits[0].start, hits[0].end) == (3 * number, 3 * number + 3)
        with Video.open(str(path)) as video:
            shown = video.frame_at(3 * number + 2.5)
        assert search(gallery, image=shown).hits[0].start == 3 * number


def test_videos_live_among_photos(photos, tmp_path):
    gallery, path = tmp_path / "gallery", film(photos / "trip.mov", scenes(photos))
    assert index(photos, gallery).added == 22
    video, photo = sorted(search(gallery, "a cat", k=2).hits, key=lambda hit: hit.start is None)
    assert (video.path, photo.path) == (str(path), str(photos / "chelsea.png"))
    assert video.score == pytest.approx(photo.score, abs=0.02)

    path = path.rename(photos / "<b>.mov")
    assert index(photos, gallery).moved == 1
    search(gallery, "a cat", k=2, html=tmp_path / "sheet.html")
    page = (tmp_path / "sheet.html").read_text()
    assert page.count("<img") == 2 and "&lt;b&gt;.mov</bdi> 0:00.0 to 0:03.0" in page

    film(path, pan(photos / "moon.png", 10))
    assert index(photos, gallery).frames < 3 and search(gallery, "a cat", k=2).hits[1].end is None
    path.unlink()
    result = index(photos, gallery)
    assert (result.removed, result.videos, result.frames) == (1, 0, 0)


def test_a_damaged_video_is_kept_and_listed(sample_photos, clips, tmp_path, monkeypatch):
    whole = film(clips / "whole.mp4", scenes(sample_photos)).read_bytes()
    for name, options in {"cut.mp4": {"movflags": "faststart"}, "cut.mkv": {}}.items():
        content = film(clips / name, scenes(sample_photos), **options).read_bytes()
        (clips / name).write_bytes(content[: len(content) * 2 // 3])
    (clips / "rotten.mp4").write_bytes(whole[:3000] + bytes(1000) + whole[4000:])
    (clips / "headless.mp4").write_bytes(whole[: len(whole) // 2])
    (clips / "empty.mov").touch()
    (clips / "playlist.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    gallery = tmp_path / "gallery"
    result = index(clips, gallery)
    assert {Path(f.path).stem for f in result.skipped} == {"headless", "empty", "playlist"}
    assert {Path(f.path).name: f.reason.split()[0] for f in result.damaged} == {
        "cut.mp4": "breaks",
        "cut.mkv": "breaks",
        "rotten.mp4": "damaged",
    }
    cats = search(gallery, "a cat", k=3).hits
    assert {(Path(hit.path).name, hit.start) for hit in cats} == {
        (name, 0) for name in ("whole.mp4", "cut.mp4", "cut.mkv")
    }
    rockets = search(gallery, "a rocket", k=2).hits
    assert {(Path(hit.path).stem, hit.start) for hit in rockets} == {("whole", 6), ("rotten", 6)}
    with monkeypatch.context() as patch:
        patch.setattr(Video, "open", None)
        again = index(clips, gallery)
    assert (set(again.skipped), set(again.damaged)) == (set(result.skipped), set(result.damaged))
    (clips / "cut.mp4").write_bytes(whole)
    assert len(index(clips, gallery).damaged) == 2
    with pytest.raises(InputError, match="not a whole video"):
        index(clips / "headless.mp4", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_a_slide_is_a_hit_for_as_long_as_it_is_held(sample_photos, clips, tmp_path):
    cat, coffee, rocket = (next(pan(sample_photos / name, 1)) for name in SCENES.values())
    path = film(clips / "a.mkv", [cat, cat, coffee, rocket], times=[0, 5, 5.2, 40])
    index(path, tmp_path / "gallery")
    hits = [search(tmp_path / "gallery", query).hits[0] for query in SCENES]
    assert [(hit.start, hit.end) for hit in hits] == [(0, 5.2), (5.2, 40), (40, 40.1)]


def test_settings_last_and_a_migration_takes_the_videos_along(photos, clips, tmp_path, teacher):
    gallery = tmp_path / "gallery"
    shutil.copy(photos / "moon.png", clips)
    index(clips, gallery, fps=0.2)
    film(clips / "a.mp4", scenes(photos))
    assert index(clips, gallery).frames == 2
    assert index(clips, gallery, teacher, migrate=True).frames == 2
    assert search(gallery, "a cup of coffee", model=teacher).hits[0].start == 5


def test_a_predictor_is_trained_on_the_user_s_videos(sample_photos, clips, tmp_path):
    film(clips / "a.mp4", scenes(sample_photos, 40, 0.7), rate=2)
    trained = train_predictor(clips, tmp_path / "mine.f16")
    assert list(trained.bytes_a_frame) == ["previous", "lstm", "trained"]
    index(clips, tmp_path / "gallery", predictor=trained.file)
    Path(trained.file).unlink()
    assert 40 > search(tmp_path / "gallery", "a cup of coffee").hits[0].time >= 20
    with pytest.raises(InputError, match="will not be replaced"):
        train_predictor(clips, clips / "a.mp4")
    with pytest.raises(InputError, match="training needs 20"):
        train_predictor(film(clips / "b.mp4", scenes(sample_photos, 2)), tmp_path / "mine.f16")
