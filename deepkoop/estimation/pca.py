"""Linear embeddings by principal component analysis of delay windows (POD, Hankel DMD)."""

import torch
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.exceptions import ArgumentError
from deepkoop.models.embedding import LatentEmbedding, LinearMap
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.tensors import replace_zeros

# A singular value this far below the first is rounding error, even in single-precision data.
MIN_SINGULAR_VALUE_RATIO = 1e-6
# White noise has singular values below this many times their median (Gavish and Donoho, 2014).
NOISE_THRESHOLD = 2.86
# Channels are reduced to this many before they are stacked, which keeps long windows affordable.
MAX_STACKED_CHANNELS = 32
MAX_STACKED_VALUES = 5_000


def fit_pca_embedding(
    buffer: SampleBuffer, indices: Tensor, *, delays: int, rank: int
) -> tuple[LatentEmbedding, int]:
    """Fit the principal components of standardized windows, each scaled to unit RMS.

    Args:
        buffer: The data.
        indices: The latest sample of each window.
        delays: The number of samples before it.
        rank: The maximum number of components.

    Returns:
        The embedding, and the number of components above the noise level.
    """
    channel_count, std = len(buffer.names), buffer.scale
    if (delays + 1) * min(channel_count, MAX_STACKED_CHANNELS) > MAX_STACKED_VALUES:
        raise ArgumentError(
            f"A delay window may hold at most {MAX_STACKED_VALUES:,} values, which `delays`="
            f"{delays} exceeds. Use fewer delays, or downsample the data."
        )
    mean = buffer.support_points.mean(dim=0)
    latest = buffer.values[indices] - mean
    if channel_count <= MAX_STACKED_CHANNELS:
        mixing = torch.diag(1 / std)
    else:
        directions = _compute_components(latest / std, max(rank, MAX_STACKED_CHANNELS))[0]
        mixing = directions[:, : MAX_STACKED_CHANNELS if delays else rank] / std[:, None]
    lags = range(-delays, 1)
    stacked = torch.cat([(buffer.values[indices + lag] - mean) @ mixing for lag in lags], dim=1)
    directions, values = _compute_components(stacked, rank)
    whitening = directions / replace_zeros(values[: directions.shape[1]])
    encoder = (mixing @ whitening.unflatten(0, (delays + 1, -1))).flatten(0, 1)
    decoder = factorize_least_squares(stacked @ whitening).solve_weights(latest)
    # The matrices include the scaling, so the samples only need centering.
    embedding = LatentEmbedding(
        buffer.names,
        delays,
        mean,
        torch.ones_like(std),
        LinearMap(encoder),
        LinearMap(decoder),
        len(decoder),
    )
    return embedding, int((values > NOISE_THRESHOLD * values.median()).sum())


def get_pca_matrices(embedding: LatentEmbedding) -> tuple[Tensor, Tensor]:
    """Return the (lag * channel, component) encoder and the (component, channel) decoder."""
    return embedding.encoder.get_buffer("matrix"), embedding.decoder.get_buffer("matrix")


def truncate_components(embedding: LatentEmbedding, rank: int) -> LatentEmbedding:
    """Return the embedding of the first ``rank`` principal components."""
    encoder, decoder = get_pca_matrices(embedding)
    modules = LinearMap(encoder[:, :rank]), LinearMap(decoder[:rank])
    return LatentEmbedding(
        embedding.names, embedding.delays, embedding.mean, embedding.std, *modules, rank
    )


def _compute_components(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    _, values, directions = torch.linalg.svd(rows / len(rows) ** 0.5, full_matrices=False)
    count = max(1, min(rank, int((values > MIN_SINGULAR_VALUE_RATIO * values[0]).sum())))
    return directions[:count].T, values
