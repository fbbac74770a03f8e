"""Fitting the Koopman operator of a system with process noise."""

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.pairs import SnapshotPairs
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation import slow_modes
from deepkoop.estimation.candidates import EmbeddedPairs, fit_candidate
from deepkoop.estimation.cross_validation import ValidationWindows
from deepkoop.estimation.edmd import solve_operator
from deepkoop.estimation.noise_levels import estimate_noise_levels, sample_indices
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.pca import fit_pca_embedding, get_pca_matrices
from deepkoop.estimation.regression import compress_training_folds
from deepkoop.estimation.residual_dmd import compute_spectrum
from deepkoop.estimation.search import RANKS, HyperparameterSearch
from deepkoop.estimation.slow_modes import SLOW_MODE_COUNT, LagEstimate, SlowSeries
from deepkoop.estimation.statistics import SufficientStatistics, lift_pairs
from deepkoop.estimation.vamp import VampSearch
from deepkoop.models.dictionaries import Dictionary, Identity
from deepkoop.models.embedding import LatentEmbedding, LinearMap, StateEmbedding
from deepkoop.models.expansion import BasisExpansion, FlowMap
from deepkoop.models.operators import LeastSquaresOperator
from deepkoop.models.outputs import ValidationResult
from deepkoop.models.residuals import MIN_Z_SCORE
from deepkoop.models.spectrum import ROUNDING_TOLERANCE, Spectrum, compute_step_change
from deepkoop.models.stochastic import (
    LagAnalysis,
    SlowSubspace,
    StochasticModel,
    StochasticSpectrum,
)
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.subspaces import compute_dominant_subspace
from deepkoop.numerics.tensors import (
    Array,
    compute_rms,
    compute_std,
    space_geometrically,
)

# The pairs that score dictionaries.
PAIR_BUDGET = 30_000
# The score's folds interleave blocks of the data, so that each has every rarely left set.
BLOCK_COUNT, FOLD_COUNT = 40, 4
# Components are ordered, and coordinates weighted, at these fractions of the data's time scale.
COMPONENT_LAG_FRACTION, METRIC_LAG_FRACTION = 1 / 32, 1 / 2
# A coordinate's weight in the metric is at least this, and smaller differences are not tried.
MIN_WEIGHT, MIN_WEIGHT_RATIO = 0.02, 1.5
# A combination of features whose squares sum to less than this over all pairs is dropped. Unlike
# a ridge, which adds to every decay rate, that leaves a projection.
MIN_SUM_OF_SQUARES = 1e-3
REPORTED_MODE_COUNT = 6
# The Chapman-Kolmogorov test has this many horizons, up to this many of the slowest timescale.
HORIZON_COUNT, HORIZON_TIMESCALES = 8, 2.0


def fit_stochastic_model(
    search: HyperparameterSearch, data: Trajectories, windows: ValidationWindows
) -> StochasticModel:
    """Return the EDMD model of ``data``, with the dictionary and lag that its slow modes need."""
    folds, options, ridge = search.folds, search.options, search.ridge or 0.0
    buffer, embedding = folds.buffer, _fit_embedding(search)
    states, points = _encode_buffer(buffer, embedding), embedding.compute_support_points(buffer)
    if search.dictionary:
        dictionary = search.dictionary.adapt(points, seed=folds.seed)
    else:
        dictionary = _select_dictionary(folds, states, points, embedding.delays, options)
    dictionary.count_columns(embedding.dimension)
    statistics = SufficientStatistics.from_trajectories(dictionary, data, embedding, points)
    plain = _solve_truncated(dictionary, statistics, embedding.dimension, ridge)

    matrix = plain.reduced_matrix
    right, left = compute_dominant_subspace(matrix, min(SLOW_MODE_COUNT, len(matrix)))
    values = BasisExpansion(dictionary, plain.basis @ torch.cat([right, left], dim=1))(states)
    past_counts = buffer.past_counts - embedding.delays
    functions, duals = (half.contiguous() for half in values.chunk(2, dim=1))
    series = SlowSeries(functions, duals, past_counts, buffer.future_counts)
    fraction = int(((past_counts >= 0) & (buffer.future_counts > 0)).sum()) / statistics.pair_count
    estimates = slow_modes.estimate_lags(series, (left.T @ matrix @ right).cpu(), fraction)
    index = slow_modes.select_lag(estimates)
    selected = estimates[index]

    # The slow functions change by this much, and the fast ones keep their least-squares solution.
    change = right @ (selected.matrix - estimates[0].matrix).to(right) @ left.T
    features = statistics.split_columns(dictionary, embedding.dimension)[0]
    transition = plain.transition + change @ (features @ plain.basis).T @ features
    factors = plain.basis, transition, plain.output_matrix, plain.squared_singular_values
    operator = LeastSquaresOperator(*factors)
    spectrum = compute_spectrum(
        operator, dictionary, statistics, embedding, data.dt, options, ridge=ridge
    )
    longer = estimates[index + 1 :]
    spectrum, modes = _verify_spectrum(spectrum, selected, longer, statistics.pair_count, options)
    flow_map = FlowMap(dictionary, operator.basis @ (transition @ operator.output_matrix))
    fold_flow_maps, validation = _validate_model(
        flow_map, embedding, folds, windows, ridge, statistics.pair_count, options
    )
    noise, process_noise = estimate_noise_levels(flow_map, embedding, buffer, states)
    subspace = SlowSubspace((plain.basis @ right).cpu(), selected.matrix, selected.replicates)
    analysis = _analyze_lags(series, estimates, selected, modes, data.dt)
    parts = embedding, flow_map, operator, spectrum, points, ridge, noise, validation
    return StochasticModel(*parts, fold_flow_maps, process_noise, None, subspace, analysis)


