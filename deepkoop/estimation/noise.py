"""Detecting measurement noise, and removing the bias that it causes in a one-step regression.

Noise in the regressors shrinks the coefficients (errors in variables), which looks like damping.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.candidates import Candidate, EmbeddedPairs, fit_candidate
from deepkoop.estimation.cross_validation import ValidationWindows, compute_score
from deepkoop.estimation.dictionary_search import EXACT_ERROR, DictionarySearch
from deepkoop.estimation.differences import is_above_noise_bound
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.pca import get_pca_matrices
from deepkoop.estimation.smoother import MAX_UNKNOWNS, Smoother
from deepkoop.exceptions import AccuracyWarning, emit_warning
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import LatentEmbedding
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.newton import DIFFERENCE_STEP
from deepkoop.numerics.tensors import Array, RowFunction, compute_rms, compute_std, replace_zeros

# In standard deviations. Smaller residuals cause no significant bias.
NEGLIGIBLE_RESIDUAL = 1e-6
# Residuals are clipped at this many times their median.
OUTLIER_FACTOR = 5.0
# Bounds on random residuals: the correlation with the previous one and with that of the nearest
# state, and the median magnitude over the standard deviation, which is 0.67 for normal ones.
MAX_LAG_CORRELATION, MAX_NEIGHBOR_CORRELATION, MIN_MEDIAN_RATIO = 0.85, 0.3, 0.5
# The smoother's cost grows with the cube of the dimension. Above this, instruments replace it.
MAX_SMOOTHED_DIMENSION = 8
# The maximum features in each of two searches. A large model that starts from raw samples would
# keep fitting their noise, so a small one smooths them first.
SMOOTHER_FEATURE_LIMITS = (40, 150)
# The smoother's score sums squared residuals of unit variance. A larger model must save this many.
SMOOTHER_MARGIN = 20.0
# Components that retain a larger fraction of a sample's noise discard too little to measure it.
MAX_RETAINED_NOISE = 0.9


@dataclass(frozen=True)
class NoiseCorrection:
    """A candidate without the bias of measurement noise.

    Attributes:
        noise: (state,) its standard deviation; None if the data showed none.
        unexplained_fraction: The fraction of the motion that neither model nor noise explains.
    """

    candidate: Candidate
    noise: Tensor | None
    unexplained_fraction: float


def correct_noise_bias(
    candidate: Candidate,
    folds: TrajectoryKFold,
    windows: ValidationWindows,
    options: SearchOptions,
    ridge: float | None,
    keep_dictionary: bool,
) -> NoiseCorrection:
    """Return the candidate refitted for measurement noise, if its residuals show any."""
    pairs, flow_map, embedding = candidate.pairs, candidate.flow_map, candidate.pairs.embedding
    residual = compute_rms((pairs.next_states - flow_map(pairs.states)) / pairs.scale)
    motion = compute_rms((pairs.next_states - pairs.states) / pairs.scale)
    unchanged = NoiseCorrection(candidate, None, residual / motion if residual > EXACT_ERROR else 0)
    # Overlapping delay windows share their noise, which then hardly biases the fit.
    if embedding.delays or residual < NEGLIGIBLE_RESIDUAL:
        return unchanged
    typical_residuals = (pairs.next_states - flow_map(pairs.states)).abs().median(dim=0).values
    if is_above_noise_bound(typical_residuals, folds, embedding.encode_trajectory):
        return unchanged
    indices = folds.buffer.subsample_indices(options.pair_budget, before=1, seed=folds.seed)
    if len(indices) < 10 * embedding.dimension:
        return unchanged
    previous, current = (EmbeddedPairs.from_indices(indices + k, folds, embedding) for k in (-1, 0))
    first, second = (step.next_states - flow_map(step.states) for step in (previous, current))
    noise = _estimate_white_noise(flow_map, current.states, first, second, pairs.scale, options)
    is_smoothable = embedding.dimension <= MAX_SMOOTHED_DIMENSION
    if is_smoothable and (noise is not None or is_noise_like(current.states, first, second)):
        smoother = Smoother.from_flow_map(flow_map, embedding, pairs.scale, folds)
        if noise is None:
            # Correlated noise hardly anticorrelates the residuals, but it shows at longer lags.
            smoother = smoother.update_states(flow_map)
            if not smoother.covariance.correlation:
                return unchanged
        correction = _fit_with_smoother(
            smoother, flow_map.dictionary, windows, options, ridge, keep_dictionary
        )
    elif noise is None or _compute_median_ratios(second).quantile(0.25) < MIN_MEDIAN_RATIO:
        # Among many coordinates, some of a model's errors are anticorrelated by chance.
        return unchanged
    else:
        # A sample's prediction from its predecessor is an instrument: it has none of its noise.
        instrumented = replace(current, states=flow_map(previous.states))
        unexplained = max(residual**2 - 2 * compute_rms(noise / pairs.scale) ** 2, 0.0) ** 0.5
        refitted = fit_candidate(flow_map.dictionary, instrumented, windows, ridge)
        correction = NoiseCorrection(refitted, noise, unexplained / motion)
    # Errors are clipped at one standard deviation, so that one diverging forecast cannot dominate.
    new_score, old_score = (
        compute_score(fit.compute_squared_errors(windows).clamp(max=1))
        for fit in (correction.candidate, candidate)
    )
    if new_score > options.max_correction_cost * old_score:
        if noise is None:
            return unchanged  # The correlated residuals were the model's error after all.
        emit_warning(
            "The data are noisy, and correcting for it made the forecasts worse, so the "
            "eigenvalues may show too much damping. Give more data, or a smaller dictionary.",
            AccuracyWarning,
        )
        return replace(correction, candidate=candidate)
    return correction


def estimate_channel_noise(correction: NoiseCorrection, folds: TrajectoryKFold) -> Array | None:
    """Return each channel's noise level. With PCA, it is measured in the discarded components."""
    embedding, buffer, noise = correction.candidate.pairs.embedding, folds.buffer, correction.noise
    if isinstance(embedding, LatentEmbedding):
        indices = buffer.subsample_indices(1_000, before=embedding.delays, seed=folds.seed)
        residuals, next_residuals = (
            buffer.values[i] - embedding.decode_states(embedding.encode_samples(buffer, i))
            for i in (indices, indices + 1)
        )
        encoder, decoder = get_pca_matrices(embedding)
        retained = (encoder[-embedding.channel_count :] * decoder.T).sum(dim=1)
        is_negligible = compute_rms(residuals / buffer.scale) < NEGLIGIBLE_RESIDUAL
        if retained.max() > MAX_RETAINED_NOISE or is_negligible:
            variances = (decoder * embedding.std).square()
            noise = None if noise is None else (noise.square() @ variances).sqrt()
        elif torch.cosine_similarity(residuals, next_residuals, dim=0, eps=0.0).nanmedian() > 0.5:
            noise = None  # Autocorrelated residuals are discarded signal.
        else:
            noise = (residuals.square().mean(dim=0) / (1 - retained)).sqrt()
    return None if noise is None or is_above_noise_bound(noise, folds) else noise.numpy(force=True)


