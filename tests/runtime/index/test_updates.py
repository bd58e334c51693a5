"""Codebook updates: stored codes keep their meaning, in Python and in C, whatever happens."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from clipdiet.data.metrics import agreement, top_k
from clipdiet.errors import InputError
from clipdiet.quant import train_classic_codebook
from clipdiet.runtime import Codebook, Index, Updates
from clipdiet.runtime.index.journal import Journal, codebook_folder
from tests.c_library import ROOT
from tests.vectors import draw

QUERIES = draw(300, kind="text", seed=5)


def shifted(count, seed=0):
    return draw(count, seed=10 + seed)[:, ::-1]


def updating(path, codebook, every=100, weight=0.3):
    index = Index.create(path, codebook)
    index.updates = Updates(every, weight)
    return index


def test_new_vectors_gain_and_old_codes_keep_their_meaning(codebook, tmp_path):
    old = draw(500, seed=3)
    new = shifted(5000)
    overlaps = []
    for name, updates in {"frozen": None, "updated": Updates()}.items():
        with Index.create(tmp_path / name, codebook) as index:
            index.updates = updates
            index.add(range(500), old)
            before = index.search(QUERIES)
            for ids in np.split(np.arange(5000), 10):
                index.add(500 + ids, new[ids])
            np.testing.assert_array_equal(index.search(QUERIES, allowed=range(500)), before)
            found = index.search(QUERIES, allowed=range(4500, 5500))[1] - 4500
            overlaps.append(agreement(found, top_k(QUERIES, new[4000:], 10)).mean())
    assert overlaps[1] > overlaps[0] + 0.03
    reopened = Index.open(tmp_path / "updated")
    assert reopened.updates == Updates(1000, 0.1) and reopened.drift().kept == 5


def test_an_update_that_does_not_help_is_dropped(codebook, tmp_path):
    with updating(tmp_path / "index", codebook, 1000, 0.1) as index:
        index.add(range(999), draw(999, seed=3))
        assert index.drift().ratio is None
        index.add(range(999, 3000), draw(2001, seed=4))
        drift = index.drift()
        assert (drift.kept, drift.dropped, drift.generations, drift.retrain) == (0, 3, 1, False)
        assert 0.6 < drift.ratio < 1.5 and index.drift(shifted(200)).retrain


def test_generations_are_searched_and_changed_as_one(opener, codebook, tmp_path, small_limits):
    ours = updating(tmp_path / "index", codebook)
    rng = np.random.default_rng(0)
    expected = {}
    with opener.open(tmp_path / "index") as other:
        for turn in range(24):
            writer = (ours, other)[turn % 2]
            ids = rng.choice(400, rng.choice([5, 110]), False)
            if turn % 5 == 4:
                writer.remove(ids)
                expected = {i: x for i, x in expected.items() if i not in ids}
            else:
                generation = Journal.read(tmp_path / "index")[0].generation
                newest = Codebook.load(codebook_folder(tmp_path / "index", generation))
                writer.add(ids, vectors := shifted(len(ids), turn))
                wanted = newest.decode(newest.encode(vectors))
                assert np.isclose(ours.vectors(ids), wanted, atol=1e-5).all(1).mean() >= 0.8
                expected |= zip(ids.tolist(), ours.vectors(ids), strict=True)
            if turn % 7 == 6:
                writer.compact()
            scores, found = other.search(QUERIES[:2], len(expected) + 1)
            assert sorted(found[0]) == [-1, *sorted(expected)] and (np.diff(scores) <= 0).all()
            exact = [expected[i] @ QUERIES[0] for i in found[0, :-1]]
            np.testing.assert_allclose(scores[0, :-1], exact, atol=5e-4)
            np.testing.assert_array_equal(other.search(QUERIES, 7), ours.search(QUERIES, 7))
    assert ours.drift().generations > 2
    ours.remove(ours.ids())
    ours.compact()
    assert len(list((tmp_path / "index").glob("*.codebook"))) == 1


def test_classic_codebooks_update_too(tmp_path):
    with updating(tmp_path / "index", train_classic_codebook(draw(600), 8)) as index:
        index.add(range(200), shifted(200))
        assert index.drift().kept == 2


def test_a_full_index_stops_updating_and_asks_to_be_retrained(codebook, tmp_path, monkeypatch):
    monkeypatch.setattr("clipdiet.runtime.index.updates.MOST_GENERATIONS", 3)
    with updating(tmp_path / "index", codebook, weight=0.05) as index:
        for ids in np.split(np.arange(500), 5):
            index.add(ids, shifted(500)[ids])
        drift = index.drift(draw(100))
    assert (drift.generations, drift.dropped, drift.retrain) == (3, 3, True)


def test_raw_codes_are_refused_once_they_are_ambiguous(codebook, tmp_path):
    with updating(tmp_path / "index", codebook) as index:
        index.add(range(100), shifted(100))
        for call in (index.items, lambda: index.add_codes([0], codebook.encode(draw(1)))):
            with pytest.raises(InputError, match="has been updated"):
                call()
    for settings in ({"every": 3}, {"every": 100.5}, {"weight": 0}, {"weight": float("nan")}):
        with pytest.raises(InputError, match="update"):
            Updates(**settings)


def test_a_removed_vector_does_not_wait_on_disk(codebook, tmp_path):
    with updating(tmp_path / "index", codebook) as index:
        index.add(range(3), vectors := draw(3))
        index.remove([1])
    stored = (tmp_path / "index/updates.sqlite").read_bytes()
    assert [vector.tobytes() in stored for vector in vectors] == [True, False, True]


def test_a_damaged_generation_is_named(opener, codebook, tmp_path):
    updating(tmp_path / "index", codebook).add(range(100), shifted(100))
    other = train_classic_codebook(draw(300), 8)
    for damage in (other.save, lambda at: (at / "codebook.bin").write_bytes(b"x"), shutil.rmtree):
        damage(tmp_path / "index/1.codebook")
        with pytest.raises(InputError, match="damaged"):
            opener.open(tmp_path / "index")


@pytest.mark.skipif(sys.platform != "linux", reason="kills a process")
def test_a_kill_at_every_sync_of_an_update_loses_nothing(codebook, tmp_path):
    with updating(tmp_path / "start", codebook) as index:
        index.add(range(90), shifted(90))
        before = index.vectors(range(90))
    code = f"from {__name__} import kill_at_each_sync as k; k({str(tmp_path)!r})"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
    seen = set()
    for folder in tmp_path.glob("killed-*"):
        with Index.open(folder) as index:
            seen.add((len(index), index.drift().generations))
            np.testing.assert_allclose(index.vectors(range(90)), before, atol=1e-6)
            index.add(range(200, 300), shifted(100, 2))
            index.check()
            assert index.drift().generations > 1
    assert seen == {(90, 1), (110, 1), (110, 2)}


def kill_at_each_sync(scratch):
    for sync in range(100):
        folder = shutil.copytree(f"{scratch}/start", f"{scratch}/killed-{sync}")
        if (child := os.fork()) == 0:
            left = iter(range(sync, -1, -1))
            os.fsync = lambda _, left=left: next(left) or os.kill(os.getpid(), signal.SIGKILL)
            Index.open(folder).add(range(90, 110), shifted(20, 1))
            os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            return
