from dataclasses import replace

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.api.match import build_matcher
from deepkoop.data.support import DataSupport
from deepkoop.matching.charts import Chart, transform_points
from deepkoop.matching.pins import Pins, pair_basins_by_pins
from deepkoop.matching.rates import check_resolved_rates
from deepkoop.matching.scores import compute_affine_error, compute_map_error
from deepkoop.models.expansion import BasisExpansion, FlowMap
from deepkoop.systems import Duffing, Linear, Quadratic, VanDerPol, random_starts

FOCUS = VanDerPol(reverse=True)
PIN = np.array([[0.24, -0.18]])
POINTS = random_starts([[-0.35, 0.35]] * 2, 100, seed=9)


def replace_pins(matcher, source, target):
    return replace(
        matcher, pins=Pins.from_argument((source, target), len(matcher.source.model.names))
    )


@pytest.fixture(scope="module")
def focus(simulate_data, transform_states):
    return build_matcher(
        simulate_data(FOCUS, 0.5),
        simulate_data(FOCUS, 0.5, transform=transform_states),
        pins=(PIN, transform_states(PIN)),
    )


@pytest.fixture(scope="module")
def h(focus):
    return focus.fit_map()


@pytest.fixture(scope="module")
def wells(simulate_data, transform_states):
    a, b = (
        simulate_data(Duffing(), 1.4, transform=f, count=80, steps=40, dt=0.2)
        for f in (None, transform_states)
    )
    pins = np.array([[1.2, 0.2], [-0.8, 0.2]])
    return build_matcher(a, b, pins=(pins, transform_states(pins)))


def test_match_recovers_nonlinear_map_of_focus(h, transform_states):
    assert (
        compute_map_error(h(POINTS), transform_states(POINTS))
        < 1e-6
        < 1e-3
        < compute_affine_error(POINTS, transform_states(POINTS))
    )
    assert compute_map_error(h.inverse(transform_states(POINTS)), POINTS) < 1e-6
    assert h.defect < 1e-5
    assert max(pair.source.imag for pair in h.rates) == pytest.approx(0.75**0.5)


def test_map_and_inverse_are_differentiable_on_tensors(h, transform_states):
    points = torch.tensor(POINTS[:3], requires_grad=True)
    (gradient,) = torch.autograd.grad(h(points)[:, 0].sum(), points)
    steps = 1e-6 * np.eye(2)
    expected = (
        transform_states(POINTS[:3, None] + steps) - transform_states(POINTS[:3, None] - steps)
    )[..., 0] / 2e-6
    np.testing.assert_allclose(gradient, expected, rtol=1e-4)
    (identity,) = torch.autograd.grad(h.inverse(h(points))[:, 1].sum(), points)
    np.testing.assert_allclose(identity, [[0, 1]] * 3, atol=1e-6)


def test_map_preserves_batch_axes(h):
    np.testing.assert_allclose(h(POINTS.reshape(4, 25, 2)).reshape(-1, 2), h(POINTS))
    np.testing.assert_allclose(h(POINTS[0]), h(POINTS)[0])
    assert h(POINTS[:0]).shape == (0, 2)


def test_map_returns_nan_and_warns_once_outside_support(h):
    with pytest.warns(dk.DeepKoopWarning, match="2 of 3 points") as caught:
        images = h([[0.1, 0.1], [3.0, 0.0], [np.nan, 0.0]])
    assert len(caught) == 1
    assert np.isnan(images).all(axis=1).tolist() == [False, True, True]


def test_predict_forecasts_target_with_source_model(h, focus, transform_states):
    expected = transform_states(np.stack(dk.simulate(FOCUS, POINTS[:5], dt=0.1, steps=30).runs))
    np.testing.assert_allclose(
        h.predict(focus.source.model, expected[:, 0], steps=30), expected, atol=1e-4
    )


def test_map_survives_checkpoint_round_trip(h, tmp_path):
    dk.save(h, tmp_path / "h.ckpt")
    loaded = dk.load(tmp_path / "h.ckpt")
    np.testing.assert_array_equal(loaded(POINTS), h(POINTS))
    np.testing.assert_array_equal(loaded.estimate_error(POINTS), h.estimate_error(POINTS))
    assert (loaded.defect, loaded.rates) == (h.defect, h.rates)


def test_residual_is_large_on_different_system(h, simulate_data):
    assert h.tested_on(simulate_data(FOCUS, 0.4, seed=3)).defect < 1e-5
    assert h.tested_on(simulate_data(VanDerPol(mu=0.5, reverse=True), 0.4)).defect > 0.1


