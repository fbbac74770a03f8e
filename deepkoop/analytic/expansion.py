"""The Koopman generator's matrix on monomials about an equilibrium, and its eigenvectors.

With ``lift`` the monomials of ``x - equilibrium``, ``d lift / dt = lift @ matrix`` up to the
truncation. No monomial's derivative has a term of lower degree, so the eigenvalues are sums of the
Jacobian's, and the eigenvectors are products of the principal ones, each found a degree at a time.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy

from deepkoop.analytic.equilibria import Equilibrium
from deepkoop.analytic.formatting import format_point
from deepkoop.analytic.series import (
    Basis,
    compute_moduli,
    expand_entries,
    invert_number,
    solve_exactly,
)
from deepkoop.exceptions import DeepKoopError
from deepkoop.matching.rates import format_rate
from deepkoop.numerics.tensors import Array
from deepkoop.systems import System

ZERO_TOLERANCE = 1e-9  # A sum this small, relative to its terms, is a rounded zero.
COEFFICIENT_TOLERANCE = ZERO_TOLERANCE**1.5  # The same, for dropping a term of a series.
MIN_INDEPENDENCE = 1e-6  # Rounding splits a Jordan block into eigenvectors about 1e-8 apart.


@dataclass(frozen=True, eq=False)
class Expansion:
    """A system's power series about an equilibrium, in floats or in exact numbers.

    Attributes:
        point: (state,) the equilibrium.
        matrix: (monomial, monomial) the generator.
        rates: (mode,) the Jacobian's eigenvalues, in the order of the first state on which each
            mode depends. A complex eigenvalue's conjugate follows it.
        gradients: (state, mode) the principal eigenfunctions' gradients, with 1 for that state.
        directions: (mode, state) the inverse of ``gradients``.
    """

    basis: Basis
    point: Array
    matrix: Array
    rates: Array
    gradients: Array
    directions: Array

    @cached_property
    def all_rates(self) -> Array:
        """(monomial,) the eigenvalue of each monomial of the principal eigenfunctions."""
        return expand_entries(self.basis.powers @ self.rates)

    @property
    def upper_modes(self) -> list[int]:
        """The indices of the modes that are real, or the first of a complex pair."""
        return [index for index, rate in enumerate(self.rates) if complex(rate).imag >= 0]

    def match_rate(self, rate: complex) -> Array:
        """Return which monomials of the principal eigenfunctions have the eigenvalue ``rate``."""
        rates = self.all_rates.astype(complex)
        return np.asarray(np.abs(rates - rate) <= ZERO_TOLERANCE * np.abs(rates).max())

    @cached_property
    def _to_states(self) -> Array:
        return self.basis.compute_products(self.basis.embed_linear(self.gradients))

    @cached_property
    def _to_modes(self) -> Array:
        return self.basis.compute_products(self.basis.embed_linear(self.directions))

    def solve_series(self, mode: int) -> Array:
        """Return one principal eigenfunction's (monomial,) series. A resonance raises."""
        series, rate = self.basis.embed_linear(self.gradients)[:, mode], self.rates[mode]
        is_resonant = self.match_rate(complex(rate))
        for block in map(self.basis.get_block, range(2, self.basis.degree + 1)):
            to_modes, rows = self._to_modes[block, block], self.matrix[block]
            forcing = expand_entries(to_modes @ expand_entries(rows @ series))
            size = compute_moduli(to_modes) @ compute_moduli(rows) @ compute_moduli(series)
            is_unforced = compute_moduli(forcing) <= COEFFICIENT_TOLERANCE * size
            if (is_resonant[block] & (compute_moduli(forcing) > ZERO_TOLERANCE * size)).any():
                raise DeepKoopError(
                    f"The eigenvalue {format_rate(complex(rate))} is resonant (a sum of others), "
                    "with no smooth eigenfunction. Perturb a parameter or use dk.characteristics."
                )
            terms = zip(self.all_rates[block], is_resonant[block] | is_unforced, strict=True)
            weights = [0 if is_zero else invert_number(rate - other) for other, is_zero in terms]
            coefficients = expand_entries(forcing * weights)
            series[block] = expand_entries(self._to_states[block, block] @ coefficients)
        return series

    @cached_property
    def vectors(self) -> Array:
        """(monomial, monomial) the eigenvectors, as columns in the order of ``all_rates``."""
        principal = [self.solve_series(mode) for mode in range(len(self.rates))]
        return self.basis.compute_products(np.stack(principal, axis=1))

    @cached_property
    def readout(self) -> Array:
        """(monomial, state) the combination of the eigenvectors that gives each state's offset."""
        identity = np.eye(len(self.rates), dtype=int).astype(self.vectors.dtype)
        weights = np.zeros_like(remainder := self.basis.embed_linear(identity))
        for block in map(self.basis.get_block, range(1, self.basis.degree + 1)):
            weights[block] = expand_entries(self._to_modes[block, block] @ remainder[block])
            remainder = expand_entries(remainder - self.vectors[:, block] @ weights[block])
        return weights

    def build_polynomial(self, series: Array, system: System) -> sympy.Expr:
        """Return a series as an expression in the states."""
        linear = self.basis.embed_linear(
            np.eye(len(self.point), dtype=int).astype(self.point.dtype)
        )
        linear[0] = -self.point
        offsets = [self.basis.build_polynomial(column, system.symbols) for column in linear.T]
        return self.basis.build_polynomial(series, offsets)


