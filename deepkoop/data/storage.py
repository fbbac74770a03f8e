"""Derived copies of trajectories, which stay on disk if the trajectories are on disk."""

import mmap
import tempfile
from collections.abc import Callable, Sequence

import numpy as np

from deepkoop.numerics.tensors import BLOCK_VALUES, Array


def is_memory_mapped(array: object) -> bool:
    """Return whether an array is a view of a memory-mapped file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def transform_runs(function: Callable[[Array], Array], runs: Sequence[Array]) -> list[Array]:
    """Apply a row-wise function to (time, channel) arrays, one block at a time."""
    size, first_row = max(1, BLOCK_VALUES // runs[0].shape[1]), function(runs[0][:1])
    blocks = (function(run[k : k + size]) for run in runs for k in range(0, len(run), size))
    ends = np.cumsum([len(run) for run in runs])
    shape = int(ends[-1]), first_row.shape[1]
    if any(map(is_memory_mapped, runs)):
        with tempfile.TemporaryFile() as file:  # The mapping outlives the handle.
            for block in blocks:
                file.write(block.tobytes())
            file.flush()
            return np.split(np.memmap(file, first_row.dtype, "r", shape=shape), ends[:-1])
    values, start = np.empty(shape, first_row.dtype), 0
    for block in blocks:
        values[start : (start := start + len(block))] = block
    return np.split(values, ends[:-1])
