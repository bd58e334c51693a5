"""How a graph's inputs and outputs look from outside, the same in every format."""

from clipdiet.quant.graph import Graph, Input
from clipdiet.runtime.bundle import Port


def input_port(graph: Graph, source: Input) -> Port:
    """The name, type, shape and scale by which an app gives `source`."""
    affine = graph.affines[source.name]
    height, width, channels = source.shape
    match source.name:
        case "pixels" | "features" | "patches":
            shape = (1, height, width, channels)
            return Port(source.name, "uint8", shape, affine.scale, affine.zero_point)
        case "tokens":
            return Port(
                "tokens", "int8", (1, width, channels), affine.scale, affine.zero_point - 128
            )
        case "mask":
            return Port("mask", "uint8", (1, width), affine.scale, affine.zero_point)


def input_ports(graph: Graph) -> tuple[Port, ...]:
    return tuple(input_port(graph, source) for source in graph.topology.inputs)


def output_ports(graph: Graph) -> dict[str, Port]:
    """The outputs as an app gets them, each under the name of its value."""
    ports = {}
    for name, value in graph.outputs.items():
        affine = graph.affines[value]
        shape = graph.output_shape(value)
        ports[value] = Port(name, "uint8", shape, affine.scale, affine.zero_point)
    return ports


def output_port(graph: Graph) -> Port:
    """The main output: uint8 [1, dim]."""
    return output_ports(graph)[graph.topology.output.name]
