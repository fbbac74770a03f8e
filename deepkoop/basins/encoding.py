"""Analyzing encoded trajectories, where observations are too wide or too curved to work on."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.result import Basins
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import DataError
from deepkoop.models.chained_embedding import ChainedEmbedding
from deepkoop.models.embedding import POINT_BLOCK_VALUES, StateEmbedding
from deepkoop.numerics.tensors import Array, as_tensor


def requires_encoding(embedding: StateEmbedding) -> bool:
    """Whether the decoder is nonlinear, or gives images or very many channels."""
    is_wide = len(embedding.observation_shape) > 1 or isinstance(embedding, ChainedEmbedding)
    return embedding.is_reduced and not embedding.angles and (is_wide or not embedding.is_linear)


def build_state_names(dimension: int) -> tuple[str, ...]:
    """Return the names of an encoded state's coordinates."""
    return tuple(f"z{index + 1}" for index in range(dimension))


@torch.no_grad()
def encode_trajectories(data: Trajectories, embedding: StateEmbedding) -> Trajectories:
    """Return the states of the trajectories that are longer than the delays, in bounded memory."""
    delays = embedding.delays
    size = max(1, POINT_BLOCK_VALUES // ((delays + 1) * embedding.channel_count))

    def encode_run(samples: Array) -> Tensor:
        blocks = (samples[k : k + size + delays] for k in range(0, len(samples) - delays, size))
        return torch.cat([embedding.encode_trajectory(as_tensor(block)) for block in blocks])

    if not (runs := [encode_run(samples) for samples in data.runs if len(samples) > delays]):
        raise DataError(
            f"`data` must have a trajectory of over {delays} samples, the model's delays; the "
            f"longest has {data.lengths.max()}."
        )
    return Trajectories(runs, data.dt, build_state_names(embedding.dimension), periods=False)


def decode_basins(basins: Basins, embedding: StateEmbedding, data: Trajectories) -> Basins:
    """Return the basins of ``data``, given those of ``encode_trajectories(data, embedding)``."""

    def decode_states(states: Tensor) -> Array:
        return embedding.shape_observations(embedding.decode_states(states).numpy(force=True))

    labels = np.full(len(data), -1)
    labels[data.lengths > embedding.delays] = basins.labels
    attractors = (replace(x, points=decode_states(x.limit_set.states)) for x in basins.attractors)
    saddles = (replace(x, point=decode_states(x.limit_set.states[0])) for x in basins.saddles)
    basins = replace(basins, attractors=tuple(attractors), saddles=tuple(saddles))
    return replace(basins, labels=labels, names=embedding.names)
