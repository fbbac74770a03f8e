"""The validation errors and the spectrum of a network's current weights."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from deepkoop.data.buffer import MAX_VALUES, SUPPORT_POINT_COUNT, SampleBuffer
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.data.window_split import WindowSplit
from deepkoop.data.windows import WindowSampler
from deepkoop.estimation.cross_validation import MAX_ERROR
from deepkoop.estimation.edmd import solve_operator
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.residual_dmd import compute_spectrum
from deepkoop.estimation.stability import are_data_bounded
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.exceptions import DeepKoopWarning
from deepkoop.models.angle_embedding import AngleEmbedding
from deepkoop.models.angle_models import attach_angles
from deepkoop.models.autoencoder import KoopmanAutoencoder, LeastSquaresDecoder, set_mode
from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.controlled import compute_control_points
from deepkoop.models.dictionaries import Custom, Dictionary
from deepkoop.models.embedding import LatentEmbedding, LinearMap
from deepkoop.models.error_paths import measure_errors
from deepkoop.models.latent_operators import EDMDOperator
from deepkoop.models.model import KoopmanModel
from deepkoop.models.network_model import NetworkAnalysis, build_network_model
from deepkoop.models.network_parts import FrozenNetwork, build_model_parts
from deepkoop.models.outputs import ValidationResult
from deepkoop.models.spectrum import Spectrum
from deepkoop.numerics.devices import CPU, move_to_device
from deepkoop.numerics.least_squares import compress_rows
from deepkoop.numerics.moments import prepend_ones
from deepkoop.numerics.sampling import subsample_by_grid_cell
from deepkoop.numerics.tensors import draw_normal

# The number of pairs to which least-squares parts are fitted: of a final model, and of a snapshot.
FINAL_PAIR_COUNT, SNAPSHOT_PAIR_COUNT = 200_000, 10_000
# For each of those pairs, the number of values that may be read, and of validation forecast steps.
VALUES_PER_PAIR, STEPS_PER_PAIR = 200, 0.25
# The rank of the DMD baseline of wider data.
MAX_DMD_RANK = 96
# Data with more channels are not copied to test whether they are bounded.
MAX_BUFFER_CHANNELS = MAX_VALUES // 2_000


def iterate_batches(
    network: KoopmanAutoencoder, sampler: WindowSampler, pair_count: int
) -> Iterator[TrajectoryBatch]:
    """Yield standardized windows that are evenly spaced, with about ``pair_count`` pairs in all."""
    window_count = math.ceil(pair_count / (sampler.length - 1 - sampler.delays))
    indices = sampler.space_indices(window_count, VALUES_PER_PAIR * pair_count)
    return map(network.standardize_batch, sampler.iterate_batches(indices))


@torch.no_grad()
def analyze_network(
    network: KoopmanAutoencoder, split: WindowSplit, pair_count: int = FINAL_PAIR_COUNT
) -> NetworkAnalysis:
    """Validate a network, and then fit its least-squares parts to all the data."""
    with set_mode(network, training=False):
        network.solve_parts(iterate_batches(network, split.training_pairs, pair_count))
        validation, is_incremental = _validate_network(FrozenNetwork(network), split, pair_count)
        network.solve_parts(iterate_batches(network, split.all_pairs, pair_count))
    spectrum, points = _compute_spectrum(network, split, min(pair_count, FINAL_PAIR_COUNT // 5))
    is_bounded = split.data.dimension <= MAX_BUFFER_CHANNELS and are_data_bounded(
        SampleBuffer.from_trajectories(split.data)
    )
    prefers_linear = validation.linear < validation.error
    analysis = NetworkAnalysis(
        spectrum, points, validation, prefers_linear, is_bounded, is_incremental
    )
    return _add_calibration(analysis, network, split)


def _add_calibration(
    analysis: NetworkAnalysis, network: KoopmanAutoencoder, split: WindowSplit
) -> NetworkAnalysis:
    """Add the sample of the validation data from which forecast intervals are calibrated."""
    data = split.validation_data
    if not data.control_names:
        embedding = build_model_parts(network, data.names)[0]
        return replace(analysis, calibration=CalibrationWindows.from_trajectories(data, embedding))
    points = compute_control_points(split.data)
    analysis = replace(analysis, control_names=data.control_names, control_points=points)
    with warnings.catch_warnings(action="ignore", category=DeepKoopWarning):
        errors = measure_errors(build_network_model(network, data.names, analysis), data)
    return replace(analysis, error_paths=errors)


def _validate_network(
    frozen: FrozenNetwork, split: WindowSplit, pair_count: int
) -> tuple[ValidationResult, bool]:
    """Return the validation errors, and whether they are those of an incremental flow map."""
    network = frozen.network
    dmd, channel_count = _fit_dmd(network, split), len(network.standardizer.mean)

    def forecast_rollout(is_incremental: bool, batch: TrajectoryBatch) -> Tensor:
        windows = [batch.observations[:, 0].flatten(1)]
        for controls in batch.controls[:, :-1].split(1, dim=1):
            latents = network.encode_windows(windows[-1])
            offset = windows[-1] - network.decode_latents(latents) if is_incremental else 0
            latents = network.advance_latents(latents, controls)[:, 0]
            windows.append(network.decode_latents(latents) + offset)
        return torch.stack(windows[1:], dim=1)

    def forecast_linear(model: KoopmanAutoencoder, batch: TrajectoryBatch) -> Tensor:
        latents = model.encode_windows(batch.observations[:, 0].flatten(1))
        return model.decode_latents(model.advance_latents(latents, batch.controls[:, :-1]))

    forecasters: list[Callable[[TrajectoryBatch], Tensor]] = [
        partial(forecast_rollout, False),
        lambda batch: forecast_linear(network, batch),
        lambda batch: forecast_linear(dmd, batch),
        lambda batch: batch.observations[:, :1].flatten(2),
        *[partial(forecast_rollout, True)] * (not frozen.is_reduced),
    ]
    squares = []
    for batch in iterate_batches(network, split.validation, int(STEPS_PER_PAIR * pair_count)):
        targets = batch.observations[:, 1:].flatten(2)[..., -channel_count:]
        errors = torch.stack([f(batch)[..., -channel_count:] - targets for f in forecasters])
        errors = errors.nan_to_num(MAX_ERROR).clamp(-MAX_ERROR, MAX_ERROR)
        squares.append(errors.square().mean(dim=-1)[:, batch.mask[:, 1:]])
    error, linear, baseline, no_change, *others = torch.cat(squares, 1).mean(dim=1).sqrt().tolist()
    # An incremental map never removes noise, so it needs a clear gain.
    is_incremental = bool(others) and others[0] < error / 2
    error = others[0] if is_incremental else error
    return ValidationResult(split.horizon, error, linear, baseline, no_change), is_incremental


def _fit_dmd(network: KoopmanAutoencoder, split: WindowSplit) -> KoopmanAutoencoder:
    """Return the linear model of the latest sample; of a randomized basis if that is wide."""
    standardizer, batch = network.standardizer, network.standardize_batch(split.probe)
    samples = batch.observations[:, 0].flatten(1)[:, -len(standardizer.mean) :].double()
    directions = draw_normal(len(samples), min(samples.shape[1], MAX_DMD_RANK)).to(samples)
    basis = torch.linalg.qr(samples.T @ directions).Q
    basis = nn.functional.pad(basis, (0, 0, network.window_size - len(basis), 0))
    encoder, rank = nn.Sequential(nn.Flatten(), LinearMap(basis)), basis.shape[1]
    (operator := EDMDOperator()).build_parameters(rank, batch.controls.shape[-1], 1.0)
    dmd = KoopmanAutoencoder(standardizer, encoder, LinearMap(basis.T), operator.to(basis), rank)
    dmd.solve_parts([batch])
    return dmd


def _compute_spectrum(
    network: KoopmanAutoencoder, split: WindowSplit, pair_count: int
) -> tuple[Spectrum, Tensor]:
    """Return the trained operator's eigenpairs, tested on the data, and the support points."""
    embedding, flow_map, operator = build_model_parts(network, split.data.names)
    frozen, standardizer, pairs = operator.frozen, network.standardizer, []
    network = frozen.network
    for batch in iterate_batches(network, split.all_pairs, pair_count):
        latents = network.encode_windows(windows := batch.observations.flatten(2)).double()
        if controls := batch.controls[:, :1].shape[-1]:  # Their effect is no residual.
            inputs = batch.controls[:, :1], batch.controls.new_zeros(len(latents), 1, controls)
            forced, free = (network.advance_latents(latents[:, 0], x)[:, 0] for x in inputs)
            latents[:, 1] -= forced - free
        states = latents if frozen.is_reduced else standardizer.restore_units(windows)
        pairs.append(torch.cat([prepend_ones(latents), states], dim=-1).cpu())
    rows, size = torch.cat(pairs).nan_to_num(0, 0, 0), 1 + network.latent_dim
    # The modes need an affine decoder, and the tests of trust a nonlinear dictionary.
    base = embedding.base if isinstance(embedding, AngleEmbedding) else embedding
    dictionary: Dictionary = flow_map.dictionary
    if frozen.is_reduced:
        network.decoder = decoder = LeastSquaresDecoder(rows[0, :0])
        network.solve_parts(iterate_batches(network, split.all_pairs, SNAPSHOT_PAIR_COUNT))
        decoder.weights = decoder.weights[:, -len(standardizer.mean) :]
        statistics = standardizer.mean, standardizer.std
        base = LatentEmbedding(base.names, base.delays, *statistics, decoder, decoder, size - 1)
        dictionary = Custom(nn.Identity(), state=False)
    base, dictionary = move_to_device(base, CPU), move_to_device(dictionary, CPU)
    measured = SufficientStatistics(compress_rows(rows.flatten(1)), len(rows))
    # Least squares on the operator's own predictions gives it in an orthonormal basis.
    modeled = measured.rows.clone().unflatten(1, (2, -1))
    modeled[:, 1, :size] = modeled[:, 0, :size] @ operator.compute_matrix().cpu().nan_to_num(
        0, 0, 0
    )
    modeled_statistics = SufficientStatistics(modeled.flatten(1), len(rows))
    linear = solve_operator(dictionary, modeled_statistics, base.dimension)
    dt, points = split.data.dt, subsample_by_grid_cell(rows[:, 0, size:], SUPPORT_POINT_COUNT)
    spectrum = compute_spectrum(linear, dictionary, measured, base, dt, SearchOptions(), ridge=0.0)
    model = KoopmanModel(base, flow_map, linear, spectrum, points, 0.0)
    return attach_angles(model, embedding.names, embedding.angles).spectrum, points
