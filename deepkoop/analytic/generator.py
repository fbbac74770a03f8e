"""``generator``: the matrix of ``F . grad`` on monomials, and the eigenfunctions in their span."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import sympy

from deepkoop.analytic.dynamics import compute_field_residuals
from deepkoop.analytic.eigenfunction import Eigenfunction, verify_eigenfunction
from deepkoop.analytic.equilibria import Equilibrium, Location, find_equilibrium
from deepkoop.analytic.expansion import Expansion, expand_exactly, expand_in_floats
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.formulas import SymbolicMap
from deepkoop.analytic.sampling import SAMPLE_COUNT
from deepkoop.analytic.series import Basis
from deepkoop.analytic.timeout import DEFAULT_TIMEOUT, run_with_timeout
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array
from deepkoop.systems import System
from deepkoop.systems.expressions import format_expression, parse_expression
from deepkoop.validation import check_integer

MAX_MONOMIALS = 500  # The eigenvectors of this many take about a second in floats.
# An exact polynomial solution leaves only rounding error. A truncated one leaves far more,
# somewhere between these powers of ten from the equilibrium.
TRUNCATION_TOLERANCE, DISTANCE_EXPONENTS = 1e-10, (-1.0, 2.0)


@dataclass(frozen=True, eq=False)
class Generator:
    """The Koopman generator on the monomials of ``state - equilibrium``, from degree 1 up.

    Attributes:
        system: The equations.
        equilibrium: The center of the monomials.
        degree: Their highest total degree.
        exact: Whether the entries are exact numbers, and not rounded ones.
        entries: The matrix, as text.
        modes: Each eigenvalue and its polynomial, as text; the principal ones come first.

    Example:
        >>> import deepkoop as dk
        >>> dk.generator(dk.System({"x": "-x + x**2"}), degree=2).polynomials
        [x**2 + x, x**2]
    """

    system: System
    equilibrium: Equilibrium
    degree: int
    exact: bool
    entries: tuple[tuple[str, ...], ...]
    modes: tuple[tuple[str, str], ...]

    @property
    def monomials(self) -> list[sympy.Expr]:
        """The basis, ordered by degree."""
        center = self.equilibrium.expressions if self.exact else None
        pairs = zip(self.system.symbols, center or self.equilibrium.point, strict=True)
        offsets = [symbol - value if value else symbol for symbol, value in pairs]
        terms = Basis(len(offsets), self.degree).factors[1:]
        return [sympy.prod(offsets[index] for index in term) for term in terms]

    @property
    def matrix(self) -> sympy.Matrix:
        """(monomial, monomial): ``d monomials / dt = monomials @ matrix``, up to the degree."""
        rows = [[parse_expression(entry, {}) for entry in row] for row in self.entries]
        return sympy.Matrix(rows) if self.exact else sympy.Matrix(rows).evalf()

    @property
    def rates(self) -> Array:
        """(mode,) the matrix's eigenvalues."""
        return np.array([parse_expression(rate, {}) for rate, _ in self.modes], dtype=complex)

    @property
    def polynomials(self) -> list[sympy.Expr]:
        """The eigenvectors: the eigenfunctions' Taylor polynomials, truncated or not."""
        polynomials = [self.system.parse_formula(text) for _, text in self.modes]
        return polynomials if self.exact else [polynomial.evalf() for polynomial in polynomials]

    def eigenfunctions(self) -> list[Eigenfunction]:
        """Return the eigenvectors that are exact eigenfunctions, since no term was truncated."""
        points = sample_multiscale(self.equilibrium)
        candidates = (SymbolicMap(self.system.names, (text,)) for _, text in self.modes)
        return [
            verify_eigenfunction(self.system, complex(rate), function, points, "generator")
            for rate, function in zip(self.rates, candidates, strict=True)
            if is_untruncated(self.system, function, points, partial(np.multiply, rate))
        ]

    def __repr__(self) -> str:
        basis = f"{len(self.modes)} monomials up to degree {self.degree}"
        precision = "exact" if self.exact else "rounded"
        return f"Generator({basis} about {format_point(self.equilibrium.point)}, {precision})"


