"""An operator's eigendecomposition, tested by residual DMD (Colbrook and Townsend, 2024)."""

import numpy as np
import torch

from deepkoop.estimation.harmonics import find_principal_modes, find_products
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.estimation.verification import Eigenpairs, ValidationEvidence, verify_eigenvalues
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.operators import LeastSquaresOperator
from deepkoop.models.spectrum import Spectrum
from deepkoop.numerics.tensors import multiply_complex, replace_zeros


def compute_spectrum(
    operator: LeastSquaresOperator,
    dictionary: Dictionary,
    statistics: SufficientStatistics,
    embedding: StateEmbedding,
    dt: float,
    options: SearchOptions,
    *,
    ridge: float,
    evidence: ValidationEvidence | None = None,
) -> Spectrum:
    """Return the eigenpairs of an operator that was fitted to ``statistics`` with ``ridge``.

    The embedding's decoder must be affine.
    """
    features, next_features, states = statistics.split_columns(dictionary, embedding.dimension)
    multipliers, vectors = torch.linalg.eig(operator.reduced_matrix)
    values = multiply_complex(features @ operator.basis, vectors)
    next_values = multiply_complex(next_features @ operator.basis, vectors)
    # Correct for the degrees of freedom: n functions fit any n pairs exactly.
    free_fraction = max(1 - len(multipliers) / statistics.pair_count, 0.0)
    residuals = (next_values - multipliers * values).norm(dim=0) / free_fraction**0.5
    residuals = residuals.nan_to_num(torch.inf, torch.inf)

    # In least-squares rows, the constant's column represents the number one.
    ones, origin = features[:, :1] * dictionary.constant, embedding.decode_states(0 * states[0])
    channels = embedding.decode_states(states) - origin
    centered = channels - ones @ (ones.T @ channels)
    std = replace_zeros(centered.norm(dim=0))
    overlaps = multiply_complex((centered / std).T, values).abs().square().mean(dim=0)
    shares = (overlaps * (1 + (multipliers.imag != 0))).clamp(max=1)
    steps = embedding.decode_states((next_features - features) @ operator.output_matrix) - origin
    step_length = float((steps.norm(dim=0) / std).median())

    is_linear = not dictionary.count_features(embedding.dimension)
    eigenpairs = Eigenpairs(operator, None if is_linear else ridge, multipliers, vectors, residuals)
    result = verify_eigenvalues(eigenpairs, evidence, step_length, embedding.delays, options)
    is_dynamic = result.is_trusted & ~result.is_invariant
    is_known = result.is_jacobian
    if is_linear and embedding.is_identity:
        # Channels are independent, even at a resonance, unless the data show one to be a product.
        is_known = is_dynamic.clone()
        if evidence is not None and is_dynamic.sum() <= options.max_unreduced_channels:
            samples = eigenpairs.evaluate_eigenfunctions(evidence.features)[:, is_dynamic]
            is_known[is_dynamic] = ~find_products(samples)
    # If the strongest mode of a nonlinear dictionary is not trusted, the rest may be its harmonics.
    is_candidate = is_dynamic & (is_linear | is_known.any() | is_dynamic[shares.argmax()])
    inputs = multipliers, result.errors, shares, is_candidate, is_known
    principal = find_principal_modes(embedding.dimension, *(x.numpy(force=True) for x in inputs))
    priority = torch.where(result.is_trusted, -multipliers.abs(), result.relative_errors.log())
    keys = [-multipliers.imag, multipliers.imag.abs(), priority.round(decimals=9)]
    trusted = result.is_trusted.numpy(force=True)
    is_harmonic = is_dynamic.numpy(force=True) & ~principal
    order = np.lexsort([*(key.numpy(force=True) for key in keys), is_harmonic, ~trusted])

    # Eigenvectors may be nearly dependent, and only the CPU has a rank-revealing solver.
    targets = channels + ones * origin + 0j
    modes = torch.linalg.lstsq(values.cpu(), targets.cpu(), driver="gelsd").solution
    return Spectrum(
        multipliers=multipliers.numpy(force=True)[order],
        residuals=residuals.numpy(force=True)[order],
        trusted=trusted[order],
        shares=shares.numpy(force=True)[order],
        modes=modes.numpy(force=True)[order],
        vectors=multiply_complex(operator.basis, vectors[:, order]).cpu(),
        dt=dt,
        principal=principal[order],
    )