def test_reflected_map_fits_pin_but_has_large_residual(h):
    (chart,) = h.source
    at_pin = chart(h.pins.source)[0]
    axis = at_pin / at_pin.norm()
    weights = chart.function.weights @ (2 * axis.outer(axis) - torch.eye(2))
    function = BasisExpansion(chart.function.dictionary, weights)
    mirror = replace(h, source=(replace(chart, function=function, replicates=()),))
    assert mirror.pin_error < 1e-6
    assert mirror.defect > 1


def test_match_averages_noisy_pins(focus, transform_states):
    images = transform_states(POINTS)
    images += 0.02 * images.std(axis=0) * np.random.default_rng(0).normal(size=images.shape)
    assert (
        compute_map_error(
            replace_pins(focus, POINTS, images).fit_map()(POINTS), transform_states(POINTS)
        )
        < 0.005
    )


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ([[0.0, 0.0]], [[0.0, 0.0]], "vanishes"),
        ([[2.0, 2.0]], [[2.0, 2.0]], "outside the source's data"),
        ([[0.3, 0.0], [0.0, 0.3]], [[0.0, 0.3], [0.3, 0.0]], "contradict"),
    ],
)
def test_match_rejects_uninformative_pins(focus, transform_states, source, target, message):
    with pytest.raises(dk.PinError, match=message):
        replace_pins(focus, source, transform_states(np.array(target))).fit_map()


@pytest.mark.parametrize("pins", [PIN, (PIN, POINTS), (PIN, PIN * np.nan), (PIN, [[1.0]])])
def test_match_rejects_malformed_pins(simulate_data, pins):
    data = simulate_data(FOCUS, 0.5, count=2)
    with pytest.raises(dk.DeepKoopError, match="pins"):
        dk.match(data, data, pins=pins)


def test_match_covers_both_basins(wells, transform_states):
    points = random_starts([[-1.2, 1.2]] * 2, 200, seed=9)
    assert compute_map_error(wells.fit_map()(points), transform_states(points)) < 1e-3


def test_match_skips_pin_on_basin_boundary(wells, transform_states):
    source = np.vstack([wells.pins.source, [0, 0]])
    pins = replace_pins(wells, source, transform_states(source)).pins
    links = pair_basins_by_pins(pins, wells.source, wells.target)
    assert [len(link[2].source) for link in links] == [1, 1]


def test_equivalence_test_pools_eigenvalues():
    pairs = [dk.RatePair(rate, rate, -0.06 * rate) for rate in (-1.0, -2.0, -3.0)]
    check_resolved_rates(pairs, dk.MatchOptions())
    with pytest.raises(dk.DataError, match="too uncertain"):
        check_resolved_rates(pairs[:1], dk.MatchOptions())


def test_match_rejects_basin_without_pin(wells):
    with pytest.raises(dk.PinError, match=r"no point in the basin .* at \(-1"):
        replace_pins(wells, wells.pins.source[:1], wells.pins.target[:1]).fit_map()


def test_match_rejects_different_attractor_counts(focus, wells):
    with pytest.raises(dk.NotConjugateError, match="differ in number"):
        replace(focus, target=wells.target).fit_map()


def test_match_recovers_limit_cycle_map_from_one_pin(focus, simulate_data, transform_states):
    def sample_annulus(count, seed):
        radius, angle = random_starts([[0.7, 1.3], [0, 2 * np.pi]], count, seed=seed).T
        return (radius * [np.cos(angle), np.sin(angle)]).T

    growth = "(1 - x**2 - y**2)/2"
    system = dk.System({"x": f"{growth}*x - y", "y": f"{growth}*y + x"})
    a, b = (
        simulate_data(system, sample_annulus, transform=f, count=150, steps=8, dt=0.2)
        for f in (None, transform_states)
    )
    pin, points = np.array([[1.2, 0.0]]), sample_annulus(100, 9)
    cycle = build_matcher(a, b, pins=(pin, transform_states(pin)))
    assert compute_map_error(cycle.fit_map()(points), transform_states(points)) < 1e-3
    with pytest.raises(dk.PinError, match="vanishes"):
        replace_pins(cycle, pin / 1.2, transform_states(pin / 1.2)).fit_map()
    with pytest.raises(dk.NotConjugateError, match="differ in kind"):
        replace(focus, target=cycle.target).fit_map()


def test_match_reports_gap_of_different_eigenvalues(simulate_data, transform_states):
    other = simulate_data(VanDerPol(mu=0.9, reverse=True), 0.5, transform=transform_states)
    with pytest.raises(dk.NotConjugateError, match=r"gap of 0\.057 against an uncertainty"):
        dk.match(simulate_data(FOCUS, 0.5), other, pins=(PIN, transform_states(PIN)))


