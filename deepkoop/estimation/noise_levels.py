"""The levels of measurement noise and of process noise in a stochastic system's channels."""

import torch
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import MIN_PAIRS
from deepkoop.estimation.instruments import fit_instrumented_flow_map
from deepkoop.estimation.noise import NEGLIGIBLE_RESIDUAL
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap
from deepkoop.models.residuals import ResidualVariances
from deepkoop.numerics.tensors import Array, build_identity

MAX_TRIPLES, MAX_DECODED_VALUES = 30_000, 2_000_000
MAX_REGRESSED_CHANNELS = 512
# A channel is white if its one-step error has this fraction of its variance.
MIN_WHITE_FRACTION = 0.99
# A channel is redundant if the others leave less than this fraction of its one-step error. That
# rest is its noise if its autocorrelation is below the second value.
MAX_REDUNDANT_FRACTION, MAX_WHITE_CORRELATION = 0.25, 0.15


def sample_indices(buffer: SampleBuffer, budget: int, before: int, after: int) -> Tensor:
    """Return evenly spaced samples with that many before and after, at the data's own density."""
    indices = ((buffer.past_counts >= before) & (buffer.future_counts >= after)).nonzero()[:, 0]
    count = min(budget, len(indices))
    return indices[torch.arange(count) * len(indices) // max(count, 1)]


def estimate_noise_levels(
    flow_map: FlowMap, embedding: StateEmbedding, buffer: SampleBuffer, states: Tensor
) -> tuple[Array | None, Array]:
    """Return the channels' measurement noise, if any, and the process noise of one step."""
    budget, decode = (
        min(MAX_TRIPLES, MAX_DECODED_VALUES // len(buffer.names)),
        embedding.decode_states,
    )
    indices = sample_indices(buffer, budget, embedding.delays, 2)
    # Snapshot pairs cannot separate the two, and delay windows share their measurement noise.
    if len(indices) < MIN_PAIRS or embedding.delays:
        indices = sample_indices(buffer, budget, embedding.delays, 1)
        errors = buffer.values[indices + 1] - decode(flow_map(states[indices]))
        return None, errors.square().mean(dim=0).sqrt().numpy(force=True)
    triples = states[indices[:, None] + torch.arange(3)]
    flow_map = fit_instrumented_flow_map(flow_map.dictionary, triples)
    variances = ResidualVariances.from_triples(flow_map, triples, decode)
    # The components that the embedding discards have no persistence.
    discarded = (buffer.values[indices] - decode(triples[:, 0])).square().mean(dim=0)
    # A channel that the state does not predict at all holds only measurement noise.
    is_unpredicted = variances.total > MIN_WHITE_FRACTION * decode(triples[:, 2]).var(dim=0)
    noise = (variances.total.where(is_unpredicted, variances.measurement) + discarded).sqrt()
    if 1 < len(buffer.names) <= MAX_REGRESSED_CHANNELS:
        residuals, is_white = _regress_channels(buffer, indices)
        is_redundant = residuals.square() < MAX_REDUNDANT_FRACTION * variances.total
        noise = residuals.where(is_white & is_redundant, noise)
    noise = noise * (noise > NEGLIGIBLE_RESIDUAL * buffer.scale)
    process_noise = (variances.dynamic * ~is_unpredicted).sqrt().numpy(force=True)
    return noise.numpy(force=True) if noise.any() else None, process_noise


def _regress_channels(buffer: SampleBuffer, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's RMS residual given the other channels, and whether that is white.

    Among redundant sensors, this measures noise that is too weak to show beside process noise.
    """
    mean = buffer.values[indices].mean(dim=0)
    current, following = ((buffer.values[indices + k] - mean) / buffer.scale for k in (0, 1))
    ridge = NEGLIGIBLE_RESIDUAL**2 * build_identity(len(mean), mean)
    precision = torch.linalg.inv(current.T @ current / len(current) + ridge)
    first, second = (x @ precision / precision.diagonal() for x in (current, following))
    correlations = torch.cosine_similarity(first, second, dim=0, eps=0.0)
    return first.std(dim=0) * buffer.scale, correlations.abs() < MAX_WHITE_CORRELATION
