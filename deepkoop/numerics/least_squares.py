"""Ridge-regularized least squares, factorized once for every ridge.

A problem is held as *rows*: any matrix with the same Gram matrix as the data. Rows from separate
blocks of data are stacked to pool them, and ``compress_rows`` keeps the stack small.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.numerics.tensors import replace_zeros

# Singular values below this fraction of the matrix norm are rounding error.
RANK_TOLERANCE = 1e-12


def compress_rows(rows: Tensor) -> Tensor:
    """Return at most as many rows as columns, with the same Gram matrix."""
    factor: Tensor = torch.linalg.qr(rows, mode="r").R
    return factor


@dataclass(frozen=True)
class LeastSquaresSolver:
    """Minimizes ``|rows @ w - targets|^2 + ridge * |scale * w[unpenalized_count:]|^2``.

    Attributes:
        basis: (column, rank) the resolved directions: ``rows @ basis = orthonormal_rows``.
        orthonormal_rows: (row, rank) with orthonormal columns.
        squared_singular_values: (rank,) the ridge at which each direction's weight is halved;
            infinite for unpenalized ones.
    """

    basis: Tensor
    orthonormal_rows: Tensor
    squared_singular_values: Tensor

    def solve_weights(self, targets: Tensor, ridge: float | Tensor = 0.0) -> Tensor:
        """Return the (column, target) weights, after the axes of ``ridge``."""
        ridges = torch.as_tensor(ridge, dtype=torch.float64, device=targets.device)[..., None]
        shrinkage = 1 + ridges / self.squared_singular_values
        return self.basis @ ((self.orthonormal_rows.T @ targets) / shrinkage[..., None])


def factorize_least_squares(
    rows: Tensor, *, unpenalized_count: int = 0, scale: Tensor | None = None
) -> LeastSquaresSolver:
    """Factorize a problem by SVD, dropping the directions that its rows do not resolve.

    Args:
        rows: (row, column) the regressors.
        unpenalized_count: The number of leading columns that the ridge does not act on.
        scale: The unit of each other column; by default its norm.
    """
    norms = replace_zeros(torch.linalg.vector_norm(rows, dim=0))
    units = norms if scale is None else torch.cat([norms[:unpenalized_count], scale])
    free, penalized = (rows / units).tensor_split([unpenalized_count], dim=1)
    free_left, _, free_basis = _compute_truncated_svd(free, 1.0)
    overlap = free_left.T @ penalized
    remainder = penalized - free_left @ overlap
    # Project twice: the first projection's rounding error would dominate a small remainder.
    correction = free_left.T @ remainder
    norm = float(torch.linalg.vector_norm(penalized))
    left, values, basis = _compute_truncated_svd(remainder - free_left @ correction, norm)
    # Rounding gives weak directions a component along the free columns, which would add an offset.
    left = left - free_left @ (free_left.T @ left)
    full_basis, free_rank = torch.block_diag(free_basis, basis), free_basis.shape[1]
    full_basis[:unpenalized_count, free_rank:] = -free_basis @ (overlap + correction) @ basis
    return LeastSquaresSolver(
        basis=full_basis / units[:, None],
        orthonormal_rows=torch.cat([free_left, left], dim=1),
        squared_singular_values=torch.cat([values.new_full((free_rank,), torch.inf), values**2]),
    )


def _compute_truncated_svd(rows: Tensor, norm: float) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = torch.linalg.svd(rows, full_matrices=False)
    keep = values > RANK_TOLERANCE * norm
    return left[:, keep], values[keep], right[keep].T / values[keep]
