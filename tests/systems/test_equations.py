import pickle

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose
from scipy.linalg import expm

import deepkoop as dk
from deepkoop.systems import Linear
from deepkoop.systems.expressions import format_expression
from deepkoop.systems.integrator import integrate_flow


@pytest.mark.parametrize(
    "formula",
    ["exp(1)*E + 1j*I", "abs(E)**(2/3) - atan2(I, E)", "123456789012345678901/7*E", "0.12345678*I"],
)
def test_format_expression_round_trips(formula):
    system = dk.System({"E": "I", "I": "E"})
    assert system.parse_formula(
        format_expression(system.parse_formula(formula))
    ) == system.parse_formula(formula)


def test_system_accepts_sympy_expressions():
    x = sympy.Symbol("x")
    assert_allclose(dk.System({"x": sympy.E * abs(x)}).field(np.array([-2.0])), [2 * np.e])


@pytest.mark.parametrize(
    ("equations", "parameters", "cause"),
    [
        ({"x": "x/a"}, {"a": 0}, "infinite"),
        ({"x": "sqrt(a)*x"}, {"a": -1}, "complex"),
        ({"x": "lambda*x"}, {"lambda": 1}, "keyword"),
        ({"x": "((9**99)**99)**99"}, None, "exponent"),
        ({"x": "exp(1e12*log(9))"}, None, "exponent"),
        ({"x": "x"}, [1], "`parameters` must map names"),
    ],
)
def test_system_rejects_invalid_equations(equations, parameters, cause):
    with pytest.raises(dk.ArgumentError, match=cause):
        dk.System(equations, parameters)


def test_jacobian_differentiates_abs_and_sign():
    system = dk.System({"x": "abs(log(x))*sign(y)", "y": "y*abs(y)"})
    assert_allclose(system.jacobian(np.array([0.5, -3.0])), [[2, 0], [0, 6]])


def test_integrator_matches_matrix_exponential_per_trajectory():
    matrix, times = np.array([[-0.3, 2], [-1, 0.1]]), np.array([3.0, -2.0, 0.0])
    starts = np.array([[1, 2], [1e-9, 0], [4, 5]])
    ends, tangents = integrate_flow(Linear(matrix), starts, times, tangents=True)
    expected = expm(times[:, None, None] * matrix)
    assert_allclose(tangents, expected, atol=1e-11)
    assert_allclose(ends, np.einsum("pij,pj->pi", expected, starts), rtol=1e-11)


def test_integrator_isolates_diverging_trajectory():
    ends = integrate_flow(dk.System({"x": "x**2"}), np.array([[2.0], [0.5], [np.nan]]), 1.0)[0]
    assert_allclose(ends[:, 0], [np.nan, 1, np.nan], rtol=1e-11)


def test_system_and_closed_form_map_survive_pickling():
    system = dk.System({"x": "-x"})
    h = dk.conjugacy(system, dk.System({"y": "1 - y"}), ["2*x + 1"])
    system, h = pickle.loads(pickle.dumps((system, h)))
    assert_allclose(system.field([[3.0]]), [[-3]])
    assert_allclose(h([[0.5]]), [[2]])
    assert_allclose(h.inverse([[2.0]]), [[0.5]])
