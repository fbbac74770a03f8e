"""Conversion between users' arrays and float64 tensors, and small tensor utilities."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from deepkoop.exceptions import ArgumentError, DataError

Array: TypeAlias = NDArray[Any]
# Public methods return a tensor for a tensor, and a NumPy array for an array or a nested list.
ArrayOrTensor = TypeVar("ArrayOrTensor", Array, Tensor)
NestedList: TypeAlias = Sequence[Any]
Points: TypeAlias = ArrayLike | Tensor
RowFunction: TypeAlias = Callable[[Tensor], Tensor]

# A block has this many values, so that it stays in the CPU cache, within these row counts. An
# accelerator needs the maximum before the work on a block outlasts the kernel launches.
BLOCK_VALUES = 300_000
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 3_000, 32_000

MAX_RESULT_VALUES = 10**9

# glibc returns freed memory to the system, and faults it in again for the next block, until one
# larger array has been freed. This one is never written, and makes blocks up to five times faster.
np.empty(30_000_000, dtype=np.uint8)


def get_block_row_count(device: torch.device, column_count: int = 75) -> int:
    """Return the number of rows to process at once."""
    row_count = min(max(BLOCK_VALUES // column_count, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    return row_count if device.type == "cpu" else MAX_BLOCK_ROWS


def as_real_array(values: Any, name: str) -> Array:
    """Return real numbers as an array, without copying them. ``name`` starts error messages."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
    try:
        array = np.asarray(np.ma.filled(values, np.nan) if np.ma.is_masked(values) else values)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be numbers in rows of equal length.") from error
    if array.dtype.kind not in "biuf":
        raise DataError(
            f"{name} must be real numbers; got dtype {array.dtype}. Convert them; give complex "
            "values as two columns, the real and the imaginary part."
        )
    return array


def as_tensor(values: Points, name: str = "The values") -> Tensor:
    """Return a float64 tensor. An array is copied; a tensor keeps its device and gradient."""
    if isinstance(values, Tensor) and not values.is_complex():
        return values.to(torch.float64)
    return torch.as_tensor(np.array(as_real_array(values, name), dtype=np.float64, order="C"))


def as_points(values: Points, dimension: int, name: str = "points") -> Tensor:
    """Return (..., dimension) points on the CPU, and raise a ``DataError`` for another shape."""
    points = as_tensor(values, f"`{name}`").cpu()
    if points.ndim == 0 or points.shape[-1] != dimension:
        raise DataError(
            f"The last axis of `{name}` must hold the {dimension} states; got shape "
            f"{tuple(points.shape)}. Give one row for each point."
        )
    return points


def convert_like(result: Tensor, reference: ArrayOrTensor | NestedList) -> ArrayOrTensor:
    """Return a tensor on the device of ``reference`` if that is a tensor, and else an array."""
    if isinstance(reference, Tensor):
        return result.to(reference.device)
    return result.numpy(force=True)  # type: ignore[return-value]


def apply_blockwise(function: RowFunction, points: Tensor) -> Tensor:
    """Apply a row-wise function to (..., state) points, one block at a time."""
    rows, block_size = points.reshape(-1, points.shape[-1]), get_block_row_count(points.device)
    values = function(rows[:block_size])
    if len(rows) > block_size:
        first_block, values = values, _allocate_rows(len(rows), values)
        values[:block_size] = first_block
        for start in range(block_size, len(rows), block_size):
            values[start : start + block_size] = function(rows[start : start + block_size])
    return values.reshape(*points.shape[:-1], *values.shape[1:])


def _allocate_rows(row_count: int, template: Tensor) -> Tensor:
    shape = (row_count, *template.shape[1:])
    if template.device.type != "cpu":
        return template.new_empty(shape)
    # NumPy requests huge pages, which makes a large result twice as fast to fill.
    return torch.as_tensor(np.empty(shape, template.numpy(force=True).dtype))


def check_result_size(
    value_count: int,
    description: str,
    *,
    copies: int = 1,
    error_class: type[Exception] = ArgumentError,
) -> None:
    """Raise ``error_class`` if ``copies`` of a float64 result would not fit in memory."""
    size = f"{description} would hold {value_count:,} values"
    hint = "Request fewer trajectories or steps at a time."
    if value_count > MAX_RESULT_VALUES:
        raise error_class(f"{size}; the limit is {MAX_RESULT_VALUES:,}. {hint}")
    try:
        np.empty(copies * value_count)  # Reserves the memory without touching it.
    except MemoryError as error:
        raise error_class(
            f"{size} and need {8e-9 * copies * value_count:.1f} GB, which is more memory than is "
            f"available. {hint}"
        ) from error


def build_identity(size: int, reference: Tensor) -> Tensor:
    """Return an identity matrix with the dtype and the device of ``reference``."""
    return torch.eye(size, dtype=reference.dtype, device=reference.device)


def multiply_complex(real: Tensor, matrix: Tensor) -> Tensor:
    """Return ``real @ matrix`` for a complex matrix, at half the cost of a complex product."""
    parts = real @ torch.view_as_real(matrix.to(real.device).contiguous()).flatten(1)
    return torch.view_as_complex(parts.unflatten(-1, (-1, 2)))


def replace_zeros(scale: Tensor) -> Tensor:
    """Replace zero scales by one, so that a division leaves a zero column unchanged."""
    return torch.where(scale > 0, scale, 1.0)


def compute_std(points: Tensor) -> Tensor:
    """Return each column's standard deviation, or its magnitude if it is constant to rounding."""
    std, magnitude = points.std(dim=0, correction=0), points.abs().amax(dim=0)
    return torch.where(std > 1e-14 * magnitude, std, replace_zeros(magnitude))


def compute_rms(values: Tensor) -> float:
    """Return the root mean square of all values."""
    return float(values.square().mean().sqrt())


def draw_normal(*shape: int, seed: int = 0) -> Tensor:
    """Return standard normal numbers on the CPU, without using the global random state."""
    return torch.as_tensor(np.random.default_rng(seed).standard_normal(shape))


def draw_permutation(count: int, *, seed: int = 0) -> Tensor:
    """Return a random permutation of ``range(count)``."""
    return torch.as_tensor(np.random.default_rng(seed).permutation(count))


def space_geometrically(last: int, count: int) -> Array:
    """Return ``count`` integers from 1 to ``last``, in about equal ratios."""
    return np.geomspace(1, last, count).round().astype(int)
