"""A very large synthetic gallery: speed against recall, opening, adding one vector, and memory.

Encoding 100M vectors takes half an hour on two cores. With --drawn-codes, only the scan codes are
computed, from the coordinates of synthetic vectors. Fine codes are drawn at the real ones' rates.
"""

import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from embeddings import WORK, arguments, embeddings, machine, print_table, synthetic

from clipdiet.data.metrics import agreement
from clipdiet.quant import train_codebook
from clipdiet.runtime import Codebook, Index, kernel, kernel_name
from clipdiet.runtime.codebook import Codes, pack_nibbles
from clipdiet.runtime.encoder import Vectors

BATCH = 2_000_000


def drawn_codes(codebook: Codebook, real: Vectors, count: int, seed: int) -> Iterator[Codes]:
    """As `synthetic` and `encode`, but in the scan layer's few dimensions alone."""
    rng, fine = np.random.default_rng(seed), codebook.encode(real)[:, codebook.scan_bytes :]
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
    times = []
    for turn in range(repeats):
        started = time.perf_counter()
        action(turn)
        times.append(time.perf_counter() - started)
    return 1e3 * float(np.median(times))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--millions", type=int, default=10)
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--drawn-codes", action="store_true")
    options = parser.parse_args()
    data, total = embeddings(options.data), options.millions * 1_000_000
    queries = data.test_captions[:: len(data.test_captions) // options.queries].copy()
    codebook, upkeep = train_codebook(data.photos, data.wide_queries), []

    def measure_upkeep(index: Index) -> None:
        opening = milliseconds(lambda _: Index.open(index.folder).close(), 21)
        adding = milliseconds(lambda i: index.add([total + i], data.photos[i]), 21)
        index.remove(total + np.arange(21))
        upkeep.append([f"{len(index):,}", f"{opening:.1f}", f"{adding:.1f}"])

    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        index, started = Index.create(Path(folder, "index"), codebook), time.perf_counter()
        while (size := len(index)) < total:
            count = min(BATCH - size % BATCH, total - size) if size else 10_000
            if options.drawn_codes:
                codes = drawn_codes(codebook, data.photos, count, size)
            else:
                codes = map(codebook.encode, synthetic(data.photos, count, size))
            index.add_codes(size + np.arange(count), np.concatenate(list(codes)))
            if size == 0:
                measure_upkeep(index)
        built = time.perf_counter() - started
        measure_upkeep(index)

        truth, rows = index.search(queries, probe=1, shortlist=total // 200)[1], []
        for probe in (1, 0.3, None, 0.05, 0.02):
            started = time.perf_counter()
            found = np.vstack([index.search(query, probe=probe)[1] for query in queries])
            rate = len(queries) / (time.perf_counter() - started)
            exhaustive = rows[0][1] if rows else rate
            recall = agreement(found, truth).mean()
            rows.append(
                [probe or "default", round(rate), f"{rate / exhaustive:.1f}", f"{recall:.3f}"]
            )
        disk = sum(path.stat().st_size for path in index.folder.iterdir())

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{machine()}, kernel {kernel_name()}, {kernel.CORES} threads, {total:,} synthetic vectors"
    )
    print(
        f"Built in {built:.0f} s. {disk / 1e9:.2f} GB on disk. Peak memory {peak / 1e9:.2f} GB.\n"
    )
    print_table(
        ["probe", "Queries a second", "Against probe=1", "Share of the exhaustive top 10"], rows
    )
    print_table(["Vectors", "Open, ms", "Add one, ms"], upkeep)


if __name__ == "__main__":
    main()
