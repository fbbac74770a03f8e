"""Principal eigenfunctions by Laplace averages, over the whole basin of an equilibrium.

The average ``(1/T) * integral of f(x(t)) exp(-rate * t) dt`` tends to the limit of its integrand.
For a generic observable ``f`` it does so like ``1/T``, and only for the slowest eigenvalue. Here
``f`` is the eigenfunction's own Taylor polynomial: the integrand then converges as soon as a
trajectory nears the equilibrium, for every eigenvalue, and its value there is the result.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from deepkoop.analytic.arrays import find_finite_rows, invert_matrices
from deepkoop.analytic.differentiable_maps import ConcatenatedMap, DifferentiableMap, Jet
from deepkoop.analytic.domains import Domain, describe_region
from deepkoop.analytic.equilibria import Equilibrium
from deepkoop.analytic.expansion import Expansion, expand_in_floats
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.generator import MAX_MONOMIALS
from deepkoop.analytic.sampling import MIN_SAMPLES, SAMPLE_COUNT
from deepkoop.analytic.series import Basis, NotSmoothError
from deepkoop.exceptions import DeepKoopError
from deepkoop.models.dictionaries import Monomials
from deepkoop.numerics.tensors import Array
from deepkoop.systems import System
from deepkoop.systems.integrator import TOLERANCE, BatchedDOP853, integrate_flow

MAX_DEGREE = 16  # Past this, evaluating the polynomial costs more than the steps that it saves.
# Integration stops at the first relative error. A point that stays above the second is NaN.
TARGET_ERROR, MAX_ERROR = 1e-13, 1e-8
# In the slowest decay times: enough to leave a basin boundary from a rounding error away.
MAX_DECAY_TIMES = 100.0
# A trajectory diverges once its distance, and its speed against the linear flow's, grow this much.
DIVERGENCE_FACTOR = 100.0
# Steps between evaluations of the series. The coarse interval applies while the relative error of
# every trajectory is above the threshold.
FINE_CHECK_INTERVAL, COARSE_CHECK_INTERVAL, COARSE_ERROR_THRESHOLD = 3, 12, 0.1
BATCH_SIZE = 4_096  # The stages and monomials of this many trajectories fit in the CPU cache.
FAST_MODE_RATIO = 3.0  # A mode this much faster than the slowest decays below that one's rounding.
# Fractions of the horizon after which an inverse is sought from the series.
INVERSE_TIME_FRACTIONS = np.append(0, 2 ** np.arange(-7.5, 0.5, 0.5))
SCALE_TOLERANCE = 1e-3  # The series' relative error at the distance that defines `scale`.
MIN_RELATIVE_SIZE = 1e-2  # Errors are relative to at least this fraction of the value at `scale`.


@dataclass(frozen=True, eq=False)
class LaplaceAverage(DifferentiableMap):
    """Maps (point, state) to (point, mode) values of principal eigenfunctions.

    Attributes:
        origin: (state,) the equilibrium.
        rates: (mode,) the eigenvalues.
        series: (monomial, mode) the eigenfunctions' Taylor coefficients up to ``degree``.
        horizon: The longest integration time: negative for backward time, and zero if
            trajectories converge in neither direction.
        scale: (state,) how far from the equilibrium the series is accurate.
    """

    system: System
    origin: Array
    rates: Array
    series: Array
    degree: int
    horizon: float
    scale: Array

    @property
    def clauses(self) -> Domain:
        point = format_point(self.origin)
        if not self.horizon:
            return describe_region(f"near {point}, where its power series has converged")
        text = f"in the basin of {point}" + ", backward in time" * (self.horizon < 0)
        if np.abs(self.rates.real).max() > FAST_MODE_RATIO * MAX_DECAY_TIMES / abs(self.horizon):
            text += ", as far out as rounding error allows for a fast mode"
        return describe_region(text)

    def draw_samples(self) -> Array:
        """Return (point, state) points of the domain, around the equilibrium."""
        shape = SAMPLE_COUNT, len(self.origin)
        offsets = np.random.default_rng(0).uniform(-1, 1, shape) * self.scale
        for _ in range(20):
            if (is_defined := find_finite_rows(self(self.origin + offsets))).mean() > 0.75:
                break
            offsets /= 2
        if is_defined.sum() < MIN_SAMPLES:
            raise DeepKoopError(
                f"The eigenfunctions diverge near {format_point(self.origin)}: the field jumps "
                "there, or a mode is too fast. Take the slowest alone, or use dk.characteristics."
            )
        return np.asarray(self.origin + offsets[is_defined])

    def __call__(self, points: Array) -> Array:
        return self.compute_jet(points, tangents=False)[0]

    def compute_jet(self, points: Array, *, tangents: bool = True) -> Jet:
        batches = np.array_split(points, 1 + len(points) // BATCH_SIZE)
        values, gradients = zip(*(self._integrate_batch(b, tangents) for b in batches), strict=True)
        return np.concatenate(values), np.concatenate(gradients)

    @cached_property
    def _monomials(self) -> Monomials:
        return Monomials(self.degree)

    @cached_property
    def _weights(self) -> Array:
        """(monomial, column) the series and then its derivatives, complex parts side by side."""
        basis = Basis(len(self.origin), self.degree)
        derivatives = [basis.differentiate_series(self.series, i) for i in range(basis.dimension)]
        return np.ascontiguousarray(np.concatenate([self.series, *derivatives], axis=1)).view(float)

    def _evaluate_series(self, offsets: Array, velocities: Array) -> tuple[Array, Array, Array]:
        """Return the series' values and gradients, and its residual over the eigenvalue."""
        table = (np.asarray(self._monomials(offsets)) @ self._weights).view(self.series.dtype)
        table = table.reshape(len(offsets), 1 + len(self.origin), len(self.rates))
        values, gradients = table[:, 0], table[:, 1:].swapaxes(1, 2)
        derivatives = (gradients * velocities[:, None]).sum(axis=2)
        return values, gradients, np.abs(derivatives / self.rates - values)

    def _bound_linear_term(self, offsets: Array) -> Array:
        return np.asarray(np.abs(offsets) @ np.abs(self.series[1 : 1 + len(self.origin)]))

    @np.errstate(all="ignore")
    def estimate_scale(self) -> Array:
        """Return how far the series meets ``SCALE_TOLERANCE``: along each state, then along all."""

        def find_radius(directions: Array, radii: Array) -> float:
            offsets = (radii[:, None, None] * directions).reshape(-1, directions.shape[1])
            residuals = self._evaluate_series(offsets, self.system.field(self.origin + offsets))[2]
            corners = np.abs(offsets / scale).max(axis=1, keepdims=True) * scale
            is_small = residuals <= SCALE_TOLERANCE * self._bound_linear_term(corners)
            is_accurate = np.asarray(is_small.reshape(len(radii), -1).all(axis=1))
            # Rounding spoils the smallest radii, and a finite series is accurate at all others.
            if not is_accurate.any() or is_accurate[(first := is_accurate.argmax()) :].all():
                return 1.0
            return float(radii[first + is_accurate[first:].argmin() - 1])

        scale, radii = self.scale.copy(), 2.0 ** np.arange(-30, 30, 0.5)
        scale *= [find_radius(np.stack([step, -step]), radii) for step in np.diag(scale)]
        directions = np.random.default_rng(0).uniform(-1, 1, (2 * MIN_SAMPLES, len(scale)))
        return scale * find_radius(directions * scale, radii[radii <= 1])

    @np.errstate(all="ignore")
    def _integrate_batch(self, points: Array, tangents: bool) -> Jet:
        """Integrate from each point, and keep the integrand's value where its error is smallest."""
        count, origin, scale = len(points), self.origin, self.scale
        values = np.full((count, len(self.rates)), np.nan, self.series.dtype)
        gradients = np.full((*values.shape, tangents * len(origin)), np.nan, self.series.dtype)
        ends, min_errors = np.full(count, self.horizon), np.full(count, MAX_ERROR)
        solver = BatchedDOP853(self.system, points, ends, origin=origin, tangents=tangents)
        sizes = self._bound_linear_term(np.abs(points - origin) + MIN_RELATIVE_SIZE * scale)
        previous = np.full(count, np.inf if self.horizon else 0.0)
        max_distances = DIVERGENCE_FACTOR * (np.abs((points - origin) / scale).max(axis=1) + 1)
        scaled_jacobian = self.system.jacobian(origin) * scale / scale[:, None]
        max_rate = DIVERGENCE_FACTOR * np.abs(scaled_jacobian).max()
        for step, _ in enumerate(solver):
            if step % FINE_CHECK_INTERVAL:
                continue
            rows, offsets, velocities = solver.rows, solver.offsets, solver.velocities
            if step % COARSE_CHECK_INTERVAL and (previous[rows] > COARSE_ERROR_THRESHOLD).all():
                continue
            value, gradient, residual = self._evaluate_series(offsets, velocities)
            growth = np.exp(-solver.times[:, None] * self.rates)
            weight = np.abs(growth) / (sizes[rows] + np.abs(growth * value))
            error = (residual * weight).max(axis=1)
            # The residual changes sign, so one small value may be a coincidence.
            truncation, previous[rows] = np.maximum(error, previous[rows]), error
            noise = self._bound_linear_term(np.abs(offsets) + MIN_RELATIVE_SIZE * np.abs(origin))
            noise = TOLERANCE * (noise * weight).max(axis=1)
            improved = rows[is_better := truncation + noise < min_errors[rows]]
            min_errors[improved] = (truncation + noise)[is_better]
            values[improved] = (growth * value)[is_better]
            gradient = gradient[is_better] @ solver.tangents[is_better]
            gradients[improved] = growth[is_better, :, None] * gradient
            distance, speed = (np.abs(x / scale).max(axis=1) for x in (offsets, velocities))
            has_diverged = (distance > max_distances[rows]) & (speed > max_rate * distance)
            has_converged = truncation <= np.maximum(TARGET_ERROR, noise)
            solver.drop_trajectories(has_converged | (noise > min_errors[rows]) | has_diverged)
        return values, gradients


