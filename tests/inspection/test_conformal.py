import numpy as np
import pytest

from clipdiet.inspection.conformal import allowances, examples_needed, limit_for, rate_at


@pytest.mark.parametrize(("rate", "count"), [(0.05, 19), (0.01, 99), (0.1, 9), (0.03, 33)])
def test_n_examples_support_one_in_n_plus_one(rate, count):
    assert examples_needed(rate) == count


@pytest.mark.parametrize("spread", [0.1, 0.2, 0.35])
@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (99, 0.05), (20, 0.3), (40, 0.005)])
def test_new_scores_pass_the_limit_at_the_rate_or_less(count, rate, spread):
    rng = np.random.default_rng(0)
    new = rng.lognormal(0, spread, 50_000)
    limits = [limit_for(rng.lognormal(0, spread, count), rate) for _ in range(400)]
    measured = np.mean([np.mean(new > limit) for limit in limits])
    assert measured <= 1.2 * rate
    if rate * count >= 3:
        assert measured >= 0.85 * rate


@pytest.mark.parametrize("count", [4, 10, 20])
def test_one_odd_example_hardly_moves_the_limit(count):
    scores = np.random.default_rng(count).lognormal(0, 0.17, count)
    usual = limit_for(scores, 0.05)
    assert usual <= limit_for([*scores[1:], 50], 0.05) == limit_for([*scores[1:], 9], 0.05) < 2.3


def test_a_kind_of_good_part_that_several_examples_show_passes():
    scores = [*np.random.default_rng(0).lognormal(0, 0.1, 17), 3, 3.1, 3.2]
    assert limit_for(scores, 0.05) >= 3.09


def test_frames_of_more_tiles_keep_the_rate():
    rng = np.random.default_rng(0)
    frames = rng.lognormal(0, 0.2, (5000, 15)).max(1)
    rates = []
    for scores in rng.lognormal(0, 0.2, (20, 20)):
        steps = allowances(scores, 0.05, 1, 1)
        assert steps[0] == 0 and list(steps) == sorted(steps) and steps[-1] <= 190
        rates.append(np.mean(frames > limit_for(scores, 0.05) * (1 + steps[14] / 64)))
    assert np.mean(rates) <= 0.05 and rate_at(scores, limit_for(scores, 0.05)) in (0.045, 0.05)
