"""A system's equilibria, and the eigenvalues of its Jacobian there."""

from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

import numpy as np
import sympy
from scipy.optimize import root

from deepkoop.analytic.arrays import find_finite_rows
from deepkoop.analytic.formatting import format_point, format_rates
from deepkoop.analytic.inputs import MAX_DENOMINATOR, check_system, read_box, read_point
from deepkoop.analytic.sampling import is_within
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT, run_with_timeout
from deepkoop.exceptions import ArgumentError, ContinuumError, DeepKoopError, format_list
from deepkoop.numerics.tensors import Array, Points
from deepkoop.systems import System, random_starts
from deepkoop.systems.expressions import format_expression, parse_expression
from deepkoop.systems.integrator import BatchedDOP853

GUESS_COUNT = 400
APPROACH_STEPS = 200  # These bring a trajectory near enough to its attractor for Newton's method.
FIELD_TOLERANCE = 1e-11  # A field below this fraction of its typical size is zero.
# Roots nearer than this fraction of the bounds' width are merged: a double root is found only to
# the square root of the rounding error, and a triple one to the cube root.
MERGE_TOLERANCE = 1e-5
RATE_TOLERANCE = 1e-7  # A real part below this fraction of the largest eigenvalue may be zero.
MAX_SINGULAR_ROOTS = 20  # More roots than this with a singular Jacobian lie along a curve.
# Coordinates are tried first as fractions, and such multiples of pi, with denominators up to this.
MAX_SIMPLE_DENOMINATOR = 12
CONTINUUM_MESSAGE = (
    "The equilibria form a curve or a surface, so they cannot be listed. Use a conserved quantity "
    "to remove a state, or pass a `box` that excludes them."
)


@dataclass(frozen=True, eq=False)
class Equilibrium:
    """A fixed point: a state at which the vector field vanishes.

    Attributes:
        point: (state,) its coordinates.
        rates: (state,) the Jacobian's eigenvalues, the largest real part first.
        formulas: The exact coordinates as text; None if they are not known.

    Example:
        >>> import deepkoop as dk
        >>> (equilibrium,) = dk.equilibria(dk.System({"x": "1 - 2*x"}))
        >>> equilibrium.kind, equilibrium.expressions
        ('stable', [1/2])
    """

    point: Array
    rates: Array
    formulas: tuple[str, ...] | None = None

    @property
    def expressions(self) -> list[sympy.Expr] | None:
        """The exact coordinates; None if they are not known."""
        return [parse_expression(text, {}) for text in self.formulas] if self.formulas else None

    @property
    def kind(self) -> str:
        """One of "stable", "unstable", "saddle" and "degenerate" (not hyperbolic)."""
        growth = self.rates.real
        if not (np.abs(growth) > RATE_TOLERANCE * np.abs(self.rates).max()).all():
            return "degenerate"
        return "stable" if growth.max() < 0 else "unstable" if growth.min() > 0 else "saddle"

    @property
    def is_singular(self) -> bool:
        """Whether the Jacobian has a zero eigenvalue."""
        return bool(np.abs(self.rates).min() <= RATE_TOLERANCE * np.abs(self.rates).max())

    def __repr__(self) -> str:
        rates = format_rates(self.rates)
        return f"Equilibrium({self.kind} at {format_point(self.point)}, rates {rates})"


Location: TypeAlias = Points | Equilibrium | None