def expand_in_floats(system: System, equilibrium: Equilibrium, degree: int) -> Expansion:
    """Return the expansion up to ``degree``, in floating point."""
    basis, point = Basis(len(system.names), degree), equilibrium.point
    if not np.isfinite(jacobian := system.jacobian(point)).all():
        hint = "Use dk.characteristics, or dk.integrating_factor for one state."
        raise DeepKoopError(f"The field is not differentiable at {format_point(point)}. {hint}")
    field = basis.embed_linear(jacobian.T) if degree == 1 else _expand_field(system, basis, point)
    rates, gradients = _sort_modes(*_diagonalize_jacobian(jacobian, point))
    matrix = _build_matrix(basis, field)
    return Expansion(basis, point, matrix, rates, gradients, np.linalg.inv(gradients))


def expand_exactly(system: System, equilibrium: Equilibrium, degree: int) -> Expansion | None:
    """Return the exact expansion, if the eigenvalues need only square roots. Needs a timeout."""
    if equilibrium.expressions is None:
        return None
    basis, point = Basis(len(system.names), degree), np.array(equilibrium.expressions, object)
    field = _expand_field(system, basis, point)
    transposed = sympy.Matrix(field[basis.get_block(1)])
    if any(factor.degree() > 2 for factor, _ in transposed.charpoly().factor_list()[1]):
        return None
    modes = [(rate, *vector) for rate, _, vectors in transposed.eigenvects() for vector in vectors]
    table = expand_entries(np.array(modes, object).T)
    rates, gradients = _sort_modes(table[0], table[1:])
    directions = solve_exactly(sympy.Matrix(gradients), sympy.eye(len(rates)))
    return Expansion(basis, point, _build_matrix(basis, field), rates, gradients, directions)


def find_leading_state(gradient: Array, tolerance: float = ZERO_TOLERANCE) -> int:
    """Return the first state on which a mode depends, given its (state,) gradient."""
    return int((compute_moduli(gradient) > tolerance * compute_moduli(gradient).max()).argmax())


def _expand_field(system: System, basis: Basis, point: Array) -> Array:
    field = np.stack([basis.expand_about(f, system.symbols, point) for f in system.expressions], 1)
    field[0] = 0
    return field


def _build_matrix(basis: Basis, field: Array) -> Array:
    """Return ``grad(monomial) . F`` as a column for each monomial."""
    matrix = np.zeros_like(identity := np.eye(len(basis), dtype=int).astype(field.dtype))
    for state, component in enumerate(field.T):
        for column, derivative in enumerate(basis.differentiate_series(identity, state).T):
            if derivative.any():
                matrix[:, column] += basis.multiply_series(derivative, component)
    return expand_entries(matrix)


def _diagonalize_jacobian(jacobian: Array, point: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and the left eigenvectors. A defective matrix raises."""
    rates, vectors = np.linalg.eig(jacobian.T)
    balanced = vectors / (np.abs(vectors).max(axis=1, keepdims=True) + np.finfo(float).tiny)
    gaps = np.abs(rates[:, None] - rates) + np.diag(np.full(len(rates), np.inf))
    is_repeated = gaps.min() <= MIN_INDEPENDENCE**0.5 * np.abs(rates).max()
    if is_repeated and min(np.linalg.svd(v).S[-1] for v in (vectors, balanced)) < MIN_INDEPENDENCE:
        raise DeepKoopError(
            f"The Jacobian at {format_point(point)} is defective: it has too few eigenvectors, as "
            "at critical damping. Perturb a parameter, or use dk.characteristics."
        )
    return rates + 0j, vectors + 0j


def _sort_modes(rates: Array, gradients: Array) -> tuple[Array, Array]:
    """Order and normalize eigenpairs as ``Expansion`` describes."""
    values, leading = rates.astype(complex), list(map(find_leading_state, gradients.T))
    upper = sorted(np.flatnonzero(values.imag >= 0), key=lambda i: (leading[i], -values[i].real))
    columns = []
    for index in upper:
        gradient = gradients[:, index] * invert_number(gradients[leading[index], index])
        column = expand_entries(np.append(rates[index], gradient))
        column[1 + leading[index]] = 1
        columns += [column, np.conjugate(column)][: 1 + int(values[index].imag > 0)]
    table = np.stack(columns, axis=1)
    return table[0], table[1:]
