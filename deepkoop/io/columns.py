"""Assignment of a table's columns to the roles of trajectory label, time, counter and state."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from deepkoop.exceptions import DataError, DataWarning, emit_warning, format_list
from deepkoop.io.controls import find_control_columns
from deepkoop.io.names import (
    COUNTER_NAME,
    TIME_NAME,
    build_default_names,
    is_time_name,
    is_trajectory_name,
    normalize_name,
)
from deepkoop.io.options import ReadOptions, to_list
from deepkoop.io.parsing import is_text_column, is_timestamp_column, parse_numbers
from deepkoop.io.table import Table
from deepkoop.numerics.tensors import Array

# Roles are inferred from the values in at most and at least this many rows.
MAX_PROBE_ROWS = 1_000
MIN_PROBE_ROWS = 3
# A time column takes its usual step this often, even if it restarts after every third sample.
MIN_REGULAR_FRACTION = 0.6
# No smooth state keeps its step this constant, and the rounding error of a time stays below it.
EXACT_STEP_TOLERANCE = 1e-6
# The relative tolerance on the step where `dt` or the name also suggests a time column.
LOOSE_STEP_TOLERANCE = 0.05


@dataclass
class ColumnRoles:
    """Column indices by role, the names of states and controls, and a column's time step."""

    labels: list[int]
    time: list[int]
    states: list[int]
    counters: list[int]
    names: list[str] = field(default_factory=list)
    dt: float | None = None
    controls: dict[int, str] = field(default_factory=dict)


def assign_column_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Assign roles by option, else by name, else by values; warn of inferred and unused columns."""
    requested, controls = to_list(options.states), find_control_columns(table, options.controls)
    if table.observations and options.states is not None:
        raise DataError("states= selects columns, and these are shaped observations. Omit it.")
    # Without a header, the names in `states` are given to the columns, and not looked up.
    is_renaming = not table.names and all(isinstance(state, str) for state in requested)
    selected = [] if is_renaming else [table.find_column(state, "states") for state in requested]
    selected, counts = [0] if table.observations else selected, table.frame.count().tolist()
    if shared := [i for i in selected if i in controls]:
        raise DataError(f"Column {table.format_columns(*shared)} is in both states= and controls=.")
    for option, columns in (("states", selected), ("controls", list(controls))):
        if empty := table.format_columns(*(i for i in columns if not counts[i])):
            raise DataError(f"Column {empty} is empty. Remove it from {option}=.")
    free = sorted({i for i, count in enumerate(counts) if count} - {*selected, *controls})
    roles = replace(_assign_by_name(table, free, selected, options), controls=controls)
    _assign_non_numeric(table, roles, options)
    scalars = [i for i in roles.states if counts[i] == 1 and max(counts) > 2]
    roles.states = [i for i in roles.states if i not in scalars]
    if options.time is not False and not (selected and roles.time):
        _assign_evenly_spaced(table, roles, options.dt, selected)
    if options.run is None and not roles.labels and len(roles.states + selected) > 1:
        _assign_integer_labels(table, roles)
    step_columns = [i for i in scalars if normalize_name(table.get_name(i)) in ("dt", "ts")][:1]
    if step_columns and not (roles.time or options.dt):
        roles.dt = float(np.nanmax(parse_numbers(table, step_columns)))
        _warn_of_role(table, step_columns[0], f"the time step, {roles.dt:g}", "dt=")
    counters = [i for i in roles.counters if not _is_row_index(table, i)]
    for column in [] if selected and roles.time else counters:
        _warn_of_role(table, column, "a row counter", "states= or time=False")
    roles.states = selected or [i for i in roles.states if i not in table.auxiliary_columns]
    used = {*roles.labels, *roles.time, *roles.counters, *roles.states, *controls}
    used |= set(step_columns if roles.dt else [])
    unused = [i for i, count in enumerate(counts) if i not in used and (count or table.get_name(i))]
    if unused and not selected:
        cause = "which hold text, at most one value, or further times or labels"
        message = f"Ignored the columns {table.format_columns(*unused)}, {cause}."
        emit_warning(f"{message} To use one, pass it as states=, run= or time=.", DataWarning)
    if not roles.states or (options.states is not None and not requested):
        raise DataError("No column is left as a state. Select at least one with states=.")
    return _assign_state_names(table, roles, requested)


def _is_row_index(table: Table, column: int) -> bool:
    """Return whether a column precedes every name in the header, as pandas and R write an index."""
    return bool(table.names) and {*table.names[: column + 1]} <= {"", "Unnamed: 0"}


def _warn_of_role(table: Table, column: int, role: str, override: str) -> None:
    """Warn that a column's role was inferred."""
    message = f"Using column {table.format_columns(column)} as {role}."
    emit_warning(f"{message} If it is not, pass {override}.", DataWarning)


