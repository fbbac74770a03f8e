"""Systems of one state, by the integrating factor: ``g(x) = exp(rate * integral of dx / F)``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, pairwise
from typing import TypeAlias

import numpy as np
import sympy
from scipy.integrate import tanhsinh

from deepkoop.analytic.arrays import find_finite_rows, mask_rows
from deepkoop.analytic.differentiable_maps import DifferentiableMap, Jet
from deepkoop.analytic.domains import Domain, describe_region
from deepkoop.analytic.eigenfunction import Eigenfunction, verify_eigenfunction
from deepkoop.analytic.equilibria import MERGE_TOLERANCE, equilibria
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.formulas import (
    Constraint,
    SymbolicMap,
    build_symbolic_map,
    compose_maps,
    find_constraints,
)
from deepkoop.analytic.inputs import check_system, read_box, read_rate
from deepkoop.analytic.sampling import SAMPLE_COUNT
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT, run_with_timeout
from deepkoop.exceptions import ArgumentError, format_list
from deepkoop.numerics.tensors import Array, Points
from deepkoop.systems import System
from deepkoop.systems.expressions import create_real_symbols, rationalize_number

Interval: TypeAlias = tuple[float, float]

# Grid points at which the field's sign is read, to bracket its poles and the ends of its domain.
GRID_SIZE, BISECTION_STEPS = 4_001, 60
QUADRATURE_TOLERANCE = 1e-9  # Also the relative error by which a closed form may differ from it.


@dataclass(frozen=True, eq=False)
class TravelTime(DifferentiableMap):
    """The time from the middle of each point's interval, by quadrature."""

    system: System
    intervals: tuple[Interval, ...]

    @np.errstate(all="ignore")
    def __call__(self, points: Array) -> Array:
        times = np.full(points.shape, np.nan)
        for low, high in self.intervals:
            if (is_inside := (low < points) & (points < high)).any():
                limits = _interpolate_interval((low, high), np.array([0.5]))[0], points[is_inside]
                result = tanhsinh(self._compute_integrand, *limits, rtol=1e-14, minlevel=4)
                is_accurate = result.error <= QUADRATURE_TOLERANCE * np.abs(result.integral)
                times[is_inside] = np.where(is_accurate, result.integral, np.nan)
        return times

    def compute_jet(self, points: Array) -> Jet:
        times = self(points)
        return times, mask_rows(self._compute_integrand(points)[..., None], find_finite_rows(times))

    @np.errstate(all="ignore")
    def _compute_integrand(self, values: Array) -> Array:
        return 1 / self.system.field(values[..., None])[..., 0]


def integrating_factor(
    system: System,
    rate: complex | str,
    *,
    box: Points | None = None,
    seconds: float = DEFAULT_TIMEOUT,
) -> Eigenfunction:
    """Find the eigenfunction ``g(x) = exp(rate * integral of dx / F)`` of a scalar equation.

    Args:
        system: Equations of one state.
        rate: The continuous-time eigenvalue, real or complex.
        box: The [low, high] bounds. They are needed if SymPy cannot list the field's zeros.
        seconds: The timeout of each symbolic step, after which quadrature is used.

    Returns:
        The eigenfunction, on the ``intervals`` between the field's zeros and poles.

    Raises:
        ArgumentError: The system has several states, or ``box`` is needed.

    Example:
        >>> import deepkoop as dk
        >>> dk.integrating_factor(dk.System({"x": "x**2"}), rate=1).expression
        exp(-1/x)
    """
    value, (t,) = read_rate(rate), create_real_symbols(["t"])
    time, intervals = build_time_function(system, box, seconds)
    function = compose_maps(time, build_symbolic_map(["t"], [sympy.exp(value * t)]))
    if isinstance(time, SymbolicMap):
        exponentiate = partial(_exponentiate_time, time, value, _list_constraints(system, box))
        function = run_with_timeout(exponentiate, seconds) or function
    samples, domain = sample_intervals(intervals), describe_intervals(intervals)
    g = verify_eigenfunction(
        system, complex(value), function, samples, "integrating factor", domain
    )
    return replace(g, intervals=intervals)


def build_time_function(
    system: System, box: Points | None, seconds: float
) -> tuple[DifferentiableMap, tuple[Interval, ...]]:
    """Return the integral of ``1 / F``, in closed form if possible, and its intervals."""
    if (dimension := len(check_system(system).names)) != 1:
        hint = "Use dk.characteristics, dk.laplace_average or dk.generator."
        raise ArgumentError(f"The integrating factor needs one state; got {dimension}. {hint}")
    numerical = TravelTime(system, intervals := _find_intervals(system, box, seconds))
    formulas = run_with_timeout(lambda: _integrate_symbolically(system, box), seconds)
    # An antiderivative may jump within an interval, as atan(tan(x)) does.
    if formulas is None or not all(_matches_quadrature(formulas, numerical, i) for i in intervals):
        return numerical, intervals
    return formulas, intervals


