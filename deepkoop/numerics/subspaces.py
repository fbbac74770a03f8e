"""The invariant subspace of a matrix's largest eigenvalues."""

import numpy as np
import torch
from scipy.linalg import schur
from torch import Tensor

# Moduli that differ by less belong to one cluster, such as a conjugate pair.
MODULUS_TOLERANCE = 1e-10


def compute_dominant_subspace(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return real right and left bases of the ``count`` eigenvalues of largest modulus.

    The right basis is orthonormal, and ``left.T @ right`` is the identity. Unlike eigenvectors,
    they are well conditioned at a repeated eigenvalue. The count grows to keep a cluster whole.
    """
    values = matrix.numpy(force=True)
    moduli = np.append(np.sort(np.abs(np.linalg.eigvals(values)))[::-1], -1.0)
    while moduli[count - 1] - moduli[count] < MODULUS_TOLERANCE:
        count += 1
    threshold = moduli[count - 1 : count + 1].mean()
    right, left = (
        schur(x, sort=lambda real, imaginary: np.hypot(real, imaginary) > threshold)[1][:, :count]
        for x in (values, values.T)
    )
    left = left @ np.linalg.inv(right.T @ left)
    return torch.tensor(right).to(matrix), torch.tensor(left).to(matrix)
