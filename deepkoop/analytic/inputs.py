"""Checks and conversions of arguments: systems, points, bounds, eigenvalues and formulas."""

from numbers import Number

import numpy as np
import sympy

from deepkoop.analytic.formulas import SymbolicMap, build_symbolic_map, find_constraints
from deepkoop.exceptions import ArgumentError, DataError
from deepkoop.numerics.tensors import Array, Points, as_real_array
from deepkoop.systems import System
from deepkoop.systems.expressions import format_expression, parse_expression, rationalize_number

# An eigenvalue this near, relatively, to a fraction with at most this denominator is that fraction.
FRACTION_TOLERANCE, MAX_DENOMINATOR = 1e-11, 1_000


def check_system(system: object) -> System:
    """Require a ``System``."""
    if not isinstance(system, System):
        expected = 'a dk.System, such as dk.System({"x": "v", "v": "-sin(x)"})'
        raise ArgumentError(f"The system must be {expected}; got a {type(system).__name__}.")
    system.check_autonomous("An analysis of known equations")
    return system


def read_point(value: Points, dimension: int, name: str = "at") -> Array:
    """Return one finite (state,) point."""
    point = as_real_array(value, name).astype(np.float64).ravel()
    if len(point) != dimension or not np.isfinite(point).all():
        raise DataError(f"`{name}` must be one point of {dimension} finite numbers; got {value!r}.")
    return point


def read_box(box: Points, dimension: int) -> Array:
    """Return (state, 2) bounds."""
    bounds = np.atleast_2d(as_real_array(box, "`box`")).astype(np.float64)
    is_finite = np.isfinite(bounds).all()
    if bounds.shape != (dimension, 2) or not is_finite or not (np.diff(bounds) > 0).all():
        expected = f"a finite [low, high] row with low < high for each of {dimension} states"
        raise DataError(f"`box` must have {expected}; got {bounds.tolist()}.")
    return bounds


def read_rate(rate: object) -> sympy.Expr:
    """Return a number, or a formula such as "1/3", as an exact number."""
    if isinstance(rate, str | sympy.Expr):
        return parse_expression(format_expression(rate), {})
    if isinstance(rate, bool) or not isinstance(rate, Number):
        raise ArgumentError(f"`rate` must be a real or complex number; got {rate!r}.")
    value = complex(rate)  # type: ignore[call-overload]
    return _round_to_fraction(value.real) + sympy.I * _round_to_fraction(value.imag)


def _round_to_fraction(value: float) -> sympy.Expr:
    simple = (exact := rationalize_number(value)).limit_denominator(MAX_DENOMINATOR)
    return simple if abs(simple - value) <= FRACTION_TOLERANCE * abs(value) else exact


def read_formulas(system: System, *formulas: object) -> SymbolicMap:
    """Parse text or SymPy expressions in a system's states, restricted to the system's domain."""
    expressions = [system.parse_formula(format_expression(formula)) for formula in formulas]
    return build_symbolic_map(system.names, expressions, find_constraints(*system.expressions))
