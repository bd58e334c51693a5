"""Build from the backbone on Flickr8k, adapt that to Caltech 101, and measure both.

The first build runs as a command with an empty teacher cache, for its time and peak memory.
"""

import gzip
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import open_clip
from embeddings import WORK, arguments, machine, print_table

from clipdiet.data.folders import read_folders
from clipdiet.pipeline.build import build
from clipdiet.pipeline.evaluate import evaluate
from clipdiet.pipeline.export import export
from clipdiet.pipeline.verify import verify
from clipdiet.runtime import Model


def timed_build(data: Path, bundle: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--from", "none", "-o", bundle, "--run", f"{scratch}/run"]
        command = [sys.executable, "-m", "clipdiet", "build", data / "flickr8k/train", *options]
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | {"CLIPDIET_CACHE": scratch}, check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{machine()}: {(time.perf_counter() - started) / 60:.1f} min, {peak / 1e9:.1f} GB\n")


def accuracy(data: Path, models: dict[str, str | Path]) -> None:
    rows = []
    for name, model in models.items():
        found, named = (
            evaluate(data / part / "test", model) for part in ("flickr8k", "caltech101")
        )
        ways = (
            " / ".join(f"{r:.1f}" for r in vars(way).values())
            for way in (found.text_to_image, found.image_to_text)
        )
        rows.append([name, *ways, f"{named.top1:.1f}"])
    print_table(["Model", "Text to image, R@1 / 5 / 10", "Image to text", "Zero-shot top-1"], rows)


def parity(data: Path) -> None:
    """The starter's three formats against the simulation, and its token ids against open_clip's."""
    export("starter", WORK / "starter")
    checks = verify(WORK / "starter", data / "flickr8k/test").files
    print_table(
        ["File", "Run in", "Inputs", "Lowest cosine"], [list(vars(c).values()) for c in checks]
    )
    texts = gzip.decompress((data / "sentences.txt.gz").read_bytes()).decode().splitlines()
    texts += [text for sample in read_folders([data / "flickr8k"])[0] for text in sample.captions]
    equal = (Model.load().tokenizer(texts)[0] == open_clip.tokenize(texts).numpy()).all(1)
    print(f"Token ids equal open_clip's on {equal.sum():,} of {len(texts):,} sentences.")


def main() -> None:
    data, flickr, adapted = arguments(__doc__).parse_args().data, WORK / "flickr", WORK / "caltech"
    timed_build(data, flickr)
    build(data / "caltech101/train", adapted, start=flickr)
    accuracy(
        data, {"teacher": "teacher", "starter": "starter", "Flickr8k": flickr, "Caltech": adapted}
    )
    parity(data)


if __name__ == "__main__":
    main()
