"""Points and eigenvalues as text, for messages."""

from collections.abc import Iterable

from deepkoop.exceptions import format_list
from deepkoop.matching.rates import format_rate
from deepkoop.numerics.tensors import Array


def format_point(point: Array) -> str:
    """Return a (state,) point as "(x, y)"."""
    return f"({format_list([f'{value + 0.0:.6g}' for value in point])})"


def format_rates(rates: Iterable[complex]) -> str:
    """Return eigenvalues, separated by commas."""
    return format_list([format_rate(rate) for rate in rates])
