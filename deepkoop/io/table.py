"""The intermediate representation that every format reader returns."""

from bisect import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from deepkoop.exceptions import DataError, format_list
from deepkoop.io.names import find_matches
from deepkoop.numerics.tensors import Array


@dataclass(frozen=True)
class Table:
    """The concatenated rows of one or more files or arrays.

    Attributes:
        frame: The cells. Its index holds each row's number in its own file.
        names: The header; empty if there is none.
        first_rows: The row at which each file or array begins.
        file_names: The file of each entry of ``first_rows``; empty for data in memory.
        dt: The time step that the source stores, if any.
        blank_line: The number of the first empty line between rows, if any.
        decimal: The decimal mark of numbers that are stored as text.
        time_column: The column that the format defines as the time, if any.
        auxiliary_columns: Columns that may be times or labels, but not states.
        observations: For images and fields, the (time, *shape) array that begins at each of
            ``first_rows``. Column 0 is then a placeholder for them, and the only state.
    """

    frame: pd.DataFrame
    names: Sequence[str] = ()
    first_rows: Sequence[int] = (0,)
    file_names: Sequence[str] = ()
    dt: float | None = None
    blank_line: int | None = None
    decimal: str = "."
    time_column: int | None = None
    auxiliary_columns: Collection[int] = ()
    observations: Sequence[Array] = ()

    @cached_property
    def is_numeric(self) -> list[bool]:
        """Whether each column has a numeric dtype."""
        return [is_numeric_dtype(dtype) for dtype in self.frame.dtypes]

    def get_column(self, column: int) -> pd.Series:
        """Return the cells of a column."""
        return self.frame.iloc[:, column]

    def get_name(self, column: int) -> str:
        """Return the name of a column; empty if it has none."""
        return self.names[column] if self.names else ""

    def format_columns(self, *columns: int) -> str:
        """Return the name of each column, or else its index, as an option would give it."""
        return format_list([repr(self.get_name(i) or i) for i in columns], 20)

    def get_file_name(self, row: int) -> str:
        """Return the name of the file that holds a row."""
        return self.file_names[bisect(self.first_rows, row) - 1]

    def select_observations(self, rows: Array) -> Array:
        """Return the ``observations`` in some rows of one array; a view, if evenly spaced."""
        index = bisect(self.first_rows, rows[0]) - 1
        times, steps = rows - self.first_rows[index], np.unique(np.diff(rows))
        if len(steps) == 1 and steps[0] > 0:
            return self.observations[index][times[0] : times[-1] + 1 : steps[0]]
        return np.asarray(self.observations[index][times])

    def format_row_location(self, row: int) -> str:
        """Return a row's number and file."""
        suffix = f" of {self.get_file_name(row)}" if self.file_names else ""
        return f"row {self.frame.index[row]}{suffix}"

    def find_column(self, requested: object, option_name: str) -> int:
        """Return the index of the one column with this name or index."""
        width = self.frame.shape[1]
        if isinstance(requested, int | np.integer) and not isinstance(requested, bool):
            matches: list[int] = [int(requested) % width] if -width <= requested < width else []
        else:
            matches = find_matches(self.names, str(requested))
        if len(matches) != 1:
            cause = "Several columns match" if matches else "There is no column"
            hint = f"Pass {option_name}= a zero-based index or one of"
            raise DataError(f"{cause} {requested!r}. {hint} {self.format_columns(*range(width))}.")
        return matches[0]


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate the tables of several files, with the columns in the first one's order."""
    first, frames, first_rows, row_count = tables[0], [], [], 0
    for table in tables:
        order = list(range(table.frame.shape[1]))
        if table.names != first.names:
            order = [i for name in first.names for i in find_matches(table.names, name)]
        is_permutation = sorted(order) == list(range(table.frame.shape[1]))
        shapes = [[array.shape[1:] for array in x.observations[:1]] for x in (table, first)]
        is_different = table.dt != first.dt or shapes[0] != shapes[1]
        if not is_permutation or len(order) != first.frame.shape[1] or is_different:
            raise DataError(
                f"{_describe_table(table)}, but {_describe_table(first)}. Pass a pattern, such as "
                "'runs/*.csv', that matches only compatible files."
            )
        frames.append(table.frame.iloc[:, order].set_axis(range(len(order)), axis=1))
        first_rows += [row_count + row for row in table.first_rows]
        row_count += len(table.frame)
    file_names = [name for table in tables for name in table.file_names]
    blank_line = next((table.blank_line for table in tables if table.blank_line), None)
    merged = replace(first, frame=pd.concat(frames), first_rows=first_rows)
    merged = replace(merged, observations=[x for table in tables for x in table.observations])
    return replace(merged, file_names=file_names, blank_line=blank_line)


def _describe_table(table: Table) -> str:
    """Return a table's file name, columns and time step."""
    columns = format_list(table.names or range(table.frame.shape[1]))
    columns += f" of shape {table.observations[0].shape[1:]}" if table.observations else ""
    step = f" at dt {table.dt:g}" if table.dt else ""
    return f"{table.file_names[0]} has columns {columns}{step}"
