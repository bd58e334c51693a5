"""A classifier's limit: what it rests on and catches, and how to move it, from the card alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from clipdiet.errors import CheckFailed, InputError
from clipdiet.inspection.conformal import (
    FEWEST_TESTED,
    allowances,
    check_enough,
    confusion,
    limit_for,
    rate_at,
)
from clipdiet.inspection.fit import FittedClassifier
from clipdiet.quant.graph import Graph
from clipdiet.runtime.card import HIGHEST_LIMIT, STEPS_TO_LIMIT, Card

# The least share that an inspector must catch. Made-up defects are plainer than most real ones.
_LEAST_KNOWN, _LEAST_SYNTHETIC = 1 / 3, 3 / 4


@dataclass(frozen=True)
class Proof:
    """What an inspector caught of defects that it had not learnt from."""

    synthetic: bool
    """Whether they were made up, for lack of real ones among the examples."""
    caught: int
    defects: int

    @property
    def is_blind(self) -> bool:
        return self.caught < self.defects * (_LEAST_SYNTHETIC if self.synthetic else _LEAST_KNOWN)

    def __str__(self) -> str:
        kind = "made-up" if self.synthetic else "known"
        return f"{self.caught} of {self.defects} {kind} defects"


def proof(card: Card, tiles: int = 1) -> Proof | None:
    """What the inspector catches in frames of so many `tiles`. None if it is no inspector."""
    found = card.inspection
    if found is None:
        return None
    known = [score for own, _, score in found.examples if card.labels[own] != card.good]
    scores = known or found.synthetic
    limit = found.limit + card.allowance(tiles) / STEPS_TO_LIMIT
    return Proof(not known, sum(score > limit for score in scores), len(scores))


def require_sight(card: Card) -> None:
    """Raise if the inspector passes too many defects to be shipped."""
    if (found := proof(card)) and found.is_blind:
        raise CheckFailed(
            f"this inspector catches only {found}, so it is not exported. Its good parts differ "
            "from each other as much as defects do. Give more of them, take out odd ones, judge a "
            "smaller --roi or --tile, or accept more false alarms with a lower --limit."
        )


def check_limit(limit: float | None, rate: float | None) -> None:
    """Raise unless the `limit` or the false-alarm `rate` that a user gave can be used."""
    if rate is not None and not 0 < rate <= 0.5:
        raise InputError("the false-alarm rate must be above 0 and at most 0.5: 0.05 is 5%")
    if limit is not None and rate is not None:
        raise InputError("choose one of --limit and --false-alarm-rate")
    if limit is not None and not 1 / STEPS_TO_LIMIT <= limit <= HIGHEST_LIMIT:
        raise InputError(f"the limit must be from 0.02 to 3.96, not {limit:g}")


def moved(fitted: FittedClassifier, limit: float | None, rate: float | None) -> FittedClassifier:
    """An inspector with another `limit`, or else with that for a false-alarm `rate`."""
    if limit is None and rate is None:
        return fitted
    old = fitted.classifier
    new = old.with_card(_with_limit(old.card, limit, rate))
    graph = fitted.graph and _with_good_bias(fitted.graph, new.card, new.limit - old.limit)
    return replace(fitted, classifier=new, graph=graph)


def _with_limit(card: Card, limit: float | None, rate: float | None) -> Card:
    if not (card.inspection and card.trial):
        raise InputError(
            "only an inspector's limit can be changed. Make one from --examples with a good class."
        )
    good = good_scores(card)
    trial = card.trial
    if rate is not None:
        check_enough(len(good), True, rate)
        limit = min(limit_for(good, rate), HIGHEST_LIMIT)
    assert limit is not None
    # Scores are whole steps, so the step below passes the same frames.
    limit = math.floor(STEPS_TO_LIMIT * limit + 1e-6) / STEPS_TO_LIMIT
    expected = rate or (rate_at(good, limit) if good else trial.false_alarm_rate)
    trial = replace(trial, false_alarm_rate=expected, strict=rate is not None)
    return tried(replace(card, inspection=replace(card.inspection, limit=limit), trial=trial))


def tried(card: Card) -> Card:
    """An inspector's card, with the confusion and the allowances that follow from its limit."""
    found, trial = card.inspection, card.trial
    assert found and trial and card.good
    good = card.labels.index(card.good)
    verdicts = ((own, named if x > found.limit else good) for own, named, x in found.examples)
    if scores := good_scores(card):
        wider = allowances(scores, trial.false_alarm_rate, trial.tiles, found.limit)
        card = replace(card, allowances=wider)
    return replace(card, trial=replace(trial, confusion=confusion(len(card.labels), verdicts)))


def good_scores(card: Card) -> list[float]:
    """An inspector's scores of the good examples, each when it was left out."""
    examples = card.inspection.examples if card.inspection else ()
    return [score for own, _, score in examples if card.labels[own] == card.good]


def _with_good_bias(graph: Graph, card: Card, change: float) -> Graph:
    """Move the limit in an inspector's graph, where it is the bias of the good class's score."""
    last, good = graph.topology.output, card.labels.index(card.good or "")
    real = STEPS_TO_LIMIT * change * graph.affines[last.name].scale
    bias = graph.weights[last.name].bias.copy()
    bias[good] += round(real / graph.bias_scales(last)[good])
    weights = {**graph.weights, last.name: replace(graph.weights[last.name], bias=bias)}
    return replace(graph, weights=weights)


def limit_notes(card: Card) -> Iterator[str]:
    """Warn if the examples are too few to show the false-alarm rate."""
    assert card.trial
    if card.tested < FEWEST_TESTED:
        wanted = f"{card.trial.needed()} good parts" if card.inspection else "about ten a class"
        yield f"With so few examples the limit is a guess. Give {wanted}."
    elif card.tested < card.trial.needed():
        yield (
            f"The limit for {100 * card.trial.false_alarm_rate:g}% false alarms is an estimate. "
            f"{card.tested} examples are too few to show that rate: give {card.trial.needed()}."
        )


def tile_notes(card: Card, tiles: int) -> Iterator[str]:
    """Warn if the examples are too few to show the false-alarm rate on frames of `tiles`."""
    trial = card.trial
    if trial and trial.needed(tiles) > max(card.tested, trial.needed()):
        yield (
            f"On frames of {tiles} tiles the limit for {100 * trial.false_alarm_rate:g}% false "
            f"alarms a frame is an estimate. Showing it takes {trial.needed(tiles)} examples."
        )
    if (found := proof(card, tiles)) and found.is_blind and found != proof(card):
        yield f"With so wide a limit it catches only {found}. Give whole frames as examples."
