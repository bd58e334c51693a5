"""A C program that was written against the first release still builds and works."""

import subprocess

from clipdiet.quant.towers import Towers
from clipdiet.runtime import Model
from tests.c_library import program


def test_it_runs_on_the_released_bundle(stored, tmp_path):
    command = [*program("c-sanitized", "../released/app.c", ()), stored / "bundle", tmp_path / "i"]
    printed = subprocess.run(command, check=True, capture_output=True).stdout
    (ids,), (length,) = Model.load(stored / "bundle").tokenizer(["A dog"])
    total = Towers.load(stored / "bundle").embeddings[ids].sum(dtype=int)
    assert list(map(int, printed.split())) == [*ids[:length], total, 9, 1]
