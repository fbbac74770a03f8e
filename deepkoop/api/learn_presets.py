"""The methods of ``learn``: each checks its options and builds a LightningModule with its data."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch

from deepkoop.api.match import check_same_dimension, fit_system
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.pca import fit_pca_embedding, get_pca_matrices
from deepkoop.exceptions import ArgumentError, DataError
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.pins import Pins
from deepkoop.models.dictionaries import Neural
from deepkoop.models.expansion import compute_rollout
from deepkoop.numerics.tensors import Points, as_tensor, compute_rms
from deepkoop.training.dictionaries.data import MINIBATCH_SIZE, PairDataModule, PairSampler
from deepkoop.training.dictionaries.forecast import ForecastModule, Projection
from deepkoop.training.dictionaries.joint_edmd import JointEDMDModule
from deepkoop.training.dictionaries.module import DictionaryModule
from deepkoop.training.dictionaries.shared_eigenfunctions import (
    SharedEigenfunctionModule,
    find_shared_modes,
)
from deepkoop.validation import check_choice, check_integer, check_positive

# Above this number of pairs, "auto" uses only minibatches.
MAX_FULL_BATCH_PAIRS = 10_000
# Each optimizer's fraction of minibatch epochs, on small data. From random weights, L-BFGS finds a
# minimum whose linear forecasts are several times worse than those after Adam's stochastic steps.
MINIBATCH_FRACTIONS = {"auto": 0.8, "lbfgs": 0.0, "adam": 1.0}
# For each of two systems: a few pairs for every weight.
MAX_PAIRS_PER_SYSTEM = 1_500
# The lag in time constants of the fastest mode. At shorter lags, any smooth function has a small
# residual.
LAG_TIME_CONSTANTS = 0.5
# Limits that keep training within a few GB.
MAX_WEIGHTS, MAX_GAUSS_NEWTON_WEIGHTS = 1_000_000, 4_000
MAX_FORECAST_VALUES, MAX_SIMILARITY_FEATURES = 5_000, 30
# Channels that are too many for a batch to determine their operator are replaced by these.
PRINCIPAL_COMPONENT_COUNT = 48


def build_forecast_module(
    data: Trajectories,
    seed: int,
    device: torch.device,
    hidden: Sequence[int] = (48, 48),
    outputs: int = 22,
    horizon: int = 10,
    optimizer: str = "auto",
    rounds: int = 30,
) -> DictionaryModule:
    """Build the method "forecast". See ``learn`` for the arguments."""
    network, projection = _build_network(outputs, hidden, data.dimension, MAX_WEIGHTS), None
    fraction = MINIBATCH_FRACTIONS[check_choice("optimizer", optimizer, MINIBATCH_FRACTIONS)]
    max_features = (MINIBATCH_SIZE if fraction else MAX_FULL_BATCH_PAIRS) // 2
    max_features = min(max_features, (data.sample_count - len(data)) // 3)
    is_wide = check_integer("horizon", horizon) * data.dimension > MAX_FORECAST_VALUES
    is_wide |= network.count_columns(data.dimension) > max_features
    if is_wide and data.dimension > 2 * PRINCIPAL_COMPONENT_COUNT:
        data, projection = _project_channels(data, seed)
    if horizon * data.dimension > MAX_FORECAST_VALUES:
        raise ArgumentError(
            f"`horizon` times {data.dimension:,} states must be at most {MAX_FORECAST_VALUES:,}; "
            f"got horizon={horizon:,}. Reduce it; if the data are (state, time), transpose them."
        )
    datamodule = PairDataModule([data], [1], MAX_FULL_BATCH_PAIRS, seed, device, horizon)
    is_large = len(datamodule.samplers[0].start_indices) > MAX_FULL_BATCH_PAIRS
    datamodule.minibatch_epochs = rounds if is_large and fraction else int(fraction * rounds)
    _check_pair_count(datamodule, network.count_columns(data.dimension))
    network = _initialize_network(network, datamodule.samplers, seed)
    if projection:
        scale = torch.full_like(network.scale, compute_rms(network.scale))
        network = network.replace_arguments(scale=scale)
    return ForecastModule(datamodule, network, rounds, projection)


def build_principal_module(
    source: Trajectories,
    target: Trajectories,
    seed: int,
    device: torch.device,
    pins: tuple[Points, Points] | None = None,
    hidden: Sequence[int] = (20, 20),
    rounds: int = 24,
) -> DictionaryModule:
    """Build the method "principal". See ``learn`` for the arguments."""
    check_same_dimension(source, target)
    network = _build_network(1, hidden, source.dimension, MAX_GAUSS_NEWTON_WEIGHTS)
    checked_pins = None if pins is None else Pins.from_argument(pins, source.dimension)
    datasets = {"source": source, "target": target}
    systems = [fit_system(x, name=name, seed=seed, device=device) for name, x in datasets.items()]
    modes = find_shared_modes(*systems)
    lag_time = LAG_TIME_CONSTANTS / max(abs(mode.rates.mean) for mode in modes)
    lags = [_select_lag(data, lag_time) for data in datasets.values()]
    denoised = list(map(_denoise_trajectories, datasets.values(), systems, lags))
    datamodule = PairDataModule(denoised, lags, MAX_PAIRS_PER_SYSTEM, seed, device)
    _check_pair_count(datamodule, 1 + source.dimension + network.hidden[-1])
    # One seed draws the same weights for both systems; only the scaling depends on the data.
    networks = [_initialize_network(network, [sampler], seed) for sampler in datamodule.samplers]
    return SharedEigenfunctionModule(datamodule, systems, modes, networks, checked_pins, rounds)


def build_joint_module(
    source: Trajectories,
    target: Trajectories,
    seed: int,
    device: torch.device,
    hidden: Sequence[int] = (16, 16, 16),
    outputs: int = 5,
    similarity: float = 0.0,
    rounds: int = 30,
) -> DictionaryModule:
    """Build the method "full_spectrum". See ``learn`` for the arguments."""
    check_same_dimension(source, target)
    network = _build_network(outputs, hidden, source.dimension, MAX_WEIGHTS)
    size, dt_ratio = network.count_columns(source.dimension), source.dt / target.dt
    weight = check_positive("similarity", similarity, allow_zero=True)
    if weight and (size > MAX_SIMILARITY_FEATURES or not math.isclose(dt_ratio, 1, rel_tol=1e-6)):
        raise ArgumentError(
            f"`similarity` needs equal `dt` and at most {MAX_SIMILARITY_FEATURES} features; got "
            f"dt {source.dt:.6g} and {target.dt:.6g}, and {size} features. Give similarity=0."
        )
    datamodule = PairDataModule([source, target], [1, 1], MAX_PAIRS_PER_SYSTEM, seed, device)
    _check_pair_count(datamodule, size)
    network = _initialize_network(network, datamodule.samplers, seed)
    return JointEDMDModule(datamodule, network, rounds, weight)


Presets = dict[str, Callable[..., DictionaryModule]]
# The first method of each is the default.
ONE_SYSTEM: Presets = {"forecast": build_forecast_module}
TWO_SYSTEMS: Presets = {"principal": build_principal_module, "full_spectrum": build_joint_module}


def _build_network(outputs: int, hidden: Sequence[int], dimension: int, max_weights: int) -> Neural:
    network = Neural(outputs, hidden)
    widths = [dimension, *network.hidden, network.outputs]
    if (count := sum((inputs + 1) * units for inputs, units in pairwise(widths))) > max_weights:
        raise ArgumentError(
            f"This method trains at most {max_weights:,} weights; {network} has {count:,} on "
            f"{dimension:,} states. Reduce `hidden`; if the data are (state, time), transpose them."
        )
    return network


def _project_channels(data: Trajectories, seed: int) -> tuple[Trajectories, Projection]:
    """Return the trajectories of the leading principal components, and that projection."""
    buffer = SampleBuffer.from_trajectories(data, seed=seed)
    indices = buffer.subsample_indices(MINIBATCH_SIZE, after=0, seed=seed)
    components = fit_pca_embedding(buffer, indices, delays=0, rank=PRINCIPAL_COMPONENT_COUNT)[0]
    encoder, decoder = get_pca_matrices(components)
    # Components of unit variance would amplify the noise in the last ones.
    matrix = encoder * (decoder / buffer.scale).norm(dim=1)
    runs = [((as_tensor(run) - components.mean) @ matrix).numpy() for run in data.runs]
    projection = Projection(components.mean, buffer.scale, buffer.scale[:, None] * matrix)
    return Trajectories(runs, data.dt, periods=False), projection


def _initialize_network(network: Neural, samplers: Sequence[PairSampler], seed: int) -> Neural:
    """Return a network with random weights and the samplers' scaling, on their device."""
    points = torch.cat([sampler.buffer.support_points for sampler in samplers])
    return network.adapt(points, seed=seed).to(points.device)


