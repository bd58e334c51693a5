"""A kit as an app uses it, from C or from Kotlin, behind one set of methods."""

import os
import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

ROOT = Path(__file__).parents[1]
FORMATS = ["RGB", "BGR", "GREY", "RGBA", "RGBA_PREMULTIPLIED"]
STATUSES = ["OK", "INVALID", "IO", "DAMAGED", "VERSION", "MODEL", "EXISTS", "MEMORY", "LENGTH"]
STATUSES += ["RUNTIME", "MISMATCH"]
VERDICTS = ["none", "unsure", "match"]


def first_example(page, language):
    """The first block of code in this language on a page of the docs."""
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Refused(Exception):
    """Its text is the status, a colon and the cause."""


class App:
    """A running driver. `command` is given the path that a driver other than C's replies to."""

    def __init__(self, command, environment, folder):
        self.folder, self.log = folder, (folder / "log").open("w+")
        reading, writing = os.pipe()
        is_c = len(command) == 1
        self.process = subprocess.Popen(
            [*map(str, command), *([] if is_c else [f"/dev/fd/{writing}"])],
            stdin=subprocess.PIPE,
            stdout=writing if is_c else self.log,
            stderr=self.log,
            pass_fds=[writing],
            env=os.environ | environment,
        )
        os.close(writing)
        self.replies = os.fdopen(reading, "rb")

    def end(self):
        """A sanitizer's finding shows in the exit status, and one of -Xcheck:jni in the log."""
        self.process.communicate()
        self.replies.close()
        self.log.close()
        log = (self.folder / "log").read_text(errors="replace")
        assert self.process.returncode == 0 and not re.search("WARNING|FATAL", log), log

    def call(self, *words):
        self.process.stdin.write("\t".join(map(str, words)).encode() + b"\n")
        self.process.stdin.flush()
        line = self.replies.readline().decode(errors="replace")
        assert line, (self.folder / "log").read_text(errors="replace")
        *reply, status = line.rstrip("\n").split("\t")
        if int(status):
            raise Refused(f"{STATUSES[int(status)]}: {reply[0]}")
        return reply

    def picture(self, pixels, kind="RGB", padding=0):
        """The words for an array, or for a PIL image in RGB."""
        array = np.asarray(pixels)
        rows = np.pad(array.reshape(len(array), -1), ((0, 0), (0, padding)))
        with NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.write(rows.tobytes())
        stride = rows.shape[1] if padding else 0
        return array.shape[1], array.shape[0], FORMATS.index(kind), stride, file.name

    def add(self, key, pixels, *how):
        self.call("add", key, *self.picture(pixels, *how))

    def search(self, query, k=10, allowed=None):
        """The verdict, and the hits' ids, scores and relevances."""
        ids = "all" if allowed is None else ",".join(map(str, allowed))
        if isinstance(query, str):
            verdict, *hits = self.call("text", k, ids, query)
        else:
            verdict, *hits = self.call("like", k, ids, *self.picture(query))
        numbers = (np.array(hits[at::3], float) for at in (1, 2))
        return VERDICTS[int(verdict)], list(map(int, hits[::3])), *numbers

    def ids(self):
        return list(map(int, self.call("list")))

    def classify(self, pixels, *how):
        """The label, the score, the defect, the limit, the box and the tile."""
        label, *numbers, box, tile = self.call("classify", *self.picture(pixels, *how))
        return label or None, *map(float, numbers), box, tile
