import numpy as np
import pytest

from clipdiet.inspection.conformal import limit_for
from clipdiet.inspection.few_shot import (
    Examples,
    class_scores,
    leave_out,
)
from clipdiet.inspection.head import CENTRED, Balls, HeadBuilder
from clipdiet.quant.simulate import simulate


def test_a_ball_measures_squared_distance():
    rng = np.random.default_rng(0)
    head = HeadBuilder.on_features(500)
    features = rng.normal(128, 20, (30, 500)).astype(np.uint8)
    with_squares = head.with_squares(head.linear("features", np.ones(500), -128, CENTRED))
    rows = head.values(with_squares, features)
    found = Balls.around([rows[:10]]).distances(rows)[:, 0]
    assert found == pytest.approx(np.square(features - features[:10].mean(0)).sum(1), rel=0.03)


def test_the_integer_head_keeps_the_rate_that_leaving_out_promises():
    rng = np.random.default_rng(0)
    mixing = rng.normal(0, 3, (4, 64))

    def parts(count):
        spread = rng.normal(0, 1, (count, 4)) @ mixing + rng.normal(0, 4, (count, 64))
        return (100 + spread).astype(np.uint8)

    examples = Examples(list(parts(399)[:, None]), np.zeros(399, int), [64])
    limit = limit_for(leave_out(examples).distances, 0.1)
    head = class_scores(examples, limit, np.zeros((1, 64), np.uint8)).head.graph
    alarms = [simulate(head, {"features": part}).argmax() for part in parts(1000)]
    assert np.mean(alarms) == pytest.approx(0.1, abs=0.04)
