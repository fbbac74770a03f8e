"""Models of encoded samples, as models of the observations."""

from dataclasses import replace

import torch
from torch import Tensor

from deepkoop.models.angle_models import Model, replace_arguments
from deepkoop.models.embedding import LatentEmbedding, StateEmbedding
from deepkoop.numerics.least_squares import RANK_TOLERANCE
from deepkoop.numerics.tensors import Array, multiply_complex

# The number of states on which the modes are fitted, and of values that are decoded at once.
MODE_POINT_COUNT, BLOCK_VALUES = 1_500, 2**20


class ChainedEmbedding(StateEmbedding):
    """Encodes each sample alone, and then embeds the window of codes.

    Args:
        frame_embedding: Maps one sample to its code, and back.
        base: The embedding of the codes, which has the delays.
        noise_radius: The measurement noise in the state, as in ``DiscreteDynamics``.
    """

    is_reduced = True

    def __init__(
        self, frame_embedding: LatentEmbedding, base: StateEmbedding, noise_radius: float = 0.0
    ) -> None:
        super().__init__(frame_embedding.names, base.delays)
        self.frame_embedding, self.base, self.noise_radius = frame_embedding, base, noise_radius
        self.dimension = base.dimension
        self.is_linear = frame_embedding.is_linear and base.is_linear

    def contains_windows(self, windows: Tensor) -> Tensor:
        is_known = self.frame_embedding.contains_windows(windows[..., None, :]).all(dim=-1)
        return is_known & self.base.contains_windows(self._encode_frames(windows))

    def encode_windows(self, windows: Tensor) -> Tensor:
        return self.base.encode_windows(self._encode_frames(windows))

    def encode_trajectory(self, samples: Tensor) -> Tensor:
        return self.base.encode_trajectory(self._encode_frames(samples))

    def decode_states(self, states: Tensor) -> Tensor:
        return self.frame_embedding.decode_states(self.base.decode_states(states))

    def project_states(self, states: Tensor, projection: Tensor) -> Tensor:
        return self.frame_embedding.project_states(self.base.decode_states(states), projection)

    def compute_channel_std(self, states: Tensor) -> Tensor:
        stride = 1 + len(states) * self.channel_count // (4 * BLOCK_VALUES)
        return super().compute_channel_std(states[::stride])

    def compute_noise_radius(self, noise: Array, states: Tensor) -> float:
        return self.noise_radius

    def _encode_frames(self, samples: Tensor) -> Tensor:
        return self.frame_embedding.encode_windows(samples[..., None, :])


def attach_embedding(model: Model, embedding: StateEmbedding, noise: Array | None = None) -> Model:
    """Return a model of the same states, which ``embedding`` maps to other observations.

    The modes are the least-squares expansion of those observations in the eigenfunctions.

    Args:
        model: The model, on the CPU.
        embedding: Its new embedding.
        noise: (channel,) the measurement noise of the new observations, if the model has any.
    """
    states = model.support_points[:: 1 + len(model.support_points) // MODE_POINT_COUNT]
    values = multiply_complex(model.dictionary(states), model.spectrum.vectors)
    inverse = torch.linalg.pinv(values.nan_to_num(), rtol=RANK_TOLERANCE**0.75).T
    modes = inverse.new_zeros(embedding.channel_count, inverse.shape[1])
    size = max(16, BLOCK_VALUES // embedding.channel_count)
    for block, rows in zip(states.split(size), inverse.split(size), strict=True):
        modes += multiply_complex(embedding.decode_states(block).T, rows)
    spectrum = replace(model.spectrum, modes=modes.T.contiguous().numpy())
    changes: dict[str, object] = {"embedding": embedding, "spectrum": spectrum}
    return replace_arguments(model, changes if model.noise is None else changes | {"noise": noise})
