"""The roles of an array's axes, and the observations' shape."""

import math
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from deepkoop.data.observations import Shape
from deepkoop.exceptions import ArgumentError, DataError, DataWarning, emit_warning
from deepkoop.numerics.tensors import Array, as_real_array
from deepkoop.validation import check_integer

Axes: TypeAlias = str | Sequence[str | int] | None

DEFAULT_AXES = {1: "time", 2: "time,state", 3: "run,time,state"}
# Axes with these roles keep their lengths in an observation. Several "state" axes alone are merged.
SHAPE_ROLES = ("height", "width", "depth", "channel")
AXIS_ROLES = ("run", "time", "state", *SHAPE_ROLES)
# An array of bytes with two axes of at least this length is probably a video.
MIN_IMAGE_SIDE = 16


def parse_axes(axes: Any) -> list[str | int]:
    """Return the roles and indices in the ``axes`` option."""
    return [int(w) if re.fullmatch(r"-?\d+", w) else w for w in re.findall(r"-?\w+", str(axes))]


def has_shape_roles(axes: Any) -> bool:
    """Return whether the ``axes`` option declares observations that keep their shape."""
    return any(entry in SHAPE_ROLES for entry in parse_axes(axes))


def arrange_axes(array: Array, axes: Any) -> Array:
    """Return ``array`` as (trajectory, time, *shape). An integer in ``axes`` selects that index."""
    shape = array.shape
    entries = parse_axes(DEFAULT_AXES.get(array.ndim, "") if axes is None else axes)
    array = array.squeeze() if len(entries) < array.ndim else array
    pairs = zip(entries, array.shape, strict=False)
    is_valid = all(-n <= i < n if isinstance(i, int) else i in AXIS_ROLES for i, n in pairs)
    if not is_valid or len(entries) != array.ndim or entries.count("time") != 1:
        raise DataError(
            f"The array has shape {shape}. Pass axes= with an entry for each axis: 'time' once, "
            "and otherwise 'run', 'state' or an index to keep, as in axes='state,time,0'. Images "
            "and fields have 'height', 'width', 'depth' or 'channel': axes='time,height,width'."
        )
    array = array[tuple(slice(None) if isinstance(entry, str) else entry for entry in entries)]
    ranks = [min(AXIS_ROLES.index(entry), 2) for entry in entries if isinstance(entry, str)]
    groups = [[axis for axis, rank in enumerate(ranks) if rank == k] for k in range(3)]
    if has_shape_roles(entries):
        groups[2:] = [[axis] for axis in groups[2]]
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose([axis for group in groups for axis in group]).reshape(sizes)


def check_observation_shape(shape: object) -> Shape:
    """Require one positive integer, or a sequence of them."""
    lengths = [shape] if isinstance(shape, Integral) else shape
    if isinstance(lengths, str) or not isinstance(lengths, Sequence) or not lengths:
        raise ArgumentError(
            f"`observation_shape` must be positive integers, such as (64, 64); got {shape!r}."
        )
    return tuple(check_integer("observation_shape", length) for length in lengths)


def split_runs(runs: Any, axes: Axes = None, observation_shape: Any = None) -> list[Array]:
    """Return a user's arrays as one (time, *shape) array per trajectory, as views if possible."""
    shape = None if observation_shape is None else check_observation_shape(observation_shape)
    if is_list := isinstance(runs, list | tuple) and len(runs) > 0 and not np.isscalar(runs[0]):
        arrays = [as_real_array(array, f"Trajectory {i}") for i, array in enumerate(runs)]
    else:
        arrays = [as_real_array(runs, "`runs`")]
    is_uniform = is_list and all(array.shape == arrays[0].shape for array in arrays)
    if axes is not None:
        if is_uniform and len(parse_axes(axes)) == arrays[0].ndim + 1:
            arrays = [np.stack(arrays)]
        arrays = [run for array in arrays for run in arrange_axes(array, axes)]
    if shape is not None:
        if axes is None and is_uniform and arrays[0].shape == shape:  # A list of observations.
            return [np.stack(arrays)]
        return [run for array in arrays for run in _apply_shape(array, shape)]
    if axes is not None:
        return arrays
    if is_uniform and arrays[0].ndim == 1 and len(arrays) > arrays[0].size:
        raise DataError(
            f"`runs` is a list of {len(runs)} rows of {arrays[0].size} numbers, which could be "
            "one trajectory or many. Give a (time, state) or a (trajectory, time, state) array."
        )
    if not is_list and arrays[0].ndim >= 3:
        arrays = list(arrays[0])
    if arrays:
        warn_if_single_video(arrays[0], len(arrays))
    return arrays


def _apply_shape(array: Array, shape: Shape) -> list[Array]:
    """Split an array whose last axes are ``shape``, or whose last axis is that shape flattened."""
    if array.shape[-len(shape) :] == shape:
        leading_shape = array.shape[: -len(shape)] or (1,)
    elif array.ndim > 1 and array.shape[-1] == math.prod(shape):
        leading_shape = array.shape[:-1]
    else:
        leading_shape = array.shape if shape == (1,) else ()
    if len(leading_shape) not in (1, 2):
        lengths = ", ".join(map(str, shape))
        raise DataError(
            f"With observation_shape={shape}, an array must be (time, {lengths}) or (run, time, "
            f"{lengths}); got shape {array.shape}. For another order of the axes, pass axes=."
        )
    array = array.reshape(*leading_shape, *shape)
    return list(array) if len(leading_shape) == 2 else [array]


def warn_if_single_video(run: Array, run_count: int) -> None:
    """Warn if an array of bytes has the shape of one grayscale or color video."""
    is_frame = run.ndim == 2 or (run.ndim == 3 and run.shape[2] in (1, 3, 4))
    if run.dtype == np.uint8 and is_frame and min(run.shape[:2]) >= MIN_IMAGE_SIDE:
        emit_warning(
            f"The uint8 data were read as {run_count} trajectories of {len(run)} samples with "
            f"shape {run.shape[1:]}. If they are one video, pass observation_shape={run.shape}; "
            f"if not, observation_shape={run.shape[1:]}.",
            DataWarning,
        )