def _estimate_white_noise(
    flow_map: RowFunction,
    states: Tensor,
    first: Tensor,
    second: Tensor,
    scale: Tensor,
    options: SearchOptions,
) -> Tensor | None:
    """Estimate the noise from the anticorrelation of the residuals before and after ``states``."""
    step = DIFFERENCE_STEP / compute_rms(first / scale)
    propagated = (flow_map(states + step * first) - flow_map(states)) / step
    # Noise affects every sample. A few large residuals are model error, whatever their signs.
    magnitudes = torch.maximum(first.abs(), second.abs())
    weights = OUTLIER_FACTOR * magnitudes.median(dim=0).values / magnitudes
    weights = weights.clamp(max=1).nan_to_num(1.0)
    first, second, propagated = weights * first, weights * second, weights * propagated
    correlation = torch.cosine_similarity(propagated, second, dim=0, eps=0.0)
    if not (correlation < -max(options.min_noise_correlation, 3 / len(first) ** 0.5)).any():
        return None
    gain = replace_zeros(propagated.square().sum(dim=0)) / replace_zeros(first.square().sum(dim=0))
    return (-(propagated * second).mean(dim=0) / gain).clamp(min=0).sqrt()


def is_noise_like(states: Tensor, first: Tensor, second: Tensor) -> bool:
    """Whether the (pair, state) residuals before and after ``states`` look random.

    A model's error is a smooth function of the state, and is concentrated where the fit is worst.
    """
    if not (_compute_median_ratios(second) > MIN_MEDIAN_RATIO).all():
        return False
    neighbors = NearestNeighbors(states, compute_std(states)).find_nearest(states, rank=2)[1]
    temporal, spatial = (
        torch.cosine_similarity(other, second, dim=0, eps=0.0).max()
        for other in (first, second[neighbors])
    )
    return bool(temporal < MAX_LAG_CORRELATION and spatial < MAX_NEIGHBOR_CORRELATION)


def _compute_median_ratios(residuals: Tensor) -> Tensor:
    """Return each column's median magnitude over its standard deviation; small for heavy tails."""
    return (residuals.abs().median(dim=0).values / residuals.std(dim=0)).nan_to_num(0.0)


def _fit_with_smoother(
    smoother: Smoother,
    dictionary: Dictionary,
    windows: ValidationWindows,
    options: SearchOptions,
    ridge: float | None,
    keep_dictionary: bool,
) -> NoiseCorrection:
    dimension, fit = (
        len(smoother.scale),
        partial(Smoother.fit_candidate, windows=windows, ridge=ridge),
    )
    is_affordable = dictionary.count_columns(dimension) * dimension <= MAX_UNKNOWNS
    if keep_dictionary and is_affordable:
        refined = fit(smoother, dictionary)
        smoother = smoother.update_states(refined.flow_map)
    else:
        for max_features in SMOOTHER_FEATURE_LIMITS:
            search = DictionarySearch(
                partial(fit, smoother),
                smoother.states,
                max_features=min(max_features, options.max_features, MAX_UNKNOWNS // dimension),
                margin=min(0.5, SMOOTHER_MARGIN / smoother.states.numel()),
            )
            refined = search.select_dictionary()
            smoother = smoother.update_states(refined.flow_map)
    refined = fit(smoother, refined.flow_map.dictionary)
    smoother = smoother.update_states(refined.flow_map)
    refined = replace(refined, pairs=smoother.build_smoothed_pairs())
    if keep_dictionary and not is_affordable:
        # Too large to solve for jointly with the states, it is fitted to a smaller model's states.
        refined = fit_candidate(dictionary, refined.pairs, windows, ridge)
    return NoiseCorrection(refined, smoother.noise, smoother.unexplained_fraction)
