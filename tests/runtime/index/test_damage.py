"""Damage to an index gives the right answer or an error, and a repair drops only what it must."""

import gc
import os
import re
import shutil
import sqlite3
import sys
import zlib
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from clipdiet.errors import Damaged, InputError
from clipdiet.runtime import Index, Updates
from clipdiet.runtime.index import journal
from clipdiet.runtime.index.snapshot import Snapshot
from clipdiet.runtime.kernel import crc32
from tests.c_library import COpener
from tests.vectors import draw

QUERIES = draw(2, kind="text", seed=5)
EVERY_ID = np.arange(800)


@pytest.fixture
def folder(codebook, tmp_path, small_limits):
    """An index with partitions, dead rows, three generations, a journal and a backlog."""
    with Index.create(tmp_path / "index", codebook) as index:
        index.add(np.arange(400), draw(400))
        index.updates = Updates(100, 0.3)
        index.add(np.arange(380, 480), draw(100, seed=1)[:, ::-1])
        index.add(np.arange(470, 570), draw(100, seed=2)[:, ::-1])
        index.add(np.arange(560, 600), draw(40, seed=3)[:, ::-1])
        index.add([3, 500, 590, 700], draw(4, seed=4))
        index.remove([5, 390, 501, 591])
        assert index.drift().generations == 3
    return tmp_path / "index"


def files(folder):
    return sorted(p for p in folder.rglob("*") if p.is_file() and p.suffix != ".lock")


def contents(folder):
    return {path: path.read_bytes() for path in files(folder)}


def flip(path, bit):
    """In place, as rot does it: a reader's mapping sees the change."""
    with path.open("r+b") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


@contextmanager
def flipped(path, bit):
    flip(path, bit)
    yield
    flip(path, bit)


