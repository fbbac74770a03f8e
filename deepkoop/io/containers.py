"""Opens the binary formats, as a DataFrame, text, a Dataset or nested mappings of lazy arrays."""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.io
import torch
from numpy.lib import format as npy

from deepkoop.exceptions import DataError, DeepKoopError, format_list
from deepkoop.io.names import is_time_name, is_trajectory_name
from deepkoop.io.options import ReadOptions, to_dotted_name, to_list
from deepkoop.io.parsing import NUMBER
from deepkoop.numerics.tensors import Array

# A larger .npy file is memory-mapped. A smaller one is copied, so that it may be overwritten.
MIN_MAPPED_BYTES = 2**26
PICKLE_MESSAGE = "It holds pickled objects, which are never loaded. Save plain arrays or tensors."


@dataclass(frozen=True)
class LazyArray:
    """The shape of a stored array, and a function that ``np.asarray`` calls to read it."""

    shape: tuple[int, ...]
    read: Callable[[], Any]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with translate_errors("array"):
            return np.asarray(self.read(), dtype)


@contextmanager
def translate_errors(format_name: str) -> Iterator[None]:
    """Convert a library's errors, whose type depends on the invalid bytes, to DataError."""
    try:
        yield
    except (DeepKoopError, PermissionError, BlockingIOError, MemoryError):
        raise
    except Exception as error:
        reason = f" ({error})" if isinstance(error, OSError) else ""
        raise DataError(
            f"It is not a readable {format_name} file{reason}: it is damaged, pickled or in "
            "another format. Check the suffix, or save it again."
        ) from error


def _require_modules(*modules: str, extra: str) -> None:
    """Raise a DataError with the install command if an optional dependency is absent."""
    if missing := " ".join(module for module in modules if find_spec(module) is None):
        raise DataError(f"This format needs deepkoop[{extra}]. Run: pip install {missing}")


def _open_excel(path: Path, options: ReadOptions, resources: ExitStack) -> object:
    """Return the requested sheet, or else the only one with numbers, as tab-separated text."""
    _require_modules("openpyxl", extra="excel")
    workbook = resources.enter_context(pd.ExcelFile(path, engine="openpyxl"))
    names = workbook.sheet_names
    selected = [name for name in names if options.variable is None or name == str(options.variable)]
    sheets = [pd.read_excel(workbook, name, header=None, dtype=object) for name in selected]
    if len(sheets) > 1:
        sheets = [s for s in sheets if any(NUMBER.fullmatch(str(c)) for c in s.to_numpy().flat)]
    if len(sheets) != 1:
        raise DataError(f"Select one of its sheets with variable=: {format_list(names)}.")
    return sheets[0].to_csv(index=False, header=False, sep="\t", lineterminator="\n")


def _open_parquet(path: Path, options: ReadOptions, resources: ExitStack) -> object:
    """Return the DataFrame of a Parquet file or partitioned directory."""
    _require_modules("pyarrow", extra="parquet")
    frame = pd.read_parquet(path)
    # Partition keys are categorical, whatever their type was.
    keys = frame.select_dtypes("category").items() if path.is_dir() else []
    dtypes = {name: cells.cat.categories.dtype for name, cells in keys}
    return frame.astype(dtypes) if dtypes else frame


def _open_netcdf(path: Path, options: ReadOptions, resources: ExitStack) -> object:
    """Return the lazy Dataset of the group that holds the requested variables."""
    _require_modules("xarray", "netCDF4", extra="netcdf")
    import xarray

    groups = {str(item).rpartition("/")[0].strip("/") for item in to_list(options.variable) or [""]}
    settings: dict[str, Any] = {"decode_times": False, "create_default_indexes": False}
    datasets = xarray.open_groups(path, engine="netcdf4", **settings)
    for dataset in datasets.values():
        resources.enter_context(dataset)
    if len(groups) > 1 or not (selected := datasets.get("/" + groups.pop())):
        names = [f"{group}/{n}".lstrip("/") for group, items in datasets.items() for n in items]
        raise DataError(f"Select from one group with variable=: {format_list(names, 12)}.")
    return selected


def _open_numpy(path: Path, options: ReadOptions, resources: ExitStack) -> object:
    """Return the array of a .npy file, or the lazy members of a .npz file."""

    def inspect_stream(stream: Any, load: Callable[[], Any]) -> LazyArray | None:
        with stream:
            is_version_1 = npy.read_magic(stream)[0] == 1
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
        read = _reject_pickle if dtype.hasobject else load
        return None if dtype.kind in "SU" else LazyArray(shape, read)

    file = resources.enter_context(path.open("rb"))
    if not file.peek(2).startswith(b"PK"):
        mode: Any = "r" if path.stat().st_size > MIN_MAPPED_BYTES else None
        array = inspect_stream(file, partial(np.load, path, mode))
        return None if array is None else array.read()
    archive = resources.enter_context(np.load(file))
    names = [name[:-4] for name in archive.zip.namelist() if name.endswith(".npy")]
    return {n: inspect_stream(archive.zip.open(f"{n}.npy"), partial(archive.get, n)) for n in names}


