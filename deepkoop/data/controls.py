"""Checking a user's control inputs, and arranging them as one row per sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deepkoop.exceptions import DataError
from deepkoop.numerics.tensors import Array, as_real_array

# A longer vector is taken for a signal of the wrong length, unless ``control_names`` is as long.
MAX_UNNAMED_CONSTANTS = 8


def arrange_controls(
    controls: Any, lengths: Sequence[int], count: int | None, *, allow_missing: bool = False
) -> list[Array]:
    """Return one float64 (time, control) array per trajectory. A constant is broadcast.

    Args:
        controls: One number for all trajectories, or one item for each: (time, control), (time,),
            or a constant (1, control), (control,) or number. One trajectory's item needs no list.
        lengths: The trajectories' lengths.
        count: The number of controls, if their names are known.
        allow_missing: Whether NaN and infinity are accepted.
    """
    is_list = isinstance(controls, list | tuple)
    items = controls if is_list else as_real_array(controls, "`controls`")
    if not is_list and not np.ndim(items):
        items = [items] * len(lengths)
    elif len(lengths) == 1 and len(items) != 1:
        items = [items]
    if len(items) != len(lengths):
        raise DataError(
            f"`controls` must have one item for each of the {len(lengths)} trajectories; got "
            f"{len(items)}. Give (run, time, control) signals, or (run, control) constants."
        )
    arrays = [_arrange_item(items[k], length, count, k) for k, length in enumerate(lengths)]
    for index, array in enumerate(arrays):
        if array.shape[1] != arrays[0].shape[1]:
            raise DataError(
                f"Trajectory {index} has {array.shape[1]} `controls` and trajectory 0 has "
                f"{arrays[0].shape[1]}. Give the same controls for each."
            )
        if not (allow_missing or np.isfinite(array).all()):
            raise DataError(
                f"The `controls` of trajectory {index} must be finite; row "
                f"{np.argwhere(~np.isfinite(array))[0, 0]} holds NaN or infinity."
            )
    return arrays


def _arrange_item(item: Any, length: int, count: int | None, index: int) -> Array:
    name = f"The `controls` of trajectory {index}"
    array = as_real_array(item, name).astype(np.float64, copy=False)
    shape, size = array.shape, array.size
    if array.ndim == 1 and count is None and 1 < size == length <= MAX_UNNAMED_CONSTANTS // 2:
        raise DataError(
            f"{name} are {size} numbers, which could be one signal or {size} constants. Give "
            f"`control_names`, or the shape ({size}, 1) for a signal or (1, {size}) for constants."
        )
    if array.ndim < 2:
        is_constant = size <= MAX_UNNAMED_CONSTANTS and size not in (length, length - 1)
        is_constant = size == 1 or (is_constant if count is None else size == count)
        array = array.reshape((1, size) if is_constant else (size, 1))
    if array.ndim != 2 or len(array) not in (1, length):
        raise DataError(
            f"{name} must have one row for each of its {length} samples, or one constant row; got "
            f"shape {shape}. Row k acts from sample k to k + 1; repeat the last row if it is "
            "missing."
        )
    return array if len(array) == length else np.broadcast_to(array, (length, array.shape[1]))
