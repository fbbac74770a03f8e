"""A map's inverse: in closed form where SymPy finds one, and otherwise by Newton's method."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import sympy

from deepkoop.analytic.arrays import find_finite_rows, get_scale, is_close
from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.differentiable_maps import DifferentiableMap, NewtonInverse
from deepkoop.analytic.domains import Domain, describe_region
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.formulas import SymbolicMap, build_symbolic_map, compose_maps
from deepkoop.analytic.one_state import Interval, constrain_symbol
from deepkoop.analytic.sampling import MIN_SAMPLES, SAMPLE_COUNT, draw_offsets
from deepkoop.analytic.timeout import run_with_timeout
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array
from deepkoop.systems.expressions import create_real_symbols

MIN_GRADIENT_ANGLE = 1e-8  # Gradients at a smaller angle are parallel up to rounding error.
MIN_INVERTED_FRACTION = 0.9  # Of the samples, by a closed form; rounding may spoil the others.
SEGMENT_POINTS = 12  # Along the segment from a sample to the point that selects a branch.


def build_bijection(
    function: DifferentiableMap,
    samples: Array,
    names: Sequence[str],
    at: Array | None,
    seconds: float,
    intervals: Sequence[Interval] = (),
) -> Bijection:
    """Return a function with its inverse. A function that has none raises.

    Args:
        function: It has as many real outputs as inputs.
        samples: (point, input) points throughout the region of interest.
        names: The outputs.
        at: (input,) selects a branch, if the function is not injective.
        seconds: The timeout of the search for a closed form.
        intervals: The branches, for a function of one input.
    """
    samples, domain = _select_regular_samples(function, samples, at), Domain()
    if (collision := _find_injectivity_counterexample(function, samples)) is not None:
        if at is None:
            points = " and at ".join(map(format_point, collision))
            problem = f"The map is not invertible: it has the same values at {points}."
            raise ArgumentError(f"{problem} Change it, or pass `pins` or `at` to select a branch.")
        function = restrict_to_interval(function, intervals, at)
        samples = _select_branch_samples(function, samples, at)
        if not (intervals and isinstance(function, SymbolicMap)):
            domain = describe_region(f"on the branch through {format_point(at)}")
    if isinstance(function, SymbolicMap):
        solve = partial(_invert_symbolically, function, samples, names, at)
        if inverse := run_with_timeout(solve, seconds):
            has_branches = not (function.is_polynomial and inverse.is_polynomial)
            return Bijection(function, inverse, samples, has_branches, domain)
    domain = domain or (("note", "wherever Newton's method inverts it"),)
    return Bijection(function, NewtonInverse(function, samples), samples, True, domain)


def restrict_to_interval(
    function: DifferentiableMap, intervals: Sequence[Interval], at: Array
) -> DifferentiableMap:
    """Restrict a function of one state to the interval that contains ``at``."""
    for interval in intervals:
        if interval[0] < at[0] < interval[1] and len(intervals) > 1:
            symbols = create_real_symbols(names := getattr(function, "names", ("x",)))
            identity = build_symbolic_map(names, symbols, constrain_symbol(symbols[0], interval))
            return compose_maps(identity, function)
    return function


def _select_regular_samples(function: DifferentiableMap, samples: Array, at: Array | None) -> Array:
    """Return the samples at which the Jacobian is invertible, adding some around ``at``."""
    if at is not None:
        if not _compute_orientation(function, at[None], get_scale(samples))[0]:
            problem = f"at {format_point(at)}: it is undefined or its Jacobian is singular"
            raise ArgumentError(f"The map is not invertible {problem}. Choose another point.")
        offsets = draw_offsets(len(at), (-2.0, -0.5), SAMPLE_COUNT // 2) * get_scale(samples)
        samples = np.concatenate([samples, at + offsets])
    if count := len(samples := samples[find_finite_rows(function(samples))]):
        samples = samples[_compute_orientation(function, samples, get_scale(samples)) != 0]
    if len(samples) < max(MIN_SAMPLES, count / 4):
        hint = "Choose functionally independent eigenfunctions."
        raise ArgumentError(f"The map is not invertible: its Jacobian is singular. {hint}")
    return samples


@np.errstate(all="ignore")
def _compute_orientation(function: DifferentiableMap, points: Array, scale: Array) -> Array:
    """Return the sign of the Jacobian's determinant; zero where it is singular or undefined."""
    jacobians = function.compute_jet(points)[1] * scale
    jacobians /= np.abs(jacobians).max(axis=2, keepdims=True)
    jacobians[~find_finite_rows(jacobians)] = 0
    is_regular = np.linalg.svd(jacobians, compute_uv=False)[:, -1] > MIN_GRADIENT_ANGLE
    return np.asarray(np.sign(np.linalg.det(jacobians)) * is_regular)


