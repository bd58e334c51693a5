import os

import pytest

from clipdiet.errors import InputError
from clipdiet.storage import replacing, replacing_folder


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a") as file:
        file.write(b"new")
        raise ZeroDivisionError
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "old"


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    target = tmp_path / "target"
    with replacing_folder(target) as fresh:
        (fresh / "first").touch()
    with pytest.raises(ZeroDivisionError), replacing_folder(target) as fresh:
        (fresh / "second").touch()
        raise ZeroDivisionError
    assert os.listdir(target) == ["first"]
    with replacing_folder(target) as fresh:
        (fresh / "third").touch()
        with pytest.raises(InputError, match="another process"), replacing_folder(target):
            pass
    assert os.listdir(target) == ["third"] and os.listdir(tmp_path) == ["target"]


def test_a_kill_between_the_two_renames_is_undone(tmp_path):
    (tmp_path / ".target.clipdiet-partial/old").mkdir(parents=True)
    (tmp_path / ".target.clipdiet-partial/old/good").touch()
    with pytest.raises(ZeroDivisionError), replacing_folder(tmp_path / "target"):
        raise ZeroDivisionError
    assert os.listdir(tmp_path / "target") == ["good"]


def test_a_private_folder_stays_private(tmp_path):
    (tmp_path / "target").mkdir(0o700)
    with replacing_folder(tmp_path / "target"):
        pass
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o700


def test_the_current_folder_is_not_swapped_away(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Name a folder inside"), replacing_folder(tmp_path):
        pass