def _assign_by_name(
    table: Table, free: list[int], selected: list[int], options: ReadOptions
) -> ColumnRoles:
    """Return the roles that the options and the header give. Other columns may be states."""
    names = {i: table.names[i] for i in free if table.names}
    stems = [normalize_name(name) or name for name in table.names]
    label_columns = [i for i, name in names.items() if is_trajectory_name(name)]
    labels = [table.find_column(item, "run") for item in to_list(options.run)]
    time = [table.find_column(item, "time") for item in to_list(options.time)]
    reserved = labels + time
    if options.time is None and table.names:
        reserved += [i for i in selected if TIME_NAME.fullmatch(stems[i])]
        reserved += to_list(table.time_column)
    if conflicts := [i for i in selected if i in reserved]:
        raise DataError(
            f"Column {table.format_columns(*conflicts)} is the trajectory label or the time, so it "
            "cannot be a state. Remove it from states=, or pass run=False or time=False."
        )
    labels = label_columns if options.run is None else labels
    time = time or to_list(table.time_column) or _select_time(table, names, options)
    # Beside another time column, a plain `t` is as likely a temperature.
    other_times = [i for i, name in names.items() if is_time_name(name) and name != "t"]
    states = sorted(set(free) - {*labels, *label_columns, *time, *other_times})
    counters = [i for i in states if names and COUNTER_NAME.fullmatch(stems[i])]
    if any(re.fullmatch("i[^d]", stem) for stem in stems):  # Beside Iq, Id is a current.
        counters = [i for i in counters if stems[i] != "id"]
    order = time or [i for i in counters[::-1] if stems[i] != "id"][:1]
    for column in [i for i in counters if stems[i] == "id" and options.run is None]:
        if _is_identifier(table, column, order):
            labels = [*labels, column]
            _warn_of_role(table, column, "the trajectory label", "run=False")
    counters = [i for i in counters if i not in labels and _is_counter(table, i, labels)]
    return ColumnRoles(labels, time, [i for i in states if i not in labels + counters], counters)


def _select_time(table: Table, names: dict[int, str], options: ReadOptions) -> list[int]:
    """Return the column, or the date and time columns, whose name denotes the time."""
    stems = {i: normalize_name(name) for i, name in names.items()}
    columns = [i for i in names if TIME_NAME.fullmatch(stems[i])]
    columns = columns or [i for i in names if is_time_name(names[i])]
    is_certain = bool(columns)
    if options.time is False and [names[i] for i in columns] == ["t"]:  # It may be a temperature.
        steps, is_certain = _compute_order_steps(table, columns[0]), False
        columns = columns if np.sum(steps >= 0) > MIN_REGULAR_FRACTION * len(steps) else []
    elif not (columns or options.dt):  # So may `T`: it is the time only if no other column is.
        columns = [i for i in names if stems[i] == "t" and "°" not in names[i]][:1]
        others = [i for i in names if columns and not COUNTER_NAME.fullmatch(stems[i])]
        times = [i for i in others if is_timestamp_column(table.get_column(i))]
        times += _find_even_steps(table, others, None)
        columns = [i for i in columns if i in times or not times]
    if columns and not is_certain:
        _warn_of_role(table, columns[0], "the time", "it in states=")
    if len(columns) < 2 or options.time is False:
        return columns
    columns.sort(key=stems.__getitem__)
    if [stems[i] for i in columns] == ["date", "time"] and not table.is_numeric[columns[1]]:
        return columns
    listing = table.format_columns(*columns)
    raise DataError(f"Columns {listing} could each be the time. Select one with time=.")


