import numpy as np
import pytest
import sympy
import torch
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.systems import Linear, Quadratic, random_starts

EXPONENTIAL_GROWTH = dk.System({"y": "y"})
FLOW_BOX = dk.System({"y1": 1, "y2": 0})
UNSTABLE_NODE = dk.System({"x": "x", "y": "2*y"})
FACTORS = ["x1 - x2**2", "x2 - (x1 - x2**2)**2"]


def build_stack(system, formulas):
    return [dk.eigenfunction(system, formula) for formula in formulas]


def expand_factors(system):
    return [sympy.expand(system.parse_formula(formula)) for formula in FACTORS]


def test_match_eigenfunctions_linearizes_both_half_lines_of_example_1(blowup):
    h = dk.match_eigenfunctions(
        dk.integrating_factor(blowup, 1), dk.integrating_factor(EXPONENTIAL_GROWTH, 1)
    )
    assert_allclose(h([[0.5], [2], [-1]])[:, 0], [0.1353352832366, 0.6065306597126, np.e], 1e-12)
    assert h.inverse_expressions == [-1 / sympy.log(EXPONENTIAL_GROWTH.symbols[0])]
    assert h.domain == "where x != 0"
    with pytest.warns(dk.DeepKoopWarning, match="outside the map's range"):
        assert np.isnan(h.inverse([[-1.0], [1.0]])).all()


def test_match_eigenfunctions_restricts_example_2_to_pinned_interval(blowup):
    pair = dk.integrating_factor(blowup, 2), dk.integrating_factor(dk.System({"y": 1}), 2)
    assert dk.match_eigenfunctions(*pair).expressions == [-1 / blowup.symbols[0]]
    h = dk.match_eigenfunctions(*pair, pins=([2], [3]))
    assert_allclose(h.images([[1], [-1]]), [[2.5], [np.nan]])


def test_match_eigenfunctions_inverts_example_3_in_closed_form(quadratic, diagonal):
    h = dk.match_eigenfunctions(
        build_stack(quadratic, FACTORS), build_stack(diagonal, ["x2", "x1"])
    )
    y1, y2 = diagonal.symbols
    assert_allclose(h([0.5, 0.3]), [0.41, 0.1319], atol=1e-15)
    assert h.inverse_expressions == [y1 + y1**4 + 2 * y1**2 * y2 + y2**2, y1**2 + y2]
    assert h.domain == "everywhere"


def test_compose_agrees_with_direct_map_in_example_4(quadratic, diagonal):
    targets = build_stack(FLOW_BOX, ["exp(-y1 + y2)", "exp(-0.7*y1 + y2)"])
    second = dk.match_eigenfunctions(build_stack(diagonal, ["x1", "x2"]), targets)
    assert_allclose(second([2, 3]), [1.351550360361, 2.044697540920], atol=1e-11)
    points = random_starts([[0.45, 0.6], [0.3, 0.4]], 50)
    for h in (
        dk.match_eigenfunctions(build_stack(quadratic, FACTORS), targets),
        dk.compose(dk.linearize(quadratic), second),
    ):
        assert_allclose(h([0.5, 0.3]), [-3.780376999917, -4.671975119201], atol=1e-11)
        pushed = np.einsum("pij,pj->pi", h.jacobian(points), quadratic.field(points))
        assert_allclose(pushed - [1, 0], 0, atol=1e-12)
        assert not h.covers([2, 2])


def test_match_equations_is_exact_in_example_5():
    source, target = Linear([[0, 1], [1, 0]]), Linear([[1, 0], [0, -1]])
    h, (x1, x2) = (
        dk.match_equations(source, target, pins=([1, 2], [3, -1]), degree=1),
        source.symbols,
    )
    assert h.expressions == [x1 + x2, x1 - x2]
    assert h.inverse_expressions == [(x1 + x2) / 2, (x1 - x2) / 2]
    with pytest.raises(dk.PinError, match="vanishes"):
        dk.match_equations(source, target, pins=([1, 1], [2, 0]), degree=1)


@pytest.mark.parametrize("pins", [([2, 2], [-2, -2]), ([3, 1], [2, -3])])
def test_match_equations_is_exact_both_ways_in_example_6(quadratic, diagonal, pins):
    h = dk.match_equations(quadratic, diagonal, pins=pins, degree=4)
    assert h.expressions == expand_factors(quadratic)
    back = dk.match_equations(diagonal, quadratic, pins=pins[::-1], degree=4)
    assert back.expressions == h.inverse_expressions


def test_match_equations_raises_when_degree_is_too_low(quadratic, diagonal):
    with pytest.raises(dk.NotConjugateError, match="Raise `degree`"):
        dk.match_equations(quadratic, diagonal, pins=([2, 2], [-2, -2]), degree=3)


def test_match_equations_needs_two_pins_for_repeated_eigenvalue():
    source, target = Quadratic(a1=1, a2=2), Linear([[1, 0], [0, 2]])
    for degree in (4, None):
        with pytest.raises(dk.PinError, match="repeated"):
            dk.match_equations(source, target, pins=([2, 2], [-2, -2]), degree=degree)
    h = dk.match_equations(source, target, pins=([[2, 2], [3, 1]], [[-2, -2], [2, -3]]), degree=4)
    assert h.expressions == expand_factors(source)


@pytest.mark.parametrize("degree", [1, None])
def test_match_equations_preserves_orientation_of_shifted_focus(degree):
    source = Linear([[-1, 2], [-2, -1]])
    target = dk.System({"u": "v - 1", "v": "-5*(u - 2) - 2*(v - 1)"})
    h, (x1, x2) = (
        dk.match_equations(source, target, pins=([1, 0], [3, 0]), degree=degree),
        source.symbols,
    )
    assert h.expressions == [x1 + 2, -x1 + 2 * x2 + 1]


