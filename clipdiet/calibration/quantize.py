"""The ways in which a student gets its 8-bit form. `search.py` has that of a whole teacher.

Each works in place, and takes batches of sample inputs.
"""

from collections.abc import Container
from copy import deepcopy

import torch

from clipdiet.calibration import Method, ranges
from clipdiet.calibration.centre_keys import centre_keys
from clipdiet.calibration.equalize import equalize
from clipdiet.calibration.gptq import round_weights
from clipdiet.calibration.rebalance import rebalance
from clipdiet.calibration.samples import Batches
from clipdiet.calibration.search import Aim, search
from clipdiet.calibration.sensitivity import error_against_now, sensitivity
from clipdiet.calibration.weighted_ranges import weighted_ranges
from clipdiet.data.folders import spread
from clipdiet.quant.qat.network import Network

# A layer needs 16 bits if it has this share of all the layers' errors.
_SENSITIVE = 0.05
_TRANSFORMER_STRENGTH = 0.65
_METHODS: tuple[Method, ...] = "mse", "percentile"


def quantize(network: Network, batches: Batches) -> float:
    """Quantize a float network: even out its channels, round its weights, and choose ranges.

    Returns the mean 1 - cosine with the float network, on some of `batches`.
    """
    error = error_against_now(network, spread(batches, 4))
    if network.topology.wide:
        _quantize_transformer(network, batches)
        return error(network)
    equalize(network, batches)
    rebalance(network, spread(batches, 4))
    round_weights(network, batches)
    observed = ranges.observe(network, batches)

    def error_of(method: Method) -> float:
        ranges.apply(network, observed, method)
        return error(network)

    errors = {method: error_of(method) for method in _METHODS}
    best = min(errors, key=errors.__getitem__)
    ranges.apply(network, observed, best)
    return errors[best]


def _quantize_transformer(network: Network, batches: Batches) -> None:
    """It hangs much on a few large values, which a histogram would clip."""
    centre_keys(network, spread(batches, 2))
    equalize(network, batches, strength=_TRANSFORMER_STRENGTH)
    round_weights(network, batches)
    extremes = ranges.extremes(network, batches)
    found = weighted_ranges(network, batches, extremes, lambda steps: None)
    ranges.set_ranges(network, extremes | {group: own.limits for group, own in found.items()})


@torch.no_grad()
def quantize_to_floor(network: Network, batches: Batches, aim: Aim, tower: str) -> None:
    """As `quantize`. Where that falls below the floor, the settings are searched as a teacher's."""
    before = deepcopy(network.state_dict())
    if 1 - quantize(network, batches) < aim.floor:
        network.load_state_dict(before)
        search(network, batches, aim, f"Searching the {tower} tower")


def requantize(
    network: Network, start: Network, new: Batches, old: Batches, keep_ranges: bool
) -> None:
    """Quantize a network that was trained on from `start`, so that `old` inputs keep their answers.

    The weights go back on the grids of `start`. Ranges only ever widen, since the `new` inputs say
    nothing of what the old ones need.
    """
    round_weights(network, [*new, *old], start)
    if not keep_ranges:
        ranges.widen(network, new)


def quantize_for_timing(network: Network, batches: Batches) -> None:
    """Give a network just enough to be written as a file: ranges, without care for accuracy."""
    ranges.calibrate(network, batches, "minmax")


class RangeTrials:
    """Tries other activation ranges on a quantized network. All methods share one observation.

    Up to `most_wide` of the most sensitive layers get 16 bits, if their operators are among
    `int16_operators`. None stands for all that can have them.
    """

    def __init__(
        self,
        network: Network,
        batches: Batches,
        most_wide: int,
        int16_operators: Container[str] | None,
    ) -> None:
        self._network = network
        self._histograms = ranges.observe(network, batches)
        ranges.apply(network, self._histograms, "mse")
        self.sensitivity = tuple(sensitivity(network, spread(batches, 2)))
        least = _SENSITIVE * sum(layer.value for layer in self.sensitivity)
        sensitive = [layer.name for layer in self.sensitivity if layer.value >= least]
        allowed = [name for name in sensitive if network.may_widen(name, int16_operators)]
        self.wide = allowed[:most_wide]

    def apply(self, method: Method) -> None:
        """Give the network the ranges that `method` chooses."""
        ranges.apply(self._network, self._histograms, method, self.wide)