def _find_injectivity_counterexample(function: DifferentiableMap, samples: Array) -> Array | None:
    """Return two points with the same values, if inverting samples from others finds any."""
    samples = np.random.default_rng(0).permutation(np.unique(samples, axis=0))
    points, scale = samples[::2], get_scale(samples)
    preimages = NewtonInverse(function, samples[1::2])(function(points))
    if isinstance(function, SymbolicMap):  # These are cheap enough to try distant guesses too.
        solutions = function.solve_inputs(function(samples), np.roll(samples, 1, axis=0), scale)
        points, preimages = np.vstack([points, samples]), np.vstack([preimages, solutions])
    is_distinct = find_finite_rows(preimages) & ~is_close(points, preimages, 100 * scale)
    return np.stack([points, preimages])[:, is_distinct.argmax()] if is_distinct.any() else None


def _select_branch_samples(function: DifferentiableMap, samples: Array, at: Array) -> Array:
    """Return the samples whose straight segment to ``at`` crosses no fold."""
    segments = at + np.linspace(0, 1, SEGMENT_POINTS)[:, None, None] * (samples - at)
    signs = _compute_orientation(function, segments.reshape(-1, len(at)), get_scale(samples))
    signs = signs.reshape(SEGMENT_POINTS, -1)
    return _select_regular_samples(function, samples[(signs == signs[0]).all(axis=0)], None)


def _invert_symbolically(
    forward: SymbolicMap, samples: Array, names: Sequence[str], at: Array | None
) -> SymbolicMap | None:
    """Return the real solution from SymPy that inverts ``forward`` at the samples and ``at``."""
    outputs, unknowns = create_real_symbols(names), [sympy.Dummy() for _ in names]
    point = dict(zip(forward.symbols, samples[0] if at is None else at, strict=True))
    equations = []
    for expression, output in zip(forward.expressions, outputs, strict=True):
        left = expression.replace(sympy.Abs, lambda part: sympy.sign(part.xreplace(point)) * part)
        left = left.xreplace(dict(zip(forward.symbols, unknowns, strict=True)))
        # Take the logarithm of an exponential: SymPy would list the complex roots of its powers.
        factor, power = sympy.powsimp(left).as_independent(*unknowns, as_Add=False)
        if isinstance(power, sympy.exp):
            left, output = power.args[0], sympy.log(output / factor)
        equations.append(left - output)
    images, scale = forward(samples), get_scale(samples)
    for solution in sympy.solve(equations, unknowns, dict=True, check=False, simplify=False):
        expressions = [solution.get(unknown, sympy.I) for unknown in unknowns]
        if any(expression.has(sympy.I, *unknowns) for expression in expressions):
            continue
        if all(expression.is_polynomial(*outputs) for expression in expressions):
            expressions = list(map(sympy.expand, expressions))
        inverse = build_symbolic_map(names, expressions, forward.substitute_inputs(expressions)[1])
        is_inverse = is_close(samples, inverse(images), scale).mean() >= MIN_INVERTED_FRACTION
        if is_inverse and (at is None or is_close(at[None], inverse(forward(at[None])), scale)[0]):
            return inverse
    return None
