"""The similarity step: the matching paper's Eq. 130, with a constraint that makes P invertible."""

import torch
from torch import Tensor

from deepkoop.numerics.gauss_newton import take_gauss_newton_step
from deepkoop.training.dictionaries.module import pair_eigenvalues

# The initial P, from the paired eigenvectors, is right to first order, so a few steps suffice.
STEP_COUNT, INITIAL_DAMPING = 3, 1e-6
# Below this, eigenvectors are treated as linearly dependent.
MIN_SINGULAR_VALUE = 1e-6


def compute_similar_operators(fitted: Tensor, *, weight: float) -> Tensor:
    """Move two least-squares operators toward one spectrum, with the least increase in loss.

    On orthonormal features a loss grows by ``|A - K|^2``, so this minimizes
    ``weight * |A @ P - P @ B|^2 + |A - K[0]|^2 + |B - K[1]|^2``. The paper bounds only P's norm,
    which a P of rank one satisfies at no cost, since both operators preserve the constant. Here
    every singular value of P is at least 1.

    Args:
        fitted: (system, feature, feature) the two K.
        weight: The paper's beta.

    Returns:
        A and B, stacked like ``fitted``.
    """
    # The initial P depends on the eigenvectors' phases, which differ between devices.
    source, target = fitted.cpu()

    def solve_step(entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the optimal A and B for a flattened P, their residual, and its Jacobian."""
        left, values, right = torch.linalg.svd(entries.view(source.shape))
        values = values.clamp(min=1)
        transform = left * values @ right
        # In the basis of P's singular vectors, the problem separates by entry.
        scale = (values[:, None] ** 2 + values**2 + 1 / weight).sqrt()
        residual = left.T @ (source @ transform - transform @ target) @ right.T / scale
        a = source - left @ (residual / scale * values) @ left.T
        b = target + right.T @ (values[:, None] * residual / scale) @ right
        jacobian = _build_kronecker(left.T @ a, right.T) - _build_kronecker(left.T, b @ right.T)
        return torch.stack([a, b]), residual.flatten(), jacobian / scale.view(-1, 1)

    entries, damping = _initialize_transform(source, target).flatten(), INITIAL_DAMPING
    for _ in range(STEP_COUNT):
        entries, damping = take_gauss_newton_step(
            lambda trial: solve_step(trial)[1], solve_step(entries)[2], entries, damping
        )
    return solve_step(entries)[0].to(fitted.device)


def _build_kronecker(left: Tensor, right: Tensor) -> Tensor:
    """Return the matrix that maps a flattened X to the flattened ``left @ X @ right``."""
    return torch.kron(left.contiguous(), right.T.contiguous())


def _initialize_transform(source: Tensor, target: Tensor) -> Tensor:
    """Return the P that maps paired eigenvectors to each other, with minimum singular value 1."""
    first, second = torch.linalg.eig(source), torch.linalg.eig(target)
    order = pair_eigenvalues(first.eigenvalues, second.eigenvalues)
    # Adding the parts gives a real basis, also where a complex pair meets two real eigenvalues.
    bases = [x.real + x.imag for x in (first.eigenvectors, second.eigenvectors[:, order])]
    transform = bases[0] @ torch.linalg.pinv(bases[1], rtol=MIN_SINGULAR_VALUE)
    return torch.div(transform, torch.linalg.svdvals(transform)[-1].clamp(min=MIN_SINGULAR_VALUE))
