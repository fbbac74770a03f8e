"""Resolves a source to files, and selects the reader for each format."""

import glob
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

from deepkoop.exceptions import DataError, DeepKoopError, format_list
from deepkoop.io.containers import OPENERS, PARQUET_SUFFIXES, translate_errors
from deepkoop.io.delimited import read_delimited
from deepkoop.io.labeled import convert_labeled_array
from deepkoop.io.labview import SIGNATURE, read_labview
from deepkoop.io.names import build_default_names, build_natural_key, is_time_name
from deepkoop.io.options import ReadOptions
from deepkoop.io.table import Table, concatenate_tables
from deepkoop.io.text import open_string, open_text
from deepkoop.io.variables import read_variables

if TYPE_CHECKING:
    import xarray

Source: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | xarray.DataArray | xarray.Dataset"
DATA_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".lvm", *OPENERS)
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".pkl", ".pickle", ".ckpt", ".json", ".zip", ".gz")


def load_table(source: Source, options: ReadOptions) -> Table:
    """Return the rows of all files that ``source`` matches, or of an object in memory."""
    if isinstance(source, pd.DataFrame):
        return _convert_frame(source)
    if _is_labeled_array(source):
        return convert_labeled_array(source, options)
    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"`source` must be a path, a DataFrame, a DataArray or a Dataset; got "
            f"{type(source).__name__}. Wrap arrays as dk.Trajectories(arrays, dt=...)."
        )
    tables = []
    for path in _resolve_paths(Path(os.path.expanduser(source))):  # noqa: PTH111
        try:
            table = _read_file(path, options)
        except (DeepKoopError, OSError, UnicodeError) as error:
            raise DataError(f"Cannot read {path}. {error}") from error
        tables.append(replace(table, file_names=[path.name] * len(table.first_rows)))
    return tables[0] if len(tables) == 1 else concatenate_tables(tables)


def _resolve_paths(source: Path) -> list[Path]:
    """Return a file, a partitioned Parquet directory, or the files of a directory or pattern."""
    if source.is_file():
        return [source]
    if source.is_dir():
        matches = [path for path in source.iterdir() if path.suffix.lower() in DATA_SUFFIXES]
        if not matches and any(path.is_dir() for path in source.glob("*=*")):
            return [source]
    else:
        # Brackets are literal where such files exist, and a character class otherwise.
        root = next((parent for parent in source.parents if parent.is_dir()), Path(source.anchor))
        pattern = str(source.relative_to(root))
        find = partial(glob.glob, root_dir=root, recursive=True)
        matches = [root / name for name in find(pattern.replace("[", "[[]")) or find(pattern)]
    # Operating systems and Excel create files with these prefixes.
    paths = [path for path in matches if path.is_file() and not path.name.startswith((".", "~$"))]
    if not paths:
        raise DataError(f"There is no data file at {source}. Check the path.")
    if len(suffixes := sorted({path.suffix.lower() for path in paths})) > 1:
        hint = f"Pass a pattern that matches one, such as '*{suffixes[0]}'."
        raise DataError(f"{source} holds files of several formats: {format_list(suffixes)}. {hint}")
    return sorted(paths, key=build_natural_key)


def _read_file(path: Path, options: ReadOptions) -> Table:
    """Read one file with the reader for its suffix; any other suffix means text."""
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES:
        raise DataError(f"{suffix} files are not supported. Save or unpack them as CSV or .xlsx.")
    has_array_options = options.variable is not None or options.axes is not None
    if has_array_options and (suffix not in OPENERS or suffix in PARQUET_SUFFIXES):
        raise DataError("variable= and axes= are for arrays. Select columns with states=.")
    if suffix not in OPENERS:
        with open_text(path, options.encoding) as file:
            is_labview = SIGNATURE.match(file.readline()) and options.skip is None
            return (read_labview if is_labview else read_delimited)(file, options)
    with ExitStack() as resources:  # The file stays open, so that lazy arrays can be read.
        with translate_errors(suffix):
            contents = OPENERS[suffix](path, options, resources)
        if isinstance(contents, str):  # A sheet has titles and units just as a text file does.
            return read_delimited(open_string(contents), replace(options, separator="\t"))
        if isinstance(contents, pd.DataFrame) or _is_labeled_array(contents):
            return load_table(contents, options)
        return read_variables(contents, options, is_matlab=suffix == ".mat")


def _is_labeled_array(value: object) -> bool:
    """Return whether ``value`` is an xarray object, without importing that optional package."""
    module = sys.modules.get("xarray")
    return module is not None and isinstance(value, module.DataArray | module.Dataset)


def _convert_frame(frame: pd.DataFrame) -> Table:
    """Return a DataFrame's table, with any index but the default as its first columns."""
    if frame.empty:
        raise DataError("The table is empty. Pass at least two rows.")
    keys = [key if isinstance(key, tuple) else [key] for key in frame.columns]
    names = [" ".join(map(str, key)).strip() for key in keys]
    is_unnamed = frame.columns.tolist() == list(range(len(names)))
    is_time_index = frame.index.dtype.kind in "fMm" and not any(map(is_time_name, names))
    levels = [str(name or ("time" if is_time_index else "")) for name in frame.index.names]
    if levels == [""] and isinstance(frame.index, pd.RangeIndex):
        return Table(frame, [] if is_unnamed else names)
    names = build_default_names(len(names)) if is_unnamed else names
    kept = [i for i, level in enumerate(levels) if not level or level not in names]
    parts = [frame.index.to_frame(index=False).iloc[:, kept], frame.reset_index(drop=True)]
    return Table(pd.concat(parts, axis=1), [levels[i] for i in kept] + names)
