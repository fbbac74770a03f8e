import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose
from scipy.integrate import quad, trapezoid

import deepkoop as dk
from deepkoop.exceptions import OutOfDistributionWarning
from deepkoop.systems import SecondOrder, ToggleSwitch, VanDerPol, random_starts

REFERENCE_VALUES = {
    (0.5, 0): 0.516802204368 + 0.023945341684j,
    (0, 0.5): -0.134855871236 + 0.497610219623j,
    (1, 0.5): 0.950840691982 + 0.751559524666j,
    (0.3, -0.2): 0.360575280352 - 0.191564006961j,
}


def test_equilibria_are_exact_for_polynomial_field():
    left, saddle, right = dk.equilibria(SecondOrder())
    assert (right.expressions, left.kind, saddle.kind) == ([sympy.sqrt(2), 1], "stable", "saddle")
    assert_allclose(right.rates, [-1 + 3**0.5 * 1j, -1 - 3**0.5 * 1j])


def test_equilibria_searches_box_for_non_polynomial_field():
    found = dk.equilibria(ToggleSwitch(), [[0, 4], [0, 4]])
    expected = [[0.158089131569, 1.99703169130], [1, 1], [1.99700652617, 0.160121471369]]
    assert_allclose([equilibrium.point for equilibrium in found], expected, atol=1e-10)
    assert_allclose(found[1].rates, [0.384996468920, -1.384996468920], atol=1e-10)
    with pytest.raises(dk.DeepKoopError, match="Pass box"):
        dk.equilibria(ToggleSwitch())


@pytest.mark.parametrize("box", [None, [[0, 1], [0, 1]]])
def test_equilibria_raises_on_continuum(box):
    with pytest.raises(dk.ContinuumError):
        dk.equilibria(dk.System({"S": "-S*I", "I": "S*I - 0.3*I"}), box)


def test_check_eigenfunction_proves_accepts_or_rejects_candidate(quadratic):
    assert dk.check_eigenfunction(quadratic, "x1 - x2**2", -1).proved
    assert not dk.check_eigenfunction(quadratic, "x1 - x2**2", -0.7)
    assert not dk.check_eigenfunction(quadratic, "x1 - 1.00001*x2**2", -1)
    numerical = dk.check_eigenfunction(quadratic, lambda x: x[:, 0] - x[:, 1] ** 2)
    assert (bool(numerical), numerical.proved) == (True, False)
    assert numerical.rate == pytest.approx(-1)
    assert dk.check_eigenfunction(dk.System({"x": "-y", "y": "x"}), "x + 1j*y").rate == 1j
    with pytest.raises(dk.DeepKoopError, match="not an eigenfunction with eigenvalue -1"):
        dk.eigenfunction(quadratic, "x1", -1)


def test_integrating_factor_covers_both_half_lines(blowup):
    g = dk.integrating_factor(blowup, 1)
    assert g.expression == sympy.exp(-1 / blowup.symbols[0])
    assert g.intervals == ((-np.inf, 0), (0, np.inf))
    with pytest.warns(OutOfDistributionWarning, match="holds only on"):
        assert np.isnan(g([0.0]))


@pytest.mark.parametrize(
    ("field", "ends"),
    [("cos(x) - x", [-7, 0.7390851332151607, 7]), ("2 + cos(x)", [-7, 7]), ("1/x", [-7, 0, 7])],
)
def test_integrating_factor_matches_quadrature(field, ends):
    system = dk.System({"x": field})
    g = dk.integrating_factor(system, -0.3 + 1j, box=[-7, 7], seconds=0.3)
    assert_allclose(np.unique(g.intervals), ends, atol=1e-12)
    time = quad(lambda x: 1 / system.field(np.array([x]))[0], 1, 6)[0]
    assert_allclose(g([6.0]) / g([1.0]), np.exp((-0.3 + 1j) * time), rtol=1e-10)


