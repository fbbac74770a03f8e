"""Argument checks. Each returns the checked value, or raises an ``ArgumentError``."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import TypeVar

from deepkoop.exceptions import ArgumentError

Options = TypeVar("Options")


def check_integer(name: str, value: object, *, minimum: int = 1) -> int:
    """Require an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ArgumentError(f"`{name}` must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def check_positive(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Require a finite number that is positive or, with ``allow_zero``, non-negative."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (allow_zero and number == 0)):
        constraint = "non-negative" if allow_zero else "positive"
        raise ArgumentError(f"`{name}` must be a finite {constraint} number; got {value!r}.")
    return number


def check_boolean(name: str, value: object) -> bool:
    """Require true or false. A string such as "no" would otherwise count as true."""
    if value not in (True, False):
        raise ArgumentError(f"`{name}` must be true or false; got {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Require one of the strings in ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"`{name}` must be one of {', '.join(choices)}; got {value!r}.")
    return value


def check_options(value: object, options_class: type[Options]) -> Options:
    """Require an instance of an options dataclass. None gives its defaults."""
    if value is not None and not isinstance(value, options_class):
        raise ArgumentError(f"`options` must be a dk.{options_class.__name__}; got {value!r}.")
    return options_class() if value is None else value


def check_thresholds(options: object, *, fraction_suffix: str = "_fraction") -> None:
    """Check an options dataclass, whose fields are positive numbers of their defaults' types.

    A field whose name ends in ``fraction_suffix`` must be below 1, and ``min_x`` at most ``max_x``.
    """
    values = vars(options)
    for name, value in values.items():
        is_count = isinstance(getattr(type(options), name), int)
        (check_integer if is_count else check_positive)(name, value)
        if name.endswith(fraction_suffix) and value >= 1:
            raise ArgumentError(f"`{name}` must be a fraction below 1; got {value}.")
    for name, value in values.items():
        if value > values.get(upper := name.replace("min_", "max_", 1), value):
            raise ArgumentError(f"`{name}` must be at most `{upper}`={values[upper]}; got {value}.")
