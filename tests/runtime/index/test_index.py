"""What an index does, in Python and in every build of the C library."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from clipdiet.errors import InputError
from clipdiet.quant import train_codebook
from clipdiet.runtime import Index
from tests.vectors import draw, exact_codes

QUERIES = draw(3, kind="text", seed=5)
MODEL = SimpleNamespace(dim=64, space="teacher/a", image_tower="one")


def assert_holds(index, codebook, expected, allowed=None):
    """`expected` maps ids to codes. Every one is found, with the score of its decoded vector."""
    wanted = {i: code for i, code in expected.items() if allowed is None or i in allowed}
    scores, ids = index.search(QUERIES, len(wanted) + 2, allowed=allowed)
    assert (ids[:, -2:] == -1).all() and np.isneginf(scores[:, -2:]).all()
    for query, row, found in zip(QUERIES, scores[:, :-2], ids[:, :-2], strict=True):
        assert sorted(found) == sorted(wanted)
        codes = np.array([wanted[i] for i in found], np.uint8).reshape(-1, codebook.code_bytes)
        np.testing.assert_allclose(row, codebook.decode(codes) @ query, atol=5e-4)
        assert (np.diff(row) <= 0).all()


def test_it_behaves_as_a_dict(opener, codebook, small_limits):
    vectors, codes = exact_codes(codebook, 600)
    id_sets = st.one_of(
        st.lists(st.integers(0, 40) | st.just(2**63 - 1), max_size=8, unique=True),
        st.builds(lambda a, n: list(range(a, a + n)), st.integers(0, 200), st.integers(20, 170)),
    )

    class Machine(RuleBasedStateMachine):
        """Two handles take turns, and the second is always Python's."""

        def __init__(self):
            super().__init__()
            self.path, self.expected = Path(tempfile.mkdtemp(), "index"), {}
            self.handles = [opener.create(self.path, codebook), Index.open(self.path)]

        @rule(ids=id_sets, first=st.integers(0, 400), who=st.sampled_from([0, 0, 1]))
        def add(self, ids, first, who):
            self.handles[who].add(ids, vectors[first : first + len(ids)])
            self.expected |= zip(ids, codes[first:], strict=False)

        @rule(ids=id_sets, who=st.sampled_from([0, 0, 1]))
        def remove(self, ids, who):
            self.handles[who].remove(ids)
            self.expected = {i: code for i, code in self.expected.items() if i not in ids}

        @rule(ids=id_sets)
        def search_within(self, ids):
            assert_holds(self.handles[0], codebook, self.expected, allowed=ids)

        @rule(who=st.sampled_from([0, 1]))
        def compact_and_reopen(self, who):
            self.handles[who].compact()
            self.handles[0].close()
            self.handles[0] = opener.open(self.path)

        @invariant()
        def agrees(self):
            assert len(self.handles[0]) == len(self.expected)
            assert [x.ids().tolist() for x in self.handles] == [sorted(self.expected)] * 2
            assert_holds(self.handles[0], codebook, self.expected)

        def teardown(self):
            self.handles[1].check()
            self.handles[0].close()
            shutil.rmtree(self.path.parent)

    run_state_machine_as_test(Machine, settings=settings(max_examples=12, stateful_step_count=25))


@pytest.mark.parametrize("count", [0, 1, 255])
def test_small_galleries_and_k_above_their_size(opener, codebook, tmp_path, count):
    vectors, codes = exact_codes(codebook, count)
    with opener.create(tmp_path / "index", codebook) as index:
        index.add(np.arange(count), vectors)
        assert len(index) == count
        assert_holds(index, codebook, dict(enumerate(codes)))


def test_equal_scores_come_in_the_order_of_their_ids(opener, codebook, tmp_path):
    with opener.create(tmp_path / "index", codebook) as index:
        index.add([9, 3, 7, 5], draw(1).repeat(4, axis=0))
        assert index.search(QUERIES[:1], 3)[1].tolist() == [[3, 5, 7]]
        scores, ids = index.search(np.zeros((1, 64)), 2)
        assert (scores.tolist(), ids.tolist()) == ([[0, 0]], [[3, 5]])


def test_bad_input_is_refused_and_changes_nothing(opener, codebook, tmp_path):
    vectors, codes = exact_codes(codebook, 3)
    spoiled = [np.where(np.arange(64) == 7, bad, vectors[:2]) for bad in (np.nan, np.inf)]
    with opener.create(tmp_path / "index", codebook) as index:
        index.add([0, 1, 2], vectors)
        for bad in (*spoiled, draw(2, dim=32)):
            with pytest.raises(InputError):
                index.add([1, 5], bad)
            with pytest.raises(InputError):
                index.search(bad)
        for ids in ([4, 4], [-1, 4]):
            with pytest.raises(InputError):
                index.add(ids, vectors[:2])
        with pytest.raises(InputError):
            index.search(QUERIES, 0)
        assert_holds(index, codebook, dict(enumerate(codes)))


@pytest.mark.parametrize("ids", [[1.5], ["a"], [[1]], [2**63], [1, 2], [True]])
def test_ids_that_are_not_one_int64_a_vector_are_refused(codebook, tmp_path, ids):
    with Index.create(tmp_path / "index", codebook) as index, pytest.raises(InputError):
        index.add(ids, draw(1))


