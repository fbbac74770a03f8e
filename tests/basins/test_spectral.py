import numpy as np

import deepkoop as dk
from deepkoop.systems import SecondOrder, grid_starts


def test_invariant_sets_mark_two_foci_and_saddle():
    data = dk.simulate(SecondOrder(), grid_starts([[-3, 3], [-1, 3]], 9), dt=0.1, steps=999)
    model = dk.fit(data, dictionary=dk.RBF(30, 0.4, constant=False, state=False), ridge=0.0)
    sets, equilibria = dk.invariant_sets(model), [[-(2**0.5), 1], [0, 0], [2**0.5, 1]]
    assert sets.count == 3
    np.testing.assert_allclose(sets.indicators(equilibria), np.eye(3), atol=0.1)
    assert sets.assign([*equilibria, [50, 50]]).tolist() == [0, 1, 2, -1]


def test_invariant_sets_exclude_growing_mode():
    starts = np.random.default_rng(0).normal(size=(10, 1, 4))
    runs = starts * np.array([1.02, 1, 1, 0.5]) ** np.arange(10)[:, None]
    model = dk.fit(dk.Trajectories(runs, dt=1), dictionary=dk.Identity(constant=False), ridge=0.0)
    sets = dk.invariant_sets(model)
    assert sets.count == 2
    np.testing.assert_allclose(sets.indicators(runs[:, 0]), sets.indicators(runs[:, -1]), atol=1e-9)


def test_invariant_sets_are_empty_without_unit_eigenvalue():
    data = dk.Trajectories(0.5 ** np.arange(8), dt=1)
    sets = dk.invariant_sets(dk.fit(data, dictionary=dk.Identity(constant=False), ridge=0.0))
    assert sets.count == 0
    assert sets.assign([[1.0]]).tolist() == [-1]
