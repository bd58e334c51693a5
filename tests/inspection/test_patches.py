import numpy as np
import pytest

from clipdiet.inspection.head import HeadBuilder
from clipdiet.inspection.patches import DEFECT, PatchBank, PatchExamples, add_peak, peaks
from clipdiet.quant.graph import Affine, Graph, Input, Topology
from clipdiet.quant.simulate import simulate
from clipdiet.runtime.heat import hot_box
from clipdiet.runtime.tiles import Box


@pytest.mark.parametrize(("channels", "examples"), [(48, 5), (200, 3), (32, 200)])
def test_the_integer_heat_map_is_the_one_that_was_cross_validated(channels, examples):
    """With 200 examples the bank has to choose among their patches."""
    rng = np.random.default_rng(channels)
    part = rng.normal(120, 20, (36, channels))

    def tile():
        return (part + rng.normal(0, 6, part.shape)).clip(0, 255).astype(np.uint8)[None]

    moved = [(0, rng.normal(0, 3, part.shape).astype("f4"))]
    bank = PatchBank(PatchExamples({i: tile() for i in range(examples)}, {}, moved))
    frame = tile()
    frame[0, 8] += rng.integers(0, 26, channels, np.uint8)
    expected = bank.heat(frame).ravel()
    limit = 1.5 * np.median(expected)

    topology = Topology((Input("patches", (6, 6, channels)),), ())
    head = HeadBuilder(Graph(topology, {"patches": Affine(0.25, 119)}, {}), "head")
    bank.add_heat_map(head, "patches", limit)
    found = simulate(head.graph, {"patches": frame}).ravel() / 64
    assert found == pytest.approx(expected / limit, rel=0.15) and found.argmax() == 8
    assert found.mean() == pytest.approx(expected.mean() / limit, rel=0.03)
    add_peak(head, head.graph.topology.output.name, DEFECT)
    peak = simulate(head.graph, {"patches": frame}).item()
    assert peak == pytest.approx(64 * peaks(found.reshape(1, 6, 6)).item(), abs=1)


def test_the_box_is_around_the_peak_alone():
    heat = np.zeros((4, 8))
    heat[1, 1:3], heat[2, 3], heat[3, 7] = (1, 0.6), 0.5, 0.9
    assert hot_box(heat, Box(100, 10, 80, 40)) == Box(110, 20, 30, 20)


def test_a_sample_of_many_tiles_has_every_place_and_every_example():
    places = np.broadcast_to(np.arange(10, dtype=np.uint8)[:, None, None], (10, 4, 1))
    tiles, owners = PatchExamples(dict.fromkeys(range(10), places), {}, []).good_patches(40)
    assert {tile[0, 0] for tile in tiles} == set(owners) == set(range(10))
