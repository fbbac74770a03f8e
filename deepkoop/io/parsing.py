"""Conversion of a column's cells to numbers, timestamps and trajectory labels."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype
from pandas.tseries.api import guess_datetime_format

from deepkoop.exceptions import ArgumentError, DataError
from deepkoop.io.names import build_natural_key
from deepkoop.io.table import Table
from deepkoop.numerics.tensors import Array

NUMBER = re.compile(
    r"[-+\u2212]?(?:(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?|INF)"
)
GROUPED_NUMBER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
MISSING_VALUES = frozenset(
    ["", "-", "--", "?", "NaN", "nan", "NAN", "NA", "N/A", "n/a", "null", "NULL", "None", "NaT"]
) | {"#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"}
_DATE = r"\d{1,4}([-/.])\w{1,3}\1\d{1,4}|\d\d? [A-Za-z]{3,9} \d{4}|[A-Za-z]{3,9} \d\d?, \d{4}"
_TIME = r"\d+(?::\d\d)+(?:[.,]\d+)?(?: ?[AaPp][Mm])?(?: ?[A-Z]{1,4})?(?: ?[-+]\d\d:?\d*)?"
_ZONE = r"(?<=[\dM]) ?[A-Z]{2,3}[TC](?=$|[-+])"
TIMESTAMP = re.compile(rf"(?:{_DATE})(?:,?[ T]+(?:{_TIME}|[\d.]+Z?))?|{_TIME}")
# Replaced before dates are parsed: a decimal comma, an underscore between the date and the time,
# and a time zone name, which does not change the elapsed time if all rows share it.
_DATE_REPLACEMENTS = {r"(?<=:\d\d),(?=\d)": ".", r"(?<=\d)_(?=\d)": "T", _ZONE: ""}
SECONDS_PER_DAY = 86_400


def is_timestamp_column(cells: pd.Series) -> bool:
    """Return whether a non-empty column holds dates or times of day."""
    first = cells.iloc[cells.notna().argmax()]
    return cells.dtype.kind in "Mm" or bool(TIMESTAMP.fullmatch(str(first).strip()))


def is_text_column(cells: pd.Series) -> bool:
    """Return whether a column holds comments or labels: no cell begins as a number does."""
    return not any(re.match(r"\s*[-+\u2212]?[.,]?\d", str(cell)) for cell in cells.unique())


def parse_numbers(table: Table, columns: list[int]) -> Array:
    """Return (row, column) floats, with NaN for missing cells."""
    is_whole_table = columns == list(range(table.frame.shape[1]))
    frame = table.frame if is_whole_table else table.frame.take(columns, axis=1)
    if all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in frame.dtypes):
        return np.asarray(frame.to_numpy())  # No copy, so that a memory-mapped file stays on disk.
    return np.column_stack([_parse_number_column(table, column) for column in columns])


def parse_timestamps(table: Table, columns: list[int], date_format: str | None = None) -> Array:
    """Return the times in one column, or in a date and a time column. Dates count seconds."""
    cells = table.get_column(columns[0])
    if len(columns) == 1 and cells.dtype.kind in "Mm":
        origin = cells.min() if cells.dtype.kind == "M" else pd.Timedelta(0)
        return np.asarray((cells - origin).dt.total_seconds())
    if len(columns) == 1 and table.is_numeric[columns[0]] and date_format is None:
        return _parse_number_column(table, columns[0])
    text = _normalize_text(cells)
    for column in columns[1:]:
        text = text + " " + _normalize_text(table.get_column(column))
    if date_format is None and any(map(NUMBER.fullmatch, text.dropna().head(20))):
        return _parse_number_column(table, columns[0])
    return _parse_dates(table, text, date_format)


def get_labels(table: Table, column: int) -> pd.Series:
    """Return a column of labels, filled in if only the first row of each trajectory has one."""
    cells = table.get_column(column)
    is_labeled = cells.notna().to_numpy()
    is_sparse = is_labeled.mean() < 0.5 and not (is_labeled[1:] & is_labeled[:-1]).any()
    return cells.ffill() if is_sparse else cells


def parse_labels(table: Table, column: int, rows: Array) -> Array:
    """Return the trajectory label of each of ``rows``, as integers that sort as the labels do."""
    cells = get_labels(table, column).take(rows)
    codes, labels = pd.factorize(cells if table.is_numeric[column] else _normalize_text(cells))
    if (codes < 0).any():
        raise DataError(
            f"Column {table.format_columns(column)} has no trajectory label in "
            f"{table.format_row_location(rows[codes.argmin()])}. Fill in every row (NA and None "
            "count as empty), or pass run=False to ignore the column."
        )
    keys = labels if table.is_numeric[column] else list(map(build_natural_key, labels))
    return np.asarray(np.argsort(np.argsort(keys, kind="stable"))[codes])


def _normalize_text(cells: pd.Series) -> pd.Series:
    """Return cells as text, with typographic spaces, digits and minus signs replaced."""
    codes, distinct = pd.factorize(cells.astype("string"))
    text = pd.Series(distinct)
    if not text.str.cat().isascii():
        text = text.str.normalize("NFKC").str.replace("\u2212", "-")
    text = text.str.strip()
    return pd.Series(text.mask(text.isin(MISSING_VALUES)).array.take(codes, allow_fill=True))


def _parse_number_column(table: Table, column: int) -> Array:
    """Return one column as float64, or raise a DataError that locates the first invalid cell."""
    cells, name = table.get_column(column), table.format_columns(column)
    if is_complex_dtype(cells):
        raise DataError(f"Column {name} is complex. Save its real and imaginary parts separately.")
    if is_numeric_dtype(cells):
        return np.asarray(cells.to_numpy(dtype=np.float64, na_value=np.nan))
    text = _normalize_text(cells)
    # In a file with decimal commas, a column such as 4.375, 675 has thousands separators.
    is_invalid = text.str.contains("." if table.decimal == "," else ",", regex=False, na=False)
    if not is_invalid.any() or not text[is_invalid].str.fullmatch(GROUPED_NUMBER).all():
        plain = text.str.replace(table.decimal, ".")
        is_invalid = ~plain.str.fullmatch(NUMBER.pattern.replace(",", "")).fillna(True)
        if not is_invalid.any():
            return np.asarray(plain.to_numpy(dtype=object, na_value=np.nan), dtype=np.float64)
    row = is_invalid.argmax()
    raise DataError(
        f"Column {name} holds {text.iloc[row][:40]!r} in {table.format_row_location(row)}, which "
        "is not a plain number. Numbers need one decimal mark (decimal=) and no units or thousands "
        "separators. To omit the column, pass states=; to omit leading lines, skip=."
    )


def _parse_dates(table: Table, text: pd.Series, date_format: str | None) -> Array:
    """Return the seconds since the earliest date, unless they depend on an ambiguous format."""
    cleaned, example = text, next(iter(text.dropna()), "")
    for pattern, replacement in _DATE_REPLACEMENTS.items() if date_format is None else []:
        if match := re.search(pattern, example):
            cleaned = cleaned.str.replace(match[0], replacement)
            example = example.replace(match[0], replacement)
    formats = _guess_date_formats(example) if date_format is None else [date_format]
    try:
        dates = [pd.to_datetime(cleaned, format=f, errors="coerce", utc=True) for f in formats]
    except (TypeError, ValueError, re.error) as error:
        raise ArgumentError(f"`date_format` must hold strftime codes: {error}.") from error
    dates = dates or [pd.to_timedelta(cleaned, errors="coerce")]
    candidates = [np.asarray((date - date.min()).dt.total_seconds()) for date in dates]
    best = int(np.argmin([np.isnan(candidate).sum() for candidate in candidates]))
    seconds = candidates[best]
    for row in np.flatnonzero(np.isnan(seconds) & text.notna())[:1]:
        raise DataError(
            f"Cannot parse {text.iloc[row][:40]!r} in {table.format_row_location(row)} as a time. "
            "Correct that cell, or pass date_format=, such as '%d.%m.%Y %H:%M'."
        )
    for other_format, other in zip(formats, candidates, strict=False):
        is_valid = np.array_equal(np.isnan(other), np.isnan(seconds))
        is_different = is_valid and not np.array_equal(other, seconds, equal_nan=True)
        # A two-digit year rarely comes first, so that order must also give a shorter duration.
        if is_different and (other_format[1] != "y" or np.nanmax(other) < np.nanmax(seconds)):
            hint = f"Pass date_format={formats[best]!r} or date_format={other_format!r}."
            raise DataError(f"The order of day, month and year in {example!r} is ambiguous. {hint}")
    return _unwrap_midnight(seconds) if re.fullmatch(_TIME, example) else seconds


def _guess_date_formats(example: str) -> list[str]:
    """Return the strftime formats that fit ``example``; none for a duration such as 25:00:00."""
    if re.fullmatch(r"\d+:\d\d:\d\d(\.\d+)?|\d+ days .*", example):
        return []
    if re.match(r"\d{4}-\d\d(?!.*[AaPp][Mm])", example):
        return ["ISO8601"]
    # pandas recognizes a 12-hour time only before noon, and only after a date with a 4-digit year.
    example = re.sub(r"\d+(:[\d:.]+ ?)[AaPp][Mm]", r"11\1AM", example)
    prefixes = []
    if short_date := re.match(r"\d\d?([-/.])(\d\d?|[A-Za-z]{3})\1\d\d(?!\d)", example):
        orders = ["dmy", "mdy", "ymd"] if short_date[2].isdigit() else ["dby"]
        prefixes = ["%" + f"{short_date[1]}%".join(order) for order in orders]
        example = "2000-01-13" + example[short_date.end() :]
    elif re.fullmatch(r"11:[\d:.]+ ?AM", example):
        prefixes, example = [""], f"2000-01-13 {example}"
    with warnings.catch_warnings(action="ignore"):  # pandas warns when only one order fits.
        guesses = {guess_datetime_format(example, dayfirst=is_first) for is_first in (False, True)}
    formats = sorted(guess for guess in guesses if guess and not re.match("%Y.%d", guess))
    if formats and prefixes:
        return [formats[0].replace("%Y-%m-%d", prefix).strip() for prefix in prefixes]
    return formats or ["ISO8601"]


def _unwrap_midnight(seconds: Array) -> Array:
    """Add a day wherever times of day continue across midnight at their usual step."""
    steps = np.diff(seconds)
    positive = steps[steps > 0]
    max_step = 1.5 * np.median(positive) if len(positive) else 0
    is_wrap = (steps < 0) & (np.abs(steps + SECONDS_PER_DAY) < max_step)
    is_wrap &= seconds[1:] != seconds[0]  # A return to the first time is a restart.
    seconds = seconds + SECONDS_PER_DAY * np.r_[0, is_wrap.cumsum()]
    return np.asarray(seconds - np.nanmin(seconds)) if is_wrap.any() else seconds