def sample_intervals(intervals: Sequence[Interval]) -> Array:
    """Return (point, 1) random points, equally many in each interval."""
    random, count = np.random.default_rng(0), max(SAMPLE_COUNT // len(intervals), 16)
    points = [_interpolate_interval(i, random.uniform(0.1, 0.9, count)) for i in intervals]
    return random.permutation(np.concatenate(points))[:, None]


def describe_intervals(
    intervals: Sequence[Interval], function: DifferentiableMap | None = None
) -> Domain:
    """Return the union of the intervals; with ``function``, of those on which it is defined."""
    if function is not None:
        intervals = [
            i for i in intervals if find_finite_rows(function(sample_intervals([i]))).any()
        ]
    return describe_region(f"on {format_list([format_point(np.array(i)) for i in intervals])}")


def constrain_symbol(symbol: sympy.Symbol, interval: Interval) -> list[Constraint]:
    """Return the inequalities that keep ``symbol`` within an open interval."""
    ends = [(sign, end) for sign, end in zip((1, -1), interval, strict=True) if np.isfinite(end)]
    return [(sign * (symbol - rationalize_number(end)), ">") for sign, end in ends]


def _interpolate_interval(interval: Interval, fractions: Array) -> Array:
    """Map ``fractions`` between 0 and 1 monotonically onto an interval, even an unbounded one."""
    low, high = interval
    if np.isfinite(interval).all():
        return low + fractions * (high - low)
    if np.isfinite(low):
        return np.asarray(low + (abs(low) or 1) * np.tan(np.pi / 2 * fractions))
    if np.isfinite(high):
        return -_interpolate_interval((-high, np.inf), 1 - fractions)
    return np.tan(np.pi * (fractions - 0.5))


def _list_constraints(system: System, box: Points | None) -> list[Constraint]:
    interval = (-np.inf, np.inf) if box is None else tuple(read_box(box, 1)[0])
    return [*find_constraints(*system.expressions), *constrain_symbol(system.symbols[0], interval)]


def _integrate_symbolically(system: System, box: Points | None) -> SymbolicMap | None:
    integral = sympy.integrate(1 / system.expressions[0], system.symbols[0])
    if (integral := integral.replace(sympy.log, lambda x: sympy.log(abs(x)))).has(sympy.I):
        return None
    return build_symbolic_map(system.names, [integral], _list_constraints(system, box))


def _exponentiate_time(
    time: SymbolicMap, rate: sympy.Expr, bounds: list[Constraint]
) -> SymbolicMap:
    """Return ``exp(rate * time)``, with the sign on each interval that is smooth across zeros."""
    product = sympy.exp(sympy.expand_mul(rate * time.expressions[0]))
    factors = []
    for base, power in (factor.as_base_exp() for factor in sympy.Mul.make_args(product)):
        can_drop_abs = isinstance(base, sympy.Abs) and power.is_integer
        factors.append((base.args[0] if can_drop_abs else base) ** power)
    return build_symbolic_map(time.names, [sympy.Mul(*factors)], bounds)


def _matches_quadrature(formulas: SymbolicMap, numerical: TravelTime, interval: Interval) -> bool:
    points = _interpolate_interval(interval, np.append(0.5, np.linspace(0.013, 0.983, 15)))[:, None]
    times, expected = formulas(points)[:, 0], numerical(points)[:, 0]
    tolerance = QUADRATURE_TOLERANCE * (np.abs(times) + abs(times[0]))
    is_equal = np.abs(times - times[0] - expected) <= tolerance
    return bool((is_equal | ~np.isfinite(expected))[1:].all())


def _find_intervals(system: System, box: Points | None, seconds: float) -> tuple[Interval, ...]:
    """Return the intervals on which the field is defined and non-zero."""
    if box is not None:
        ends = _scan_breakpoints(system, read_box(box, 1))
    elif (zeros := run_with_timeout(lambda: _solve_breakpoints(system), seconds)) is not None:
        ends = [-np.inf, *zeros, np.inf]
    else:
        problem = f"SymPy cannot list the field's zeros and poles within {seconds:g} s."
        raise ArgumentError(f"{problem} Pass box=[low, high], the range to cover.")
    midpoints = np.array([_interpolate_interval(i, np.array([0.5])) for i in pairwise(ends)])
    if not (is_moving := np.abs(system.field(midpoints))[:, 0] > 0).any():
        raise ArgumentError("The field is zero or undefined throughout. Change `box` or `system`.")
    return tuple(compress(pairwise(ends), is_moving))


def _solve_breakpoints(system: System) -> list[float] | None:
    """Return the field's zeros, poles and jumps; None unless SymPy finds finitely many."""
    field, state = system.expressions[0], system.symbols[0]
    sides = [field, *(side for side, _ in find_constraints(field))]
    sides += [sympy.cos(atom.args[0]) for atom in field.atoms(sympy.tan)]
    sides += [atom.args[0] for atom in field.atoms(sympy.sign)]
    zeros: set[float] = set()
    for side in sides:
        if side.is_polynomial(state) and sympy.Poly(side, state).domain.is_Numerical:
            roots = sympy.Poly(side, state).real_roots()
        elif not (roots := sympy.solveset(side, state, sympy.Reals)).is_finite_set:
            return None
        zeros.update(map(float, roots))
    return sorted(zeros)


def _scan_breakpoints(system: System, box: Array) -> list[float]:
    """Return the bounds, the equilibria, and where the field changes sign or becomes undefined."""

    def compute_signs(values: Array) -> Array:
        return np.asarray(np.nan_to_num(np.sign(system.field(values[:, None])[:, 0]), nan=2))

    grid, ends = np.linspace(box[0, 0], box[0, 1], GRID_SIZE), box[0].tolist()
    changes = np.flatnonzero(np.diff(compute_signs(grid)))
    low, high = grid[changes], grid[changes + 1]
    for _ in range(BISECTION_STEPS):
        is_below = compute_signs(middle := (low + high) / 2) == compute_signs(low)
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    for end in [*(equilibrium.point[0] for equilibrium in equilibria(system, box)), *high]:
        if np.abs(end - np.array(ends)).min() > MERGE_TOLERANCE * np.ptp(box):
            ends.append(float(end))
    return sorted(ends)
