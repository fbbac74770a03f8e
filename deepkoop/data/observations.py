"""The shape of an observation, which travels with its channels' names.

Data and models hold each observation as a flat row of channels. Only public methods convert from
and to the user's shape.
"""

from functools import lru_cache
from typing import Any, Self, TypeAlias

import numpy as np
from torch import Tensor

from deepkoop.exceptions import DataError, format_list
from deepkoop.numerics.tensors import Array, ArrayOrTensor, Points, as_real_array

Shape: TypeAlias = tuple[int, ...]


class ArrayNames(tuple[str, ...]):
    """The names of the entries of an image or a field of ``shape``, in C order: x[0,0], ..."""

    shape: Shape

    def __new__(cls, shape: Shape) -> Self:
        names = super().__new__(cls, _build_entry_names(tuple(shape)))
        names.shape = tuple(shape)
        return names

    def __getnewargs__(self) -> tuple[Any]:
        return (self.shape,)

    def __repr__(self) -> str:
        return f"ArrayNames({self.shape})"


def get_observation_shape(names: tuple[str, ...]) -> Shape:
    """Return the shape of one observation of the channels ``names``; (channel,) for a table."""
    return names.shape if isinstance(names, ArrayNames) else (len(names),)


def format_shape(shape: Shape) -> str:
    """Return a shape as "64 x 64"."""
    return " x ".join(map(str, shape))


def format_names(names: tuple[str, ...]) -> str:
    """Return the first names or, for shaped observations, their shape."""
    is_shaped = isinstance(names, ArrayNames)
    return (
        f"{format_shape(get_observation_shape(names))} values" if is_shaped else format_list(names)
    )


def shape_observations(values: ArrayOrTensor, names: tuple[str, ...]) -> ArrayOrTensor:
    """Reshape (..., channel) values to (..., *observation_shape)."""
    return values.reshape(*values.shape[:-1], *get_observation_shape(names))


def flatten_observations(
    points: Points, names: tuple[str, ...], name: str = "points"
) -> Array | Tensor:
    """Return (..., *observation_shape) or (..., channel) values as the latter, in their dtype."""
    values = points if isinstance(points, Tensor) else as_real_array(points, f"`{name}`")
    shape, actual = get_observation_shape(names), tuple(values.shape)
    if actual[-len(shape) :] == shape:
        return values.reshape(*actual[: -len(shape)], len(names))
    if actual[-1:] == (len(names),):
        return values
    requirement = (
        f"axes of `{name}` must be the observation shape {shape}"
        if len(shape) > 1
        else f"axis of `{name}` must hold the {len(names)} states"
    )
    raise DataError(f"The last {requirement}; got shape {actual}. Give one row for each point.")


@lru_cache(maxsize=4)
def _build_entry_names(shape: Shape) -> tuple[str, ...]:
    prefixes = [f"x[{''.join(f'{k},' for k in index)}" for index in np.ndindex(shape[:-1])]
    return tuple(f"{prefix}{k}]" for prefix in prefixes for k in range(shape[-1]))