def _get_integers(table: Table, column: int) -> Array | None:
    """Return a column's values, without missing ones, if they are all integers."""
    if not table.is_numeric[column]:
        return None
    values = parse_numbers(table, [column])[:, 0]
    values = values[~np.isnan(values)]
    return values if np.isfinite(values).all() and (values == np.rint(values)).all() else None


def _compute_order_steps(table: Table, column: int) -> Array:
    """Return the change in a column's rank from row to row, for numbers or text."""
    cells = table.get_column(column)
    ranks = pd.factorize(cells if table.is_numeric[column] else cells.astype(str), sort=True)[0]
    return np.asarray(np.diff(ranks))


def _is_identifier(table: Table, column: int, order: list[int]) -> bool:
    """Return whether a column named `id` repeats as labels do, and not as a measurement does."""
    codes = pd.factorize(table.get_column(column), use_na_sentinel=False)[0]
    counts, is_change = np.bincount(codes), np.diff(codes) != 0
    if not table.is_numeric[column] or counts.max() < 2:
        return bool(counts.max() > 1 and is_text_column(table.get_column(column)))
    if _get_integers(table, column) is None:
        return False
    if is_change.sum() < len(counts):  # Each value fills one block of rows.
        return bool(np.mean(counts > 1) > MIN_REGULAR_FRACTION)
    if not order:
        return np.array_equal(codes, np.arange(len(codes)) % len(counts))
    # In interleaved or shuffled rows, the label often changes where the time does not advance.
    return bool(np.mean(_compute_order_steps(table, order[-1])[is_change] <= 0) > 1 / 3)


def _is_counter(table: Table, column: int, labels: list[int]) -> bool:
    """Return whether a column holds integers that count up, in row order or once sorted."""
    if (values := _get_integers(table, column)) is None:
        return False
    is_unique = not table.frame.iloc[:, [*labels, column]].duplicated().any()
    steps = np.diff(np.unique(values) if is_unique else values)
    counts = np.unique_counts(steps[steps > 0]).counts
    return _is_row_index(table, column) or 2 * counts.max(initial=0) >= len(steps)


