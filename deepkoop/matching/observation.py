"""How one side of a map is observed: from observations to the matched state, and back."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.trajectories import Trajectories
from deepkoop.models.embedding import POINT_BLOCK_VALUES, StateEmbedding
from deepkoop.numerics.tensors import Array, as_tensor

# The windows from which the reconstruction error is estimated.
MAX_WINDOW_COUNT = 300


@dataclass(frozen=True)
class ObservationModel:
    """An embedding whose state is minimal, with the error of its decoder.

    Attributes:
        embedding: Maps observations, with continuous angles, to the state.
        error: (channel,) the RMS reconstruction error that measurement noise does not explain.
    """

    embedding: StateEmbedding
    error: Tensor

    @classmethod
    def from_trajectories(
        cls, embedding: StateEmbedding, data: Trajectories, noise: Array | None
    ) -> "ObservationModel":
        """Measure the error on evenly spaced windows of data with the (channel,) ``noise``."""
        size, counts = embedding.delays + 1, (data.lengths - embedding.delays).clip(0)
        positions = np.unique(np.linspace(0, counts.sum() - 1, MAX_WINDOW_COUNT).astype(int))
        indices = counts.cumsum().searchsorted(positions, side="right")
        squares = torch.zeros(embedding.channel_count, dtype=torch.float64)
        for index, start in zip(
            indices, positions - (counts.cumsum() - counts)[indices], strict=True
        ):
            window = as_tensor(data.runs[index][start : start + size])
            squares += (
                embedding.decode_states(embedding.encode_windows(window[None]))[0] - window[-1]
            ) ** 2
        variance = squares / len(positions)
        excess = variance if noise is None else variance - as_tensor(noise).flatten() ** 2
        # That difference is resolved only to the standard error of the variance.
        return cls(embedding, excess.maximum(variance * (2 / len(positions)) ** 0.5).sqrt())

    def encode_points(self, points: Tensor, name: str = "points") -> Tensor:
        """Map (..., channel) samples or, with delays, (point, time, channel) histories to states.

        The state of an observation that is unlike the training data is NaN.
        """
        embedding = self.embedding
        if embedding.delays:
            windows = torch.as_tensor(embedding.select_windows(points, name))
        else:
            windows = points.reshape(-1, 1, embedding.channel_count)
        blocks = windows.split(max(1, POINT_BLOCK_VALUES // windows.shape[1:].numel()))
        states = torch.cat(
            [
                embedding.encode_windows(x).where(embedding.contains_windows(x)[:, None], torch.nan)
                for x in blocks
            ]
        )
        return (
            states if embedding.delays else states.reshape(*points.shape[:-1], embedding.dimension)
        )

    def decode_states(self, states: Tensor) -> Tensor:
        """Map (..., state) to (..., channel), keeping NaN rows."""
        is_known = states.isfinite().all(dim=-1, keepdim=True)
        return self.embedding.decode_states(states.where(is_known, 0.0)).where(is_known, torch.nan)

    def decode_errors(self, states: Tensor, errors: Tensor) -> Tensor:
        """Map the (..., state) errors of states to those of their (..., channel) observations."""
        observations, variance = self.decode_states(states), self.error.square()
        for direction in torch.eye(states.shape[-1], dtype=states.dtype):
            variance = (
                variance + (self.decode_states(states + direction * errors) - observations) ** 2
            )
        return variance.sqrt()