def test_match_equations_maps_pendulum_to_van_der_pol(
    pendulum, focus_eigenfunction, assert_conjugacy
):
    h = dk.match_equations(pendulum, focus_eigenfunction.system, pins=([1, 0], [0.3, 0.4]))
    assert_allclose(h([1, 0]), [0.3, 0.4], atol=1e-10)
    assert_conjugacy(h, [[-0.8, 0.3], [0.1, 1]])


def test_match_equations_rejects_unequal_eigenvalues_and_inconsistent_pins(
    quadratic, diagonal, pendulum
):
    with pytest.raises(dk.NotConjugateError, match="eigenvalues differ"):
        dk.match_equations(pendulum, diagonal, pins=([1, 0], [1, 1]))
    with pytest.raises(dk.PinError, match="contradict"):
        dk.match_equations(quadratic, diagonal, pins=([[2, 2], [3, 1]], [[-2, -2], [2, 3]]))


def test_match_eigenfunctions_requires_invertible_stacks_in_appendix_c():
    size = "(x**2 + abs(y))"
    dependent, folded = (
        build_stack(UNSTABLE_NODE, [f"{size}**0.5", size]),
        build_stack(UNSTABLE_NODE, ["x", f"x*{size}**0.5"]),
    )
    with pytest.raises(dk.DeepKoopError, match="Jacobian is singular"):
        dk.match_eigenfunctions(dependent, folded)
    with pytest.raises(dk.DeepKoopError, match="same values at"):
        dk.match_eigenfunctions(folded, folded)
    mirror = dk.match_eigenfunctions(folded, folded, at=([1, 1], [1, -1]))
    assert_allclose(mirror.images([[2, 3], [2, -3]]), [[2, -3], [np.nan] * 2])
    x, y = UNSTABLE_NODE.symbols
    h = dk.match_eigenfunctions(
        build_stack(UNSTABLE_NODE, ["x", "y + x**2"]), build_stack(UNSTABLE_NODE, ["x", "y"])
    )
    assert h.expressions == [x, y + x**2]


def test_match_eigenfunctions_falls_back_to_newton_inverse(assert_conjugacy):
    target = dk.System({"y": "-(y + sin(y)/2)/(1 + cos(y)/2)"})
    pair = dk.eigenfunction(dk.System({"x": "-x"}), "x"), dk.eigenfunction(target, "y + sin(y)/2")
    h = dk.match_eigenfunctions(*pair, seconds=0.2)
    assert h.expressions is None
    assert_allclose(h([4 + np.sin(4) / 2]), [4])
    assert_conjugacy(h, [[-2.0], [0.3], [20.0]])


def test_pull_back_preserves_eigenvalue(quadratic, diagonal):
    g = dk.conjugacy(quadratic, diagonal, FACTORS).pull_back(dk.eigenfunction(diagonal, "x1*x2"))
    assert g.rate == -1.7
    assert g.expression == sympy.expand(sympy.prod(expand_factors(quadratic)))


def test_conjugacy_and_compose_reject_non_conjugacy(quadratic, diagonal):
    with pytest.raises(dk.NotConjugateError, match="is not a conjugacy"):
        dk.conjugacy(quadratic, diagonal, ["x1 - x2**2", "x2"])
    with pytest.raises(dk.NotConjugateError, match="is not a conjugacy"):
        dk.compose(dk.linearize(quadratic), dk.linearize(quadratic))


def test_match_eigenfunctions_rejects_disjoint_ranges(blowup):
    negative = dk.eigenfunction(dk.System({"y": 1}), "-exp(y)")
    with pytest.raises(dk.NotConjugateError, match="do not overlap"):
        dk.match_eigenfunctions(dk.integrating_factor(blowup, 1), negative)


def test_compose_with_inverse_is_identity(quadratic):
    h = dk.linearize(quadratic)
    assert dk.compose(h, h.inverted()).expressions == quadratic.symbols


def test_conjugacy_preserves_tensor_type_and_gradient(quadratic):
    h, point = dk.linearize(quadratic), torch.tensor([[[0.5, 0.3]]], requires_grad=True)
    h(point)[..., 0].sum().backward()
    assert_allclose(point.grad, [[[1, -0.6]]])
    assert h.covers(point).dtype == torch.bool
    assert isinstance(h.inverse(np.ones((4, 3, 2))), np.ndarray)


def test_predict_forecasts_target_with_model_of_source(quadratic, diagonal):
    data = dk.simulate(diagonal, random_starts([[-1, 1]] * 2, 10), dt=0.1, steps=5)
    model = dk.fit(data, dictionary=dk.Identity(), ridge=0.0)
    forecast = dk.linearize(quadratic).inverted().predict(model, [[0.5, 0.3]], steps=10)
    assert_allclose(forecast[0, -1], [0.158618538544, 0.088249462682], atol=1e-10)


def test_domain_refers_to_image_once_under_repeated_inversion(pendulum):
    h = dk.linearize(pendulum)
    assert h.domain == "in the basin of (0, 0)"
    assert h.inverted().domain == "where its image lies in the basin of (0, 0)"
    assert h.inverted().inverted().domain.count("its image") == 1


def test_domain_lists_conditions_of_numerical_composition():
    linear = dk.linearize(dk.System({"x": "-sin(x)"}))
    h = dk.compose(linear, dk.conjugacy(linear.target, dk.System({"z": -1}), "log(y)"))
    assert h.domain == "in the basin of (0), and where, in intermediate coordinates, y > 0"
