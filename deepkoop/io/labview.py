"""LabVIEW measurement files (.lvm): a file header, and segments with headers of their own."""

import re
from dataclasses import replace
from typing import TextIO

import numpy as np

from deepkoop.exceptions import DataError
from deepkoop.io.names import find_matches
from deepkoop.io.options import ReadOptions, to_list
from deepkoop.io.parsing import NUMBER, parse_numbers
from deepkoop.io.table import Table
from deepkoop.io.text import open_string, parse_rows, seek_line
from deepkoop.numerics.tensors import Array

SIGNATURE = re.compile("\ufeff?LabVIEW Measurement")
TIME_COLUMN_NAME = "X_Value"
# LabVIEW prints times with six decimals or seven significant digits.
TIME_RESOLUTION = 1e-6
_SPECIAL_BLOCK = re.compile(r"\*\*\*Start_Special\*\*\*.*?\*\*\*End_Special\*\*\*", re.DOTALL)
_NAMES_LINE = re.compile(r"\nX_Value.*")
_HEADER_LINE = re.compile(r"\n(?!NaN|Inf)[A-Za-z*]")

Header = dict[str, list[str]]


def read_labview(file: TextIO, options: ReadOptions) -> Table:
    """Return the channels, with the time in column 0: from X_Value, or else from Delta_X."""
    content = seek_line(file, 0).read()
    content = _SPECIAL_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), content)
    separator = "," if re.search(r"\nSeparator.Comma", content[:1000]) else "\t"
    headers, first_lines, body = _split_segments(content, separator)
    names = [TIME_COLUMN_NAME, *headers[0][TIME_COLUMN_NAME]]
    if any(header[TIME_COLUMN_NAME] != names[1:] for header in headers):
        raise DataError("Its segments have different channels. Save them to separate files.")
    example = headers[0].get("Decimal_Separator", [])[:1] or headers[0].get("Delta_X", [])
    decimal = options.decimal or ("," if "," in "".join(example) else ".")
    width = max(len(names), body.lstrip("\n").partition("\n")[0].count(separator) + 1)
    names += [""] * (width - len(names))
    frame = parse_rows(open_string(body), first_lines[0] - 1, width, separator, decimal).frame
    table, is_filled = Table(frame, names, decimal=decimal), frame.count().to_numpy() > 0
    channels = [i for i, name in enumerate(names) if name not in (TIME_COLUMN_NAME, "Comment", "")]
    requested = [table.find_column(state, "states") for state in to_list(options.states)]
    channels = [i for i in channels if is_filled[i] and (i in requested or not requested)]
    if not channels:
        raise DataError("It holds no samples of the selected channels. Check the file and states=.")
    segments = np.searchsorted(first_lines, frame.index, "right") - 1
    times = _compute_times(table, channels, headers, segments, options.dt)
    for column, name in enumerate(names):
        if name == TIME_COLUMN_NAME or (name == "Comment" and not is_filled[column]):
            names[column], frame[column] = "", np.nan
    if times is None:
        return replace(table, names=names)
    names[0], frame[0] = TIME_COLUMN_NAME, times
    return replace(table, names=names, time_column=0)


def _split_segments(content: str, separator: str) -> tuple[list[Header], list[int], str]:
    """Return each segment's header and first line number, and the text with blanked headers."""
    headers: list[Header] = []
    first_lines, parts, end, line_number = [], [], 0, 1
    for names_line in _NAMES_LINE.finditer(content):
        header_line = _HEADER_LINE.search(content, end) if headers else None
        rows_end = header_line.start() if header_line else 0
        lines = content[rows_end : names_line.end()].split("\n")
        records = [[" ".join(cell.split()) for cell in line.split(separator)] for line in lines]
        fields = {record[0]: record[1:] for record in records}
        headers.append(fields | {TIME_COLUMN_NAME: records[-1][1:]})
        parts += [content[end:rows_end], "\n" * (len(lines) - 1)]
        line_number += content.count("\n", end, names_line.end())
        first_lines.append(line_number + 1)
        end = names_line.end()
    if not headers:
        raise DataError("It has no X_Value line. Pass skip= to read it as delimited text.")
    return headers, first_lines, "".join([*parts, content[end:]])


def _compute_times(
    table: Table, channels: list[int], headers: list[Header], segments: Array, dt: float | None
) -> Array | None:
    """Return the time of each row, which all ``channels`` must share; None if there is none."""
    time_columns = find_matches(table.names, TIME_COLUMN_NAME)
    sources = [max(i for i in time_columns if i < channel) for channel in channels]
    stored = parse_numbers(table, sorted(set(sources)))
    steps, origins = (_parse_field(headers, field, channels) for field in ("Delta_X", "X0"))
    has_stored_times = np.isfinite(stored).any()
    per_channel = stored if has_stored_times else steps
    if not np.allclose(per_channel, per_channel[:, :1], rtol=1e-9, atol=0, equal_nan=True):
        cause = f"The channels {table.format_columns(*channels)} have different sample times."
        raise DataError(f"{cause} Select channels that share them with states=.")
    step, times = steps[segments, 0], stored[:, 0]
    if has_stored_times:  # Delta_X restores the digits that X_Value lacks.
        with np.errstate(all="ignore"):
            nominal = times[0] + np.rint((times - times[0]) / step) * step
        return nominal if np.allclose(nominal, times, TIME_RESOLUTION, TIME_RESOLUTION) else times
    # LabVIEW writes a Delta_X of 1 for data that carry no timing.
    if not (step > 0).all() or (dt and (steps == 1).all()):
        return None
    elapsed = (np.arange(len(segments)) - np.searchsorted(segments, segments)) * step
    return np.asarray(elapsed + np.nan_to_num(origins[segments, 0] - origins[0, 0]))


def _parse_field(headers: list[Header], field: str, columns: list[int]) -> Array:
    """Return the (segment, column) numbers of a header field, with NaN where there is none."""
    rows = [dict(enumerate(header.get(field, []), start=1)) for header in headers]
    cells = [row.get(column, "").replace(",", ".") for row in rows for column in columns]
    numbers = [float(c) if NUMBER.fullmatch(c) and c.isascii() else np.nan for c in cells]
    return np.reshape(numbers, (len(rows), -1))