def _reject_pickle() -> None:
    """Raise the DataError for an array of pickled objects."""
    raise DataError(PICKLE_MESSAGE)


def _open_torch(path: Path, options: ReadOptions, resources: ExitStack) -> object:
    """Return the contents of a PyTorch file; memory-mapped if only some variables are needed."""
    is_archive = zipfile.is_zipfile(path)
    is_mapped = is_archive and options.variable is not None
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except pickle.UnpicklingError as error:
        if is_archive:
            raise DataError(PICKLE_MESSAGE) from error
        raise


def _open_matlab(path: Path, options: ReadOptions, resources: ExitStack) -> object:
    """Return the requested variables, and any that may be their times, labels or time step."""
    file = resources.enter_context(path.open("rb"))
    if scipy.io.matlab.matfile_version(file)[0] == 2:  # Saved with -v7.3, as HDF5.
        return _open_hdf5(path, options, resources)
    contents, names = {}, None
    if options.variable is not None:
        items = options.variable, options.time, options.run, options.controls
        requested = [name for item in items for name in to_list(item)]
        roots = [to_dotted_name(item).partition(".")[0] for item in [*requested, "[dD][tT]"]]
        with suppress(TypeError):  # SciPy cannot list a file that holds a MATLAB object.
            # The variables that are not loaded are only listed in messages.
            contents = {name: LazyArray(shape, list) for name, shape, _ in scipy.io.whosmat(file)}
            names = [n for n in contents if any(fnmatchcase(n, root) for root in roots)]
            names += [n for n in contents if is_time_name(n) or is_trajectory_name(n, or_id=True)]
    contents |= scipy.io.loadmat(file, variable_names=names)
    return {name: value for name, value in contents.items() if not name.startswith("__")}


def _open_hdf5(path: Path, options: ReadOptions, resources: ExitStack) -> object:
    """Return the groups of an HDF5 file as mappings of lazy datasets."""
    _require_modules("h5py", extra="hdf5")
    import h5py

    if resources.enter_context(path.open("rb")).read(4) == b"\x0e\x03\x13\x01":
        raise DataError("It is in HDF4 format, which is not supported. Convert it with h4toh5.")

    def convert_node(node: Any, *ancestors: Any) -> Any:
        # Broken and cyclic links, committed datatypes and null datasets hold no values.
        is_group = isinstance(node, h5py.Group)
        if not (is_group or getattr(node, "shape", None) is not None) or node in ancestors:
            return None
        if is_group:
            members = {}
            for name in filter(lambda name: not name.startswith("#"), node):
                with suppress(KeyError, RuntimeError):
                    members[name] = convert_node(node[name], node, *ancestors)
            if members and all(isinstance(field, list) for field in members.values()):
                elements = zip(*members.values(), strict=True)
                return [dict(zip(members, element, strict=True)) for element in elements]
        elif h5py.check_ref_dtype(node.dtype) is h5py.Reference and path.suffix.lower() == ".mat":
            follow = np.frompyfunc(lambda to: convert_node(node.file[to], node, *ancestors), 1, 1)
            cells = follow(node[()].T)
            is_struct_field = "MATLAB_class" not in node.attrs and cells.size > 1
            return list(cells.ravel("F")) if is_struct_field else cells
        elif "MATLAB_class" in node.attrs:  # MATLAB stores the axes in reverse order.
            is_opaque = {"MATLAB_object_decode", "MATLAB_empty"} & set(node.attrs)
            is_text = node.attrs["MATLAB_class"] == b"char"
            return None if is_opaque or is_text else LazyArray(node.shape[::-1], lambda: node[()].T)
        elif h5py.check_string_dtype(node.dtype) or h5py.check_ref_dtype(node.dtype):
            return None
        else:
            members = {"": LazyArray(node.shape, partial(_read_dataset, node))}
        return members | ({"dt": node.attrs["dt"]} if "dt" in node.attrs else {})

    return convert_node(resources.enter_context(h5py.File(path, "r")))


def _read_dataset(dataset: Any) -> Any:
    """Return an HDF5 dataset's values; memory-mapped if they are large, numeric and contiguous."""
    is_mappable = dataset.nbytes > MIN_MAPPED_BYTES and dataset.dtype.kind in "iuf"
    if not is_mappable or dataset.file.userblock_size or dataset.id.get_offset() is None:
        return dataset[()]
    offset = dataset.id.get_offset()
    return np.memmap(dataset.file.filename, dataset.dtype, "r", offset, dataset.shape)


PARQUET_SUFFIXES = (".parquet", ".pq")
OPENERS = {
    **dict.fromkeys([".xlsx", ".xlsm"], _open_excel),
    **dict.fromkeys(PARQUET_SUFFIXES, _open_parquet),
    **dict.fromkeys([".nc", ".nc4", ".cdf", ".netcdf"], _open_netcdf),
    **dict.fromkeys([".npy", ".npz"], _open_numpy),
    **dict.fromkeys([".pt", ".pth"], _open_torch),
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5"], _open_hdf5),
    ".mat": _open_matlab,
}
