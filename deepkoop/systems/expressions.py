"""Parsing formulas into SymPy expressions and NumPy functions, without evaluating the text."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from sympy.printing.str import StrPrinter

from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array

_NAMES = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp log sqrt sign"
FUNCTIONS = {name: getattr(sympy, name) for name in _NAMES.split()} | {"abs": sympy.Abs}
# Limits on the powers of constants, which bound the cost of exact arithmetic.
MAX_EXPONENT, MAX_BITS = 100, 10_000
# A fraction with a larger denominator is formatted as the decimal that it equals.
MAX_DENOMINATOR = 10**6


def _check_power(base: sympy.Expr, exponent: sympy.Expr) -> None:
    if not (exponent.is_number and exponent.is_finite):
        return
    bits = [max(abs(atom.p), atom.q).bit_length() for atom in base.atoms(sympy.Rational)]
    if abs(exponent) > MAX_EXPONENT or abs(exponent) * max(bits, default=0) > MAX_BITS:
        raise ArgumentError(
            f"An exponent must be at most {MAX_EXPONENT} in magnitude, and its power at most "
            f"{MAX_BITS} bits long. Rescale the states."
        )


def _build_power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    _check_power(base, exponent)
    return base**exponent


def _build_call(name: str, arguments: Sequence[sympy.Expr]) -> sympy.Expr:
    if name == "exp":  # SymPy turns exp(n * log(a)) into a**n.
        for term in sympy.Add.make_args(arguments[0]):
            factor, remainder = term.as_coeff_Mul()
            if isinstance(remainder, sympy.log):
                _check_power(remainder.args[0], factor)
    return FUNCTIONS[name](*arguments)


OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: _build_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def rationalize_number(number: complex) -> sympy.Expr:
    """Return the exact fraction of a number's shortest decimal representation."""
    if isinstance(number, int):
        return sympy.Integer(number)
    if not np.isfinite(number):
        raise ArgumentError(f"The numbers in a formula must be finite; got {number}.")
    real, imaginary = (sympy.Rational(repr(float(part))) for part in (number.real, number.imag))
    return real + sympy.I * imaginary


def create_real_symbols(names: Sequence[str]) -> list[sympy.Symbol]:
    """Return one real SymPy symbol per name."""
    return [sympy.Symbol(name, real=True) for name in names]


def parse_expression(text: str, known: Mapping[str, sympy.Expr]) -> sympy.Expr:
    """Build an expression from numbers, the names in ``known``, arithmetic and ``FUNCTIONS``."""
    names = {"pi": sympy.pi, **known}

    def convert_node(node: ast.expr) -> sympy.Expr:
        match node:
            case ast.Constant(value=int() | float() | complex() as number):
                return rationalize_number(number)
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATIONS:
                return OPERATIONS[type(op)](convert_node(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATIONS:
                return OPERATIONS[type(op)](convert_node(left), convert_node(right))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if (
                name in FUNCTIONS and len(arguments) == (2 if name == "atan2" else 1)
            ):
                return _build_call(name, [convert_node(argument) for argument in arguments])
        raise ArgumentError(
            f"Cannot use {ast.unparse(node)!r} in {text!r}. Equations may hold numbers, "
            f"+ - * / **, the names {', '.join(names)} and the functions {', '.join(FUNCTIONS)}."
        )

    try:
        expression = convert_node(ast.parse(text.replace("^", "**").strip(), mode="eval").body)
    except SyntaxError as error:
        raise ArgumentError(f"Cannot parse {text!r} as a formula: {error.msg}.") from error
    except (MemoryError, RecursionError) as error:
        message = f"Cannot parse {text[:40]!r}...: it is too long. Group its terms in parentheses."
        raise ArgumentError(message) from error
    if expression.has(sympy.nan, sympy.zoo, sympy.oo, -sympy.oo):
        raise ArgumentError(f"The formula {text!r} is undefined or infinite. Check its divisors.")
    return expression


class _Printer(StrPrinter):  # type: ignore[misc]
    """A printer that avoids SymPy's names E and I, which are common names of states."""

    def _print(self, expression: Any, **options: Any) -> str:
        if isinstance(expression, sympy.Abs):
            return f"abs({self._print(expression.args[0])})"
        if isinstance(expression, sympy.Float):
            return repr(float(expression))
        if expression is sympy.E or expression is sympy.I:
            return "exp(1)" if expression is sympy.E else "1j"
        return str(super()._print(expression, **options))


def format_expression(expression: object) -> str:
    """Return an expression, a number or a formula as the text that ``parse_expression`` reads."""
    if not isinstance(expression, sympy.Basic):
        return str(expression)
    fractions = [x for x in expression.atoms(sympy.Rational) if x.q > MAX_DENOMINATOR]
    fractions = [x for x in fractions if abs(x) < 1e300 and rationalize_number(float(x)) == x]
    decimals = {fraction: sympy.Float(float(fraction)) for fraction in fractions}
    return str(_Printer().doprint(expression.xreplace(decimals)))


def compute_symbolic_jacobian(
    expressions: Sequence[sympy.Expr], symbols: Sequence[sympy.Symbol]
) -> sympy.Matrix:
    """Return the (expression, symbol) Jacobian, away from the zeros of abs and sign."""
    # SymPy would differentiate abs(log(x)) as a complex modulus, so signs become constants.
    signs: dict[sympy.Dummy, sympy.Expr] = {}

    def is_nonsmooth(part: sympy.Expr) -> bool:
        return isinstance(part, sympy.Abs | sympy.sign) and not part.has(sympy.I)

    def substitute_sign(part: sympy.Expr) -> sympy.Expr:
        signs[sign := sympy.Dummy(real=True)] = sympy.sign(part.args[0].xreplace(signs))
        return sign * part.args[0] if isinstance(part, sympy.Abs) else sign

    smooth = [expression.replace(is_nonsmooth, substitute_sign) for expression in expressions]
    return sympy.Matrix([[row.diff(x).xreplace(signs) for x in symbols] for row in smooth])


class VectorizedExpressions:
    """A function from (..., symbol) to (..., expression) arrays, complex if any expression is."""

    def __init__(self, symbols: Sequence[sympy.Symbol], expressions: Sequence[sympy.Expr]) -> None:
        self._symbols, self._expressions = symbols, expressions
        self._dtype = np.complex128 if any(row.has(sympy.I) for row in expressions) else np.float64
        # NumPy takes no root or logarithm of an integer beyond 64 bits.
        parts = [part for row in expressions for part in row.atoms(sympy.Pow, sympy.Function)]
        constants = {part: part.evalf(20) for part in parts if part.is_number}
        numeric = [row.xreplace(constants) for row in expressions]
        # Takes a scalar or an array for each symbol, and returns a list of one per expression.
        self.evaluate_columns = sympy.lambdify(symbols, numeric, "numpy", dummify=True, cse=True)

    def __call__(self, points: Array) -> Array:
        points = np.asarray(points, dtype=np.float64)
        values = np.empty((*points.shape[:-1], len(self._expressions)), self._dtype)
        with np.errstate(all="ignore"):
            columns = self.evaluate_columns(*(points[..., k] for k in range(points.shape[-1])))
        for index, column in enumerate(columns):
            values[..., index] = column
        return values

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle the expressions, since the generated function cannot be pickled."""
        return type(self), (self._symbols, self._expressions)
