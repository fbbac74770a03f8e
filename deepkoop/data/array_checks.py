"""Checks of the arrays and the names from which ``Trajectories`` is built."""

import math
from typing import Any

import numpy as np

from deepkoop.data.observations import Shape
from deepkoop.exceptions import DataError, format_list
from deepkoop.numerics.tensors import Array

# Values checked at once, so that a memory-mapped trajectory is never loaded whole.
CHECK_BLOCK_VALUES = 2**20
# The principal components of more states would take many gigabytes to compute.
MAX_STATES = 50_000
# The limit for an image or a field: 1024 x 1024 values.
MAX_OBSERVATION_VALUES = 2**20


def check_names(names: Any, count: int, argument: str, prefix: str) -> tuple[str, ...]:
    """Return ``count`` different names; by default ``prefix`` followed by 1, 2, ..."""
    if names is None:
        return tuple(f"{prefix}{index + 1}" for index in range(count))
    checked = (names,) if isinstance(names, str) else tuple(map(str, names))
    if not len(checked) == len(set(checked)) == count:
        raise DataError(
            f"`{argument}` must list {count} different names; got {format_list(checked) or None}."
        )
    return checked


def check_shapes(arrays: list[Array]) -> Shape:
    """Return the observation shape that all (time, *shape) arrays share."""
    if not arrays:
        raise DataError("`runs` must hold at least one trajectory; got none.")
    for index, array in enumerate(arrays):
        if array.ndim == 0 or array.size == 0:
            raise DataError(
                f"Trajectory {index} has shape {array.shape}. Give each trajectory as a "
                "(time, state) array with at least one sample."
            )
        if array.shape[1:] != arrays[0].shape[1:]:
            raise DataError(
                f"Trajectory {index} has shape {array.shape} and trajectory 0 has shape "
                f"{arrays[0].shape}. Each must be (time, state), with the same states."
            )
    shape: Shape = arrays[0].shape[1:] or (1,)
    if len(shape) == 1 and shape[0] > MAX_STATES:
        raise DataError(
            f"`runs` must have at most {MAX_STATES:,} states; got {shape[0]:,}. If the axes are "
            "(state, time), transpose them; for flattened images, give `observation_shape`; "
            "otherwise keep fewer columns."
        )
    if math.prod(shape) > MAX_OBSERVATION_VALUES:
        raise DataError(
            f"An observation must have at most {MAX_OBSERVATION_VALUES:,} values; got shape "
            f"{shape}. Crop or downsample the frames."
        )
    return shape


def check_finite(table: Array, index: int) -> None:
    """Raise a ``DataError`` at the first NaN or infinity of the trajectory with this ``index``."""
    if table.dtype.kind != "f":
        return
    row_count = max(1, CHECK_BLOCK_VALUES // table.shape[1])
    for start in range(0, len(table), row_count):
        if not (is_finite := np.isfinite(table[start : start + row_count])).all():
            sample, state = np.argwhere(~is_finite)[0]
            raise DataError(
                f"Trajectory {index} has NaN or infinity at sample {start + sample}, state "
                f"{state}. Remove that sample and split the trajectory there."
            )
