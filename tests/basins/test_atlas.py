import numpy as np
import pytest

import deepkoop as dk

BOUNDS = [[-2, 2], [-2, 2]]


@pytest.fixture
def atlas(simulate_random, wells):
    """An atlas that has seen only the upper half of the right basin."""
    data = simulate_random(wells, [[0.3, 2], [0, 2]], runs=20)
    return dk.Atlas(data, box=BOUNDS, dictionary=dk.Polynomials(5))


def simulate_from(wells, *starts, steps=150):
    return dk.simulate(wells, starts, dt=0.1, steps=steps)


def test_add_returns_verdict_of_each_trajectory(atlas, wells):
    operator = atlas.operator
    assert atlas.add(simulate_from(wells, [1.2, 0.8])) == ["known regime"]
    assert atlas.operator is operator
    assert atlas.add(simulate_from(wells, [1.5, -2])) == ["known regime, new ground"]
    assert atlas.operator is not operator
    assert atlas.add(simulate_from(wells, [-1.5, 1], [1, 1])) == ["new regime", "known regime"]
    assert atlas.add(simulate_from(wells, [-1.4, 0.9])) != ["new regime"]
    np.testing.assert_allclose([r.location for r in atlas.regimes], [[1, 0], [-1, 0]], atol=0.01)
    assert len(atlas.basins.labels) == 25
    assert len(atlas.stitched.blocks) == 2


def test_add_does_not_report_saddle_as_regime(atlas, wells):
    assert atlas.add(simulate_from(wells, [0, 1.5])) == ["undecided"]
    assert len(atlas.regimes) == 1


def test_add_leaves_short_novel_trajectory_undecided(atlas, wells):
    assert atlas.add(simulate_from(wells, [-2, -2], steps=3)) == ["undecided"]


def test_suggest_prefers_states_outside_support(atlas):
    starts = atlas.suggest(3)
    assert starts.shape == (3, 2)
    assert (np.abs(starts) <= 2).all()
    assert not atlas.basins.covers(starts).any()


def test_suggest_traces_basin_boundary(data):
    starts = dk.Atlas(data, dictionary=dk.Polynomials(5)).suggest(6)
    on_boundary = starts[np.abs(starts[:, 0]) < 0.05]
    assert len(on_boundary) >= 3
    assert np.ptp(on_boundary[:, 1]) > 2


def test_add_is_atomic_when_dt_differs(atlas):
    with pytest.raises(dk.DataError, match="dt"):
        atlas.add(dk.Trajectories(np.ones((9, 2)), dt=1.0))
    assert (len(atlas.data), atlas.verdicts) == (20, [])