def test_characteristics_reproduces_appendix_b21():
    corrected = dk.System({"x": "y", "y": "2*y**2/x"})
    g = dk.characteristics(corrected, 1, on="x = y", values="exp(sin(x))")
    x, y = np.array([[1, -1, 3], [2, -0.5, 1.0]])
    assert_allclose(g(np.column_stack([x, y])), np.exp(np.sin(x**2 / y) + 1 - x / y), rtol=1e-10)
    assert not g.covers([1, -2])
    printed = dk.System({"x": "y", "y": "y**2/x"})
    assert_allclose(dk.characteristics(printed, 1, on="x = 1")([2, 4]), 2**0.5, rtol=1e-10)
    with pytest.raises(dk.DeepKoopError, match="not transverse"):
        dk.characteristics(printed, 1, on="x = y")


def test_characteristics_reproduces_appendix_b22():
    system = dk.System({"x": "x", "y": "2*y"})
    curve = dk.transverse_set(system, "x**2 + abs(y) = 1")
    assert_allclose(curve.time([0.6, 0.8]), 0.07421000255914, atol=1e-11)
    assert_allclose(curve.foot([0.6, 0.8]), [0.5570860145312, 0.6896551724138], atol=1e-11)
    g = dk.characteristics(system, 3, on=curve, values=lambda feet: feet[:, 0])
    assert_allclose(g([-2, -3]), -2 * 7, rtol=1e-10)


@pytest.mark.parametrize(
    ("equations", "on", "cause"),
    [
        ({"x": 1, "y": 0}, "x**2 + y**2 = 1", "tangent"),
        ({"x": 0, "y": 1}, "x = y**3", "tangent"),
        ({"x": "-y - x/9", "y": "x"}, "y = 0", "crosses it again"),
    ],
)
def test_transverse_set_rejects_tangency_and_second_crossing(equations, on, cause):
    with pytest.raises(dk.DeepKoopError, match=cause):
        dk.transverse_set(dk.System(equations), on)


def test_laplace_average_matches_reference_values(focus_eigenfunction):
    assert_allclose(
        focus_eigenfunction(list(REFERENCE_VALUES)),
        list(REFERENCE_VALUES.values()),
        atol=1e-11,
        rtol=0,
    )
    assert not focus_eigenfunction.covers([3, 3])


def test_laplace_average_equals_time_average_of_observable(focus_eigenfunction):
    period = 2 * np.pi / focus_eigenfunction.rate.imag
    data = dk.simulate(focus_eigenfunction.system, [[0.5, 0]], dt=period / 200, steps=1600)
    times = data.dt * np.arange(1400, 1601)
    average = (
        trapezoid(data.runs[0][1400:, 0] * np.exp(-focus_eigenfunction.rate * times), times)
        / period
    )
    assert_allclose(
        dk.laplace_average(focus_eigenfunction.system, observable="x1")([0.5, 0]), average, 1e-7
    )


def test_laplace_average_reverses_time_at_unstable_equilibrium(focus_eigenfunction):
    g = dk.laplace_average(VanDerPol(mu=0.5))
    assert g.rate == pytest.approx(-focus_eigenfunction.rate.conjugate())
    assert_allclose(g(list(REFERENCE_VALUES)), np.conj(list(REFERENCE_VALUES.values())), atol=1e-11)


@pytest.mark.parametrize(
    ("equations", "rate", "formula"),
    [
        ({"x": "-x", "y": "-2.5*y + 2.5*sin(x) - x*cos(x)"}, -2.5, "sin(x) - y"),
        ({"x": "-x - x*abs(x)", "y": "-1.5*y"}, -1, "x/(1 + abs(x))"),
    ],
)
def test_laplace_average_handles_fast_mode_and_non_smooth_field(equations, rate, formula):
    system, points = dk.System(equations), random_starts([[-3, 3]] * 2, 20)
    g, expected = dk.laplace_average(system, rate=rate), dk.eigenfunction(system, formula)
    assert_allclose(g(points), expected(points), atol=1e-9)
    assert_allclose(g.gradient(points), expected.gradient(points), atol=1e-8)


