import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("command", ["index {photos} -o gallery", "verify {bundle}"])
def test_onnxruntime_stores_no_device_id_and_queues_no_telemetry(
    command, sample_photos, exported, tmp_path
):
    (home := tmp_path / "home").mkdir()
    # Not this process's environment, in which the switch is already set.
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
    arguments = [x.format(photos=sample_photos, bundle=exported) for x in command.split()]
    call = [sys.executable, "-m", "clipdiet", *arguments]
    subprocess.run(call, cwd=tmp_path, env=environment, check=True)
    assert not list(home.rglob("*onnxruntime*"))
