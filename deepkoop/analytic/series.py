"""Truncated multivariate power series.

A series is the (monomial,) array of its coefficients, in the order of ``Monomials``. They are
floats, or SymPy numbers in an array of objects; the same arithmetic serves both.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import combinations_with_replacement

import numpy as np
import sympy

from deepkoop.exceptions import DeepKoopError
from deepkoop.numerics.tensors import Array
from deepkoop.systems.expressions import format_expression, rationalize_number


class NotSmoothError(DeepKoopError):
    """The equations have no power series at a point."""


def expand_entries(values: Array) -> Array:
    """Expand exact numbers, so that equal ones compare equal. Floats are unchanged."""
    is_exact = values.dtype == object
    return np.asarray(np.frompyfunc(sympy.expand, 1, 1)(values)) if is_exact else values


def compute_moduli(values: Array) -> Array:
    """Return the absolute values of floats or exact numbers, as floats."""
    return np.asarray(np.abs(values.astype(complex)))


def invert_number(value: sympy.Expr | complex) -> sympy.Expr | complex:
    """Return ``1 / value``; for an exact number, with a rational denominator."""
    return sympy.expand(sympy.radsimp(1 / value)) if isinstance(value, sympy.Expr) else 1 / value


def solve_exactly(matrix: sympy.Matrix, right: sympy.Matrix) -> Array:
    """Solve ``matrix @ x = right`` by Cramer's rule, which needs only one division."""
    numerators = np.array(matrix.adjugate() @ right, object)
    return expand_entries(numerators * invert_number(sympy.expand(matrix.det())))


@dataclass(frozen=True)
class Basis:
    """The monomials of ``dimension`` variables, from the constant up to a total degree."""

    dimension: int
    degree: int

    def __len__(self) -> int:
        return math.comb(self.dimension + self.degree, self.degree)

    @cached_property
    def factors(self) -> list[tuple[int, ...]]:
        """Each monomial's variables, with repeats."""
        variables, degrees = range(self.dimension), range(self.degree + 1)
        return [term for n in degrees for term in combinations_with_replacement(variables, n)]

    @cached_property
    def powers(self) -> Array:
        """(monomial, variable) the exponents."""
        return np.array([[term.count(i) for i in range(self.dimension)] for term in self.factors])

    @cached_property
    def _indices(self) -> dict[tuple[int, ...], int]:
        return {term: index for index, term in enumerate(self.factors)}

    @cached_property
    def _product_table(self) -> Array:
        """(3, product) the indices of both factors and the result, for each untruncated product."""
        products = [
            (i, j, self._indices[tuple(sorted(first + self.factors[j]))])
            for i, first in enumerate(self.factors)
            for j in range(self.get_block(self.degree - len(first)).stop)
        ]
        return np.array(products).T

    def get_block(self, degree: int) -> slice:
        """Return the indices of the monomials of exactly one degree."""
        start = math.comb(self.dimension + degree - 1, self.dimension)
        return slice(start, math.comb(self.dimension + degree, degree))

    def multiply_series(self, first: Array, second: Array) -> Array:
        """Return the truncated product of two series."""
        table = self._product_table
        left, right, result = table[:, (first != 0)[table[0]] & (second != 0)[table[1]]]
        product = np.zeros(len(self), np.result_type(first, second))
        np.add.at(product, result, first[left] * second[right])
        return expand_entries(product)

    def compute_products(self, series: Array) -> Array:
        """Map (monomial, variable) series to (monomial, monomial): each monomial of them."""
        columns = np.zeros((len(self), len(self)), series.dtype)
        columns[0, 0] = 1
        for index, term in enumerate(self.factors[1:], start=1):
            prefix = columns[:, self._indices[term[:-1]]]
            columns[:, index] = self.multiply_series(prefix, series[:, term[-1]])
        return columns

    def embed_linear(self, matrix: Array) -> Array:
        """Return the (monomial, column) series of ``variables @ matrix``."""
        series = np.zeros((len(self), matrix.shape[1]), matrix.dtype)
        series[self.get_block(1)] = matrix
        return series

    def differentiate_series(self, series: Array, variable: int) -> Array:
        """Differentiate (monomial, ...) series with respect to one variable."""
        derivative = np.zeros_like(series)
        lower, _, higher = self._product_table[:, self._product_table[1] == 1 + variable]
        derivative[lower] = (series[higher].T * self.powers[higher, variable]).T
        return derivative

    def build_polynomial(self, series: Array, variables: Sequence[sympy.Expr]) -> sympy.Expr:
        """Return a series as an expression."""
        terms = []
        for index in np.flatnonzero(series != 0):
            value = series[index] if series.dtype == object else rationalize_number(series[index])
            terms.append(value * sympy.prod(variables[i] for i in self.factors[index]))
        return sympy.expand(sympy.Add(*terms))

    def expand_about(self, expression: sympy.Expr, symbols: list[sympy.Expr], at: Array) -> Array:
        """Return an expression's series about a (variable,) point, exactly if that is exact."""

        @cache
        def expand_part(part: sympy.Expr) -> Array:
            result = np.zeros(len(self), at.dtype)
            if part.is_number:
                result[0] = part
            elif part.is_Symbol:
                result[0], result[1 + symbols.index(part)] = at[symbols.index(part)], 1
            elif part.is_Add or part.is_Mul:
                operation = np.add if part.is_Add else self.multiply_series
                result = reduce(operation, map(expand_part, part.args))
            elif part.is_Pow and not part.exp.is_number:
                result = expand_part(sympy.exp(part.exp * sympy.log(part.base), evaluate=False))
            else:
                inner = expand_part(part.args[0])
                increment = np.concatenate([result[:1], inner[1:]])
                for coefficient in reversed(list(self._expand_outer(part, sympy.S(inner[0])))):
                    result = self.multiply_series(result, increment)
                    result[0] = coefficient
            return expand_entries(result)

        return expand_part(expression)

    def _expand_outer(self, part: sympy.Expr, value: sympy.Expr) -> Iterator[sympy.Expr]:
        """Yield the Taylor coefficients of a function about a value of its first argument."""
        variable, hint = sympy.Dummy(real=True), "Use dk.laplace_average or dk.characteristics."
        message = f"{format_expression(part)} has no power series at the equilibrium. {hint}"
        if isinstance(part, sympy.Abs | sympy.sign) and not value.is_zero:
            function = sympy.sign(value) * (variable if isinstance(part, sympy.Abs) else 1)
        elif isinstance(part, sympy.Abs | sympy.sign | sympy.atan2):
            raise NotSmoothError(message)
        else:
            function = part.func(variable, *part.args[1:])
        for order in range(self.degree + 1):
            coefficient = function.xreplace({variable: value}) / math.factorial(order)
            if not (coefficient.is_real and coefficient.is_finite):
                raise NotSmoothError(message)
            yield coefficient
            if (function := function.diff(variable)) == 0:
                return
            if isinstance(part, sympy.tan | sympy.tanh):  # Else its size doubles with each order.
                function = sympy.expand(function)
