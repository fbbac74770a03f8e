"""Delimited text: infers the separator, the decimal mark and the header. pandas parses."""

import re
from dataclasses import replace
from itertools import accumulate, islice, takewhile
from typing import TextIO

from deepkoop.exceptions import DataError, DataWarning, emit_warning
from deepkoop.io.names import TIME_UNIT, is_time_name, is_trajectory_name
from deepkoop.io.options import ReadOptions
from deepkoop.io.parsing import GROUPED_NUMBER, MISSING_VALUES, NUMBER, TIMESTAMP
from deepkoop.io.table import Table
from deepkoop.io.text import open_string, parse_rows, run_parser, seek_line

# The layout is inferred from the head: longer than an instrument's preamble, shorter if very wide.
HEAD_LINE_COUNT = 300
HEAD_CHARACTER_COUNT = 200_000
MIN_HEAD_LINE_COUNT = 10
# Groups, names, units and a description may each take a row.
MAX_HEADER_ROWS = 4
COMMENT_PREFIXES = ("# ", "% ")
# In order of priority.
SEPARATORS = ("\t", ";", ",", "|", " ")
UNIT = re.compile(
    rf"|[(\[].*|.*[/°%^²³·].*|-+|1|{TIME_UNIT}|[GMkhcmµμunp]?(m|s|g|l|L|V|A|N|Nm|Pa|Hz|K|W|J|Ω|bar)"
    r"|(?i:(milli|kilo)?(volt|amp|ampere|newton|watt|meter|metre|gram|ohm|count|pixel|degree)s?"
    r"|radians?|rad|deg ?[CF]?|celsius|kelvin|rpm|bpm|pp[mb]|psi|atm|mmHg|dB|lux|px|a\.?u\.?)"
)
_VALUE = re.compile(f"{TIMESTAMP.pattern}|{NUMBER.pattern}")
_QUOTED_CELL = r'"(?<![^\s,;|]")((?:[^"]|"")*+)"'
# A well-formed quoted cell, or else a quote that opens a cell and is never closed.
_QUOTE = re.compile(rf'({_QUOTED_CELL}(?![^\W_]))|"(?<![^\s,;|]")')
_NAME_WITH_UNIT = re.compile(r'(?<!\S)([^\s"]+ +[(\[][^\n"()\[\]]*[)\]])(?!\S)|("[^"]*")')
_FORTRAN_EXPONENT = re.compile(r"[dD](?<=\d.)(?=[-+]\d\d)")

Row = list[str]


def read_delimited(file: TextIO, options: ReadOptions) -> Table:
    """Return the table in a text stream, below any titles, names and units."""
    skip = options.skip or 0
    head = _read_head(file, skip)
    if head.startswith("#! FIELDS "):  # PLUMED lists settings, and repeats both on a restart.
        fields, _, rest = seek_line(file, skip).read().partition("\n")
        rest = re.sub(rf"#! SET .*|{re.escape(fields)}(?=\n)", "", rest)
        file = open_string("\n" * skip + fields.partition("FIELDS")[2] + "\n" + rest)
        head = _read_head(file, skip)
    if _FORTRAN_EXPONENT.search(head.rstrip().rpartition("\n")[2]):
        file = open_string(_FORTRAN_EXPONENT.sub("E", seek_line(file, 0).read()))
        head = _read_head(file, skip)
    separator = options.separator or _infer_separator(head, options)
    rows, line_offsets = _parse_head(head, separator)
    start = _find_first_data_row(rows, options)
    body = [row for row in rows[start:] if _is_data_row(row)]
    names = _select_header(rows[:start], body, options, separator)
    data_text = head.split("\n", line_offsets[start])[-1]
    width = max(_count_columns(data_text, separator), *map(len, [*body, names]))
    decimal = options.decimal or _infer_decimal_mark(file, body, separator)
    table = parse_rows(file, skip + line_offsets[start], width, separator, decimal)
    return replace(table, names=names and names + [""] * (width - len(names)))


def _read_head(file: TextIO, skip: int) -> str:
    """Return the first lines after ``skip``, with an apostrophe for each unclosed quote."""
    lines = list(islice(seek_line(file, skip), MIN_HEAD_LINE_COUNT))
    lines += file.readlines(HEAD_CHARACTER_COUNT)
    head = "".join(lines[:HEAD_LINE_COUNT])
    return _QUOTE.sub(lambda match: match[1] or "'", head)


