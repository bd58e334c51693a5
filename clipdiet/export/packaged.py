"""A model of the package is kept once, as its graphs, and written out when it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from clipdiet.errors import MissingExtra
from clipdiet.quant.graph import Graph
from clipdiet.runtime.bundle import Bundle


def can_write_tflite() -> bool:
    """The older `tflite-runtime` runs such files, but lacks the schema that writing one needs."""
    return find_spec("ai_edge_litert") is not None


def tower_file(graph: bytes, tower: str, kind: str) -> bytes:
    """The content of a tower's ONNX or TFLite file, from that of its `.graph` file."""
    if kind == "onnx":
        from clipdiet.export.formats.onnx_writer import to_bytes
    elif can_write_tflite():
        from clipdiet.export.formats.tflite_file import to_bytes
    else:
        raise MissingExtra(
            'a model of the package runs as TFLite with the tflite extra: pip install ".[tflite]". '
            "For tflite-runtime, `clipdiet export` it on another machine, and bring the bundle."
        )
    return to_bytes(Graph.from_bytes(graph), tower)


@contextmanager
def tower_folder(bundle: Bundle) -> Iterator[Path]:
    """A folder that holds the files of the towers of `bundle`, in each of its formats."""
    if not any(map(bundle.is_written_on_demand, bundle.manifest.formats)):
        yield bundle.folder
        return
    with TemporaryDirectory() as folder:
        for tower, kind in product(("image", "text"), bundle.manifest.formats):
            Path(folder, f"{tower}.{kind}").write_bytes(bundle.read(f"{tower}.{kind}"))
        yield Path(folder)
