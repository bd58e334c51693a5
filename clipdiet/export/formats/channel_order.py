"""ONNX and Core ML convolve with channels first, and do a transformer's work with channels last."""

from collections.abc import Callable
from typing import Generic, TypeVar

from clipdiet.quant.graph import Node, Shape

T = TypeVar("T")
Order = tuple[int, int, int, int]
"""Which of batch, height, width and channels each axis is."""

FIRST: Order = (0, 3, 1, 2)
LAST: Order = (0, 1, 2, 3)


def arranged(shape: Shape, order: Order) -> tuple[int, ...]:
    """The shape of a batch of one, with its axes in `order`."""
    return tuple((1, *shape)[axis] for axis in order)


class Layouts(Generic[T]):
    """A writer's tensors for each value. `transpose(tensor, value, axes)` makes a missing one."""

    def __init__(self, transpose: Callable[[T, str, tuple[int, ...]], T]) -> None:
        self._transpose = transpose
        self._tensors: dict[str, dict[Order, T]] = {}

    def put(self, value: str, order: Order, tensor: T) -> None:
        self._tensors[value] = {order: tensor}

    def get(self, value: str, order: Order) -> T:
        """The tensor of `value` in `order`. It is transposed at most once."""
        known = self._tensors[value]
        if order not in known:
            ((other, tensor),) = known.items()
            known[order] = self._transpose(tensor, value, tuple(map(other.index, order)))
        return known[order]

    def get_output(self, value: str, shape: tuple[int, ...]) -> T:
        """The tensor of `value` that only needs reshaping to be an output of `shape`."""
        return self.get(value, LAST if len(shape) == 4 else FIRST)

    def order(self, node: Node) -> Order:
        """The order that `node` needs, or else the one that its first input was made in."""
        if node.traits.channels:
            return FIRST if node.traits.channels == "first" else LAST
        made_in = [next(iter(self._tensors[x])) for x in node.inputs if x in self._tensors]
        return made_in[0] if made_in else LAST

    def axis(self, node: Node) -> int:
        """Where `node.axis` lies in the tensors of `node`."""
        return self.order(node).index(1 + (node.axis or 0))
