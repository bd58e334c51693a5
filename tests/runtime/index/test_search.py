"""Every kernel gives the NumPy reference's results, to the bit."""

import threading
import time

import numpy as np
import pytest

from clipdiet.data.metrics import agreement, top_k
from clipdiet.errors import InputError
from clipdiet.quant import train_classic_codebook, train_codebook
from clipdiet.runtime import Index
from clipdiet.runtime.index import search, segment
from clipdiet.runtime.kernel import kernel_name, kernels
from tests.c_library import BUILDS, COpener
from tests.vectors import draw

SETTINGS = [
    dict(k=10),
    dict(k=1, shortlist=1),
    dict(k=300, shortlist=300, probe=0.2),
    dict(k=10, shortlist=64, probe=0.5, threads=3),
    dict(k=10, allowed=np.arange(0, 9000, 7)),
]


@pytest.fixture(scope="module", params=["8 of 37", "64 of 160", "128 of 128", "classic"])
def gallery(request, tmp_path_factory):
    """An index with every kind of part, its queries, and the reference's answers."""
    if request.param == "classic":
        codebook = train_classic_codebook(draw(600, 60), 10)
    else:
        size, dim = map(int, request.param.split(" of "))
        codebook = train_codebook(draw(600, dim), draw(300, dim, "text"), size)
    path = tmp_path_factory.mktemp("gallery") / "index"
    dim = codebook.dim
    queries = np.vstack(
        [draw(10, dim, "text", 3), 1e4 * draw(2, dim), np.eye(1, dim), np.zeros(dim)]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "LARGE", 5000)
        patch.setattr(segment, "_ROWS_A_PARTITION", 150)
        patch.setenv("CLIPDIET_KERNEL", "numpy")
        with Index.create(path, codebook) as index:
            index.add(np.arange(6001), draw(6001, dim, seed=1))
            index.add(np.arange(5900, 9001), draw(3101, dim, seed=2))
            index.add(np.arange(0, 9000, 90), draw(1, dim).repeat(100, axis=0))
            return path, queries, [index.search(queries, **settings) for settings in SETTINGS]


@pytest.mark.parametrize("name", [*kernels()[:-1], *BUILDS])
def test_results_equal_the_reference(gallery, name, monkeypatch):
    path, queries, expected = gallery
    if name not in BUILDS:
        monkeypatch.setenv("CLIPDIET_KERNEL", name)
    with (COpener(name) if name in BUILDS else Index).open(path) as index:
        for settings, (scores, ids) in zip(SETTINGS, expected, strict=True):
            actual = index.search(queries, **settings)
            np.testing.assert_array_equal(actual[1], ids)
            np.testing.assert_array_equal(actual[0], scores)


@pytest.mark.parametrize("name", kernels()[:-1])
def test_codes_have_the_reference_s_error(gallery, name, monkeypatch):
    with Index.open(gallery[0]) as index:
        codebook, errors = index.codebook, []
    vectors = draw(2500, codebook.dim, seed=5)
    for kernel in (name, "numpy"):
        monkeypatch.setenv("CLIPDIET_KERNEL", kernel)
        coded = codebook.coordinates(codebook.encode(vectors))
        errors.append(np.square(coded - codebook.project(vectors)).sum(1))
    # Codes may differ where centroids tie, and after a tie in the scan layer so may the error.
    assert np.isclose(*errors, rtol=1e-3, atol=0).mean() > 0.98


def test_queries_in_any_layout_give_the_same_results(gallery):
    path, queries, expected = gallery
    exact = queries.astype(np.float32)
    unaligned = np.frombuffer(b"x" + exact.tobytes(), np.float32, offset=1).reshape(exact.shape)
    with Index.open(path) as index:
        for given in (
            exact,
            unaligned,
            exact.astype(">f4"),
            np.asfortranarray(exact),
            exact.tolist(),
        ):
            np.testing.assert_array_equal(index.search(given), expected[0])
        np.testing.assert_array_equal(index.search(exact[3])[1][0], expected[0][1][3])
        assert index.search(exact[:0])[1].shape == (0, 10)
        for bad in (exact * np.float32("nan"), exact[:, 1:].copy(), exact[None], exact * 1e30):
            with pytest.raises(InputError, match="queries"):
                index.search(bad)


