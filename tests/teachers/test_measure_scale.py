import pytest

from clipdiet.data.prompts import rival_prompts
from clipdiet.gallery.relevance import Evidence, as_fitted
from clipdiet.runtime.score_scale import CLIP_SCALE, ScoreScale
from clipdiet.teachers.measure_scale import distance_and_lead


def test_the_stated_scales_are_those_of_their_models(starter, teacher):
    stated = starter.manifest.score_scale
    found = distance_and_lead(starter, starter.encode_texts(rival_prompts()))
    assert found == pytest.approx((stated.photo_distance, stated.lead), rel=0.02)
    assert vars(teacher.score_scale) == pytest.approx(vars(CLIP_SCALE), rel=0.02)


def test_thresholds_follow_a_model_s_range_within_limits():
    narrow = ScoreScale(100, 0.8 * CLIP_SCALE.photo_distance, 1.21 * CLIP_SCALE.lead)
    assert narrow.cosine(0.9, on=CLIP_SCALE) == pytest.approx(0.92)
    assert as_fitted(Evidence(4.4, 11, 50), narrow, of_teacher=True).fit == pytest.approx(4)
    assert ScoreScale(100, 0, -1).cosine(0.9, on=CLIP_SCALE) == pytest.approx(0.95)
