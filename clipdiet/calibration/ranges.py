"""Choose each activation's 8-bit range from what it does on sample inputs."""

from collections.abc import Callable, Container, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats

from clipdiet.calibration import Method
from clipdiet.calibration.samples import Batches
from clipdiet.quant.graph import CEILINGS, Affine, Topology
from clipdiet.quant.qat.network import Network

Range = tuple[float, float]
Histogram = tuple[NDArray[np.float64], NDArray[np.float64]]
"""The counts, and the edges of their bins."""

_BINS = 2048
_TAIL = 1e-5
_SLACK = 1.1
# A sample has few values of a pooled layer, and an unusual picture lies far outside them.
_HEADROOM = 1.5


def calibrate(network: Network, batches: Batches, method: Method = "mse") -> None:
    """Set every activation's scale and zero point, and switch `network` to INT8."""
    apply(network, observe(network, batches), method)


def widen(network: Network, batches: Batches) -> None:
    """Stretch the 8-bit ranges that are too narrow for `batches`. None shrinks."""
    affines = network.affines()
    stretched: dict[str, Range] = {}
    for name, (low, high) in _shared(network, observe(network, batches), "mse").items():
        scale, zero_point = affines[name].scale, affines[name].zero_point
        lowest, highest = -zero_point * scale, (255 - zero_point) * scale
        low, high = min(low, lowest), max(high, highest)
        if name not in (*network.wide, "tokens") and high - low > _SLACK * (highest - lowest):
            stretched[name] = low, high
    for name, limits in stretched.items():
        network.set_affine(name, _affine(*limits))
    network.int8 = True


def apply(
    network: Network, observed: Mapping[str, Histogram], method: Method, wide: Container[str] = ()
) -> None:
    """Set the ranges that `method` chooses from `observed`, and switch `network` to INT8.

    The groups in `wide` get 16 bits, with room for twice their largest value.
    """
    set_ranges(network, _shared(network, observed, method, wide), wide)


def set_ranges(network: Network, limits: Mapping[str, Range], wide: Container[str] = ()) -> None:
    """As `apply`, given the range of each group."""
    for name, group in network.groups.items():
        if group not in limits:
            continue
        low, high = limits[group]
        largest = max(-low, high, 1e-6)
        if group in wide or name in network.topology.wide:
            network.set_affine(name, Affine.wide(largest / 2**14))
        elif name == "tokens":  # The table is int8 about 0.
            network.set_affine(name, Affine(2 * largest / 255, 128))
        else:
            network.set_affine(name, _affine(low, high))
    network.int8 = True


def _affine(low: float, high: float) -> Affine:
    scale = max(high - low, 1e-6) / 255
    return Affine(scale, round(-low / scale))


def _shared(
    network: Network, observed: Mapping[str, Histogram], method: Method, wide: Container[str] = ()
) -> dict[str, Range]:
    """Each value's range, which is that of its whole group."""
    pooled = _squeezed(network.topology)
    ranges = {}
    for name, seen in observed.items():
        if name in pooled:
            low, high = _min_max(*seen)
            ranges[name] = _HEADROOM * low, _HEADROOM * high
        else:
            uncut = network.groups[name] in wide or name in network.topology.uncut
            ranges[name] = (_min_max if uncut else _METHODS[method])(*seen)
    return _by_group(network, ranges)


def _squeezed(topology: Topology) -> set[str]:
    """The values of squeeze-and-excitation: one number a channel, which then scales a whole map."""
    found: set[str] = set()
    for node in reversed(topology.nodes):
        readers = topology.readers[node.name]
        scales_a_map = any(r.name in found or r.shape[:2] != (1, 1) for r in readers)
        if node.shape[:2] == (1, 1) and node.op in ("mean", "conv") and scales_a_map:
            found.add(node.name)
    return found - {node.name for node in topology.nodes if node.activation in CEILINGS}


