"""Quantize a pretrained tower as well as calibration alone can, by trying its settings in turn.

First comes the strength of the smoothing, then each range, and last, if the tower
is still too far from its float self, 16 bits for its most sensitive layers.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass

from clipdiet import progress
from clipdiet.calibration import ranges
from clipdiet.calibration.equalize import equalize
from clipdiet.calibration.gptq import round_weights
from clipdiet.calibration.samples import Batches
from clipdiet.calibration.sensitivity import error_against_now
from clipdiet.calibration.weighted_ranges import WeightedRange, weighted_ranges
from clipdiet.quant.qat.network import Network

STRENGTHS = (0.5, 0.65, 0.8)

_WIDE_COUNTS = (1, 2, 4, 8, 16, 32)
_TRIAL_SAMPLES = 8
# The share of the weights' rounding error that GPTQ leaves. A trial is too short to run it.
_LEFT_BY_GPTQ = 0.15


@dataclass(frozen=True)
class Aim:
    """What a search has to reach, and what it may use."""

    floor: float
    """The least mean cosine with the float tower."""
    int16_operators: tuple[str, ...] | None
    """Those that the device has in 16 bits. None for no limit."""

    @property
    def most_error(self) -> float:
        """A third of what is allowed, since a tower's worst photos lose three times its mean."""
        return (1 - self.floor) / 3


@dataclass(frozen=True)
class Choice:
    strength: float
    wide: tuple[str, ...]
    error: float
    """The mean of 1 - cosine with the float tower, on samples that set no range."""


def search(network: Network, batches: Batches, aim: Aim, title: str) -> Choice:
    """Quantize a float `network` in place. The first of `batches` is kept to compare on."""
    checked, *fitted = _at_least_two(batches)
    trial = {name: x[:_TRIAL_SAMPLES] for name, x in fitted[0].items()}
    error, trial_error = (error_against_now(network, [batch]) for batch in (checked, trial))

    def error_at(strength: float) -> float:
        candidate = deepcopy(network)
        equalize(candidate, [trial], strength=strength)
        extremes = ranges.extremes(candidate, [trial])
        found = weighted_ranges(candidate, [trial], extremes, advance)
        ranges.set_ranges(candidate, extremes | {group: own.limits for group, own in found.items()})
        of_activations = sum(own.error for own in found.values())
        advance(3)
        return of_activations + _LEFT_BY_GPTQ * (trial_error(candidate) - of_activations)

    # A step is one pass over one batch. A backward pass counts as three.
    with progress.task(title, 4 * len(STRENGTHS) + 6 * len(fitted)) as advance:
        strength = min(STRENGTHS, key=error_at)
        equalize(network, fitted, strength=strength)
        advance(len(fitted))
        round_weights(network, fitted)
        advance(len(fitted))
        extremes = ranges.extremes(network, fitted)
        advance(len(fitted))
        found = weighted_ranges(network, fitted, extremes, lambda steps: advance(3 * steps))

    def widen(wide: tuple[str, ...]) -> None:
        narrow = {group: own.limits for group, own in found.items() if group not in wide}
        ranges.set_ranges(network, extremes | narrow, wide)

    candidates = _most_sensitive(network, found, aim)
    choices = []
    for count in sorted({min(count, len(candidates)) for count in (0, *_WIDE_COUNTS)}):
        widen(candidates[:count])
        choices.append(Choice(strength, candidates[:count], error(network)))
        if choices[-1].error <= aim.most_error:
            break
    best = min(choices, key=lambda choice: choice.error)
    widen(best.wide)
    return best


def _at_least_two(batches: Batches) -> Batches:
    if len(batches) > 1:
        return batches
    return [{name: x[half::2] for name, x in batches[0].items()} for half in (0, 1)]


def _most_sensitive(
    network: Network, found: Mapping[str, WeightedRange], aim: Aim
) -> tuple[str, ...]:
    """The layers that may have 16 bits, those that lose most in 8 first."""
    if aim.int16_operators == ():
        return ()
    groups = sorted(found, key=lambda group: -found[group].error)
    return tuple(group for group in groups if network.may_widen(group, aim.int16_operators))
