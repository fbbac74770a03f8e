"""Koopman eigenfunctions, and the check of their equation ``grad(g) . F = rate * g``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch

from deepkoop.analytic.arrays import drop_nan_rows, find_finite_rows, get_scale
from deepkoop.analytic.differentiable_maps import CallableMap, DifferentiableMap
from deepkoop.analytic.domains import Domain, format_domain
from deepkoop.analytic.dynamics import RESIDUAL_TOLERANCE, AnySystem, compute_field_residuals
from deepkoop.analytic.formulas import SymbolicMap, get_closed_form
from deepkoop.analytic.inputs import check_system, read_formulas, read_rate
from deepkoop.analytic.sampling import MIN_SAMPLES, sample_points
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT, run_with_timeout
from deepkoop.exceptions import ArgumentError, OutOfDistributionWarning, emit_warning
from deepkoop.matching.rates import format_rate
from deepkoop.numerics.tensors import Array, ArrayOrTensor, NestedList, Points, convert_like
from deepkoop.systems import System
from deepkoop.systems.expressions import compute_symbolic_jacobian

Candidate: TypeAlias = "str | sympy.Expr | Eigenfunction | Callable[[Array], Any]"

RATE_DIGITS = 12  # Significant digits of an estimated eigenvalue that survive rounding error.


@dataclass(frozen=True, eq=False)
class Eigenfunction:
    """A function of the state that grows as ``exp(rate * time)`` along every trajectory.

    Attributes:
        system: The equations, or what is known of the data.
        rate: The continuous-time eigenvalue.
        function: Maps (point, state) to (point, 1) arrays.
        method: How it was found.
        clauses: Where it holds; ``domain`` is their text.
        samples: (point, state) the points at which it was checked.
        residual: The largest relative error of ``grad(g) . F = rate * g`` at the samples.
        intervals: For one state, the (low, high) ranges that each have their own free scale.

    Example:
        >>> import deepkoop as dk
        >>> g = dk.eigenfunction(dk.System({"x": "-x"}), "x**2")
        >>> g.rate, g([[3.0]]), g.domain
        ((-2+0j), array([9.]), 'everywhere')
    """

    system: AnySystem
    rate: complex
    function: DifferentiableMap
    method: str
    clauses: Domain
    samples: Array
    residual: float
    intervals: tuple[tuple[float, float], ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The states."""
        return self.system.names

    @property
    def domain(self) -> str:
        """A description of where it holds. ``covers`` decides it for given points."""
        return format_domain(self.clauses)

    @property
    def expression(self) -> sympy.Expr | None:
        """The closed form; None if the function is numerical."""
        return formulas.expressions[0] if (formulas := get_closed_form(self.function)) else None

    def __call__(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map (..., state) points to (...,) values, with one warning for any NaN."""
        values = self.compute_values(points)
        if count := int(torch.as_tensor(values).isnan().sum()):
            message = f"{count} points give NaN: the eigenfunction holds only {self.domain}."
            emit_warning(message, OutOfDistributionWarning)
        return values

    def compute_values(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map (..., state) points to (...,) real or complex values, without a warning."""
        return self.function.map_points(points, len(self.names))[..., 0]

    def covers(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return whether each of the (..., state) points is in the domain."""
        return convert_like(torch.as_tensor(self.compute_values(points)).isfinite(), points)

    def gradient(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map (..., state) points to (..., state) gradients."""
        return self.function.compute_jacobians(points, len(self.names))[..., 0, :]

    def __repr__(self) -> str:
        text = formulas.texts[0] if (formulas := get_closed_form(self.function)) else self.method
        summary = f"{text}, rate={format_rate(self.rate)}, residual={self.residual:.2g}"
        return f"Eigenfunction({summary})\n  holds {self.domain}"


@dataclass(frozen=True)
class EigenfunctionCheck:
    """The result of ``check_eigenfunction``, which is true for an eigenfunction.

    Attributes:
        rate: The continuous-time eigenvalue that was tested.
        residual: The largest relative error of the equation at the sample points.
        proved: Whether SymPy also reduced the equation to an identity.

    Example:
        >>> import deepkoop as dk
        >>> bool(dk.check_eigenfunction(dk.System({"x": "-x"}), "x + 1"))
        False
    """

    rate: complex
    residual: float
    proved: bool

    def __bool__(self) -> bool:
        return self.proved or self.residual <= RESIDUAL_TOLERANCE

    def __repr__(self) -> str:
        verdict = "proved" if self.proved else "holds numerically" if self else "fails"
        return f"Check({verdict}, rate={format_rate(self.rate)}, residual={self.residual:.2g})"


def check_eigenfunction(
    system: System,
    candidate: Candidate,
    rate: complex | str | None = None,
    *,
    box: Points | None = None,
    seconds: float = DEFAULT_TIMEOUT,
) -> EigenfunctionCheck:
    """Test ``grad(g) . F = rate * g`` at random points (Bollt et al. 2018, Theorem 1).

    Args:
        system: The equations.
        candidate: A formula, an eigenfunction, or a function of (point, state) arrays.
        rate: The continuous-time eigenvalue; by default it is estimated from the candidate.
        box: (state, 2) bounds of the sample points.
        seconds: The timeout of the symbolic proof.

    Returns:
        The eigenvalue, the residual, and whether SymPy proved the identity.

    Raises:
        ArgumentError: The candidate is zero or undefined at nearly all sample points.

    Example:
        >>> import deepkoop as dk
        >>> dk.check_eigenfunction(dk.System({"x": "-x"}), "x**2", rate=-2).proved
        True
    """
    function, samples, value = _read_candidate(system, candidate, rate, box)
    residual = _measure_residual(system, complex(value), function, samples)[1]
    is_proved = None
    if (formulas := get_closed_form(function)) and residual <= RESIDUAL_TOLERANCE:
        is_proved = run_with_timeout(lambda: _prove_identity(system, formulas, value), seconds)
    return EigenfunctionCheck(complex(value), residual, bool(is_proved))


def eigenfunction(
    system: System,
    candidate: Candidate,
    rate: complex | str | None = None,
    *,
    box: Points | None = None,
) -> Eigenfunction:
    """Build an eigenfunction from a candidate that satisfies ``grad(g) . F = rate * g``.

    Args:
        system: The equations.
        candidate: A formula, an eigenfunction, or a function of (point, state) arrays.
        rate: The continuous-time eigenvalue; by default it is estimated from the candidate.
        box: (state, 2) bounds of the sample points.

    Returns:
        The verified eigenfunction.

    Raises:
        ArgumentError: The candidate fails the equation, or cannot be checked.

    Example:
        >>> import deepkoop as dk
        >>> dk.eigenfunction(dk.System({"x": "-y", "y": "x"}), "x + 1j*y").rate
        1j
    """
    function, samples, value = _read_candidate(system, candidate, rate, box)
    return verify_eigenfunction(system, complex(value), function, samples, "given")


def verify_eigenfunction(
    system: System,
    rate: complex,
    function: DifferentiableMap,
    samples: Array,
    method: str,
    domain: Domain | None = None,
) -> Eigenfunction:
    """Return an eigenfunction after checking its equation at the samples where it is defined."""
    samples, residual = _measure_residual(system, rate, function, samples)
    if residual > RESIDUAL_TOLERANCE:
        raise ArgumentError(
            f"The function ({method}) is not an eigenfunction with eigenvalue {format_rate(rate)}: "
            f"its residual is {residual:.2g}. Check the formula and `rate`, or reduce `box`."
        )
    if domain is None:
        formulas = get_closed_form(function)
        domain = formulas.clauses if formulas else (("note", "wherever the function is defined"),)
    return Eigenfunction(system, rate, function, method, domain, samples, residual)


def _prove_identity(system: System, formulas: SymbolicMap, rate: sympy.Expr) -> bool:
    """Return whether SymPy reduces the equation to an identity. It may not terminate."""
    g = formulas.expressions[0]
    derivative = compute_symbolic_jacobian([g], system.symbols).dot(system.expressions)
    error = sympy.expand(derivative - rate * g)
    return bool((error if error.is_polynomial(*system.symbols) else sympy.simplify(error)) == 0)


@np.errstate(all="ignore")
def _measure_residual(
    system: System, rate: complex, function: DifferentiableMap, points: Array
) -> tuple[Array, float]:
    """Return the points at which the equation is defined, and its largest residual there."""
    values, jacobians = function.compute_jet(points)
    residuals = compute_field_residuals(jacobians, system.field(points), rate * values)
    is_defined = find_finite_rows(residuals)
    if is_defined.sum() < MIN_SAMPLES or not values[is_defined].any():
        hint = "Pass box=[[low, high], ...] around a region where it is neither."
        raise ArgumentError(f"The function is zero or undefined at nearly all samples. {hint}")
    return points[is_defined], float(residuals[is_defined].max())


def _read_candidate(
    system: System, candidate: Candidate, rate: object, box: Points | None
) -> tuple[DifferentiableMap, Array, sympy.Expr]:
    """Return a candidate's function, its sample points and its eigenvalue."""
    names = check_system(system).names
    if isinstance(candidate, Eigenfunction):
        if len(candidate.names) != len(names):
            raise ArgumentError(f"`candidate` must have the states {names}; got {candidate.names}.")
        function, rate = candidate.function, candidate.rate if rate is None else rate
        samples = candidate.samples if box is None else sample_points(system, function, box)
    elif callable(candidate) and not isinstance(candidate, sympy.Expr):
        samples = sample_points(system, read_formulas(system, 1), box)
        function = CallableMap(candidate, get_scale(samples))
    else:
        samples = sample_points(system, function := read_formulas(system, candidate), box)
    rate = _estimate_rate(system, function, samples) if rate is None else rate
    return function, samples, read_rate(rate)


@np.errstate(all="ignore")
def _estimate_rate(system: System, function: DifferentiableMap, points: Array) -> complex:
    """Return the median of ``grad(g) . F / g``, rounded to its significant digits."""
    values, jacobians = function.compute_jet(points)
    if not len(terms := drop_nan_rows(jacobians[:, 0] * system.field(points) / values)):
        return 0j
    rates, size = terms.sum(axis=1), np.median(np.abs(terms).sum(axis=1)) or 1.0
    digits = RATE_DIGITS - int(np.ceil(np.log10(size)))
    return complex(*(round(float(np.median(part)), digits) for part in (rates.real, rates.imag)))
