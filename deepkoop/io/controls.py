"""The ``controls`` option of ``read``: their columns, and their values at another time step."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from deepkoop.data.controls import arrange_controls
from deepkoop.io.names import build_default_names
from deepkoop.io.options import to_list
from deepkoop.io.table import Table
from deepkoop.numerics.tensors import Array


def append_control_columns(table: Table, variables: Mapping[str, list[Array]]) -> Table:
    """Return the table with the columns ``u``, or ``u[0]``, ``u[1]``, ..., of each variable.

    A variable is one array for all the table's trajectories, or one for each.
    """
    if not variables:
        return table
    lengths = np.diff([*table.first_rows, len(table.frame)]).tolist()
    names, parts = [*(table.names or build_default_names(table.frame.shape[1]))], [table.frame]
    for title, arrays in variables.items():
        items = [np.squeeze(array) for array in arrays]
        if len(items) == 1 < len(lengths):
            items = list(items[0]) if items[0].ndim else items * len(lengths)
        for index, (item, length) in enumerate(zip(items, lengths, strict=False)):
            is_transposed = item.ndim == 2 and len(item) != length == item.shape[1]
            items[index] = item.T if is_transposed else item
            if item.shape == (length,):
                items[index] = item[:, None]
        values = np.concatenate(arrange_controls(items, lengths, None, allow_missing=True))
        width = values.shape[1]
        names += [title] if width == 1 else [f"{title}[{index}]" for index in range(width)]
        parts.append(pd.DataFrame(values, index=table.frame.index))
    return replace(table, frame=pd.concat(parts, axis=1, ignore_index=True), names=names)


def find_control_columns(table: Table, requested: object) -> dict[int, str]:
    """Return the name of each control's column. ``u`` also stands for ``u[0]``, ``u[1]``, ..."""
    columns: dict[int, str] = {}
    for item in to_list(requested):
        pattern = re.compile(rf"{re.escape(str(item))}\[\d+\]")
        members = {i: name for i, name in enumerate(table.names) if pattern.fullmatch(name)}
        if not members:
            column = table.find_column(item, "controls")
            name = item if isinstance(item, str) else table.get_name(column)
            members = {column: name or f"u{len(columns) + 1}"}
        columns |= members
    return columns


def average_controls(values: Array, times: Array, grid: Array) -> Array:
    """Return the mean over each step of ``grid`` of (time, control) values held from ``times``.

    The last row is the value at the grid's last time.
    """
    # Integrating the change from the first row keeps a constant exact.
    changes = (values[:-1] - values[0]) * np.diff(times)[:, None]
    integrals = np.vstack([np.zeros(values.shape[1]), changes.cumsum(axis=0)])
    means = np.empty((len(grid), values.shape[1]))
    for index, integral in enumerate(integrals.T):
        means[:-1, index] = np.diff(np.interp(grid, times, integral)) / np.diff(grid)
    means[:-1] += values[0]
    means[-1] = values[np.searchsorted(times, grid[-1] * (1 + 1e-9), side="right") - 1]
    return means