def _by_group(network: Network, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """For each value, the range that holds those of its whole group."""
    shared: dict[str, Range] = {}
    for name, (low, high) in ranges.items():
        lowest, highest = shared.get(network.groups[name], (low, high))
        shared[network.groups[name]] = min(low, lowest), max(high, highest)
    return {name: shared[network.groups[name]] for name in ranges}


def extremes(network: Network, batches: Batches) -> dict[str, Range]:
    """The lowest and the highest value of each group, on the unrounded network."""
    shared = _by_group(network, _extremes(network, batches))
    return {network.groups[name]: limits for name, limits in shared.items()}


def _extremes(network: Network, batches: Batches) -> dict[str, Range]:
    names = [name for name, group in network.groups.items() if group not in network.fixed]
    limits = dict.fromkeys(names, (0.0, 1e-6))
    with network.unrounded():
        for batch in batches:
            for name, x in network.compute(batch, names).items():
                low, high = limits[name]
                limits[name] = min(low, float(x.amin())), max(high, float(x.amax()))
    return limits


def observe(network: Network, batches: Batches) -> dict[str, Histogram]:
    """The histogram of each activation that has a range to choose, on the unrounded network."""
    limits = _extremes(network, batches)
    counts = {name: torch.zeros(_BINS, dtype=torch.float64) for name in limits}
    with network.unrounded():
        for batch in batches:
            for name, x in network.compute(batch, list(limits)).items():
                counts[name] += torch.histc(x, _BINS, *limits[name])
    return {name: (counts[name].numpy(), np.linspace(*limits[name], _BINS + 1)) for name in limits}


def _min_max(counts: NDArray[np.float64], edges: NDArray[np.float64]) -> Range:
    return float(edges[0]), float(edges[-1])


def _percentile(counts: NDArray[np.float64], edges: NDArray[np.float64]) -> Range:
    first, last = np.searchsorted(counts.cumsum() / counts.sum(), [_TAIL, 1 - _TAIL])
    return min(0.0, float(edges[first])), max(0.0, float(edges[last + 1]))


def _least_squares(counts: NDArray[np.float64], edges: NDArray[np.float64]) -> Range:
    """The range at which clipping and rounding together cost least."""
    centres, shares = (edges[:-1] + edges[1:]) / 2, np.linspace(0.2, 1, 41)[:, None]
    lows, highs = edges[0] * shares, edges[-1] * shares
    below = np.maximum(lows - centres, 0) ** 2 @ counts
    above = np.maximum(centres - highs, 0) ** 2 @ counts
    # Zero is always exact, and is most of what a ReLU puts out.
    rounded = counts.sum() - counts[np.abs(centres).argmin()]
    errors = below[:, None] + above + rounded * ((highs.T - lows) / 255) ** 2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low, 0]), float(highs[high, 0])


def _entropy(counts: NDArray[np.float64], edges: NDArray[np.float64]) -> Range:
    """The range whose 256 steps keep the histogram's shape best, by KL divergence."""
    centres, counts = (edges[:-1] + edges[1:]) / 2, counts.copy()
    counts[np.abs(centres).argmin()] = 0  # Zero is always exact.

    def divergence(share: float) -> float:
        inside = np.flatnonzero((centres >= share * edges[0]) & (centres <= share * edges[-1]))
        kept = counts[inside]
        actual = np.bincount(np.clip(np.arange(_BINS) - inside[0], 0, len(inside) - 1), counts)
        steps, seen = np.arange(len(inside)) * 256 // len(inside), actual > 0
        stored = (np.bincount(steps, kept) / np.bincount(steps, seen).clip(1))[steps][seen] + 1e-9
        return float(stats.entropy(actual[seen], stored))

    share = min(np.linspace(1, 0.15, 35), key=divergence) if counts.any() else 1
    return float(share * edges[0]), float(share * edges[-1])


_METHODS: dict[Method, Callable[[NDArray[np.float64], NDArray[np.float64]], Range]] = {
    "minmax": _min_max,
    "percentile": _percentile,
    "entropy": _entropy,
    "mse": _least_squares,
}
