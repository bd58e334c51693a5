import pytest

from clipdiet.errors import InputError
from clipdiet.pipeline.explore import explore

TINY = ["mobilenetv4_conv_small.e2400_r224_in1k"]


def test_the_frontier_holds_only_what_fits(patterns, toy_teacher):
    shapes = dict(backbones=TINY, depths=[0.5, 1], sizes=[32, 224], teacher=toy_teacher)
    found = explore(patterns, "ethos-u55", 5, **shapes).candidates
    assert [c.milliseconds for c in found] == sorted(c.milliseconds for c in found)
    assert {c.how for c in found} == {"estimated"} and found[0].backbone_depth == 0.5
    assert "latency" in found[-1].faults[0] and found[-1].score is None
    scores = [c.score for c in found if c.on_frontier]
    assert scores == sorted(scores) and scores[-1] == max(c.score or 0 for c in found) > 0.1


def test_what_cannot_be_explored_says_what_to_do(patterns, sample_photos, toy_teacher):
    shapes = dict(backbones=TINY, depths=[1], sizes=[32], teacher=toy_teacher)
    with pytest.raises(InputError, match=r"no tower fits.*Raise the budget"):
        explore(patterns, budget_ms=1e-6, **shapes)
    with pytest.raises(InputError, match="bench --save-profile"):
        explore(patterns, "raspberry-pi", **shapes)
    with pytest.raises(InputError, match="needs 50 different scenes"):
        explore(sample_photos, **shapes)