def _parse_head(head: str, separator: str) -> tuple[list[Row], list[int]]:
    """Return the cells of the first rows, and the number of lines above each row."""

    def uncomment_line(line: str) -> str:
        # A comment that holds numbers is neither a header nor a sample.
        cells = _split_line(line[1:], separator) if line.startswith(COMMENT_PREFIXES) else []
        return "comment" if any(map(_is_value, cells)) else line.lstrip("#%")

    # The last line closes a quoted cell that is still open, or else is a footer.
    text = "\n".join([*map(uncomment_line, head.split("\n")), 'end"'])
    if separator == " ":  # A bracketed unit belongs to the name before it.
        text = _NAME_WITH_UNIT.sub(lambda match: match[2] or f'"{match[1]}"', text)
    width = max(_count_columns(text, separator), _count_columns(text.replace('"', ""), separator))
    frame = run_parser(open_string(text), 0, width, separator, dtype=object, na_filter=False)
    records = frame.to_numpy().tolist()
    rows = [[" ".join(cell.split()) for cell in record] for record in records]
    for row in rows:
        while len(row) > 1 and not row[-1]:
            row.pop()
    line_counts = (1 + "".join(record).count("\n") for record in records)
    return rows, list(accumulate(line_counts, initial=0))


def _mask_quotes(text: str) -> list[str]:
    """Return one line for each row, with a placeholder for each quoted cell."""
    return re.sub(_QUOTED_CELL, lambda cell: "0" if _is_value(cell[1]) else "_", text).split("\n")


def _split_line(line: str, separator: str) -> Row:
    """Return the stripped parts of a line between separators, without regard to quotes."""
    return line.split() if separator == " " else [part.strip() for part in line.split(separator)]


def _count_columns(text: str, separator: str) -> int:
    """Return the number of cells in the longest row, including empty cells."""
    return max(len(line.split(separator.strip(" ") or None)) for line in _mask_quotes(text))


def _is_value(cell: str) -> bool:
    """Return whether a cell is a number or a timestamp."""
    return bool(_VALUE.fullmatch(cell))


def _find_text_columns(row: Row) -> set[int]:
    """Return the indices of the cells that are neither values nor missing."""
    return {i for i, cell in enumerate(row) if cell not in MISSING_VALUES and not _is_value(cell)}


def _is_role_name(cell: str) -> bool:
    """Return whether a cell names a time or trajectory column, and is not a unit."""
    return (is_time_name(cell) or is_trajectory_name(cell)) and not UNIT.fullmatch(cell)


def _is_data_row(row: Row) -> bool:
    """Return whether a row holds values. Sensors may be named by number, as in "time,1,2,3"."""
    time_names = (cell for cell in row[:3] if cell[:1].isalpha() and is_time_name(cell))
    return any(map(_is_value, row)) and not any(map(_is_role_name, time_names))


def _is_enumeration(cells: Row, start: int = 0) -> bool:
    """Return whether cells count up from ``start``."""
    return cells == [str(start + index) for index in range(len(cells))]


def _count_cells(row: Row) -> int:
    """Return the number of non-empty cells."""
    return len(row) - row.count("")


def _infer_separator(head: str, options: ReadOptions) -> str:
    """Return the separator that leaves the largest fraction of each line as values."""
    all_lines = _mask_quotes(head.rstrip("\n"))
    lines = [line for line in all_lines if not line.startswith(COMMENT_PREFIXES)]

    def compute_score(separator: str) -> float:
        if separator == " " and any("\t" in line for line in lines[-3:]):
            return 0
        rows = [_split_line(line, separator) for line in lines if separator in line.strip()]
        return sum(sum(map(_is_value, row)) / max(_count_cells(row), 1) for row in rows)

    scores = {option: compute_score(option) for option in SEPARATORS if option != options.decimal}
    best = max(scores, key=scores.__getitem__)
    single_values = [line for line in lines if NUMBER.fullmatch(line.strip())]
    if scores[best] > len(single_values) or not single_values:
        return best
    # Most lines are one number each. With a comma, they may also be two integers.
    titles = [line for line in all_lines if line.strip() and not NUMBER.fullmatch(line.strip())]
    if best == "," and (options.decimal == "." or any("," in title for title in titles)):
        return best
    if best == "," and not titles and all("," in line for line in single_values):
        hint = "Pass decimal=',' for one or separator=',' for two, or add a header."
        raise DataError(f"{single_values[0]!r} could be one number or two. {hint}")
    return "\t"