@dataclass(frozen=True, eq=False)
class LaplaceInverse(DifferentiableMap):
    """The inverse of all the principal eigenfunctions, as real coordinates.

    A point is sent along the linear flow until the series can be inverted, and back along the true
    one. Newton's method then removes the error that the way back has amplified.
    """

    average: LaplaceAverage

    @cached_property
    def forward(self) -> ConcatenatedMap:
        return ConcatenatedMap((self.average,), tuple(bool(r.imag) for r in self.average.rates))

    @np.errstate(all="ignore")
    def __call__(self, points: Array) -> Array:
        average, is_pair = self.average, np.array(self.forward.oscillating)
        columns = np.cumsum(1 + is_pair) - 1 - is_pair
        modes = points[:, columns] + 1j * is_pair * points[:, columns + is_pair]
        series = replace(self.forward, parts=(replace(average, horizon=0.0),))
        linear = np.linalg.inv(series.compute_jet(average.origin[None])[1][0])
        guesses, is_pending = np.full(points.shape, np.nan), find_finite_rows(points)
        for time in average.horizon * INVERSE_TIME_FRACTIONS if average.horizon else [0.0]:
            if not is_pending.any():
                break
            values = series.stack_columns([modes[is_pending] * np.exp(time * average.rates)])
            states = series.solve_inputs(values, average.origin + values @ linear.T, average.scale)
            guesses[is_pending] = integrate_flow(average.system, states, -time)[0]
            is_pending[is_pending] = ~find_finite_rows(states)
        return self.forward.solve_inputs(points, guesses, average.scale)

    def compute_jet(self, points: Array) -> Jet:
        solutions = self(points)
        return solutions, invert_matrices(self.forward.compute_jet(solutions)[1])


