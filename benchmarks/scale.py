"""A very large synthetic gallery: speed against recall, opening, adding one vector, and memory.

Encoding 100M vectors takes an hour on two cores. With --drawn-codes, only the scan codes are
computed, from the coordinates of synthetic vectors. Fine codes are drawn at the real ones' rates.
"""

import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from embeddings import WORK, arguments, embeddings, machine, print_table, synthetic

from clipdiet.data.metrics import agreement
from clipdiet.quant import train_codebook
from clipdiet.runtime import Codebook, Index, kernel_name
from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.kernel import CORES
from clipdiet.runtime.pq.codebook import Codes, pack_nibbles

BATCH = 2_000_000


def drawn_codes(codebook: Codebook, real: Vectors, count: int, seed: int) -> Iterator[Codes]:
    """Draw codes like those of synthetic vectors, computing only the scan layer's."""
    rng = np.random.default_rng(seed)
    fine = codebook.encode(real)[:, codebook.scan_bytes :]
    slots = codebook.project(real)[:, codebook.scan.axes]
    # The axes are principal ones, so their draws are independent.
    noise = 0.8 * slots.std(0) * rng.standard_normal((2**20, slots.shape[1]), np.float32)
    pool = np.stack([rng.choice(column, 2**20) for column in fine.T], axis=1)
    for start in range(0, count, 2**14):
        size = min(2**14, count - start)
        a, b, c = rng.integers(2**20, size=(3, size))
        points = 0.6 * slots[rng.integers(len(real), size=size)] + (noise[a] + noise[b]) * 0.5**0.5
        yield np.hstack([pack_nibbles(codebook.scan.assign(points)), pool[c]])


def milliseconds(action, repeats: int) -> float:
    """The median time of `action(0)`, `action(1)` and so on."""
    times = []
    for turn in range(repeats):
        started = time.perf_counter()
        action(turn)
        times.append(time.perf_counter() - started)
    return 1e3 * float(np.median(times))


def measure_upkeep(index: Index, vectors: Vectors) -> None:
    """Print the times to open the index and to add one vector, and its disk and memory use."""
    size = len(index)
    opening = milliseconds(lambda _: Index.open(index.folder).close(), 21)
    adding = milliseconds(lambda i: index.add([size + i], vectors[i]), 21)
    index.remove(size + np.arange(21))
    disk = sum(path.stat().st_size for path in index.folder.iterdir()) / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{size:,} vectors: open {opening:.1f} ms, add one {adding:.1f} ms,", end=" ")
    print(f"{disk:.2f} GB on disk, peak memory {peak:.2f} GB\n", flush=True)


def measure_search(index: Index, queries: Vectors) -> None:
    """Print the rate of single queries: from one client on all cores, and from a client a core."""
    truth = index.search(queries, probe=1, shortlist=len(index) // 200)[1]
    rows = []
    for probe in (1, 0.3, None, 0.05, 0.02):
        rates = []
        for clients, threads in ((1, CORES), (CORES, 1)):
            with ThreadPoolExecutor(clients) as pool:
                started = time.perf_counter()
                answers = list(
                    pool.map(partial(index.search, probe=probe, threads=threads), queries)
                )
                rates.append(round(len(queries) / (time.perf_counter() - started)))
        recall = agreement(np.vstack([ids for _, ids in answers]), truth).mean()
        gain = rates[1] / (rows[0][2] if rows else rates[1])
        rows.append([probe or "default", *rates, f"{gain:.1f}", f"{recall:.3f}"])
    header = ["probe", "Queries a second, one client", "A client a core", "Against probe 1"]
    print_table([*header, "Share of the exhaustive top 10"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 100], help="even sizes")
    parser.add_argument("--drawn-codes", action="store_true")
    options = parser.parse_args()
    data = embeddings(options.data)
    codebook = train_codebook(data.photos, data.wide_queries)
    print(f"{machine()}, kernel {kernel_name()}, synthetic gallery\n")

    def batch(start: int, count: int) -> tuple[np.ndarray, Codes]:
        if options.drawn_codes:
            codes = drawn_codes(codebook, data.photos, count, start)
        else:
            codes = map(codebook.encode, synthetic(data.photos, count, start))
        return start + np.arange(count), np.concatenate(list(codes))

    with tempfile.TemporaryDirectory(dir=WORK) as folder, ThreadPoolExecutor(1) as drawer:
        index = Index.create(Path(folder, "index"), codebook)
        index.add_codes(*batch(0, 10_000))
        measure_upkeep(index, data.photos)
        for millions in options.millions:
            total = millions * 1_000_000
            coming = drawer.submit(batch, len(index), BATCH - len(index) % BATCH)
            while len(index) < total:
                ids, codes = coming.result()
                if ids[-1] + 1 < total:  # The next batch is drawn while this one is written.
                    coming = drawer.submit(batch, int(ids[-1]) + 1, BATCH)
                index.add_codes(ids, codes)
            measure_search(index, data.test_captions[7 :: max(1, min(50, millions))])
            measure_upkeep(index, data.photos)


if __name__ == "__main__":
    main()