def _find_first_data_row(rows: list[Row], options: ReadOptions) -> int:
    """Return the first row below the last row of text, unless data lie above that row too."""
    top = next((i + 1 for i, row in enumerate(rows) if any(row)), 0) if options.header else 0
    data_rows = {i: row for i, row in enumerate(rows) if i >= top and _is_data_row(row)}
    if not data_rows:
        raise DataError("It holds no rows of numbers. Check the file, or pass separator= or skip=.")
    end = max(data_rows) if options.skip is None else min(data_rows)
    text_rows = [i for i in range(end) if i not in data_rows and _find_text_columns(rows[i])]
    start = max(top, max(text_rows, default=-1) + 1)
    first, *others = block = [row for i, row in data_rows.items() if i >= start]
    width = max(map(_count_cells, block))
    text_columns = set().union(*map(_find_text_columns, others))
    all_text_columns = text_columns | _find_text_columns(first)
    for index, row in takewhile(lambda item: item[0] < start, data_rows.items()):
        if 2 * _count_cells(row) > width and _find_text_columns(row) <= all_text_columns:
            return index
    # pandas numbers unnamed columns, and 1 is the unit of a dimensionless quantity.
    is_numbered_header = start == 0 and first[0] == "" and _is_enumeration(first[1:])
    is_units_row = _find_text_columns(first) - text_columns and all(map(UNIT.fullmatch, first))
    is_header = others and (is_numbered_header or is_units_row)
    return rows.index(first, start) + 1 if is_header else start


def _select_header(above: list[Row], body: list[Row], options: ReadOptions, separator: str) -> Row:
    """Return the column names, from among the titles, names and units above the data."""
    above = [row for row in above if not MISSING_VALUES.issuperset(row)]
    if options.header is None and not above and _is_enumeration(body[0]):
        hint = "could be a header or a sample. Pass header=True or header=False"
        raise DataError(f"Its first row, {separator.join(body[0])}, {hint}.")
    if options.header is False or not above:
        return []
    used = sorted({index for row in body for index, cell in enumerate(row) if cell})
    if len(above[-1]) == used[-1] and _is_enumeration([row[0] for row in body], start=1):
        return ["", *above[-1]]  # R omits the name of its row numbers.
    is_first_row = options.header or options.skip is not None
    candidates = [
        row
        for row in (above[:1] if is_first_row else above[-MAX_HEADER_ROWS:])
        if all(i < len(row) and (row[i] or i == used[0] < used[-1]) for i in used)
        and (separator != " " or len(row) == used[-1] + 1)
    ]
    if candidates:
        return _select_names(candidates)
    last = above[-1]
    has_cells = separator != " " and _count_cells(last) > 1
    if options.header or has_cells or any(map(_is_role_name, last)):
        raise DataError(
            f"The header {separator.join(last)[:80]!r} does not name the {len(used)} columns below "
            "it. Correct it or pass separator=; if it is a title, pass header=False."
        )
    return []


def _select_names(candidates: list[Row]) -> Row:
    """Return the row of names, among rows that each have a cell for every column."""

    def rank_row(row: Row) -> tuple[bool, bool, bool]:
        has_role, has_value = any(map(_is_role_name, row)), any(map(_is_value, row))
        # Units and group labels repeat, but names do not. A setting such as "Rate,4" has a value.
        is_units = all(map(UNIT.fullmatch, row)) or len(set(row) - {""}) < _count_cells(row)
        has_channels = has_role or _is_enumeration(row[1:], start=1)
        is_setting = has_value and not is_units and (len(row) == 2 or not has_channels)
        return is_setting, is_units, is_units or not has_role

    rank = min(map(rank_row, candidates))
    rows = [row for row in candidates if rank_row(row) == rank]
    # The last of equal rows lies below the titles, unless it holds more units.
    best = min(reversed(rows), key=lambda row: sum(bool(UNIT.fullmatch(c)) for c in row if c[1:]))
    if rank[1] or rank[0]:
        return rows[0] if rank[1] else rows[-1]
    if len(rows) > 1 and len(best) > 1:
        message = f"Several rows could be the header; using {best}. To select another, pass skip=."
        emit_warning(message, DataWarning)
    return best


def _infer_decimal_mark(file: TextIO, body: list[Row], separator: str) -> str:
    """Return the more frequent of point and comma, unless it may be a thousands separator."""
    numbers = [cell for row in body for cell in row if NUMBER.fullmatch(cell)]
    if separator != "," and not set(".,") & set("".join(numbers)):
        # The head holds only integers, so the first block with a comma decides.
        seek_line(file, HEAD_LINE_COUNT)
        blocks = iter(lambda: file.read(HEAD_CHARACTER_COUNT) + file.readline(), "")
        block = next((block for block in blocks if "," in block), "")
        numbers = list(filter(NUMBER.fullmatch, block.replace(separator, " ").split()))
    marked = {mark: [number for number in numbers if mark in number] for mark in ".,"}
    mark = max(marked, key=lambda mark: len(marked[mark]))
    is_grouped = all(re.fullmatch(GROUPED_NUMBER, number) for number in marked[mark])
    # A point groups thousands only where commas are decimal marks, and such files have semicolons.
    if marked[mark] and is_grouped and (mark == "," or separator == ";"):
        hint = f"Pass decimal={mark!r}, or save the file without thousands separators."
        raise DataError(f"{marked[mark][0]!r} could have decimals or thousands. {hint}")
    return mark
