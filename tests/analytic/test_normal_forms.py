import numpy as np
import pytest
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.systems import Linear, ToggleSwitch, VanDerPol, random_starts


def test_linearize_covers_exactly_the_pendulum_basin(pendulum, assert_conjugacy):
    h = dk.linearize(pendulum)
    assert_conjugacy(h, [[2.5, 0], [-4, 2], [0.1, 0.1]])
    assert not h.covers([2 * np.pi, 0])


def test_rectify_handles_three_states_by_both_methods(three_state_system, assert_conjugacy):
    points = random_starts([[0.3, 0.6]] * 3, 5)
    for method in ("eigenfunctions", "characteristics"):
        h = dk.rectify(three_state_system, [0.5, 0.5, 0.5], method=method)
        assert h.target.expressions == [1, 0, 0]
        assert_conjugacy(h, points)


def test_linearize_is_local_at_saddle(assert_conjugacy):
    h = dk.linearize(ToggleSwitch(), [1, 1])
    assert_conjugacy(h, [[1.05, 0.98]])
    assert not h.covers([2, 0.5])


def test_laplace_average_is_invariant_to_units_and_offsets(pendulum):
    shifted = dk.System({"x": "v/1e6", "v": "-0.5*v - 1000*sin(1000*(x - 0.05))"})
    g, expected = dk.laplace_average(shifted, [0.0501, 0]), dk.laplace_average(pendulum)
    assert_allclose(1000 * g([0.052, 500]), expected([2, 0.5]), rtol=1e-9)


def test_linearize_needs_rate_at_degenerate_equilibrium(blowup):
    assert_allclose(dk.linearize(blowup, rate=1)([0.5]), [np.exp(-2)])
    assert_allclose(dk.rectify(blowup)([[2], [-4]]), [[-0.5], [0.25]])
    with pytest.raises(dk.DeepKoopError, match="is zero"):
        dk.linearize(blowup)


def test_rectify_covers_one_interval_of_scalar_system(assert_conjugacy):
    h = dk.rectify(dk.System({"x": "x - x**3"}), 0.5)
    assert_conjugacy(h, [[0.01], [0.99]])
    assert h.covers([[-0.5], [0.5], [1.5]]).tolist() == [False, True, False]


@pytest.mark.parametrize("at", [[2, 2], [1, 1]])
def test_rectify_covers_any_regular_point_of_quadratic_system(quadratic, assert_conjugacy, at):
    for method in ("auto", "characteristics"):
        assert_conjugacy(dk.rectify(quadratic, at, method=method), [at], time=0.05)


@pytest.mark.parametrize("matrix", [[[-1, 0], [0, -1]], [[-0.3, 2], [-2, -0.3]], [[0, 1], [-1, 0]]])
def test_rectify_handles_star_node_focus_and_center(matrix, assert_conjugacy):
    assert_conjugacy(dk.rectify(Linear(matrix), [1, 0.5]), [[1, 0.5], [0.7, 0.6]], time=1.0)


def test_rectify_reparametrizes_conserved_coordinate_with_q(diagonal, assert_conjugacy):
    h = dk.rectify(diagonal, q="-log(exp(y) - 10)")
    assert_allclose(h([2, 3]), [1.351550360361, np.log(10 + np.exp(-2.044697540920))], atol=1e-11)
    assert_conjugacy(h, [[2, 3]])
    with pytest.raises(dk.DeepKoopError, match="not invertible"):
        dk.rectify(diagonal, q="y**2")


@pytest.mark.parametrize("at", [[0, 0], [np.pi, 0]])
def test_rectify_rejects_equilibrium(pendulum, at):
    with pytest.raises(dk.DeepKoopError, match="is an equilibrium"):
        dk.rectify(pendulum, at)


@pytest.fixture(scope="module")
def van_der_pol_data():
    starts = random_starts([[-0.5, 0.5]] * 2, 60)
    return dk.simulate(VanDerPol(reverse=True), starts, dt=0.1, steps=20)


def test_principal_eigenfunctions_of_data_match_laplace_average(van_der_pol_data):
    (fitted,), points = (
        dk.principal_eigenfunctions(van_der_pol_data),
        random_starts([[-0.4, 0.4]] * 2, 50, seed=1),
    )
    assert_allclose(fitted([0.3, -0.2]), 0.4170509817 - 0.1578661972j, atol=1e-6)
    assert_allclose(fitted(points), dk.laplace_average(VanDerPol(reverse=True))(points), atol=1e-5)
    assert not fitted.covers([1.5, 1.5])


def test_rectify_accepts_data_except_at_attractor(van_der_pol_data, advance_points):
    h, points = dk.rectify(van_der_pol_data, [0.3, 0.1]), np.array([[0.3, 0.1], [0.2, 0.2]])
    shifted = h(advance_points(VanDerPol(reverse=True), points, 2.0)) - h(points)
    assert_allclose(shifted, [[2, 0]] * 2, atol=1e-6)
    assert_allclose(h.inverse(h(points)), points, atol=1e-9)
    with pytest.raises(dk.DeepKoopError, match="is an equilibrium"):
        dk.rectify(van_der_pol_data, [0, 0])


def test_compose_joins_fitted_and_exact_maps_in_example_6(quadratic, diagonal):
    a, b = (
        dk.simulate(system, random_starts([[-1, 1]] * 2, 500, seed=seed), dt=0.1, steps=1)
        for seed, system in enumerate((quadratic, diagonal))
    )
    h = dk.match(a, b, pins=([2, 2], [-2, -2]), dictionary=dk.Monomials(4), method="full_spectrum")
    assert_allclose(h([0.5, 0.3]), [0.41, 0.1319], atol=1e-9)
    composed = dk.compose(h, dk.rectify(diagonal))
    assert_allclose(composed([0.5, 0.3]), [-3.780376999917, -4.671975119201], atol=1e-8)
    assert_allclose(composed.inverted()(composed([0.5, 0.3])), [0.5, 0.3], atol=1e-9)