def places(path, count):
    """Seeded bits all over the file, with some in its header and the very last."""
    bits = 8 * path.stat().st_size
    rng = np.random.default_rng(0)
    return [
        *rng.integers(bits, size=count),
        *rng.integers(min(bits, 512), size=count // 3),
        bits - 1,
    ]


def rot(path):
    flip(path, 8 * (path.stat().st_size // 2) if path.suffix != ".sqlite" else 0)


def test_the_checksum_is_zlib_s():
    data = memoryview(np.random.default_rng(0).bytes(70_000))
    for size in (*range(600), 4096, 69_997):
        assert crc32(data[3 : 3 + size]) == zlib.crc32(data[3 : 3 + size])


def test_no_search_answers_from_a_flipped_bit(opener, folder):
    searched = [path for path in files(folder) if path.suffix != ".sqlite"]
    assert {path.suffix for path in searched} == {".u8", ".bin", ".log", ".segment", ".dead"}
    for path in searched:
        for bit in places(path, 45 if opener is Index else 6):
            with flipped(path, bit), pytest.raises(Damaged), opener.open(folder) as index:
                index.search(QUERIES)
    with opener.open(folder) as index:
        assert (index.search(QUERIES)[1] >= 0).all()


def test_a_check_names_the_file_though_the_index_was_open_before(folder):
    with Index.open(folder) as index:
        expected = index.search(QUERIES)
        for path in files(folder):
            rot(path)
            with pytest.raises(Damaged, match=re.escape(path.name)):
                index.check()
            if path.suffix == ".segment":
                with pytest.raises(Damaged):
                    index.search(QUERIES)
            rot(path)
            index.check()
            np.testing.assert_array_equal(index.search(QUERIES), expected)


def test_segments_that_are_read_in_threads_are_all_checked(folder, monkeypatch):
    monkeypatch.setattr("clipdiet.runtime.index.snapshot._ROWS_FOR_THREADS", 1)
    Index.open(folder).search(QUERIES)
    for path in folder.glob("*.segment"):
        with flipped(path, 8 * 64), pytest.raises(Damaged, match=path.name):
            Index.open(folder).search(QUERIES)


def test_a_missing_file_is_damage(opener, folder):
    for path in files(folder):
        if path.suffix != ".sqlite":
            path.rename(folder / "aside")
            with pytest.raises(Damaged, match=re.escape(path.name) if opener is Index else None):
                opener.open(folder)
            (folder / "aside").rename(path)


def test_every_call_that_reads_a_segment_notices(folder):
    flip(min(folder.glob("*.segment")), 8 * 64)
    before = contents(folder)
    calls = [
        lambda index: index.add([1], draw(1)),
        lambda index: index.remove([1]),
        lambda index: index.search(QUERIES, allowed=[1]),
    ]
    for opener in (Index, COpener("c")):
        for call in calls:
            with opener.open(folder) as index, pytest.raises(Damaged):
                call(index)
    for call in (Index.ids, Index.compact, lambda i: i.contains([1]), lambda i: i.vectors([1])):
        with pytest.raises(Damaged):
            call(Index.open(folder))
    assert contents(folder) == before


def test_rot_after_the_first_use_gets_no_fresh_checksum(opener, codebook, tmp_path, small_limits):
    folder = tmp_path / "index"
    with opener.create(folder, codebook) as index:
        index.add(np.arange(40), draw(40))
        index.search(QUERIES)
        flip(next(folder.glob("*.segment")), 8 * 64)
        with pytest.raises(Damaged):
            index.add(np.arange(100, 200), draw(100))
        with pytest.raises(Damaged):
            index.search(QUERIES)
    with pytest.raises(Damaged):
        Index.merge(tmp_path / "merged", [folder])
    assert not (tmp_path / "merged").exists()


def backlog_rows(folder):
    with closing(sqlite3.connect(folder / "updates.sqlite")) as db:
        return [db.execute(f"SELECT * FROM {table}").fetchall() for table in ("state", "waiting")]


def test_a_flipped_bit_in_the_backlog_is_noticed_or_changes_nothing(folder):
    path = folder / "updates.sqlite"
    expected = backlog_rows(folder)
    noticed = 0
    whole = path.read_bytes()
    index = Index.open(folder)
    used = np.flatnonzero(np.frombuffer(whole, np.uint8))
    chosen = np.random.default_rng(0).choice(used, 300)
    for number, byte in enumerate([*range(100), *chosen, *used[used < 8192][-40:]]):
        with flipped(path, 8 * byte + (number + 1) % 8):
            try:
                index.check()
                assert backlog_rows(folder) == expected
            except Damaged as error:
                assert "updates.sqlite" in str(error)
                noticed += 1
            except InputError as error:
                pytest.fail(f"byte {byte}: {error}")
    assert noticed > 250


def test_a_damaged_waiting_vector_moves_no_codebook(folder):
    path = folder / "updates.sqlite"
    vector = backlog_rows(folder)[1][0][1]
    flip(path, 8 * path.read_bytes().index(vector))
    with Index.open(folder) as index:
        with pytest.raises(Damaged, match=r"updates\.sqlite"):
            index.add(np.arange(1000, 1100), draw(100)[:, ::-1])
        assert index.drift().generations == 3


def test_a_writer_that_knows_no_checksums_leaves_none_stale(folder):
    with closing(sqlite3.connect(folder / "updates.sqlite")) as db, db:
        db.execute("INSERT OR REPLACE INTO waiting VALUES (3, ?)", (draw(1).tobytes(),))
        db.execute("UPDATE state SET kept = kept + 1")
    Index.open(folder).check()


def test_a_check_writes_nothing(folder):
    (folder / "index.lock").unlink(missing_ok=True)
    before = contents(folder), folder.stat().st_mtime_ns
    Index.open(folder).check()
    assert (contents(folder), folder.stat().st_mtime_ns) == before


def test_a_repair_drops_what_is_damaged_and_brings_nothing_back(folder, codebook, tmp_path):
    snapshot = Snapshot.load(folder, codebook)
    vectors = Index.open(folder).vectors(EVERY_ID)
    names = [(x.segment_file, x.dead_file) for x in snapshot.journal.segments]
    owners = list(zip([*names, ()], snapshot.journal.generations, snapshot.parts, strict=True))
    for number, path in enumerate(files(folder)):
        copy = shutil.copytree(folder, tmp_path / str(number))
        rot(copy / path.relative_to(folder))
        if path.parent == folder and path.suffix in (".u8", ".bin", ".log"):
            before = contents(copy)
            with pytest.raises(Damaged, match=re.escape(path.name)):
                Index.repair(copy)
            assert contents(copy) == before
            continue
        expected = vectors.copy()
        for own, generation, part in owners:
            if path.name in own or path.parent.name == f"{generation}.codebook":
                expected[part.items()[0]] = np.nan
        with Index.repair(copy) as index, COpener("c").open(copy) as twin:
            index.check()
            assert not (copy / path.relative_to(folder)).exists()
            np.testing.assert_array_equal(index.vectors(EVERY_ID), expected)
            np.testing.assert_array_equal(twin.search(QUERIES), index.search(QUERIES))
            index.add(EVERY_ID, draw(800)[:, ::-1])
            index.check()
            np.testing.assert_array_equal(index.ids(), EVERY_ID)
            np.testing.assert_array_equal(twin.search(QUERIES), index.search(QUERIES))


def test_a_repair_leaves_a_sound_index_as_it_is(folder):
    before = contents(folder)
    Index.repair(folder).close()
    assert contents(folder) == before


def mapped(folder):
    return set(re.findall(rf"{re.escape(str(folder))}/\S+", Path("/proc/self/maps").read_text()))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_unmaps_every_file(folder):
    gc.disable()
    try:
        with Index.open(folder) as index:
            kept = index.search(QUERIES), index.ids(), index.vectors([1]), index.check()
            with suppress(InputError):
                index.search(QUERIES[:, 1:])
            assert mapped(folder)
        assert kept and not mapped(folder)
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_compacting_under_windows_s_rules_for_open_files(folder, monkeypatch):
    """A mapped file cannot be deleted, and at first a reader has the journal open."""
    unlink, replace, readers = os.unlink, os.replace, [1, 2]

    def strict_unlink(path):
        if str(path) in mapped(folder):
            raise PermissionError(path)
        unlink(path)

    def strict_replace(source, target):
        if Path(target).name == journal.JOURNAL_FILE and readers and readers.pop():
            raise PermissionError(target)
        replace(source, target)

    monkeypatch.setattr(os, "unlink", strict_unlink)
    monkeypatch.setattr(os, "replace", strict_replace)
    old = set(folder.glob("*.segment"))
    with Index.open(folder) as index:
        index.search(QUERIES)
        index.compact()
    assert not readers and not old & set(folder.glob("*.segment"))
