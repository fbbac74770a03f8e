"""Maps in closed form, with the inequalities that define their domains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import sympy

from deepkoop.analytic.arrays import find_finite_rows, mask_rows
from deepkoop.analytic.differentiable_maps import (
    BranchRestriction,
    ComposedMap,
    ConcatenatedMap,
    DifferentiableMap,
    Jet,
)
from deepkoop.analytic.domains import Domain
from deepkoop.analytic.timeout import run_with_timeout
from deepkoop.numerics.tensors import Array
from deepkoop.systems.expressions import (
    VectorizedExpressions,
    compute_symbolic_jacobian,
    create_real_symbols,
    format_expression,
    parse_expression,
)

Constraint: TypeAlias = tuple[sympy.Expr, str]  # An expression, and its relation to zero.
RELATIONS = {">": np.greater, ">=": np.greater_equal, "!=": np.not_equal}


@dataclass(frozen=True, eq=False)
class SymbolicMap(DifferentiableMap):
    """Formulas, stored as text so that they can be saved.

    Attributes:
        names: The input variables.
        texts: One formula for each output.
        conditions: Formulas, each with its required relation to zero.
    """

    names: tuple[str, ...]
    texts: tuple[str, ...]
    conditions: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        self(np.zeros((0, len(self.names))))  # Raises for an invalid formula, on loading too.

    @cached_property
    def symbols(self) -> list[sympy.Symbol]:
        return create_real_symbols(self.names)

    @cached_property
    def expressions(self) -> list[sympy.Expr]:
        return [self._parse_text(text) for text in self.texts]

    @cached_property
    def constraints(self) -> list[Constraint]:
        return [(self._parse_text(text), relation) for text, relation in self.conditions]

    @property
    def clauses(self) -> Domain:
        terms = [f"{text} {relation} 0" for text, relation in self.conditions]
        return (("condition", " and ".join(terms)),) if terms else ()

    @property
    def is_polynomial(self) -> bool:
        return not self.conditions and all(e.is_polynomial(*self.symbols) for e in self.expressions)

    def _parse_text(self, text: str) -> sympy.Expr:
        return parse_expression(text, dict(zip(self.names, self.symbols, strict=True)))

    @cached_property
    def _value_function(self) -> Callable[[Array], Array]:
        sides = [side for side, _ in self.constraints]
        return VectorizedExpressions(self.symbols, self.expressions + sides)

    @cached_property
    def _jacobian_function(self) -> Callable[[Array], Array]:
        jacobian = compute_symbolic_jacobian(self.expressions, self.symbols)
        return VectorizedExpressions(self.symbols, list(jacobian))

    def __call__(self, points: Array) -> Array:
        values, sides = np.split(self._value_function(points), [len(self.texts)], axis=1)
        is_defined = find_finite_rows(points) & find_finite_rows(values)
        for side, (_, relation) in zip(sides.T, self.conditions, strict=True):
            is_defined &= RELATIONS[relation](side, 0) & ~np.isnan(side)
        return mask_rows(values, is_defined)

    def compute_jet(self, points: Array) -> Jet:
        values = self(points)
        jacobians = self._jacobian_function(points).reshape(*values.shape, len(self.names))
        return values, mask_rows(jacobians, find_finite_rows(values))

    def substitute_inputs(
        self, inputs: Sequence[sympy.Expr]
    ) -> tuple[list[sympy.Expr], list[Constraint]]:
        """Return the expressions and the constraints, with ``inputs`` for the variables."""
        table = dict(zip(self.symbols, inputs, strict=True))
        constraints = [(_cancel_logs(side.xreplace(table)), r) for side, r in self.constraints]
        return [_cancel_logs(output.xreplace(table)) for output in self.expressions], constraints


def build_symbolic_map(
    names: Sequence[str], expressions: Sequence[sympy.Expr], constraints: Iterable[Constraint] = ()
) -> SymbolicMap:
    """Return expressions on their natural domain, within further ``constraints``."""
    required = [*constraints, *find_constraints(*expressions)]
    texts = {(format_expression(e), r): None for c in required for e, r in _simplify_constraint(*c)}
    conditions = tuple((text, r) for text, r in texts if r == ">" or (text, ">") not in texts)
    return SymbolicMap(tuple(names), tuple(map(format_expression, expressions)), conditions)


def get_closed_form(function: DifferentiableMap) -> SymbolicMap | None:
    """Return a map's closed form, if it has one."""
    if isinstance(function, BranchRestriction):
        return get_closed_form(function.function)
    return function if isinstance(function, SymbolicMap) else None