def build_laplace_average(
    system: System, equilibrium: Equilibrium, expansion: Expansion, modes: list[int]
) -> LaplaceAverage:
    """Return the principal eigenfunctions of the expansion's ``modes``."""
    series = np.stack([expansion.solve_series(mode) for mode in modes], axis=1)
    direction = {"stable": 1, "unstable": -1}.get(equilibrium.kind, 0)
    horizon = float(direction and direction * MAX_DECAY_TIMES / abs(equilibrium.rates.real).min())
    rates, origin = expansion.rates[modes], equilibrium.point
    if not rates.imag.any():
        rates, series = rates.real, series.real
    units = np.where(origin, np.abs(origin), 1.0)
    average = LaplaceAverage(system, origin, rates, series, expansion.basis.degree, horizon, units)
    return replace(average, scale=average.estimate_scale())


def expand_to_max_degree(system: System, equilibrium: Equilibrium) -> Expansion:
    """Return the longest affordable series, or the linearization if the field is not smooth."""
    dimension = len(system.names)
    degrees = [n for n in range(2, MAX_DEGREE + 1) if len(Basis(dimension, n)) <= MAX_MONOMIALS]
    try:
        return expand_in_floats(system, equilibrium, max(degrees, default=1))
    except NotSmoothError:
        return expand_in_floats(system, equilibrium, 1)
