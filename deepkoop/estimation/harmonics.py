"""Separating principal eigenvalues from their harmonics: the products of two or more of them."""

import numpy as np
import torch
from torch import Tensor

from deepkoop.models.spectrum import ROUNDING_TOLERANCE
from deepkoop.numerics.tensors import Array

# An eigenfunction is a product if the cosine of their angle over the samples exceeds this.
MIN_PRODUCT_COSINE = 0.999


def find_products(values: Tensor) -> Tensor:
    """Return which (sample, mode) eigenfunctions are proportional to a product of other ones."""
    count, normalize = values.shape[1], torch.nn.functional.normalize
    factors = torch.cat([values, values * values], dim=1)
    products = (factors[:, :, None] * values[:, None]).flatten(1)
    cosines = (normalize(values, dim=0).mH @ normalize(products, dim=0)).abs()
    is_other = ~torch.eye(count, dtype=torch.bool, device=values.device)
    is_allowed = (is_other.repeat(1, 2)[:, :, None] & is_other[:, None]).flatten(1)
    return ((cosines > MIN_PRODUCT_COSINE) & is_allowed).any(dim=1)


def find_principal_modes(
    max_count: int,
    multipliers: Array,
    errors: Array,
    shares: Array,
    is_candidate: Array,
    is_known: Array,
) -> Array:
    """Return the (mode,) mask of the eigenvalues that are not products of stronger ones.

    Args:
        max_count: The state's dimension. No eigenvalue is added beyond this count.
        multipliers: (mode,) the discrete-time eigenvalues, with each conjugate pair adjacent and
            its positive frequency first.
        errors: (mode,) their error bounds.
        shares: (mode,) the explained variance, by which the candidates are ordered.
        is_candidate: (mode,) which eigenvalues are trusted and differ from one.
        is_known: (mode,) which are known to be principal.
    """
    is_principal, is_visited = is_known.copy(), is_known.copy()
    pending = np.flatnonzero(is_candidate & ~is_known & (multipliers.imag >= 0))
    for index in pending[np.argsort(-shares[pending], kind="stable")]:
        pair = slice(index, index + 1 + bool(multipliers[index].imag))
        if is_principal.sum() + len(multipliers[pair]) <= max_count:
            # Symmetric systems lack even harmonics, so a principal factor may occur twice.
            factors, factor_errors = multipliers[is_principal], errors[is_principal]
            products = np.outer([factors, factors**2], multipliers[is_visited])
            bounds = np.add.outer(np.append(factor_errors, 2 * factor_errors), errors[is_visited])
            gaps = np.abs(products - multipliers[index])
            is_principal[pair] = not (gaps <= bounds + errors[index] + ROUNDING_TOLERANCE).any()
        is_visited[pair] = True
    return is_principal
