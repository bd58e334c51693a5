"""A photo library: indexing 12-megapixel JPEGs beside open_clip, a refresh, and a cold search."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
from embeddings import arguments, machine, print_table
from PIL import Image

from clipdiet.data.folders import list_folder
from clipdiet.pipeline.index import index
from clipdiet.runtime.kernel import CORES

SIZE, DISTINCT, PHOTOS, FILES = (4032, 3024), 24, 240, 100_000
PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"


def peak_megabytes(*command: object) -> int:
    code = f"{PEAK}; from clipdiet.cli import main; main()"
    run = [sys.executable, "-c", code, *map(str, command)]
    printed = subprocess.run(run, check=True, capture_output=True, text=True).stdout
    return round(int(re.search(r"VmHWM:\s*(\d+)", printed)[1]) * 1024 / 1e6)


def seconds(*command: object) -> float:
    started = time.perf_counter()
    run = [sys.executable, "-m", "clipdiet", *map(str, command)]
    subprocess.run(run, check=True, capture_output=True)
    return time.perf_counter() - started


def shoot(sources: list[Path], folder: Path, grain: float) -> list[Path]:
    """Four photos to a frame, enlarged, with a sensor's grain. That is what makes a JPEG slow."""
    folder.mkdir()
    noise = np.random.default_rng(0).normal(0, grain, (*SIZE[::-1], 1)).astype(np.float32)
    for i in range(DISTINCT):
        tiles = [np.asarray(Image.open(path).convert("RGB")) for path in sources[4 * i : 4 * i + 4]]
        frame = Image.fromarray(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]))
        pixels = (np.asarray(frame.resize(SIZE)) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{i}.jpg", quality=92)
    return sorted(folder.iterdir())


def library(files: list[Path], folder: Path, count: int) -> Path:
    """Hard links, 250 to an album."""
    for i in range(count):
        (album := folder / str(i // 250)).mkdir(parents=True, exist_ok=True)
        os.link(files[i % len(files)], album / f"{i}{files[0].suffix}")
    return folder


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], preprocess: object) -> None:
        self.paths, self.preprocess = paths, preprocess

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, i: int) -> torch.Tensor:
        return self.preprocess(Image.open(self.paths[i]))


@torch.inference_mode()
def peer_rate(paths: list[Path], workers: int) -> float:
    model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    model.eval().encode_image(torch.zeros(16, 3, 224, 224))
    started = time.perf_counter()
    for batch in torch.utils.data.DataLoader(Photos(paths, preprocess), 16, num_workers=workers):
        model.encode_image(batch)
    return len(paths) / (time.perf_counter() - started)


def main() -> None:
    sources = list_folder(arguments(__doc__).parse_args().data / "flickr8k/train").photos
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as name:
        scratch, rows = Path(name), []
        for grain in (0, 3, 5):
            files = shoot(sources, scratch / f"shots-{grain}", grain)
            folder = library(files, scratch / f"library-{grain}", PHOTOS)
            peers = [peer_rate(list_folder(folder).photos, workers) for workers in (0, CORES)]
            started = time.perf_counter()
            index(folder, scratch / f"{grain}.idx")
            rates = [PHOTOS / (time.perf_counter() - started), *peers]
            size = np.mean([file.stat().st_size for file in files]) / 1e6
            rows.append([f"{x:.1f}" for x in (size, *rates, rates[0] / max(peers))])
        header = ["MB a photo", "clipdiet, photos a second", "open_clip", "With loader processes"]
        print_table([*header, "Ratio to the quicker"], rows)

        rows = []
        for count in (300, 3000):
            folder = library(files, scratch / f"library-{count}", count)
            peak = peak_megabytes("index", folder, "-o", scratch / f"{count}.idx")
            rows.append([f"Peak memory, indexing {count:,} such photos", f"{peak} MB"])
        small = [Path(shutil.copy(path, scratch)) for path in sources]
        command = "index", library(small, scratch / "large", FILES), "-o", scratch / "large.idx"
        rows.append([f"The same for {FILES:,} small ones", f"{peak_megabytes(*command)} MB"])
        refresh = np.median([seconds(*command) for _ in range(3)])
        cold = np.median([seconds("search", command[-1], "a dog on a beach") for _ in range(9)])
        rows.append([f"Refreshing those {FILES:,}, unchanged", f"{refresh:.1f} s"])
        rows.append(["A search of them, from starting Python", f"{cold:.2f} s"])
        print_table(["Command", "Takes"], rows)


if __name__ == "__main__":
    main()
