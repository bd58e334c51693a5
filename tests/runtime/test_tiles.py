import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipdiet.errors import InputError
from clipdiet.runtime.tiles import Box, Layout

sides = st.integers(1, 300)


@given(sides, sides, st.integers(40, 400), st.integers(40, 400), st.sampled_from([0, 0.25, 0.5]))
def test_tiles_cover_the_region_and_nothing_else(width, height, across, down, overlap):
    boxes = Layout(Box(7, 3, width, height), (across, down), overlap).boxes((310, 310))
    covered = np.zeros((310, 310), bool)
    for box in boxes:
        covered[box.y : box.y + box.height, box.x : box.x + box.width] = True
    assert covered[3 : 3 + height, 7 : 7 + width].all() and covered.sum() == width * height
    assert (np.diff(sorted({box.x for box in boxes})) <= across * (1 - overlap) + 1).all()


def test_only_a_long_frame_is_cut_by_default():
    assert Layout().boxes((1920, 1080)) == [Box(0, 0, 1920, 1080)]
    assert Layout().boxes((4096, 512)) == [Box(x, 0, 512, 512) for x in range(0, 3585, 256)]
    assert Layout(overlap=0).boxes((100, 300)) == [Box(0, y, 100, 100) for y in (0, 100, 200)]
    assert Layout(aspects=None).boxes((4096, 512)) == [Box(0, 0, 4096, 512)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(region=Box(900, 0, 200, 50)), "outside the 1000x1000 frame"),
        (dict(region=Box(0, 0, 0, 5)), "a width and a height"),
        (dict(tile=(4, 4)), "at least 16"),
        (dict(tile=(16, 16)), "the most is 1024"),
        (dict(overlap=1), "from 0 to 0.9"),
        (dict(overlap=float("nan")), "from 0 to 0.9"),
    ],
)
def test_a_bad_layout_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        Layout(**fields).boxes((1000, 1000))