def test_match_accepts_noisy_conjugate_systems(simulate_data, transform_states):
    a, b = (simulate_data(FOCUS, 0.5, transform=f, noise=0.01) for f in (None, transform_states))
    assert (
        compute_map_error(
            dk.match(a, b, pins=(PIN, transform_states(PIN)))(POINTS), transform_states(POINTS)
        )
        < 0.02
    )


def test_match_supports_different_time_steps_and_units(simulate_data, transform_states):
    slow = dk.Trajectories(
        simulate_data(FOCUS, 0.5, transform=transform_states, dt=0.07, steps=25).runs, dt=0.21
    )
    matcher = build_matcher(simulate_data(FOCUS, 0.5), slow, pins=(PIN, transform_states(PIN)))
    with pytest.raises(dk.NotConjugateError, match="rescale_time=True"):
        matcher.fit_map()
    h = replace(matcher, rescale_time=True).fit_map()
    assert h.time_ratio == pytest.approx(3)
    assert compute_map_error(h(POINTS), transform_states(POINTS)) < 1e-5


@pytest.mark.parametrize(
    "equations",
    [
        {"x": "-x", "y": "-2*y"},
        {"x": "-x", "y": "-2*y + x**2"},
        {"x": "-x", "y": "-y"},
        {"x": "-x + y", "y": "-y"},
    ],
)
def test_match_requires_second_pin_under_resonance(simulate_data, transform_states, equations):
    a, b = (
        simulate_data(dk.System(equations), 0.5, transform=f, steps=10)
        for f in (None, transform_states)
    )
    pins = np.array([[0.4, 0.2], [-0.1, 0.4]])
    matcher = build_matcher(a, b, pins=(pins, transform_states(pins)))
    assert compute_map_error(matcher.fit_map(polish=False)(POINTS), transform_states(POINTS)) < 1e-4
    with pytest.raises(dk.PinError, match=r"resonant.*at least 2"):
        replace_pins(matcher, pins[:1], transform_states(pins[:1])).fit_map()


def test_match_rejects_pin_on_eigenfunction_zero_set(simulate_data, transform_states):
    a, b = (
        simulate_data(Linear([[-1, 0], [0, -1.6]]), 0.5, transform=f)
        for f in (None, transform_states)
    )
    pin = np.array([[0.3, 0.0]])
    with pytest.raises(dk.PinError, match=r"eigenvalue -1\.6 vanishes"):
        dk.match(a, b, pins=(pin, transform_states(pin)))


@pytest.mark.parametrize(
    "equations", [{"x": "-x - x**3"}, {"x": "-0.3*x - y", "y": "x - 0.3*y + z**2", "z": "-0.8*z"}]
)
def test_match_supports_one_and_three_dimensions(simulate_data, transform_states, equations):
    a, b = (
        simulate_data(dk.System(equations), 0.5, transform=f, steps=10)
        for f in (None, transform_states)
    )
    points = random_starts([[-0.3, 0.3]] * len(equations), 50, seed=9)
    pin = np.full((1, len(equations)), 0.3)
    assert (
        compute_map_error(
            dk.match(a, b, pins=(pin, transform_states(pin)))(points), transform_states(points)
        )
        < 1e-3
    )


def test_match_rejects_different_dimensions(simulate_data):
    line, plane = simulate_data(Linear([[-1]]), 1), simulate_data(Linear([[-1, 0], [0, -1.6]]), 1)
    with pytest.raises(dk.NotConjugateError, match=r"dimensions differ.*compare"):
        dk.match(line, plane, pins=([[0.5]], [[0.5, 0.5]]))


def test_full_spectrum_matches_linear_saddles(simulate_data):
    a, b = (
        simulate_data(Linear([[0, 1], [1, 0]]), 2, steps=4),
        simulate_data(Linear([[1, 0], [0, -1]]), 3, steps=4),
    )
    matcher = build_matcher(a, b, pins=([1, 2], [3, -1]))
    h = matcher.fit_map(dk.Identity(), method="full_spectrum")
    np.testing.assert_allclose(h(POINTS), POINTS @ [[1, 1], [1, -1]], atol=1e-9)
    with pytest.raises(dk.PinError, match="vanishes"):
        replace_pins(matcher, [1, 1], [2, 0]).fit_map(dk.Identity(), method="full_spectrum")
    with pytest.raises(dk.DeepKoopError, match=r"no isolated attractor.*full_spectrum"):
        matcher.fit_map()