def equilibria(
    system: System, box: Points | None = None, *, seconds: float = DEFAULT_TIMEOUT
) -> list[Equilibrium]:
    """Solve ``F(x) = 0``, by Groebner bases or by multistart Levenberg-Marquardt.

    Args:
        system: The equations.
        box: (state, 2) bounds of a numerical search. Without them, the equations must be
            rational functions, and all equilibria are found exactly.
        seconds: The timeout of the symbolic solution.

    Returns:
        The equilibria, sorted by their coordinates.

    Raises:
        ArgumentError: ``box`` is needed, or the equations are undefined in it.
        ContinuumError: The equilibria form a curve or a surface.

    Example:
        >>> import deepkoop as dk
        >>> [found.kind for found in dk.equilibria(dk.System({"x": "x - x**3"}))]
        ['stable', 'unstable', 'stable']
    """
    dimension = len(check_system(system).names)
    if box is not None:
        found = _search_box(system, read_box(box, dimension))
    elif (solutions := run_with_timeout(lambda: _solve_exactly(system), seconds)) is None:
        hint = "Pass box=[[low, high], ...] to search a region numerically."
        raise ArgumentError(f"SymPy cannot list all the equilibria within {seconds:g} s. {hint}")
    elif any(value.free_symbols for solution in solutions for value in solution):
        raise ContinuumError(CONTINUUM_MESSAGE)
    else:
        found = [
            _build_equilibrium(system, point.real, solution)
            for point, solution in zip(np.array(solutions, dtype=complex), solutions, strict=True)
            if np.abs(point.imag).max() <= FIELD_TOLERANCE * np.abs(point).max()
        ]
    return sorted(found, key=lambda equilibrium: equilibrium.point.round(9).tolist())


def find_equilibrium(system: System, at: Location) -> Equilibrium:
    """Return the equilibrium that Newton's method finds from ``at``, or else its trajectory's.

    Without ``at``, it is the origin, unless that is a saddle or no equilibrium and there is a
    stable one; or else the only equilibrium.
    """
    dimension = len(check_system(system).names)
    if at is None:
        return _find_default_equilibrium(system)
    start = read_point(at.point if isinstance(at, Equilibrium) else at, dimension)
    if not (found := _refine_root(system, start) or find_limit_point(system, start)):
        hint = "Pass a point nearer to one; dk.equilibria(system, box) lists them."
        raise ArgumentError(f"There is no equilibrium near at={format_point(start)}. {hint}")
    return found


def find_limit_point(system: System, start: Array) -> Equilibrium | None:
    """Return a trajectory's stable forward limit, or else its unstable backward limit."""
    for end, kind in ((np.inf, "stable"), (-np.inf, "unstable")):
        solver = BatchedDOP853(system, start[None], np.array([end]), steps=APPROACH_STEPS)
        states = [start, *(solver.offsets[0].copy() for _ in solver)]
        if (found := _refine_root(system, states[-1], np.abs(start).max())) and found.kind == kind:
            return found
    return None


@np.errstate(all="ignore")
def _refine_root(system: System, start: Array, size: float = 0.0) -> Equilibrium | None:
    """Return the equilibrium found from ``start``, if any. ``size`` is the states' scale."""
    point = _find_root(system, start)
    scale = np.full(len(start), size or np.abs(start).max() or 1.0)
    speeds = np.abs(system.jacobian(point)) @ scale
    speeds = speeds if size else np.fmax(speeds, np.abs(system.field(start)))
    is_root = (np.abs(system.field(point)) <= FIELD_TOLERANCE * speeds).all()
    return _identify_root(system, point, scale) if is_root else None


def _find_default_equilibrium(system: System) -> Equilibrium:
    zero, found = np.zeros(len(system.names)), []
    origin = [] if system.field(zero).any() else [find_equilibrium(system, zero)]
    if origin and origin[0].kind != "saddle":
        return origin[0]
    with suppress(DeepKoopError):
        found = equilibria(system)
    candidates = [item for item in found if item.kind == "stable"] or origin or found
    if len(candidates) != 1:
        choices = f"There are {format_list(found)}" if found else "dk.equilibria lists them"
        raise ArgumentError(f"Pass at=[...] to select which equilibrium to use. {choices}.")
    return candidates[0]


