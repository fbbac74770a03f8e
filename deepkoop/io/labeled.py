"""Labeled arrays: xarray objects, whose dimensions have their roles by name."""

import re
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from deepkoop.data.axes import arrange_axes, parse_axes
from deepkoop.exceptions import DataError, DataWarning, emit_warning, format_list
from deepkoop.io.arrays import build_array_table, build_block_table
from deepkoop.io.containers import LazyArray
from deepkoop.io.controls import append_control_columns
from deepkoop.io.names import TIME_NAME, is_time_name, is_trajectory_name, normalize_name
from deepkoop.io.options import ReadOptions, to_list
from deepkoop.io.table import Table
from deepkoop.numerics.tensors import Array, as_real_array
from deepkoop.validation import check_positive

ENSEMBLE_DIMENSION = re.compile(r"member|ensemble|reali[sz]ation|batch")


def convert_labeled_array(dataset: Any, options: ReadOptions) -> Table:
    """Return the table of a DataArray or a Dataset."""
    if not hasattr(dataset, "data_vars"):
        name = next(str(n) for n in (dataset.name, "x", "value") if n and n not in dataset.coords)
        dataset = dataset.to_dataset(name=name)
    controls = [name for name in to_list(options.controls) if name in dataset.variables]
    full_dataset, dataset = dataset, dataset.drop_vars(controls)
    arrays, time = _select_variables(dataset, options, controls)
    steps = [item.attrs["dt"] for item in (*arrays, dataset) if "dt" in item.attrs]
    steps += [dataset["dt"].item()] if "dt" in dataset.variables and dataset["dt"].size == 1 else []
    dt = check_positive("dt", steps[0]) if steps else None
    widest = max(arrays, key=lambda array: array.ndim)
    if time is None and len(arrays) == 1 and all(str(d).startswith("dim_") for d in widest.dims):
        return replace(build_array_table({"x": [_load_values(widest)]}, options), dt=dt)
    roles = _assign_dimensions(widest, () if time is None else dataset[time].dims, options)
    if static := [a.name for a in arrays if "time" not in map(roles.get, a.dims)]:
        raise DataError(f"{format_list(static)} lacks the time dimension. Select with variable=.")
    sizes = {d: dataset.sizes[d] for d, role in roles.items() if role in ("run", "time")}

    def arrange_variable(variable: Any) -> Array:
        variable = variable.set_dims({**sizes, **variable.sizes}).transpose(*sizes, ...)
        return arrange_axes(_load_values(variable), [roles.get(d, "state") for d in variable.dims])

    blocks = [as_real_array(arrange_variable(a.variable), f"Variable {a.name}") for a in arrays]
    if blocks[0].ndim > 3:
        if len({block.shape for block in blocks}) > 1:
            raise DataError("The variables have different shapes. Select one with variable=.")
        titles, blocks = ["observations"], [np.stack(blocks, axis=-1)] if blocks[1:] else blocks
    else:
        titles = [t for a in arrays for t in _build_state_names(a, roles, is_only=len(arrays) == 1)]
    auxiliary = {
        title: [arrange_variable(variable)]
        for title, variable in _find_coordinates(dataset, roles, time, dt, options).items()
        if title not in titles and variable.dims and set(variable.dims) <= set(sizes)
    }
    table = build_block_table([blocks[0] if len(blocks) == 1 else np.dstack(blocks)], auxiliary)
    titles += auxiliary
    time_column = titles.index(str(time)) if str(time) in auxiliary else None
    table = replace(table, names=titles, dt=dt, time_column=time_column)
    inputs = {name: list(arrange_variable(full_dataset[name].variable)) for name in controls}
    return append_control_columns(table, inputs)


def _select_variables(
    dataset: Any, options: ReadOptions, controls: list[Any]
) -> tuple[list[Any], Any]:
    """Return the requested arrays, or else all numeric time series, and the name of the time."""
    available = [name for name, array in dataset.items() if array.ndim]
    matches = [
        [n for n in available if n == item or fnmatchcase(str(n), str(item).rpartition("/")[2])]
        for item in to_list(options.variable) or ["*"]
        if item not in controls
    ]
    names = list(dict.fromkeys(n for match in matches for n in match)) if all(matches) else []
    time = _find_time(dataset, names, options.time)
    excluded = [] if time is None else [time, dataset[time].attrs.get("bounds")]
    arrays = [dataset[name] for name in names if name not in excluded]
    if options.variable is None:
        dimensions = set() if time is None else set(dataset[time].dims[-1:])
        arrays = [a for a in arrays if a.dtype.kind in "biufc" and dimensions <= set(a.dims)]
        excluded += [array.name for array in arrays]
        ignored = [n for n in names if n not in excluded and not is_trajectory_name(str(n))]
        if arrays and ignored:
            message = f"Ignored the variables {format_list(ignored)}: not numeric time series."
            emit_warning(message, DataWarning)
    if not arrays or not all(array.size for array in arrays):
        raise DataError(f"Select non-empty arrays with variable=: {format_list(available, 12)}.")
    return arrays, time