def test_full_spectrum_ignores_spurious_modes(simulate_data):
    def apply_true_map(x):
        first = x[..., 0] - x[..., 1] ** 2
        return np.stack([first, x[..., 1] - first**2], axis=-1)

    a, b = (
        simulate_data(Quadratic(), 0.6, steps=5),
        simulate_data(Linear([[-1, 0], [0, -0.7]]), 1, steps=5),
    )
    h = dk.match(
        a, b, pins=(PIN, apply_true_map(PIN)), dictionary=dk.Monomials(4), method="full_spectrum"
    )
    np.testing.assert_allclose(h(POINTS), apply_true_map(POINTS), atol=1e-7)


@pytest.mark.parametrize(("coefficient", "is_mapped"), [(0.0, True), (0.02, False)])
def test_chart_excludes_points_that_deviate_from_tangent(coefficient, is_mapped):
    weights = torch.zeros(16, 1, dtype=torch.float64)
    weights[1], weights[2], weights[15] = 1, 0.1, coefficient
    samples = torch.linspace(-1, 1, 41, dtype=torch.float64)[:, None]
    source = Chart(DataSupport(samples, radius=0.6), FlowMap(dk.Monomials(15), weights))
    images = transform_points(
        samples.new_tensor([[0.93], [1.3]]), [source], [Chart(DataSupport(5 * samples))]
    )
    assert images.isfinite().flatten().tolist() == [True, is_mapped]


def test_match_accepts_pin_when_boundary_degrades_eigenfunction():
    wells, pins = dk.System({"x": "x - x**3"}), np.array([[0.5], [-1.6]])
    a, b = (
        dk.simulate(wells, random_starts([[-2, 2]], 60, seed=seed), dt=0.1, steps=30)
        for seed in (1, 2)
    )
    h = dk.match(a, dk.Trajectories(np.sinh(b.runs), dt=0.1), pins=(pins, np.sinh(pins)))
    points = np.array([[-1.3], [-0.8], [0.8], [1.3]])
    np.testing.assert_allclose(h(points), np.sinh(points), rtol=1e-3)


def test_match_resolves_conjugate_pair_resonance_with_two_pins(simulate_data):
    def add_paraboloid(points):  # A symmetry: only the pins distinguish it from the identity.
        return points + np.square(points[..., :2]).sum(axis=-1, keepdims=True) * [0, 0, 0.5]

    system = Linear([[-0.3, 1, 0], [-1, -0.3, 0], [0, 0, -0.6]])
    pins = np.array([[0.7, 0.1, -0.3], [-0.1, 0.2, 0.6]])
    a, b = simulate_data(system, 1.0), simulate_data(system, 1.0, transform=add_paraboloid)
    h = dk.match(a, b, pins=(pins, add_paraboloid(pins)), polish=False)
    points = random_starts([[-0.5, 0.5]] * 3, 20)
    np.testing.assert_allclose(h(points), add_paraboloid(points), atol=1e-6)


def test_estimate_error_bounds_true_error(h, transform_states):
    errors, estimates = np.abs(h(POINTS) - transform_states(POINTS)), h.estimate_error(POINTS)
    assert np.mean(errors <= 3 * estimates) >= 0.95
    assert np.median(estimates / errors) < 100


def test_estimate_error_preserves_batch_axes_and_is_nan_where_unmapped(h):
    estimates = h.estimate_error(torch.tensor([[[0.1, 0.1], [3.0, 0.0]]]))
    assert estimates.isnan().tolist() == [[[False, False], [True, True]]]


def test_map_excludes_points_above_max_map_error(h, transform_states):
    errors = (h.estimate_error(POINTS) / h.target[0].support.scale.numpy()).max(axis=1)
    options = dk.MatchOptions(max_map_error=float(np.median(errors)))
    source, target = ((replace(x[0], options=options),) for x in (h.source, h.target))
    strict = replace(h, source=source, target=target)
    np.testing.assert_array_equal(strict.covers(POINTS), errors <= options.max_map_error)
    assert strict.coverage < h.coverage
    with pytest.warns(dk.OutOfDistributionWarning):
        assert np.isnan(strict.inverse(transform_states(POINTS))).any()


def test_rate_check_rejects_eigenvalues_too_uncertain_to_compare():
    check_resolved_rates([dk.RatePair(-1.0, -1.01, 0.02)], dk.MatchOptions())
    with pytest.raises(dk.DataError, match="too uncertain"):
        check_resolved_rates([dk.RatePair(-1.0, -1.01, 0.06)], dk.MatchOptions())
