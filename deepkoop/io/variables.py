"""Selects variables from the nested contents of a container file, with their times and labels."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from scipy.io.matlab import MatlabFunction, MatlabOpaque

from deepkoop.exceptions import DataError, DataWarning, emit_warning, format_list
from deepkoop.io.arrays import build_array_table, is_vector
from deepkoop.io.containers import LazyArray
from deepkoop.io.controls import append_control_columns
from deepkoop.io.names import build_natural_key, is_time_name, is_trajectory_name
from deepkoop.io.options import ReadOptions, to_dotted_name, to_list
from deepkoop.io.table import Table
from deepkoop.numerics.tensors import Array
from deepkoop.validation import check_positive

StoredArray = Array | LazyArray
# The arrays under each dotted name; the items of a list, cell array or struct array share a name.
Variables = dict[str, list[StoredArray]]


def read_variables(contents: object, options: ReadOptions, *, is_matlab: bool) -> Table:
    """Load the selected variable, and the times and trajectory labels in its scope."""
    catalog: Variables = {}
    for name, array in _iterate_arrays(contents, ""):
        catalog.setdefault(name, []).append(array)
    controls = _find_controls(catalog, options)
    control_names = {name for names in controls.values() for name in names}
    variables = {name: items for name, items in catalog.items() if max(a.size for a in items) > 1}
    selected = _match_variables(variables, options.variable)
    if not selected:  # In a struct array with one element for each sample, each field is a column.
        selected = _match_variables([n for n in catalog if len(catalog[n]) > 1], options.variable)
        variables |= {n: [np.concatenate(_load_arrays(catalog[n]), None)] for n in selected}
    if not selected:
        raise _build_selection_error(variables, options.variable)
    auxiliary = _find_auxiliary(variables, selected, options)
    selected = {name: title for name, title in selected.items() if name not in control_names}
    data = {name: title for name, title in selected.items() if name not in auxiliary}
    data = data or ({} if options.variable is None else selected)
    auxiliary = {name: title for name, title in auxiliary.items() if name not in data}
    if options.time is False:
        auxiliary = {name: title for name, title in auxiliary.items() if not is_time_name(title)}
    columns: Variables = {}
    for name, title in (data | auxiliary).items():
        columns.setdefault(title, []).extend(variables[name])
    titles = set(data.values())
    has_matrix = not all(is_vector(array) for title in titles for array in columns[title])
    sizes = {tuple(array.size for array in columns[title]) for title in titles}
    # Arrays of one name in several groups are trajectories only on request: they may be splits.
    is_ambiguous = len(titles) < len(data) and options.variable is None
    if is_ambiguous or len(sizes) != 1 or (has_matrix and len(titles) > 1):
        raise _build_selection_error(variables)
    arrays = {title: _load_arrays(items) for title, items in columns.items()}
    if len(titles) > 1 and any(arrays[title][0].dtype.names for title in titles):
        raise _build_selection_error(variables)  # A structured array is a table of its own.
    if is_matlab and options.axes is None and options.observation_shape is None:
        # MATLAB has no vectors, and Simulink logs a signal as (state, 1, time).
        items = next(iter(arrays.values()))
        are_vectors = all(array.ndim == 2 and is_vector(array) for array in items)
        for index, array in enumerate(items):
            if are_vectors or array.ndim > 3 or array.shape[1:-1] == (1,):
                items[index] = np.atleast_1d(array.squeeze())
            if items[index].ndim > 3:  # Here time is usually the last axis, and not the second.
                raise DataError(
                    f"The array has shape {array.shape}. Pass axes= with an entry for each axis, "
                    "as in axes='height,width,time,run'."
                )
    table = build_array_table(arrays, options)
    # Among vectors, a selected `t` or `id` that gets no role is a state.
    non_states = set(columns) - titles - (set() if has_matrix else set(selected.values()))
    indices = [i for i, name in enumerate(table.names) if name in non_states]
    loaded = {k: _load_arrays(x for name in v for x in catalog[name]) for k, v in controls.items()}
    table = append_control_columns(table, loaded)
    return replace(table, dt=_find_stored_step(catalog, data), auxiliary_columns=indices)


def _find_controls(catalog: Variables, options: ReadOptions) -> dict[str, list[str]]:
    """Return the variables of each item of ``controls`` that is not a column of the data."""
    scope = _find_in_scope(catalog, _match_variables(catalog, options.variable))
    controls = {
        item: [name for name in scope if _get_base_name(name) == item]
        or list(_match_variables(catalog, item))
        for item in to_list(options.controls)
        if isinstance(item, str)
    }
    return {title: names for title, names in controls.items() if names}


def _iterate_arrays(value: Any, name: str) -> Iterator[tuple[str, StoredArray]]:
    """Yield every numeric array in ``value`` with its dotted name."""
    if isinstance(value, Mapping):
        for field, item in value.items():
            yield from _iterate_arrays(item, f"{name}.{field}".strip("."))
    elif isinstance(value, torch.Tensor):  # The copy detaches the values from a memory-mapped file.
        dtype = torch.float64 if value.is_floating_point() else value.dtype
        yield name, LazyArray(value.shape, lambda: value.to(dtype, copy=True).numpy(force=True))
    elif isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        yield from _iterate_arrays(np.array(value, dtype=float), name)
    elif isinstance(value, list | tuple):
        yield from _iterate_cells(np.fromiter(value, dtype=object, count=len(value)), name)
    elif isinstance(value, MatlabOpaque | MatlabFunction):
        return
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        if fields := value.dtype.names:  # A MATLAB struct array.
            value = np.array([{key: item[key] for key in fields} for item in value.ravel("F")])
        yield from _iterate_cells(value, name)
    elif isinstance(value, LazyArray) or (value := np.asarray(value)).dtype.kind in "biufcMmV":
        yield from [(name, value)] if value.size else []


def _iterate_cells(cells: Array, name: str) -> Iterator[tuple[str, StoredArray]]:
    """Yield the arrays in a list or a cell array; one of scalars is a single array."""
    items = [list(_iterate_arrays(cell, name)) for cell in cells.ravel(order="F")]
    leaves = [leaf for item in items for leaf in item]
    if leaves and all(leaf_name == name and array.size == 1 for leaf_name, array in leaves):
        # An empty cell or a text cell is a missing value.
        values = [np.asarray(item[0][1]).item() if item else np.nan for item in items]
        leaves = [(name, np.reshape(values, cells.shape, order="F"))]
    elif cells.ndim == 2 and all(len(item) == 1 and item[0][0] == name for item in items):
        grid: Array = np.fromiter((a for _, a in leaves), object).reshape(cells.shape, order="F")
        if (rows := next(filter(_is_time_state_rows, (grid, grid.T)), None)) is not None:
            if rows.shape[1] > 2:
                emit_warning(f"Ignored the cells of {name} after the states.", DataWarning)
            is_square = all(states.shape == (times.size,) * 2 for times, states in rows[:, :2])
            leaves = [(name, np.asarray(x).T if is_square else x) for x in rows[:, 1]]
            leaves += [(f"{name}.time", times) for times in rows[:, 0]]
    yield from leaves


def _is_time_state_rows(rows: Array) -> bool:
    """Return whether each row is {times, states}, the convention of SSMLearn."""
    if rows.shape[1] < 2 or not all(
        is_vector(t) and t.size > 1 and t.size in x.shape for t, x in rows[:, :2]
    ):
        return False
    times = [np.asarray(array).ravel().real.astype(float) for array in rows[:, 0]]
    steps = np.concatenate([np.diff(vector) for vector in times])
    if not (is_rising := bool((steps > 0).all())) or not all(map(is_vector, rows[:, 1])):
        return is_rising
    # Two vectors may also be two trajectories or their times, so only the first may rise evenly.
    is_even = np.ptp(steps) < 0.05 * steps.max() or (len(rows) > 1 and not any(t[0] for t in times))
    are_both_times = np.allclose(np.diff(np.ravel(rows[0, 1])), np.diff(times[0]), atol=0)
    return bool(is_even and (len(rows) > 1 or rows.shape[1] == 2) and not are_both_times)


def _load_arrays(items: Iterable[StoredArray]) -> list[Array]:
    """Read lazy arrays. A dataset of variable-length rows gives one array for each row."""
    ragged = (a.flat if a.dtype.kind == "O" else [a] for a in map(np.asarray, items))
    return [np.asarray(array) for arrays in ragged for array in arrays]


def _match_variables(names: Collection[str], requested: Any) -> dict[str, str]:
    """Return the matching names, with column titles. Those that share one are trajectories."""
    titles = {name: _get_base_name(name) for name in names if requested is None}
    for pattern in map(to_dotted_name, to_list(requested)):
        depth = pattern.count(".")
        matches = [n for n in names if n.count(".") == depth and fnmatchcase(n, pattern)]
        members = [name for name in names if fnmatchcase(name, f"{pattern}.*")]
        if not matches and not members:
            return {}
        titles |= dict.fromkeys(sorted(matches, key=build_natural_key), _get_base_name(pattern))
        titles |= {name: _get_base_name(name) for name in _sort_by_group(members)}
    return titles


def _get_base_name(name: str) -> str:
    """Return a dotted name without its groups."""
    return name.rpartition(".")[2]


def _sort_by_group(names: Iterable[str]) -> list[str]:
    """Return dotted names in the natural order of their groups."""
    return sorted(names, key=lambda name: build_natural_key(name.rpartition(".")[0]))


def _find_in_scope(names: Collection[str], selected: Collection[str]) -> list[str]:
    """Return the names that lie in a selected variable, in its group, or in a group above it."""
    paths = [name.split(".") for name in selected]
    scopes = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
    return _sort_by_group(name for name in names if name.rpartition(".")[0] in scopes)


def _find_auxiliary(
    variables: Variables, selected: Collection[str], options: ReadOptions
) -> dict[str, str]:
    """Return the variables that may be times or trajectory labels, each with a column title."""
    titles, time_names = {}, []
    for name in _find_in_scope(variables, selected):
        base, first = _get_base_name(name), variables[name][0]
        for option in (options.time, options.run):
            if isinstance(option, str) and to_dotted_name(option) in (name, base):
                titles[name] = option
        if not options.time and is_time_name(base):
            time_names.append(name)
        elif is_trajectory_name(base, or_id=True) and is_vector(first):
            labels = np.asarray(first)
            if labels.dtype.kind in "iuf" and not (labels % 1).any():
                titles.setdefault(name, base)
    depth = max((name.count(".") for name in time_names), default=0)
    return titles | {name: _get_base_name(name) for name in time_names if name.count(".") == depth}


def _find_stored_step(catalog: Variables, selected: Collection[str]) -> float | None:
    """Return the value of the scalar ``dt`` in the scope of the selected variables, if any."""
    names = [n for n in _find_in_scope(catalog, selected) if _get_base_name(n).lower() == "dt"]
    steps = list({np.asarray(a).item() for name in names for a in catalog[name] if a.size == 1})
    if len(steps) > 1:
        raise DataError(f"It stores several dt: {format_list(steps)}. Narrow variable= to one.")
    return check_positive("dt", steps[0]) if steps else None


def _build_selection_error(variables: Variables, missing: object = None) -> DataError:
    """Return an error that lists the variables."""
    if not variables:
        return DataError("It holds no numeric arrays, other than in pickled or MATLAB objects.")
    counts = {name: f" x {len(items)}" for name, items in variables.items() if len(items) > 1}
    listing = [f"{n} {tuple(items[0].shape)}{counts.get(n, '')}" for n, items in variables.items()]
    cause = "" if missing is None else f"There is no variable {missing!r}. "
    return DataError(f"{cause}Pass variable= a name or a * pattern: {format_list(listing, 12)}.")