def create_names(letter: str, count: int) -> list[str]:
    """Return variable names such as y1, y2; a single variable has no number."""
    return [f"{letter}{index + 1}" for index in range(count)] if count > 1 else [letter]


def compose_maps(first: DifferentiableMap, second: DifferentiableMap) -> DifferentiableMap:
    """Return ``second`` applied after ``first``, in closed form if both are."""
    if not isinstance(first, SymbolicMap) or not isinstance(second, SymbolicMap):
        return ComposedMap((first, second))

    def merge_formulas() -> SymbolicMap | None:
        expressions, constraints = second.substitute_inputs(first.expressions)
        if is_complex(*expressions) and not is_complex(*second.expressions):
            return None  # The first's range misses the second's domain, as in log(-exp(x)).
        if first.is_polynomial and second.is_polynomial:
            expressions = list(map(sympy.expand, expressions))
        return build_symbolic_map(first.names, expressions, first.constraints + constraints)

    return run_with_timeout(merge_formulas) or ComposedMap((first, second))


def stack_maps(parts: Sequence[DifferentiableMap], oscillating: list[bool]) -> DifferentiableMap:
    """Return the parts as a ``ConcatenatedMap``, or its closed form if every part has one."""
    symbolic = [part for part in parts if isinstance(part, SymbolicMap)]

    def merge_formulas() -> SymbolicMap:
        modes = zip((e for part in symbolic for e in part.expressions), oscillating, strict=True)
        columns = [c for z, is_pair in modes for c in (z.as_real_imag() if is_pair else [z])]
        constraints = [constraint for part in symbolic for constraint in part.constraints]
        return build_symbolic_map(symbolic[0].names, columns, constraints)

    merged = run_with_timeout(merge_formulas) if len(symbolic) == len(parts) else None
    return merged or ConcatenatedMap(tuple(parts), tuple(oscillating))


def is_complex(*expressions: sympy.Expr) -> bool:
    """Return whether any expression contains the imaginary unit."""
    return any(expression.has(sympy.I) for expression in expressions)


def find_constraints(*expressions: sympy.Expr) -> Iterator[Constraint]:
    """Yield what the expressions' roots, quotients and logarithms require."""
    for part in sympy.postorder_traversal(expressions):
        if isinstance(part, sympy.log):
            yield part.args[0], "!=" if part.has(sympy.I) else ">"
        elif isinstance(part, sympy.Pow):
            if not part.exp.is_integer and not part.base.has(sympy.I):
                yield part.base, ">=" if part.exp.is_positive else ">"
            elif part.exp.is_negative:
                yield part.base, "!="


def _simplify_constraint(side: sympy.Expr, relation: str) -> Iterator[Constraint]:
    """Yield constraints that are equivalent to one, given that its expression is defined."""
    is_proved = {">": side.is_positive, ">=": side.is_nonnegative, "!=": side.is_zero is False}
    factors = sympy.Mul.make_args(side)
    signed = [f for f in factors if not (f.is_positive or isinstance(f, sympy.exp))]
    if is_proved[relation] or not signed:
        return
    if len(signed) < len(factors):
        yield from _simplify_constraint(sympy.Mul(*signed), relation)
    elif relation == "!=" and len(factors) > 1:
        for factor in factors:
            yield from _simplify_constraint(factor, relation)
    elif isinstance(side, sympy.Abs):
        yield from () if relation == ">=" else _simplify_constraint(side.args[0], "!=")
    elif isinstance(side, sympy.Pow) and side.exp.is_number and relation != ">=":
        keeps_sign = relation == ">" and not side.exp.is_even
        yield from _simplify_constraint(side.base, relation if keeps_sign else "!=")
    else:
        yield side, relation


def _cancel_logs(expression: sympy.Expr) -> sympy.Expr:
    """Cancel log against exp, which SymPy will not do unless it knows the exponent to be real."""

    def build_logarithm(argument: sympy.Expr) -> sympy.Expr:
        factors = sympy.Mul.make_args(argument)
        powers = [f for f in factors if isinstance(f, sympy.exp) and not f.has(sympy.I)]
        remainder = sympy.Mul(*(factor for factor in factors if factor not in powers))
        return sympy.log(remainder) + sum(power.args[0] for power in powers)

    return expression.replace(sympy.log, build_logarithm)