@pytest.mark.parametrize("named_at", ["create", "add"])
def test_it_knows_its_model(opener, codebook, tmp_path, named_at):
    with opener.create(tmp_path / "i", codebook, MODEL if named_at == "create" else None) as index:
        index.add([1], draw(1), MODEL if named_at == "add" else None)
    other_tower = SimpleNamespace(space=MODEL.space, image_tower="two")
    other_space = SimpleNamespace(space="teacher/b", image_tower="one")
    with opener.open(tmp_path / "i") as index:
        for model in (other_tower, other_space):
            with pytest.raises(InputError, match=r"space|tower"):
                index.add([2], draw(1), model)
        with pytest.raises(InputError, match="space"):
            index.search(QUERIES, 1, other_space)
        assert index.search(QUERIES, 2, other_tower)[1].tolist() == [[1, -1]] * 3


def test_create_replaces_nothing(opener, codebook, tmp_path):
    opener.create(tmp_path / "index", codebook).close()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    for name in ("index", "mine"):
        before = sorted(os.listdir(tmp_path / name))
        with pytest.raises(InputError, match="already holds"):
            opener.create(tmp_path / name, codebook)
        assert sorted(os.listdir(tmp_path / name)) == before


@pytest.fixture
def varied(codebook, tmp_path, small_limits):
    """An index with partitions, a plain segment, dead rows and a journal."""
    with Index.create(tmp_path / "index", codebook) as index:
        index.add(np.arange(400), draw(400))
        index.add(np.arange(380, 440), draw(60, seed=1))
        index.add([3, 500], draw(2, seed=2))
    return tmp_path / "index"


def test_every_cut_or_missing_file_is_noticed(opener, varied):
    files = [path for path in varied.iterdir() if path.suffix != ".lock"]
    assert {path.suffix for path in files} == {".u8", ".bin", ".log", ".segment", ".dead"}
    for path in files:
        whole = path.read_bytes()
        for size in (0, 20, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:size])
            with pytest.raises(InputError, match="damaged"):
                opener.open(varied)
        path.unlink()
        with pytest.raises((InputError, OSError)):
            opener.open(varied)
        path.write_bytes(whole)
    with opener.open(varied) as index:
        assert len(index) == 441


def test_a_flipped_bit_in_a_segment_is_not_given_a_fresh_checksum(opener, varied):
    small = min(varied.glob("*.segment"), key=lambda path: path.stat().st_size)
    content = bytearray(small.read_bytes())
    content[700] ^= 1
    small.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        Index.open(varied).check()
    with opener.open(varied) as index, pytest.raises(InputError, match="damaged"):
        index.add(np.arange(1000, 1100), draw(100))


def test_another_index_s_codebook_is_refused(opener, varied):
    train_codebook(draw(300, seed=9), code_bytes=8).save(varied)
    with pytest.raises(InputError, match="damaged"):
        opener.open(varied)


def test_compact_leaves_no_code_of_a_removed_item(opener, varied):
    with Index.open(varied) as index, opener.open(varied) as compacting:
        ids, codes = next(index.items())
        fine = codes[0, index.codebook.scan_bytes :].tobytes()
        index.remove(ids[:1])
        assert any(fine in path.read_bytes() for path in varied.iterdir())
        compacting.compact()
        assert not any(fine in path.read_bytes() for path in varied.iterdir())
        assert len(index) == 440


def test_readers_see_whole_changes_while_a_writer_works(codebook, tmp_path, small_limits):
    with Index.create(tmp_path / "index", codebook) as writer:

        def read(index):
            sizes = []
            while not sizes or sizes[-1] < 600:
                sizes.append(int((index.search(QUERIES[:1], 700)[1] >= 0).sum()))
            return sizes

        with ThreadPoolExecutor() as pool:
            readers = [pool.submit(read, index) for index in (writer, Index.open(writer.folder))]
            for start in range(0, 600, 10):
                writer.add(np.arange(start, start + 10), draw(10, seed=start))
            for sizes in (reader.result(60) for reader in readers):
                assert sizes == sorted(sizes) and all(size % 10 == 0 for size in sizes)


def test_merge(codebook, tmp_path, small_limits):
    vectors, codes = exact_codes(codebook, 500)
    for name, rows in {"a": np.arange(0, 500, 2), "b": np.arange(1, 500, 2), "c": [4]}.items():
        Index.create(tmp_path / name, codebook, MODEL).add(rows, vectors[rows])
    with Index.merge(tmp_path / "all", [tmp_path / "a", tmp_path / "b"]) as merged:
        assert_holds(merged, codebook, dict(enumerate(codes)))
        assert (merged.space, merged.image_tower) == (MODEL.space, MODEL.image_tower)

    Index.create(tmp_path / "d", train_codebook(draw(300), code_bytes=8))
    Index.create(tmp_path / "e", codebook, SimpleNamespace(**vars(MODEL) | {"image_tower": "2"}))
    for other, cause in {"c": "id 4", "d": "different codebooks", "e": "image tower"}.items():
        with pytest.raises(InputError, match=cause):
            Index.merge(tmp_path / "bad", [tmp_path / "a", tmp_path / other])
        assert not (tmp_path / "bad").exists()


def test_a_closed_or_missing_index_says_so(codebook, tmp_path):
    with Index.create(tmp_path / "index", codebook) as index:
        pass
    with pytest.raises(InputError, match="closed"):
        len(index)
    with pytest.raises(InputError, match="no such index"):
        Index.open(tmp_path / "nowhere")