@pytest.mark.parametrize(
    ("equations", "options", "cause"),
    [
        ({"x": "y", "y": "x"}, {}, "neither forward nor backward"),
        ({"x": "-x", "y": "-2*y + x**2"}, {"rate": -2}, "resonant"),
        ({"x": "v", "v": "-2*v - sin(x)"}, {}, "too few eigenvectors"),
        ({"x": "-x"}, {"rate": -3}, "vanishes or diverges"),
        ({"x": "x - x**3", "y": "-y"}, {}, "which equilibrium"),
    ],
)
def test_laplace_average_raises_when_undefined(equations, options, cause):
    with pytest.raises(dk.DeepKoopError, match=cause):
        dk.laplace_average(dk.System(equations), **options)


def test_level_set_is_closed_and_uniform_in_phase(level_curve):
    assert level_curve.closure < 1e-10
    assert_allclose(
        level_curve.points[[16, 32]], [[0.1119961780, 0.5191761264], [-0.5, 0]], atol=1e-9
    )


def test_characteristics_accepts_level_set(level_curve, advance_points):
    system = level_curve.eigenfunction.system
    g = dk.characteristics(system, -1, on=level_curve, values="2 + x1")
    assert_allclose(
        g(advance_points(system, level_curve.points, 0.7)),
        (2 + level_curve.points[:, 0]) / np.exp(0.7),
        1e-9,
    )


def test_characteristics_rejects_level_set_of_other_system(level_curve, pendulum):
    with pytest.raises(dk.DeepKoopError, match="same equations"):
        dk.characteristics(pendulum, -1, on=level_curve)


def test_level_set_of_real_eigenfunction_closes_or_ends_at_bounds(quadratic):
    g = dk.eigenfunction(dk.System({"x": "y - x", "y": "-x - y"}), "x**2 + y**2")
    circle = dk.level_set(g, [0, 2])
    assert circle.closure < 1e-12
    assert_allclose(np.linalg.norm(circle.points, axis=1), 2, rtol=1e-12)
    assert_allclose(np.linalg.norm(np.diff(circle.points, axis=0), axis=1), np.pi / 16, rtol=0.1)
    parabola = dk.level_set(dk.eigenfunction(quadratic, "x1 - x2**2"), [1, 0], box=[[-2, 2]] * 2)
    assert not parabola.closed
    assert_allclose(sorted(parabola.points[[0, -1], 1]), [-1, 1], atol=1e-2)
    with pytest.raises(dk.DeepKoopError, match="no level curve"):
        dk.level_set(g, [0, 0])


def test_generator_is_exact_and_omits_truncated_eigenfunctions(quadratic):
    found, (x1, x2) = dk.generator(quadratic, 4), quadratic.symbols
    assert found.matrix.shape == (14, 14)
    assert found.matrix.is_lower
    assert found.matrix[4, 0] == sympy.Rational(-2, 5)  # 2 a2 - a1
    powers = [(n - k, k) for n in range(1, 5) for k in range(n + 1)]
    assert_allclose(found.rates, np.dot(powers, [-1, -0.7]))
    first = x1 - x2**2
    expected = [first, sympy.expand(x2 - first**2), sympy.expand(first**2)]
    assert [g.expression for g in found.eigenfunctions()] == expected


def test_generator_expands_pendulum_in_taylor_series(pendulum):
    found = dk.generator(pendulum, 3)
    assert found.matrix[found.monomials.index(pendulum.symbols[0] ** 3), 1] == sympy.Rational(1, 6)
    near = dict(zip(pendulum.symbols, [0.01, 0.02], strict=True))
    expected = dk.laplace_average(pendulum)([0.01, 0.02])
    assert complex(found.polynomials[0].subs(near)) == pytest.approx(expected, abs=1e-9)
    assert found.eigenfunctions() == []