def _encode_buffer(buffer: SampleBuffer, embedding: StateEmbedding) -> Tensor:
    """Return each sample's state. One with too short a history gets that of the first full one."""
    if embedding.is_identity:
        return buffer.values
    is_complete = buffer.past_counts >= embedding.delays
    indices = torch.arange(len(is_complete)).where(is_complete, is_complete.int().argmax())
    return embedding.encode_samples(buffer, indices)


def _select_lag_pairs(
    folds: TrajectoryKFold, states: Tensor, delays: int, fraction: float
) -> SnapshotPairs:
    """Return pairs a fraction of the time scale apart, whose delay windows do not overlap."""
    buffer = folds.buffer
    available = int(buffer.future_counts[buffer.past_counts >= delays].median())
    lag = max(1, min(delays + max(1, round(fraction * folds.time_scale)), available))
    indices = sample_indices(buffer, PAIR_BUDGET, delays, lag)
    blocks = torch.arange(len(indices)) * BLOCK_COUNT // len(indices)
    return SnapshotPairs(states[indices], states[indices + lag], blocks % FOLD_COUNT)


def _fit_embedding(search: HyperparameterSearch) -> StateEmbedding:
    """Return the channels, or their principal components rotated into order of persistence."""
    buffer, delays, options = search.folds.buffer, search.delays or 0, search.options
    embedding = StateEmbedding(buffer.names, delays)
    is_narrow = embedding.dimension <= options.max_unreduced_channels
    if search.rank is None and (search.dictionary or is_narrow):
        return embedding
    indices = sample_indices(buffer, options.pair_budget, delays, 1)
    rank = search.rank or RANKS[-1]
    reduced, signal_rank = fit_pca_embedding(buffer, indices, delays=delays, rank=rank)
    states = _encode_buffer(buffer, reduced)
    pairs = _select_lag_pairs(search.folds, states, delays, COMPONENT_LAG_FRACTION)
    covariance = torch.cov(torch.cat([pairs.states, pairs.next_states], dim=1).T)
    covariance = covariance[: reduced.dimension, reduced.dimension :]
    if not (count := search.rank and reduced.dimension):
        # A weak component may be the slowest one. White noise has a norm of about ``chance``.
        chance = (reduced.dimension / len(pairs.states)) ** 0.5
        persistent = (covariance.norm(dim=1) > MIN_Z_SCORE * chance).nonzero()[:, 0].tolist()
        count = min(max(signal_rank, 1 + max(persistent, default=0)), reduced.dimension)
    rotation = torch.linalg.svd(covariance[:count, :count]).U
    encoder, decoder = get_pca_matrices(reduced)
    maps = LinearMap(encoder[:, :count] @ rotation), LinearMap(rotation.T @ decoder[:count])
    return LatentEmbedding(buffer.names, delays, reduced.mean, reduced.std, *maps, count)