def _solve_exactly(system: System) -> list[list[sympy.Expr]] | None:
    """Return all roots of a rational field. Those of a continuum have free symbols."""
    if not all(component.is_rational_function(*system.symbols) for component in system.expressions):
        return None
    # With real unknowns, SymPy drops the real roots that it writes with complex radicals.
    unknowns = [sympy.Dummy() for _ in system.symbols]
    substitutions = dict(zip(system.symbols, unknowns, strict=True))
    if not any(field := [component.xreplace(substitutions) for component in system.expressions]):
        return [unknowns]
    basis = sympy.groebner([sympy.numer(sympy.together(f)) for f in field if f != 0], *unknowns)
    if basis.is_zero_dimensional:
        # Unlike solve, this raises where a root has no closed form, and does not omit it.
        roots = sympy.solve_poly_system(basis.exprs, *unknowns, strict=True)
    else:
        solutions = sympy.solve(field, unknowns, dict=True)
        roots = [[solution.get(x, x) for x in unknowns] for solution in solutions]
    return [
        list(point)
        for point in roots
        if any(value.free_symbols for value in point)
        or np.isfinite(system.field(np.array(point, dtype=complex).real)).all()
    ]


@np.errstate(all="ignore")
def _find_root(system: System, start: Array) -> Array:
    if not system.field(start).any():
        return start
    options = {"xtol": 1e-15, "ftol": 1e-15}
    solution = root(system.field, start, jac=system.jacobian, method="lm", options=options)
    return np.asarray(solution.x)


def _search_box(system: System, box: Array) -> list[Equilibrium]:
    starts, width = random_starts(box, GUESS_COUNT), np.diff(box)[:, 0]
    if not len(starts := starts[find_finite_rows(system.field(starts))]):
        raise ArgumentError(f"The equations must be defined in `box`; got {box.tolist()}.")
    speeds = np.median(np.abs(system.field(starts)), axis=0)
    roots = np.array([_find_root(system, start) for start in starts])
    # A root on the boundary of the equations' domain, such as that of sqrt(x), is only approached.
    roots = np.concatenate([np.where(np.abs(roots) < MERGE_TOLERANCE * width, 0.0, roots), roots])
    is_root = (np.abs(system.field(roots)) <= FIELD_TOLERANCE * speeds).all(axis=1)
    margin = FIELD_TOLERANCE * width[:, None] * [-1, 1]
    found: list[Equilibrium] = []
    for point in roots[is_root & is_within(roots, box + margin)]:
        if not any((np.abs(point - item.point) < MERGE_TOLERANCE * width).all() for item in found):
            found.append(_identify_root(system, point, width))
        if sum(item.is_singular for item in found) > MAX_SINGULAR_ROOTS:
            raise ContinuumError(CONTINUUM_MESSAGE)
    return found


def _identify_root(system: System, point: Array, scale: Array) -> Equilibrium:
    """Describe a root, exactly if its coordinates are simple fractions or such multiples of pi."""
    forms = (1, MAX_SIMPLE_DENOMINATOR), (sympy.pi, MAX_SIMPLE_DENOMINATOR), (1, MAX_DENOMINATOR)

    def guess_constant(value: float, size: float) -> sympy.Expr:
        for unit, limit in forms:
            guess = unit * sympy.Rational(Fraction(value / float(unit)).limit_denominator(limit))
            if abs(float(guess) - value) <= MERGE_TOLERANCE * size:
                return guess
        return sympy.nan

    guess = list(map(guess_constant, point, scale))
    substitutions = dict(zip(system.symbols, guess, strict=True))
    are_zero = (component.xreplace(substitutions) == 0 for component in system.expressions)
    if sympy.nan not in guess and run_with_timeout(lambda: all(are_zero)):
        return _build_equilibrium(system, np.array(guess, dtype=float), guess)
    return _build_equilibrium(system, point, None)


def _build_equilibrium(system: System, point: Array, exact: list[sympy.Expr] | None) -> Equilibrium:
    jacobian = system.jacobian(point)
    rates = np.linalg.eigvals(jacobian) if np.isfinite(jacobian).all() else point * np.nan
    ordered = np.array(sorted(rates + 0j, key=lambda rate: (-rate.real, -rate.imag)))
    if exact is None or any(value.has(sympy.I) for value in exact):
        return Equilibrium(point, ordered)
    return Equilibrium(point, ordered, tuple(map(format_expression, exact)))
