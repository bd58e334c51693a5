"""Keep a classifier's integer graph in its file, so that the file alone can be checked or changed.

The file's operators hold the weights, which are nearly all of it. The rest goes in its metadata.
"""

import base64
import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from clipdiet.errors import Damaged, InputError
from clipdiet.export.formats import file_format
from clipdiet.quant.graph import Graph
from clipdiet.runtime.card import Card, check_whole, format_of, metadata_bytes

GRAPH_KEY = "clipdiet-graph"

_PACKED = re.compile(rb"<graph>([A-Za-z0-9+/=]+)</graph>")
_FIRST_VERSION = 3
_MOST_BYTES = 1 << 26


def packed(graph: Graph) -> str:
    """The graph without its weights, as text."""
    arrays = {name: x for name, x in graph.to_arrays().items() if not name.endswith(".values")}
    for name, value in graph.side_outputs.items():
        arrays[f"output {name}"] = np.frombuffer(value.encode(), np.uint8)
    content = zlib.compress(safetensors.numpy.save(arrays))
    return f"<graph>{base64.b64encode(content).decode()}</graph>"


def read_graph(path: Path, card: Card) -> Graph:
    """The integer graph of the classifier file at `path`, whose card is `card`."""
    check_whole(path, card)
    kind = format_of(path)
    if card.format_version < _FIRST_VERSION or not kind:
        raise InputError(
            f"{path}: a file of format {card.format_version} does not say enough of itself for "
            "this. Make it again from its examples."
        )
    reader = file_format(kind)
    try:
        (text,) = _PACKED.findall(metadata_bytes(path))
        content = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)
        arrays = safetensors.numpy.load(content)
        outputs = {p.name: arrays[f"output {p.name}"].tobytes().decode() for p in card.ports[1:]}
        weights = (x.weights for x in reader.read(path).operators if x.weights is not None)
        graph = Graph.from_arrays(arrays, lambda name: np.ascontiguousarray(next(weights)))
    except Exception as error:  # The parsers' errors share no base.
        raise Damaged(f"{path}: damaged (its graph cannot be read)") from error
    return replace(graph, output_name=card.output.name, side_outputs=outputs)
