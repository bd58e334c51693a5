import subprocess
import sys

import pytest

from tests.processes import TORCHRUN

# Exit handlers run last to first, so this one sees what Python's shutdown will.
PROGRAM = """
import atexit, gc, os, sys
from pathlib import Path

def workers():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

atexit.register(lambda: Path(os.environ["RANK"]).write_text(f"{at_work > 0} {workers()}"))

import torch
from clipdiet.cluster import Cluster

gc.disable()
assert [Cluster().first(lambda: os.environ["RANK"]) for _ in range(2)] == ["0", "0"]
ranks = lambda items: [int(os.environ["RANK"]) + item for item in items]
divided = Cluster().first(lambda shared: [*shared([10, 20, 30]), *shared([40])], ranks)
assert divided == [10, 21, 31, 41]
cluster = Cluster()
assert cluster.first(lambda: 1 + cluster.first(lambda shared: shared([10, 20]), ranks)[1]) == 21
cycle = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))]
cycle.append(cycle)
del cycle
at_work = workers()
if sys.argv[1] == "leaves":
    gc.collect()
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("caller", ["stays", "leaves"])
def test_no_worker_thread_is_left_to_abort_python_s_shutdown(tmp_path, caller):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = dict(cwd=tmp_path, capture_output=True, text=True)
    done = subprocess.run([*TORCHRUN, "program.py", caller], **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["True 0"] * 2
