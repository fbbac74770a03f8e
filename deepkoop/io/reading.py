"""The entry points for reading trajectories and tables of points."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from deepkoop.data.angle_detection import Periods
from deepkoop.data.observations import ArrayNames
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError, DataError, DataWarning, emit_warning, format_list
from deepkoop.io.angles import resample_with_angles, resolve_period_names
from deepkoop.io.columns import ColumnRoles, assign_column_roles
from deepkoop.io.controls import average_controls
from deepkoop.io.names import find_matches, is_time_name
from deepkoop.io.options import ReadOptions, to_list
from deepkoop.io.parsing import get_labels, parse_labels, parse_numbers, parse_timestamps
from deepkoop.io.sampling import (
    Samples,
    order_samples,
    restore_rounded_times,
    split_at_gaps,
)
from deepkoop.io.sources import Source, load_table
from deepkoop.io.table import Table
from deepkoop.numerics.tensors import Array
from deepkoop.validation import check_integer, check_positive

Column = str | int
# The rounding error that is allowed at the edge of a window, as a fraction of its length.
WINDOW_TOLERANCE = 1e-9
# Rows that are checked at once, so that a memory-mapped array is never loaded whole.
BLOCK_ROW_COUNT = 2**18


def read(
    source: Source,
    *,
    dt: float | None = None,
    run: Column | Sequence[Column] | None = None,
    time: Column | Sequence[Column] | None = None,
    states: Column | Sequence[Column] | None = None,
    variable: str | Sequence[str] | None = None,
    axes: str | Sequence[str | int] | None = None,
    window: Sequence[float | None] | None = None,
    stride: int = 1,
    resample: float | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    date_format: str | None = None,
    periods: Periods = None,
    controls: Column | Sequence[Column] | None = None,
    observation_shape: Sequence[int] | None = None,
) -> Trajectories:
    """Read trajectories from files, a pandas DataFrame, or an xarray DataArray or Dataset.

    Columns are given by name or by zero-based index. An option left at None is inferred. A
    ``DataWarning`` reports each ignored column, each role that is inferred from a column's values,
    and each split at a gap or a missing value.

    Args:
        source: A file, a directory, a glob pattern, or an object in memory. Files may be delimited
            text, LabVIEW, Excel, Parquet, NumPy, PyTorch, MATLAB, HDF5 or netCDF.
        dt: The time step of the source. Required if the source has no times and stores no step.
        run: The columns, variable or dimension of trajectory labels; False for none.
        time: The columns, variable or dimension of timestamps; False to use ``dt`` instead.
        states: The columns to keep, in order. Without a header, the names to give them.
        variable: The array, struct, group or sheet to read. A pattern with * matches several.
        axes: The role of each array axis: "run", "time", "state", or an index to keep. The
            default is (time,), (time, state) or (run, time, state). Axes with the roles "height",
            "width", "depth" and "channel" keep their shape, as do those of (run, time, *shape).
        window: The first and the last time to keep; None leaves an end open.
        stride: Keep every ``stride``-th sample, without filtering.
        resample: Interpolate at this step; True for ``dt``, or else the median step.
        separator: The character between cells; a space stands for any white space.
        decimal: The decimal mark, "." or ",".
        skip: The number of lines above the header.
        header: Whether the first row of the table holds the column names.
        encoding: The codec of a text file. UTF-8, UTF-16 and cp1252 are detected.
        date_format: The strftime format of the time column.
        periods: The states that are angles, as in ``Trajectories``: ``{"angle": 360}``, or False.
        controls: The columns or variables of the inputs. A row acts until the next sample, and is
            averaged over the new step by ``stride`` and ``resample``.
        observation_shape: The shape of one image or field: an array's last axes, or the states.

    Returns:
        Uniformly sampled trajectories, each of shape (time, state), with their time step, state
        names and origins (file names and labels).

    Raises:
        ArgumentError: An option has an invalid type or value.
        DataError: The source is missing, malformed or ambiguous. The message names the option that
            resolves an ambiguity.

    Example:
        >>> import deepkoop as dk
        >>> import pandas as pd
        >>> columns = {"run": [1, 1, 1, 2, 2], "time": [0, 0.5, 1, 0, 0.5], "x": [8, 4, 2, 6, 3]}
        >>> data = dk.read(pd.DataFrame(columns))
        >>> data.dt, data.names, [trajectory[:, 0].tolist() for trajectory in data.runs]
        (0.5, ('x',), [[8.0, 4.0, 2.0], [6.0, 3.0]])
    """
    stride = check_integer("stride", stride)
    dt = None if dt is None else check_positive("dt", dt)
    step = None if isinstance(resample, bool | None) else check_positive("resample", resample)
    options = ReadOptions(
        separator, decimal, skip, header, encoding, variable, axes, run, time, states, dt
    )
    options = replace(options, controls=controls, observation_shape=observation_shape)
    table = load_table(source, options)
    if resample and table.observations:
        raise ArgumentError("`resample` needs (time, state) data; got shaped observations.")
    if dt and table.dt and time is not False and not np.isclose(dt, table.dt, atol=0):
        raise DataError(
            f"`dt` is {dt:g}, but the file stores {table.dt:g}. Omit `dt`, or pass time=False to "
            "override the file."
        )
    # Differences of extreme values overflow, and then fail the checks that use them.
    with np.errstate(all="ignore"):
        roles = assign_column_roles(table, replace(options, dt=dt or table.dt))
        dt, periods = dt or table.dt or roles.dt, resolve_period_names(periods, roles.names)
        if roles.time and time is not False:
            samples = _apply_window(_order_by_time(table, roles, roles.time, date_format), window)
            if resample:
                samples, dt, periods = resample_with_angles(
                    samples, step or dt, roles.names, periods
                )
            else:
                samples, dt = split_at_gaps(samples, dt)
        elif dt is None or resample:
            raise DataError(
                "There is no time column, so the time step is unknown. Select the column with "
                f"time={'' if resample else ', or pass dt='}."
            )
        else:
            samples = _order_by_counter(table, roles, is_counter_time=time is None)
            if window is not None:
                times = [dt * np.arange(end - first) for first, end in samples.get_spans()]
                samples = _apply_window(replace(samples, times=np.concatenate(times)), window)
    if not 0 < dt * stride < np.inf:
        raise DataError(f"The time step must be finite and positive; got {dt * stride}. Pass dt=.")
    spans = _split_at_missing_values(samples, [*roles.names, *roles.controls.values()], stride)
    return _build_trajectories(table, roles, samples, spans, dt, stride, periods, observation_shape)


def read_points(
    source: Source,
    names: Sequence[str],
    *,
    variable: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Array:
    """Return the (point, name) values of a table, such as one of initial conditions.

    A name that is listed twice takes the first and then the second column of that name. Without a
    header, the columns must be exactly ``names``, in order. The options are those of ``read``.
    """
    options = ReadOptions(separator, decimal, skip, header, encoding, variable, is_points=True)
    shape = names.shape if isinstance(names, ArrayNames) else None
    table = load_table(source, replace(options, observation_shape=shape))
    if table.observations:
        return np.concatenate(table.observations).reshape(-1, len(names))
    columns: list[int] = [] if table.names else np.flatnonzero(table.frame.count()).tolist()
    matches = [find_matches(table.names, name) for name in names]
    for candidates in matches:
        columns += [i for i in candidates if i not in columns][:1]
    if len(columns) != len(names) or not set().union(*matches) <= set(columns):
        found = format_list(table.names, 20) if table.names else f"{len(columns)} without a header"
        raise DataError(
            f"The points need one row each and the columns {format_list(names, 20)}, but the "
            f"columns of {next(iter(table.file_names), 'the table')} are {found}. Rename or add "
            "columns."
        )
    points = np.array(parse_numbers(table, columns), dtype=np.float64)
    for row, column in np.argwhere(~np.isfinite(points))[:1]:
        location = table.format_row_location(row)
        raise DataError(f"{names[column]} is missing in {location}. Fill it in or remove the row.")
    return points


def read_signals(source: Source, names: Sequence[str], dt: float) -> Array:
    """Return the (time, name) rows of a table, whose times, if any, must advance by ``dt``."""
    if not any(map(is_time_name, load_table(source, ReadOptions(is_points=True)).names)):
        return read_points(source, names)
    data = read(source, states=names, periods=False)
    if len(data) > 1 or not np.isclose(data.dt, dt, rtol=1e-3, atol=0):
        raise DataError(
            f"{source} must hold one signal without gaps at the model's dt {dt:.6g}; got "
            f"{len(data)} at dt {data.dt:.6g}. Give one row for each of the model's steps."
        )
    return data.runs[0]


def _group_rows(
    table: Table, roles: ColumnRoles, times: Array, is_kept: Array | None = None
) -> Samples:
    """Return the rows in ``is_kept``, by default all, with each trajectory contiguous."""
    is_first = np.zeros(len(table.frame), dtype=bool)
    is_first[np.asarray(table.first_rows)] = True
    samples = Samples(parse_numbers(table, [*roles.states, *roles.controls]), is_first, times)
    samples = samples if is_kept is None else samples.select(is_kept)
    if not roles.labels:
        return samples
    rows = samples.get_rows(np.arange(len(samples.times)))
    keys = [parse_labels(table, column, rows) for column in roles.labels]
    if any((np.diff(key) < 0).any() for key in keys):
        order = np.lexsort([*keys[::-1], samples.is_first.cumsum()])
        samples, keys = samples.select(order), [key[order] for key in keys]
    return samples.split_at(np.any([np.diff(key) != 0 for key in keys], axis=0))


def _order_by_time(
    table: Table, roles: ColumnRoles, columns: list[int], date_format: str | None
) -> Samples:
    """Return the samples of each trajectory in the order of the timestamps in ``columns``."""
    times = parse_timestamps(table, columns, date_format).astype(np.float64, copy=False)
    has_time = np.isfinite(times)
    if not has_time.any():
        raise DataError(f"Column {table.format_columns(*columns)} holds no times. Check time=.")
    if missing_count := np.count_nonzero(~has_time):
        location = table.format_row_location(int(has_time.argmin()))
        emit_warning(f"Ignored rows with no time: {missing_count}, from {location}.", DataWarning)
    samples = _group_rows(table, roles, times, has_time if missing_count else None)
    samples = restore_rounded_times(samples)
    return order_samples(samples, has_labels=bool(roles.labels and roles.time))


def _order_by_counter(table: Table, roles: ColumnRoles, *, is_counter_time: bool) -> Samples:
    """Return the samples when ``dt`` replaces the timestamps. A counter still shows restarts."""
    counter = [i for i in roles.time + roles.counters[::-1] if table.is_numeric[i]][:1]
    if not counter:
        if table.blank_line and not roles.labels:
            emit_warning(
                f"Read across empty line {table.blank_line}. If it ends a trajectory or stands for "
                "a missing sample, add a time column.",
                DataWarning,
            )
        return _group_rows(table, roles, np.broadcast_to(np.nan, len(table.frame)))
    if is_counter_time:
        return split_at_gaps(_order_by_time(table, roles, counter, None), None)[0]
    samples = _group_rows(table, roles, parse_timestamps(table, counter))
    return samples.split_at(np.diff(samples.times) < 0)


def _apply_window(samples: Samples, window: object) -> Samples:
    """Return the samples whose times lie in ``window``."""
    if window is None:
        return samples
    ends = to_list(window)
    if len(ends) != 2 or not all(isinstance(end, Real | None) for end in ends):
        raise ArgumentError(f"`window` must be the first and last time to keep; got {window!r}.")
    earliest, latest = samples.times.min(), samples.times.max()
    first, last = earliest if ends[0] is None else ends[0], latest if ends[1] is None else ends[1]
    tolerance = WINDOW_TOLERANCE * (min(last, latest) - max(first, earliest))
    is_inside = (samples.times >= first - tolerance) & (samples.times <= last + tolerance)
    if not is_inside.any():
        hint = f"Pass one between {earliest:.10g} and {latest:.10g}."
        raise DataError(f"No sample lies in the `window` from {first:g} to {last:g}. {hint}")
    return samples.select(is_inside)


def _split_at_missing_values(
    samples: Samples, names: list[str], stride: int
) -> list[tuple[int, int]]:
    """Return the index range of each trajectory segment that has no missing value."""
    values = samples.values
    blocks = np.split(values, range(BLOCK_ROW_COUNT, len(values), BLOCK_ROW_COUNT))
    masks = map(np.isfinite, blocks)  # A reduction along the short axis is slow, and rarely needed.
    is_complete = np.concatenate(
        [np.ones(len(mask), bool) if mask.all() else mask.all(axis=1) for mask in masks]
    )
    samples = samples.split_at(is_complete[1:] != is_complete[:-1])
    spans = [(a, b) for a, b in samples.get_spans() if is_complete[a]]
    has_missing = ~np.isfinite(values[~is_complete]).all(axis=0)
    incomplete = format_list([names[i] for i in np.flatnonzero(has_missing)])
    if max((b - a for a, b in spans), default=0) <= stride:
        raise DataError(
            f"Missing values (NaN) in {incomplete} leave no two consecutive samples. Select other "
            "columns with states=."
            if incomplete
            else "No trajectory has two samples. Check run=, time=, axes=, window= and stride=."
        )
    if incomplete:
        emit_warning(
            f"Ignored {np.count_nonzero(~is_complete)} of {len(values)} samples, where "
            f"{incomplete} is missing (NaN) or infinite, and split the trajectories there.",
            DataWarning,
        )
    return spans


def _build_trajectories(
    table: Table,
    roles: ColumnRoles,
    samples: Samples,
    spans: list[tuple[int, int]],
    dt: float,
    stride: int,
    periods: Periods,
    shape: Sequence[int] | None,
) -> Trajectories:
    """Return every ``stride``-th sample of each span."""
    count, names = len(roles.names), None if table.observations or shape else roles.names
    if table.observations:
        runs = [table.select_observations(samples.get_rows(np.arange(*x, stride))) for x in spans]
        shape = runs[0].shape[1:]
    else:
        runs = [samples.values[first:end, :count] for first, end in spans]
        if stride > 1 and periods is None and names:  # Longer steps can hide an angle's continuity.
            periods = Trajectories(runs, dt, names).periods or None
        runs = [run[::stride] for run in runs]
    origins = _build_origins(table, roles, samples.get_rows(np.array([x[0] for x in spans])))
    data = Trajectories(
        runs, dt * stride, names, origins=origins, periods=periods, observation_shape=shape
    )
    if not roles.controls:
        return data
    controls = [samples.values[first:end, count:].astype(np.float64) for first, end in spans]
    if stride > 1:
        times = [np.arange(len(values)) for values in controls]
        controls = [
            average_controls(x, t, t[::stride]) for x, t in zip(controls, times, strict=True)
        ]
    return data.replace_controls(controls, list(roles.controls.values()))


def _build_origins(table: Table, roles: ColumnRoles, rows: Array) -> list[str] | None:
    """Return the file name and the labels of the trajectory that holds each of ``rows``."""
    labels = [get_labels(table, column).array[rows].tolist() for column in roles.labels]
    parts = [[_format_label(label) for label in column] for column in labels]
    if len(set(table.file_names)) > 1:
        parts.insert(0, [table.get_file_name(row) for row in rows])
    return [", ".join(items) for items in zip(*parts, strict=True)] or None


def _format_label(label: object) -> str:
    """Return a label as text. A column with empty cells holds its integers as floats."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)
