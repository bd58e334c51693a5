"""The C library behind the methods of `Index`, so that one test serves both."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from clipdiet.errors import Damaged, InputError

ROOT = Path(__file__).parents[1]
SANITIZE = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'native'}"]
# Each build: its compiler and flags, and what runs it.
BUILDS = {
    "c": (["cc", "-O2", "-DCD_PLAIN_CHECKSUM"], []),  # As a CPU without CRC instructions.
    "c-sanitized": (["cc", *SANITIZE], []),
    "c-aarch64": (["aarch64-linux-gnu-gcc", "-O2", "-static"], ["qemu-aarch64"]),
}
# Small enough that a short test reaches every kind of commit.
MOST_ENTRIES = 24
MESSAGES = ["", "invalid", "io", "damaged", "version", "space or image tower", "already holds"]
MESSAGES += ["out of memory", "length"]

_BINARIES = tempfile.TemporaryDirectory()


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need(*tools):
    if missing := [str(tool) for tool in tools if not shutil.which(tool)]:
        lacking(", ".join(missing))


@cache
def objects(build):
    compiler, runner = BUILDS[build]
    need(compiler[0], *runner)
    (folder := Path(_BINARIES.name, build)).mkdir(exist_ok=True)
    flags = [*STRICT, "-fPIC", f"-DCD_MOST_ENTRIES={MOST_ENTRIES}", "-c"]
    subprocess.run([*compiler, *flags, *(ROOT / "native").glob("*.c")], check=True, cwd=folder)
    return sorted(folder.glob("*.o"))


@cache
def program(build, source="driver.c", flags=("-Wl,--wrap=fsync",)):
    """Build a file of tests/native with the library. Returns the command that runs it."""
    compiler, runner = BUILDS[build]
    binary = Path(_BINARIES.name, f"{build}-{Path(source).name}.out")
    inputs = [ROOT / "tests/native" / source, *objects(build), *flags, "-lm", "-lpthread"]
    subprocess.run([*compiler, *STRICT, *inputs, "-o", binary], check=True)
    return [*runner, str(binary)]


@cache
def shared_library():
    path = Path(_BINARIES.name, "libclipdiet.so")
    subprocess.run(["cc", "-shared", *objects("c"), "-lm", "-lpthread", "-o", path], check=True)
    return path


class Library:
    def __init__(self, build):
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.process = subprocess.Popen(program(build), **pipes)
        self.on_sync = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        """A sanitizer's finding, a leak too, shows in the exit status."""
        if self.process.returncode is None:
            self.process.communicate()
            assert self.process.returncode == 0

    def send(self, *words, data=b""):
        self.process.stdin.write("\t".join(map(str, words)).encode() + b"\n" + data)
        self.process.stdin.flush()

    def call(self, *words, data=b""):
        self.send(*words, data=data)
        while (reply := self.process.stdout.readline().split())[0] == b"fsync":
            self.on_sync(f"/proc/{self.process.pid}/fd/{int(reply[1])}")
            self.send()
        status, size = map(int, reply)
        if status:
            message = MESSAGES[status]
            raise {"io": OSError, "damaged": Damaged}.get(message, InputError)(message)
        return self.process.stdout.read(size)


class CIndex(Library):
    def use(self, model):
        self.call("model", *((model.space, model.image_tower) if model else ()))

    def __len__(self):
        return int.from_bytes(self.call("count"), "little")

    def add(self, ids, vectors, model=None):
        self.use(model)
        vectors = np.asarray(vectors, "f4")
        self.call("add", *vectors.shape, data=np.asarray(ids, "i8").tobytes() + vectors.tobytes())

    def remove(self, ids):
        self.call("remove", len(ids), data=np.asarray(ids, "i8").tobytes())

    def ids(self):
        return np.frombuffer(self.call("ids"), "i8")

    def compact(self):
        self.call("compact")

    def search(self, queries, k=10, model=None, allowed=None, shortlist=0, probe=0, threads=0):
        self.use(model)
        queries = np.asarray(queries, "f4")
        words, data = [*queries.shape, k, shortlist, probe, threads], queries.tobytes()
        if allowed is not None:
            words, data = [*words, len(allowed)], data + np.asarray(allowed, "i8").tobytes()
        reply, count = self.call("search", *words, data=data), len(queries) * k
        ids, scores = np.frombuffer(reply, "i8", count), np.frombuffer(reply[8 * count :], "f4")
        return scores.reshape(-1, k), ids.reshape(-1, k)


class COpener:
    """Stands in for the class `Index`."""

    def __init__(self, build):
        self.build = build

    def _start(self, *calls):
        index = CIndex(self.build)
        try:
            for call in calls:
                index.call(*call)
        except Exception:
            index.close()
            raise
        return index

    def open(self, path):
        return self._start(("open", path))

    def create(self, path, codebook, model=None):
        names = (model.space, model.image_tower) if model else ()
        with tempfile.TemporaryDirectory() as folder:
            codebook.save(folder)
            return self._start(("codebook", folder), ("model", *names), ("create", path))
