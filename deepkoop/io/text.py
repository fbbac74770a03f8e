"""Text streams: detects the encoding, and parses rows of a known layout with pandas."""

import re
from io import BytesIO, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import pandas as pd

from deepkoop.exceptions import DataError
from deepkoop.io.names import build_natural_key
from deepkoop.io.parsing import MISSING_VALUES
from deepkoop.io.table import Table

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Comment lines or a DOS end-of-file character below the last row, sought in the last bytes.
_FOOTER = re.compile(rb"(?:[\r\n]++(?:[#%] [^\r\n]*+|\x1a))++\s*+\Z")
MAX_FOOTER_BYTES = 2_000
# Before version 3.1, pandas drops the last digits of a number by default.
_HAS_EXACT_FLOATS = build_natural_key(pd.__version__) >= build_natural_key("3.1")
_FLOAT_OPTIONS = {} if _HAS_EXACT_FLOATS else {"float_precision": "round_trip"}


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Open a file with ``encoding``, or else with the first of ``ENCODINGS`` that is valid."""
    content = path.read_bytes()
    if encoding is None:
        # chunk_size=0 disables the natural-language scores, which take a UTF-8 θ or Δ for cp1252.
        match = charset_normalizer.from_bytes(
            content, steps=1, chunk_size=0, cp_isolation=ENCODINGS, preemptive_behaviour=False
        ).best()
        if match is None:
            raise DataError("It is not UTF-8, UTF-16 or cp1252 text. If it is text, set encoding=.")
        encoding = match.encoding
    else:
        try:
            content.decode(encoding)
        except (UnicodeError, LookupError) as error:
            raise DataError(f"It cannot be decoded: {error}. Check encoding=.") from error
    if b"\0" in content and "\0" in content.decode(encoding):
        raise DataError(
            "It holds NUL bytes, so it is binary data with an unknown suffix, or UTF-16 without a "
            "byte-order mark. Rename it, or pass encoding='utf-16-le'."
        )
    if footer := _FOOTER.search(content[-MAX_FOOTER_BYTES:]):
        return TextIOWrapper(BytesIO(content.removesuffix(footer[0])), encoding)
    return path.open(encoding=encoding)


def open_string(text: str) -> TextIO:
    """Return a stream of ``text``, in a quarter of the memory of a StringIO."""
    return TextIOWrapper(BytesIO(text.encode()), encoding="utf-8")


def parse_rows(file: TextIO, skip: int, width: int, separator: str, decimal: str) -> Table:
    """Return the rows after ``skip`` lines, indexed by line number, without blank lines."""
    options = {"decimal": decimal, "na_values": MISSING_VALUES, **_FLOAT_OPTIONS}
    frame = run_parser(file, skip, width, separator, **options)
    frame.index += skip + 1
    if not frame[0].hasnans or not (is_empty := frame.isna().to_numpy().all(axis=1)).any():
        return Table(frame, decimal=decimal)
    for _, cells in frame.select_dtypes(exclude=["number", "bool"]).items():
        line_breaks = cells.astype("string").str.count("\n").fillna(0).to_numpy(int)
        frame.index += line_breaks.cumsum() - line_breaks
    # A blank line is no sample, but a row of NaN is a missing sample.
    lines, padding = enumerate(seek_line(file, 0), 1), f"{separator} \t\n"
    blank = frame.index[is_empty].intersection([n for n, line in lines if not line.strip(padding)])
    frame = frame.drop(blank)
    inner = (n for n in blank if len(frame) and frame.index[0] < n < frame.index[-1])
    return Table(frame, decimal=decimal, blank_line=next(inner, None))


def seek_line(file: TextIO, skip: int) -> TextIO:
    """Return ``file``, positioned after any byte-order mark and ``skip`` lines."""
    file.seek(0)
    if file.read(1) != "\ufeff":
        file.seek(0)
    next(islice(file, skip, skip), None)
    return file


def run_parser(file: TextIO, skip: int, width: int, separator: str, **options: Any) -> pd.DataFrame:
    """Parse all text after ``skip`` lines. Names and values are both split by this one call."""
    options |= {"sep": r"\s+" if separator == " " else separator, "names": range(width)}
    options |= {"skipinitialspace": True, "skip_blank_lines": False}
    try:
        return pd.read_csv(seek_line(file, skip), index_col=False, low_memory=False, **options)
    except (ValueError, OverflowError) as error:
        reason = re.sub(r"(?<=line )\d+", lambda number: str(int(number[0]) + skip), str(error))
        reason = reason.split(": ")[-1].strip()
        raise DataError(f"Cannot parse it ({reason}). Correct that, or pass separator=.") from error