def _select_lag(data: Trajectories, lag_time: float) -> int:
    """Return the number of steps nearest to ``lag_time``, up to half a typical trajectory."""
    typical_steps = np.average(data.lengths - 1, weights=data.lengths)
    return max(1, min(round(lag_time / data.dt), int(typical_steps / 2 + 0.5)))


def _denoise_trajectories(data: Trajectories, system: FittedSystem, lag: int) -> Trajectories:
    """Replace noisy trajectories by rollouts of the noise-corrected flow map from their samples.

    On noisy pairs, a network lowers both the training and the validation loss by becoming flat
    where the data are dense. That is unrelated to the dynamics, and makes the map worse.
    """
    if not system.model.noise_radius:
        return data
    buffer = SampleBuffer.from_trajectories(data)
    states = buffer.values[buffer.subsample_indices(2 * MAX_PAIRS_PER_SYSTEM, after=lag)]
    return data.replace_runs(compute_rollout(system.flow_map, states, lag))


def _check_pair_count(datamodule: PairDataModule, feature_count: int) -> None:
    count = min(batch.indices.shape[1] for batch in datamodule.full_batches)
    count = min(count, MINIBATCH_SIZE) if datamodule.is_minibatch_epoch else count
    if count < 2 * feature_count:
        raise DataError(
            f"A batch has {count:,} distinct snapshot pairs, too few to fit {feature_count:,} "
            "features. Give more trajectories or a smaller network, or use dk.fit without learning."
        )