def _find_time(dataset: Any, selected: list[Any], requested: Any) -> Any:
    """Return the name of the variable or dimension of the time, if there is one."""
    names = [n for n in {**dataset.sizes, **dataset.variables} if dataset[n].ndim]
    if requested and requested not in names:
        raise DataError(f"`time` must be one of {format_list(names)}; got {requested!r}.")
    dimensions = [set(dataset[name].dims) for name in selected]
    names = [n for n in names if any(set(dataset[n].dims) <= dims for dims in dimensions)]
    dates = [name for name in names if name in dataset.coords and dataset[name].dtype.kind in "Mm"]
    primary = [name for name in names if TIME_NAME.fullmatch(normalize_name(str(name)))]
    candidates = to_list(requested) or primary
    candidates = candidates or [name for name in names if name in dates or is_time_name(str(name))]
    candidates = [name for name in candidates if name in dataset.sizes] or candidates
    if len(candidates) > 1:
        raise DataError(f"{format_list(candidates)} could each be the time. Select one with time=.")
    return next(iter(candidates), None)


def _assign_dimensions(array: Any, time_dimensions: Any, options: ReadOptions) -> dict[Any, Any]:
    """Return the role of each dimension of ``array``, in the terms of ``axes``."""
    dims = array.dims
    if options.axes is not None or (not time_dimensions and array.ndim == 1):
        if len(axes := parse_axes(options.axes or "time")) != array.ndim:
            raise DataError(f"`axes` needs an entry for each of {dims}; got {options.axes!r}.")
        return dict(zip(dims, axes, strict=True))
    labels = [d for d in dims if is_trajectory_name(str(d)) or ENSEMBLE_DIMENSION.fullmatch(str(d))]
    labels = labels if options.run is None else to_list(options.run)
    time = [d for d in time_dimensions if d not in labels]
    if len(time) != 1 or time[0] not in dims:
        raise DataError(f"Cannot tell which of {dims} is the time. Pass time= or axes=.")
    others = [d for d in dims if d not in time and array.sizes[d] > 1]
    if options.run is None and not labels and len(others) > 1 and others[0] == dims[0]:
        raise DataError(
            f"Dimension {others[0]!r} could index trajectories or states. Pass run={others[0]!r} "
            "for trajectories, or run=False for states."
        )
    return {d: "time" if d in time else "run" if d in labels else "state" for d in dims}


def _find_coordinates(
    dataset: Any, roles: dict[Any, Any], time: Any, dt: float | None, options: ReadOptions
) -> dict[str, Any]:
    """Return the variables of trajectory labels and of times, by column title."""
    labels = [n for n in dataset.variables if is_trajectory_name(str(n)) and options.run is None]
    labels += [n for n in to_list(options.run) if n in dataset.variables or n in dataset.sizes]
    variables = {str(name): dataset[name].variable for name in labels}
    members = [d for d, role in roles.items() if role == "run" and d in dataset.variables]
    if members and options.run is None and not labels:
        variables["run"] = dataset[members[0]].variable
    if time in dataset.variables:
        variables[str(time)] = _decode_times(dataset[time].variable)
    elif options.time and (dt := dt or options.dt):
        variables[str(time)] = dataset[time].variable * dt
    elif options.time:
        raise DataError(f"Dimension {time!r} has no coordinate, so the step is unknown. Pass dt=.")
    return variables


def _load_values(variable: Any) -> Array:
    """Read the values of a variable that may be on disk."""
    return np.asarray(LazyArray(variable.shape, variable.to_numpy))


def _build_state_names(array: Any, roles: dict[Any, Any], *, is_only: bool) -> list[str]:
    """Return a name for each state in ``array``, from its name and its coordinates."""
    coordinates = [array[d].to_numpy() for d in array.dims if roles.get(d, "state") == "state"]
    labels = [",".join(index) for index in product(*(c.astype(str) for c in coordinates))]
    if is_only and len(coordinates) == 1 and coordinates[0].dtype.kind in "OSUT":
        return labels
    return [f"{array.name}[{label}]" if coordinates else str(array.name) for label in labels]


def _decode_times(variable: Any) -> Any:
    """Return times as stored, or as seconds from the earliest if they are dates of any calendar."""
    from xarray.coders import CFDatetimeCoder

    with suppress(ValueError, OverflowError):  # Units such as "months since" stay numbers.
        variable = CFDatetimeCoder().decode(variable)
    values = _load_values(variable)
    if values.dtype.kind == "O" and hasattr(values.flat[0], "calendar"):
        seconds = pd.to_timedelta((values - values.min()).ravel()).total_seconds()
        return variable.copy(data=seconds.to_numpy().reshape(values.shape))
    return variable