def test_a_reader_that_has_settled_sees_each_later_change_at_once(codebook, tmp_path):
    writer = Index.create(tmp_path / "index", codebook)
    query = draw(1)
    reader = Index.open(tmp_path / "index")
    for key in range(3):
        time.sleep(0.15)
        reader.search(query)
        writer.add([key], draw(1, seed=key))
        assert key in reader.search(query)[1]
        writer.remove([key])
        writer.compact()
        assert key not in reader.search(query)[1]
    time.sleep(0.15)
    reader.search(query)
    reader.close()
    with pytest.raises(InputError, match="closed"):
        reader.search(query)


def test_the_c_kernel_was_built():
    assert "portable" in kernels()


def test_an_unknown_kernel_is_refused(monkeypatch):
    monkeypatch.setenv("CLIPDIET_KERNEL", "quantum")
    with pytest.raises(InputError, match="quantum"):
        kernel_name()


@pytest.fixture(scope="module")
def large(codebook, tmp_path_factory):
    """Past the real thresholds for partitions and for threads."""
    path = tmp_path_factory.mktemp("large") / "index"
    rng = np.random.default_rng(0)
    some = codebook.encode(draw(20_000))
    codes = np.stack([rng.choice(column, segment.LARGE + 5) for column in some.T], axis=1)
    with Index.create(path, codebook) as index:
        index.add_codes(np.arange(len(codes)), codes)
        index.remove(np.arange(0, 900, 3))
    return path


@pytest.mark.parametrize("opener", ["python", *BUILDS], indirect=True)
def test_threads_change_no_result(large, opener, monkeypatch):
    queries = draw(2, kind="text")
    with opener.open(large) as index:
        results = [index.search(queries, 50, threads=threads) for threads in (1, 2)]
    monkeypatch.setenv("CLIPDIET_KERNEL", "numpy")
    expected = Index.open(large).search(queries, 50)
    for result in results:
        np.testing.assert_array_equal(result, expected)


def test_the_best_partitions_hold_far_more_than_their_share(large):
    with Index.open(large) as index:
        queries = draw(50, kind="text")
        assert agreement(index.search(queries, probe=0.1)[1], index.search(queries)[1]).mean() > 0.8


def test_a_search_lets_other_threads_run(large, monkeypatch):
    ticks = []
    stop = threading.Event()
    index = Index.open(large)
    real, during = search.native.search, []

    def tick():
        while not stop.is_set():
            ticks.append(time.sleep(0.001))

    def watched(*arguments):
        before = len(ticks)
        found = real(*arguments)
        during.append(len(ticks) - before)
        return found

    monkeypatch.setattr(search.native, "search", watched)
    threading.Thread(target=tick).start()
    try:
        index.search(draw(1000, kind="text"), threads=1)
    finally:
        stop.set()
    assert during[0] > 5  # While C holds the GIL there can be one tick before and one after.


def test_the_shortlist_loses_next_to_nothing(tmp_path):
    codebook = train_codebook(draw(3000, 128), draw(900, 128, "text"))
    queries = draw(60, 128, "text", 1)
    codes = codebook.encode(draw(30_000, 128, seed=1))
    with Index.create(tmp_path / "index", codebook) as index:
        index.add_codes(np.arange(len(codes)), codes)
        found = index.search(queries)[1]
    assert agreement(found, top_k(queries, codebook.decode(codes), 10)).mean() > 0.99


def test_a_gallery_that_misleads_the_sample_is_still_searched_in_full(codebook, tmp_path):
    """The scan guesses a floor from every 16th block. Here the only good rows are in the first."""
    query = draw(1, kind="text")
    vectors = draw(8000)
    vectors = vectors[np.argsort(-(vectors @ query[0]))]
    with Index.create(tmp_path / "index", codebook) as index:
        index.add(np.arange(8000), vectors)
        assert (index.search(query, 100, shortlist=100)[1] >= 0).all()
