"""CSV output."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from deepkoop.exceptions import DeepKoopError

# A spreadsheet evaluates a cell that begins with one of these as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_table(path: str | os.PathLike[str], columns: Mapping[str, Any] | pd.DataFrame) -> None:
    """Write named columns: numbers in full precision, and text so that it stays text."""
    frame = pd.DataFrame(columns).apply(
        lambda column: column if is_numeric_dtype(column) else column.map(_escape_formula)
    )
    frame = frame.rename(columns=_escape_formula)
    # Quotes keep text in one cell even where the spreadsheet splits on semicolons.
    text = frame.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
    # Excel needs a byte-order mark to decode UTF-8, but Python's csv module takes the mark as part
    # of the first column's name. So ASCII text is written without it.
    content = text.encode("ascii" if text.isascii() else "utf-8-sig")
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise DeepKoopError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another path."
        ) from error


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