def _assign_non_numeric(table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
    """Remove the columns of dates, labels and comments from the states."""
    for column in [i for i in roles.states if not table.is_numeric[i]]:
        cells = table.get_column(column)
        may_be_labels = column == 0 and options.run is None and not roles.labels
        if options.time is None and not roles.time and is_timestamp_column(cells):
            roles.time = [column]
            if not _is_row_index(table, column):
                _warn_of_role(table, column, "the time", "time=")
        elif not (is_text_column(cells) or is_timestamp_column(cells)):
            continue  # Numbers with an invalid cell, which the parser locates.
        elif may_be_labels and cells.dropna().duplicated().any():
            roles.labels = [column]
            _warn_of_role(table, column, "the trajectory label", "run=False")
        roles.states.remove(column)


def _find_even_steps(table: Table, columns: list[int], dt: float | None) -> dict[int, float]:
    """Return the step of each of ``columns`` that increases in equal steps."""
    columns = [i for i in columns if table.is_numeric[i]]
    values = parse_numbers(replace(table, frame=table.frame.iloc[:MAX_PROBE_ROWS]), columns)
    values = values[np.isfinite(values).all(axis=1)]
    if len(values) < MIN_PROBE_ROWS:
        return {}
    steps = np.diff(values, axis=0)
    step = np.median(steps, axis=0)
    # Few steps can be near dt by chance, so their tolerance keeps that probability near 1e-6.
    near_dt = min(LOOSE_STEP_TOLERANCE, 1e-6 ** (1 / len(steps)))
    is_near_dt = np.isclose(step, dt or np.nan, rtol=near_dt, atol=0)
    tolerance = np.where(is_near_dt, near_dt, EXACT_STEP_TOLERANCE)
    tolerance[[table.get_name(i) == "t" for i in columns]] = LOOSE_STEP_TOLERANCE
    is_even = np.mean(np.abs(steps - step) < tolerance * step, axis=0) > MIN_REGULAR_FRACTION
    return {columns[index]: step[index] for index in np.flatnonzero(is_even)}


def _assign_evenly_spaced(
    table: Table, roles: ColumnRoles, dt: float | None, selected: list[int]
) -> None:
    """Remove a time or a counter that has no standard name from the states."""
    # Beside a known time, a state that rises evenly is a ramp and needs no warning.
    is_quiet = bool(selected or roles.time)
    for column, step in _find_even_steps(table, roles.states, dt).items():
        is_counter = step == 1 and table.get_column(column).dropna().iloc[0] % 1 == 0
        if is_counter and (column == 0 or not roles.time):
            roles.counters.append(column)
        elif not roles.time and (dt is None or abs(step - dt) <= LOOSE_STEP_TOLERANCE * dt):
            roles.time = [column]
            _warn_of_role(table, column, "the time", "time=False")
        elif table.get_name(column) != "t":
            if not is_quiet:
                _warn_of_role(table, column, "a state, though it rises evenly", "time= or states=")
            continue
        roles.states.remove(column)


def _assign_integer_labels(table: Table, roles: ColumnRoles) -> None:
    """Find a column of integers that changes only where a trajectory can begin."""
    columns = [i for i in roles.states if table.is_numeric[i]]
    if len(table.frame) < MIN_PROBE_ROWS or not columns:
        return
    time = next((i for i in roles.time + roles.counters[::-1] if table.is_numeric[i]), None)
    first, second = parse_numbers(replace(table, frame=table.frame.iloc[:2]), columns)
    for column in np.compress((first == second) & (first % 1 == 0), columns).tolist():
        if (values := _get_integers(table, column)) is None:
            continue
        steps = np.diff(values)
        restarts = np.diff([] if time is None else table.get_column(time).dropna()) < 0
        is_leading = column == columns[0] and (not roles.time or column < roles.time[0])
        if not steps.any():
            is_label = not table.names and time is not None and column < time
        elif restarts.any():
            is_label = np.array_equal(restarts, steps != 0)
        else:
            is_label = is_leading and np.isin(steps, (0, 1)).all() and 2 * steps.sum() < len(steps)
        if is_label:
            roles.labels = [column]
            roles.states.remove(column)
            _warn_of_role(table, column, "the trajectory label", "run=False")
            return


def _assign_state_names(table: Table, roles: ColumnRoles, requested: list[object]) -> ColumnRoles:
    """Return ``roles`` with the state names: as requested, from the header, or x1, x2, ..."""
    states, defaults = roles.states, build_default_names(len(roles.states))
    if requested and not table.names and all(isinstance(state, str) for state in requested):
        if set(requested) <= set(defaults):
            states = [states[defaults.index(str(name))] for name in requested]
        elif len(requested) != len(defaults):
            cause = f"There are {len(defaults)} states and no header with {format_list(requested)}."
            raise DataError(f"{cause} Pass states= zero-based indices.")
    names = [table.get_name(i) or default for i, default in zip(states, defaults, strict=False)]
    if requested:
        names = [item if isinstance(item, str) else names[i] for i, item in enumerate(requested)]
    if len(set(names)) < len(names):
        hint = "Rename the columns, or pass states= zero-based indices."
        raise DataError(f"The states {format_list(names)} repeat a name. {hint}")
    return replace(roles, states=states, names=names)