def _select_dictionary(
    folds: TrajectoryKFold, states: Tensor, points: Tensor, delays: int, options: SearchOptions
) -> Dictionary:
    # The operator advances one step, and a longer lag would hide the dictionary's error there.
    pairs = _select_lag_pairs(folds, states, delays, 0.0)
    distant = _select_lag_pairs(folds, states, delays, METRIC_LAG_FRACTION)
    # Centers are wasted along a coordinate that does not persist, so one metric shrinks those.
    current, later = (x - x.mean(dim=0) for x in (distant.states, distant.next_states))
    explained = factorize_least_squares(current).orthonormal_rows.T @ later
    weights = (explained.norm(dim=0) / later.norm(dim=0)).nan_to_num().clamp(MIN_WEIGHT, 1)
    units = [scale := compute_std(points)]
    if weights.max() > MIN_WEIGHT_RATIO * weights.min():
        units.append(scale / weights)
    # The support points reach the barriers between sets, and the others follow the density.
    typical = pairs.states[:: 1 + len(pairs.states) // len(points)]
    search = VampSearch(pairs, torch.cat([points, typical]), units, options.max_features)
    return search.select_dictionary()


def _solve_truncated(
    dictionary: Dictionary, statistics: SufficientStatistics, dimension: int, ridge: float
) -> LeastSquaresOperator:
    operator = solve_operator(dictionary, statistics, dimension)
    values = operator.squared_singular_values
    is_kept = values * statistics.pair_count > MIN_SUM_OF_SQUARES * dictionary.bounded
    factors = operator.basis[:, is_kept], operator.transition[is_kept], operator.output_matrix
    return LeastSquaresOperator(*factors, values[is_kept]).apply_ridge(ridge)


def _verify_spectrum(
    spectrum: Spectrum,
    selected: LagEstimate,
    longer: list[LagEstimate],
    pair_count: int,
    options: SearchOptions,
) -> tuple[Spectrum, Array]:
    """Return the spectrum slowest first with errors and trust, and its slow modes' indices."""
    order = slow_modes.find_eigenvalue_order(
        spectrum.multipliers, slow_modes.sort_eigenvalues(spectrum.multipliers)
    )
    multipliers = spectrum.multipliers[order]
    positions = slow_modes.find_eigenvalue_order(multipliers, selected.multipliers)
    errors, biases = np.full((2, len(order)), np.nan)
    biases[positions] = selected.estimate_bias(longer)
    # The replicates are optimistic where few transitions decide a rate, so the error is at least
    # that of a two-state jump process with the same eigenvalue.
    floors = np.sqrt((1 - np.abs(selected.multipliers) ** 2).clip(0) / pair_count)
    errors[positions] = np.hypot(
        selected.errors.clip(floors), np.nan_to_num(biases[positions], posinf=0)
    )
    changes = compute_step_change(torch.as_tensor(multipliers)).numpy()
    trusted = np.isfinite(biases) & (errors <= options.max_eigenvalue_error * changes)
    with np.errstate(divide="ignore", invalid="ignore"):
        rate_errors = errors / np.abs(multipliers) / spectrum.dt
    if abs(multipliers[0] - 1) < ROUNDING_TOLERANCE:
        trusted[0], rate_errors[0] = True, 0.0
    verified = StochasticSpectrum(
        multipliers,
        spectrum.residuals[order],
        trusted,
        spectrum.shares[order],
        spectrum.modes[order],
        spectrum.vectors[:, order],
        spectrum.dt,
        rate_errors=rate_errors,
    )
    return verified, np.argsort(positions)[1 : 1 + REPORTED_MODE_COUNT]


def _validate_model(
    flow_map: FlowMap,
    embedding: StateEmbedding,
    folds: TrajectoryKFold,
    windows: ValidationWindows,
    ridge: float,
    pair_count: int,
    options: SearchOptions,
) -> tuple[FlowMap, ValidationResult]:
    """Cross-validate forecasts on a subsample, which also gives the flow map's uncertainty."""
    dictionary, dimension = flow_map.dictionary, embedding.dimension
    indices = sample_indices(folds.buffer, options.pair_budget, embedding.delays, 1)
    pairs = EmbeddedPairs.from_indices(indices, folds, embedding)
    matrix = lift_pairs(dictionary, pairs.states, pairs.next_states)
    *operators, pooled = (
        _solve_truncated(
            dictionary,
            SufficientStatistics(rows * len(matrix) ** 0.5, len(matrix)),
            dimension,
            ridge,
        )
        for rows in compress_training_folds(matrix, pairs.folds, windows.fold_count)
    )
    weights = torch.stack([x.compute_matrix() @ x.output_matrix for x in (*operators, pooled)])
    features = dictionary(windows.encode_histories(embedding)[:, 0])
    forecasts = [
        x.forecast_states(f, windows.horizon) for x, f in zip(operators, features, strict=True)
    ]
    errors = (
        windows.evaluate_flow_maps(FlowMap(dictionary, weights[:-1, None]), embedding),
        windows.compute_squared_errors(torch.stack(forecasts)[:, None], embedding),
        fit_candidate(Identity(), pairs, windows).compute_squared_errors(windows),
        windows.evaluate_persistence(),
    )
    validation = ValidationResult(windows.horizon, *(compute_rms(x.sqrt()) for x in errors))
    # The model has more pairs than the subsample, so its own folds would deviate by less.
    deviations = (weights[:-1, None] - weights[-1]) * (len(matrix) / pair_count) ** 0.5
    return FlowMap(dictionary, flow_map.weights + deviations), validation


def _analyze_lags(
    series: SlowSeries, estimates: list[LagEstimate], selected: LagEstimate, modes: Array, dt: float
) -> LagAnalysis:
    multipliers = np.array([np.where(x.is_resolved, x.multipliers, np.nan) for x in estimates])
    errors = np.array([x.errors for x in estimates])
    with np.errstate(divide="ignore", invalid="ignore"):
        rates, errors = np.log(multipliers) / dt, errors / np.abs(multipliers) / dt
    decay = 1 - np.abs(selected.multipliers[modes]).max(initial=0.0)
    longest = min(int(HORIZON_TIMESCALES / max(decay, 1e-9)), int(series.future_counts.max()))
    horizons = np.unique(space_geometrically(max(longest, 2), HORIZON_COUNT))
    horizons = horizons[[series.has_enough_pairs(selected.offset, x) for x in horizons.tolist()]]
    correlations, spreads = slow_modes.measure_correlations(series, selected, horizons)
    lags = np.array([x.offset + 1 for x in estimates])
    columns = (x[:, modes] for x in (rates, errors, correlations, spreads))
    rates, errors, correlations, spreads = columns
    return LagAnalysis(selected.offset + 1, lags, rates, errors, horizons, correlations, spreads)