def generator(
    system: System, degree: int, at: Location = None, *, seconds: float = DEFAULT_TIMEOUT
) -> Generator:
    """Compute the matrix of the Koopman generator ``F . grad`` on monomials (Carleman's matrix).

    Args:
        system: The equations. Those that are not polynomial are expanded in a Taylor series.
        degree: The highest total degree; higher terms are dropped.
        at: A (state,) point near the equilibrium on which monomials are centered. By default the
            origin; if that is a saddle or no equilibrium, the only stable one, where there is one.
        seconds: The timeout of exact arithmetic, after which floats are used.

    Returns:
        The matrix, with its eigenvalues and eigenvectors.

    Raises:
        ArgumentError: ``degree`` gives too many monomials, or the equilibrium is ambiguous.
        DeepKoopError: The field is not smooth, or the Jacobian is resonant or defective.

    Example:
        >>> import deepkoop as dk
        >>> dk.generator(dk.System({"x": "-x + x**2"}), degree=2).matrix.tolist()
        [[-1, 0], [1, -2]]
    """
    equilibrium = find_equilibrium(system, at)

    def build_generator(expansion: Expansion | None) -> Generator | None:
        if expansion is None:
            return None
        entries = tuple(tuple(map(format_expression, row)) for row in expansion.matrix[1:, 1:])
        rates = map(format_expression, expansion.all_rates[1:])
        polynomials = (expansion.build_polynomial(v, system) for v in expansion.vectors.T[1:])
        modes = tuple(zip(rates, map(format_expression, polynomials), strict=True))
        is_exact = expansion.matrix.dtype == object
        return Generator(system, equilibrium, degree, is_exact, entries, modes)

    rounded = expand_with_checks(system, equilibrium, degree)
    expand = partial(expand_exactly, system, equilibrium, degree)
    exact = run_with_timeout(lambda: build_generator(expand()), seconds)
    # Formatting rounded polynomials is SymPy's work too, though of a known size.
    timeout = 5 * max(seconds, DEFAULT_TIMEOUT)
    if (result := exact or run_with_timeout(lambda: build_generator(rounded), timeout)) is None:
        raise ArgumentError(
            f"The eigenvectors are too long to format at degree={degree}. Lower it."
        )
    return result


def expand_with_checks(system: System, equilibrium: Equilibrium, degree: int) -> Expansion:
    """Return the expansion in floats, after checking its size and that its eigenvectors exist."""
    if (size := len(Basis(len(system.names), check_integer("degree", degree)))) > MAX_MONOMIALS:
        problem = f"at most {MAX_MONOMIALS} monomials; got {degree}, which gives {size:,}"
        raise ArgumentError(f"`degree` must give {problem}. Lower it, or use dk.laplace_average.")
    expansion = expand_in_floats(system, equilibrium, degree)
    expansion.vectors  # noqa: B018 (a resonance raises here)
    return expansion


def sample_multiscale(equilibrium: Equilibrium) -> Array:
    """Return (point, state) points at many distances, which expose a truncated series."""
    random, point = np.random.default_rng(0), equilibrium.point
    sizes = 10 ** random.uniform(*DISTANCE_EXPONENTS, (SAMPLE_COUNT, 1))
    sizes = sizes * np.where(point, np.abs(point), 1)
    return np.asarray(point + sizes * random.normal(size=(SAMPLE_COUNT, len(point))))


def is_untruncated(
    system: System, function: SymbolicMap, points: Array, field: Callable[[Array], Array]
) -> bool:
    """Return whether polynomials satisfy ``d function / dt = field(function)`` up to rounding."""
    values, jacobians = function.compute_jet(points)
    residuals = compute_field_residuals(jacobians, system.field(points), field(values))
    return bool(np.nanquantile(residuals, 0.75) <= TRUNCATION_TOLERANCE)
