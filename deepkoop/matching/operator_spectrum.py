"""Principal eigenvalues from the operator, for models whose basins cannot be analyzed."""

import numpy as np
import torch

from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DeepKoopError
from deepkoop.matching.invariants import ZERO_TOLERANCE, is_harmonic
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.rates import AttractorSpectrum
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics import tensors
from deepkoop.numerics.least_squares import factorize_least_squares

MAX_MODE_COUNT = 12
# If more of those are not products of others, the list is unlikely to be complete.
MAX_PRINCIPAL_COUNT = 9


def extract_operator_spectrum(
    model: KoopmanModel, data: Trajectories, options: MatchOptions
) -> AttractorSpectrum:
    """Return the one attractor to which the operator's modes lead, with its principal eigenvalues.

    Args:
        model: A linear or high-dimensional model.
        data: The trajectories that it was fitted to.
        options: The thresholds.

    Raises:
        DeepKoopError: If the modes do not show that the data approach one attractor.
    """
    spectrum, step_count = model.spectrum, int(data.lengths.max())
    modes, unexplained = _select_excited_modes(model, step_count, options)
    if not modes:
        raise DeepKoopError(
            f"Its model, with {model.embedding.dimension} states, has no trusted mode. Give more "
            "data, fewer channels, or a model from `fit` with a small `rank`."
        )
    # One trajectory has one limit set, even if a drift dominates its variance.
    if len(data) > 1 and unexplained > options.max_unexplained_variance:
        raise DeepKoopError(
            f"The trusted modes of its model, with {model.embedding.dimension} states, leave "
            f"{unexplained:.0%} of the variance unexplained, so there may be several attractors. "
            "Give fewer channels, or a model from `fit` with a small `rank`."
        )
    # A residual bounds its eigenvalue's error, so it stands for the whole tolerance.
    errors = spectrum.residuals / model.dt / options.max_standard_errors
    estimates = [(complex(spectrum.rates[mode]), float(errors[mode])) for mode in modes]
    # A product is weaker than its factors, or else faster.
    estimates = _drop_products(estimates, options)
    estimates = _drop_products(sorted(estimates, key=lambda x: abs(x[0])), options)
    if len(estimates) > MAX_PRINCIPAL_COUNT:
        raise DeepKoopError(
            f"Its model has at least {len(estimates)} unrelated modes, as a sum of exponentials "
            "fitted to a nonlinear transient does. Give more trajectories, or a model from `fit` "
            "with a small `rank` or `latent_dim`."
        )
    kind, rates = "point", np.array([rate for rate, _ in estimates])
    is_decaying = rates.real < -options.relative_tolerance * rates.imag
    if len(rates) == 1 and abs(rates[0].real) < options.relative_tolerance * rates[0].imag:
        kind, estimates = "cycle", [(1j * rates[0].imag, estimates[0][1])]
    elif not (rates.real * model.dt * step_count < -1).any() and not is_decaying.all():
        raise DeepKoopError("Its modes do not decay, so its trajectories show no attractor.")
    else:
        estimates += [(rate.conjugate(), error) for rate, error in estimates if rate.imag]
    center = model.embedding.decode_states(model.support_points).mean(dim=0, keepdim=True)
    values = torch.tensor([rate for rate, _ in estimates], dtype=torch.cdouble)
    return AttractorSpectrum(kind, center, values, tensors.as_tensor([x[1] for x in estimates]))


def _select_excited_modes(
    model: KoopmanModel, step_count: int, options: MatchOptions
) -> tuple[list[int], float]:
    """Select trusted modes by orthogonal matching pursuit of the observations.

    Returns:
        Their indices, and the fraction of the variance that neither they nor the noise explain.
    """
    spectrum, points = model.spectrum, model.support_points
    # A mode that hardly changes within a trajectory may be the indicator function of a basin.
    is_dynamic = np.abs(spectrum.multipliers - 1) > np.maximum(spectrum.residuals, 1 / step_count)
    is_dynamic &= np.abs(spectrum.multipliers) > ZERO_TOLERANCE
    candidates = np.flatnonzero(spectrum.trusted & is_dynamic & (spectrum.multipliers.imag >= 0))
    values = tensors.multiply_complex(model.dictionary(points), spectrum.vectors[:, candidates])
    channels = model.embedding.decode_states(points)
    scale = tensors.compute_std(channels) * channels.numel() ** 0.5
    residuals = (channels - channels.mean(dim=0)) / scale + 0j
    values, selected = values - values.mean(dim=0), []
    for _ in range(min(MAX_MODE_COUNT, len(candidates))):
        norms = values.norm(dim=0) + ZERO_TOLERANCE
        explained = ((values.mH @ residuals).norm(dim=1) / norms) ** 2
        if explained.max() < options.min_variance_fraction:
            break
        selected.append(int(candidates[explained.argmax()]))
        columns = torch.view_as_real(values[:, explained.argmax()])
        basis = factorize_least_squares(columns).orthonormal_rows + 0j
        values, residuals = (x - basis @ (basis.T @ x) for x in (values, residuals))
    noise = 0.0 if model.noise is None else tensors.as_tensor(model.noise) / scale
    noise_fraction = len(points) * float(torch.as_tensor(noise).square().sum())
    return selected, float(residuals.norm()) ** 2 - noise_fraction


def _drop_products(
    estimates: list[tuple[complex, float]], options: MatchOptions
) -> list[tuple[complex, float]]:
    """Remove each (rate, error) that is a sum of retained earlier ones and their conjugates."""
    retained: list[tuple[complex, float]] = []
    for rate, error in estimates:
        rates = list({x for other, _ in retained for x in (other, other.conjugate())})
        if not is_harmonic(rate, error, rates, options):
            retained.append((rate, error))
    return retained
