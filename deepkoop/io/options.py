"""The arguments of ``read`` that the format readers share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deepkoop.exceptions import ArgumentError
from deepkoop.validation import check_choice, check_integer


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of ``read``; None means inferred. ``is_points`` marks independent rows."""

    separator: str | None = None
    decimal: str | None = None
    skip: int | None = None
    header: bool | None = None
    encoding: str | None = None
    variable: Any = None
    axes: Any = None
    run: Any = None
    time: Any = None
    states: Any = None
    dt: float | None = None
    controls: Any = None
    observation_shape: Any = None
    is_points: bool = False

    def __post_init__(self) -> None:
        separator = " " if self.separator is None else self.separator
        if not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n':
            raise ArgumentError(f"`separator` must be one character; got {separator!r}.")
        if not isinstance(self.encoding, str | None):
            raise ArgumentError(f"`encoding` must be a codec name; got {self.encoding!r}.")
        if not isinstance(self.header, bool | None):
            raise ArgumentError(f"`header` must be a boolean; got {self.header!r}. See skip=.")
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.skip is not None:
            check_integer("skip", self.skip, minimum=0)


def to_list(option: Any) -> list[Any]:
    """Return the items of an option that takes one item or many; None and False have none."""
    if option is None or option is False:
        return []
    return list(option) if np.iterable(option) and not isinstance(option, str) else [option]


def to_dotted_name(option: object) -> str:
    """Return the path of a variable, such as ``/log/x``, as ``log.x``."""
    return str(option).strip("/").replace("/", ".")
