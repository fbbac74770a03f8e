"""Arranges the axes of arrays as (trajectory, time, state), and builds a table from them."""

import math
from typing import Any

import numpy as np
import pandas as pd

from deepkoop.data.axes import DEFAULT_AXES, arrange_axes, split_runs, warn_if_single_video
from deepkoop.data.observations import format_shape
from deepkoop.exceptions import DataError, format_list
from deepkoop.io.names import build_default_names
from deepkoop.io.options import ReadOptions
from deepkoop.io.table import Table
from deepkoop.numerics.tensors import Array, as_real_array


def is_vector(array: Any) -> bool:
    """Return whether at most one axis is longer than 1."""
    return sum(length > 1 for length in array.shape) <= 1


def build_array_table(columns: dict[str, list[Array]], options: ReadOptions) -> Table:
    """Return the table of several vectors, or of the first variable with its times and labels."""
    (_, arrays), *others = columns.items()
    lengths = [array.size for array in arrays]
    if fields := arrays[0].dtype.fields:
        records = np.concatenate(arrays, axis=None)
        cells = [(name, index) for name in fields for index in np.ndindex(fields[name][0].shape)]
        vectors = {f"{name}{list(i) or ''}": records[name][:, *i] for name, i in cells}
    elif others and all(
        [array.size for array in items if is_vector(array)] == lengths for items in columns.values()
    ):
        vectors = {title: np.concatenate(items, axis=None) for title, items in columns.items()}
    else:
        blocks = _arrange_blocks(arrays, others[0][1] if others else [], options)
        return build_block_table(blocks, dict(others))
    return Table(pd.DataFrame(vectors), list(vectors), np.cumsum([0, *lengths[:-1]]).tolist())


def build_block_table(blocks: list[Array], auxiliary: dict[str, list[Array]]) -> Table:
    """Return the table of (trajectory, time, *shape) blocks and their times and labels."""
    if len(shapes := {block.shape[2:] for block in blocks}) > 1:
        listing = format_list([format_shape(shape) for shape in sorted(shapes)])
        raise DataError(f"Its trajectories have {listing} states. Check axes=.")
    shape, lengths = shapes.pop(), [block.shape[1] for block in blocks for _ in range(len(block))]
    observations = [run for block in blocks for run in block] if shape[1:] else []
    if observations:
        frame, names = pd.DataFrame(np.zeros(sum(lengths))), ["observations", *auxiliary]
    else:
        rows = [block.reshape(-1, shape[0]) for block in blocks]
        frame = pd.DataFrame(rows[0] if len(rows) == 1 else np.concatenate(rows), copy=False)
        names = [*build_default_names(shape[0]), *auxiliary] if auxiliary else []
    for title, arrays in auxiliary.items():
        vectors = [row for array in arrays for row in np.atleast_2d(np.squeeze(array))]
        vectors *= len(lengths) if len(vectors) == 1 else 1
        if [vector.shape for vector in vectors] != [(length,) for length in lengths]:
            raise DataError(
                f"Variable {title} has shape {arrays[0].shape}, but the trajectory lengths are "
                f"{format_list(lengths)}. Check variable=, axes= and time=, or pass time=False."
            )
        frame[frame.shape[1]] = np.concatenate(vectors)
    return Table(frame, names, np.cumsum([0, *lengths[:-1]]).tolist(), observations=observations)


def _arrange_blocks(arrays: list[Array], times: list[Array], options: ReadOptions) -> list[Array]:
    """Return (trajectory, time, state) blocks, unless the order of the axes is ambiguous."""
    axes, shape = options.axes, max(arrays, key=np.size).shape
    lengths = [vector.size for vector in times] * (len(arrays) if len(times) == 1 else 1)

    def is_time_axis(axis: int) -> bool:
        return [array.shape[axis:][:1] for array in arrays] == [(length,) for length in lengths]

    if options.observation_shape is not None or (axes is None and len(shape) > 3):
        runs = arrays[0] if len(arrays) == 1 else arrays
        if options.observation_shape is None:  # Each array holds several trajectories.
            runs = [run for array in arrays for run in array]
        return [run[None] for run in split_runs(runs, axes, options.observation_shape)]
    is_row_list = all(array.shape == shape for array in arrays) and len(arrays) > math.prod(shape)
    if options.is_points:
        arrays, axes = [np.atleast_2d(array) for array in arrays], "time,state"
    elif is_row_list and shape[:-1] in ((), (1,)) and not times:
        if axes is None:
            raise DataError(
                f"A list of {len(arrays)} rows of {shape[-1]} numbers could be one trajectory or "
                "many. Pass axes='time,state' or axes='run,time'."
            )
        arrays = [np.vstack(arrays)]
    elif axes is None and len(shape) == 2 and is_time_axis(-1) and not is_time_axis(-2):
        axes = "state,time"
    elif axes is None and len(shape) in (2, 3) and shape[-2] < shape[-1] and not is_time_axis(-2):
        default = DEFAULT_AXES[len(shape)]
        raise DataError(
            f"Read as ({default}), an array of shape {shape} has more states than samples. Pass "
            f"axes={default!r} if it does, or axes={default.replace('time,state', 'state,time')!r}."
            + " One video needs axes='time,height,width'."
            * (len(shape) == 3)
        )
    elif axes is None and len(shape) == 3 and len(arrays) == 1:
        warn_if_single_video(arrays[0][0], len(arrays[0]))
    return [arrange_axes(as_real_array(array, "The trajectories"), axes) for array in arrays]
