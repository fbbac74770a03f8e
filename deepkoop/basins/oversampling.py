"""One-step models of oversampled data, from a fit to every k-th sample.

A smooth disturbance, such as turbulence, balances the attraction within one short step, so a
one-step regression finds none. Attraction shows only at lags beyond the disturbance's correlation.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.result import Basins
from deepkoop.basins.tails import MAX_STATE_COUNT
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.edmd import fit_edmd
from deepkoop.estimation.pca import get_pca_matrices
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.exceptions import DeepKoopError
from deepkoop.models.embedding import LatentEmbedding, LinearMap, StateEmbedding
from deepkoop.models.expansion import FlowMap, simulate_steps
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.tensors import compute_rms, compute_std, draw_normal

ROOT_ITERATIONS = 20
# The decay is measured again over the lag in which the model forecasts this many e-foldings.
LAG_E_FOLDINGS = 0.3


def refine_time_step(
    model: KoopmanModel, data: Trajectories, stride: int, jitter: float
) -> KoopmanModel:
    """Return a model of ``data`` whose ``stride`` steps equal one step of ``model``.

    The two agree within about ``jitter`` standard deviations of the support points.

    Raises:
        DeepKoopError: If ``model`` is unvalidated, or its flow map has no such root.
    """
    if model.validation is None or model.fold_flow_maps is None:
        raise DeepKoopError(f"`data` has too few samples for a stride of {stride}.")
    dictionary, points, scale = model.dictionary, model.support_points, model.support_points.std(0)
    states = torch.cat([points, points + jitter * scale * draw_normal(*points.shape)])
    flow_map = _compute_root(model.flow_map, states, stride)
    folds = [FlowMap(dictionary, weights[0]) for weights in model.fold_flow_maps.weights]
    weights = torch.stack([_compute_root(fold, states, stride).weights for fold in folds])
    errors = simulate_steps(flow_map, points, stride) - model.flow_map(points)
    if not compute_rms(errors / compute_std(points)) < model.validation.error:
        raise DeepKoopError(f"The flow map over {stride} steps determines no one-step map.")
    embedding = _expand_embedding(model.embedding, stride)
    statistics = SufficientStatistics.from_trajectories(dictionary, data, embedding, points)
    edmd = fit_edmd(dictionary, statistics, embedding, points, data.dt, model.ridge)
    validation = replace(model.validation, horizon=stride * model.validation.horizon)
    parts = embedding, flow_map, edmd.koopman_operator, edmd.spectrum, points, model.ridge
    return KoopmanModel(*parts, model.noise, validation, FlowMap(dictionary, weights[:, None]))


def correct_decay_rates(basins: Basins, data: Trajectories) -> Basins:
    """Correct each attractor's slowest rate by the decay that the data show over a long lag.

    A smooth disturbance weakens the apparent decay at every finite lag, so the correction is also
    added to the rate's error.
    """
    dynamics, attractors = basins.dynamics, list(basins.attractors)
    buffer, embedding = SampleBuffer.from_trajectories(data), dynamics.embedding
    for index, attractor in enumerate(basins.attractors):
        limit_set, is_member = attractor.limit_set, torch.as_tensor(basins.labels == index)
        if attractor.kind == "other" or not limit_set.is_modeled or not len(limit_set.rates):
            continue
        max_lag = (int(data.lengths.max()) - embedding.delays) // 4
        lag = max(1, min(round(LAG_E_FOLDINGS / limit_set.decay_rate), max_lag))
        starts = buffer.subsample_indices(MAX_STATE_COUNT, before=embedding.delays, after=lag)
        if not len(starts := starts[is_member[buffer.trajectory_indices[starts]]]):
            continue
        initial, final = (embedding.encode_samples(buffer, starts + k) for k in (0, lag))
        neighbors = NearestNeighbors(limit_set.states, dynamics.scale)
        forecast, observed = (
            (states - limit_set.states[neighbors.find_nearest(states)[1]]) / dynamics.scale
            for states in (simulate_steps(dynamics.flow_map, initial, lag), final)
        )
        slope = float((forecast * observed).nansum() / forecast.square().nansum())
        # A slope below the standard error of one sample's shows only that the decay is faster.
        shift = np.log(max(slope, len(starts) ** -0.5)) / (lag * data.dt)
        is_slowest = attractor.rates.real == attractor.rates[0].real
        errors = np.hypot(attractor.rate_errors, shift * is_slowest)
        rates = attractor.rates + min(shift, 0.0) * is_slowest
        attractors[index] = replace(attractor, rates=rates, rate_errors=errors)
    return replace(basins, attractors=tuple(attractors))


def _compute_root(flow_map: FlowMap, states: Tensor, stride: int) -> FlowMap:
    """Solve ``root^stride = flow_map`` on ``states`` by Richardson iteration from an Euler step."""
    dictionary, targets = flow_map.dictionary, flow_map(states)
    norms = (features := dictionary(states)).norm(dim=0)
    inverse = torch.linalg.pinv(features / norms) / norms[:, None]
    root = FlowMap(dictionary, inverse @ (states + (targets - states) / stride))
    for _ in range(ROOT_ITERATIONS):
        errors = (targets - simulate_steps(root, states, stride)).nan_to_num(0, 0, 0)
        root = FlowMap(dictionary, root.weights + inverse @ errors / stride)
    return root


def _expand_embedding(embedding: StateEmbedding, stride: int) -> StateEmbedding:
    """Return the embedding that reads every ``stride``-th sample of a longer window."""
    if not embedding.delays:
        return embedding
    if not isinstance(embedding, LatentEmbedding):
        raise DeepKoopError(f"A {type(embedding).__name__} with delays cannot have a stride.")
    delays, dimension = stride * embedding.delays, embedding.dimension
    encoder = torch.zeros(delays + 1, embedding.channel_count, dimension, dtype=torch.float64)
    encoder[::stride] = get_pca_matrices(embedding)[0].unflatten(0, (embedding.delays + 1, -1))
    modules = LinearMap(encoder.flatten(0, 1)), embedding.decoder
    return LatentEmbedding(
        embedding.names, delays, embedding.mean, embedding.std, *modules, dimension
    )
