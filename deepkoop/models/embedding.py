"""From observations to a model's state and back: time delays, an encoder and a decoder."""

import math

import torch
from torch import Tensor, nn

from deepkoop.data.angles import Angles
from deepkoop.data.buffer import SUPPORT_POINT_COUNT, SampleBuffer
from deepkoop.data.observations import (
    Shape,
    flatten_observations,
    get_observation_shape,
    shape_observations,
)
from deepkoop.exceptions import DataError, format_list
from deepkoop.numerics.tensors import (
    Array,
    ArrayOrTensor,
    Points,
    RowFunction,
    as_tensor,
    build_identity,
    compute_rms,
    compute_std,
)

# Windows gathered at once. Long windows of many channels are large until they are encoded.
WINDOW_BLOCK_SIZE = 256
# Values of a user's points that are converted to float64 and encoded at once.
POINT_BLOCK_VALUES = 2**22


class StateEmbedding(nn.Module):
    """A delay embedding: the state is the last ``delays + 1`` samples, the latest last.

    Observations are flat rows of channels, except where a method takes a user's ``points``.

    Args:
        names: The channels' names, which also give the observations' shape.
        delays: The number of samples before the latest one.
    """

    # Whether an encoder reduces the stacked samples.
    is_reduced = False
    # Whether the decoder is affine, in the continuous coordinates of any angles.
    is_linear = True
    # The periodic channels.
    angles: Angles = ()

    def __init__(self, names: tuple[str, ...], delays: int = 0) -> None:
        super().__init__()
        self.names, self.delays, self.channel_count = names, delays, len(names)
        self.dimension = len(names) * (delays + 1)

    @property
    def is_identity(self) -> bool:
        """Whether the state is the observation itself."""
        return not (self.delays or self.is_reduced)

    @property
    def observation_shape(self) -> Shape:
        """The shape of one sample; (channel,) for a table."""
        return get_observation_shape(self.names)

    def shape_observations(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Reshape (..., channel) values to (..., *observation_shape)."""
        return shape_observations(values, self.names)

    def contains_windows(self, windows: Tensor) -> Tensor:
        """Return which (..., delays + 1, channel) windows resemble the training data."""
        return windows.new_ones(windows.shape[:-2], dtype=torch.bool)

    def encode_windows(self, windows: Tensor) -> Tensor:
        """Map (..., delays + 1, channel) windows to (..., state)."""
        return windows.flatten(-2)

    def decode_states(self, states: Tensor) -> Tensor:
        """Map (..., state) to the latest sample, (..., channel)."""
        return states[..., -self.channel_count :]

    def project_states(self, states: Tensor, projection: Tensor) -> Tensor:
        """Return ``decode_states(states) @ projection``."""
        return self.decode_states(states) @ projection

    def compute_channel_std(self, states: Tensor) -> Tensor:
        """Return the (channel,) standard deviations of the observations of (point, state)."""
        return compute_std(self.decode_states(states))

    def compute_noise_radius(self, noise: Array, states: Tensor) -> float:
        """Return the RMS noise of a state, in standard deviations, given that of each channel."""
        scale = self.compute_channel_std(states).cpu()
        return compute_rms(as_tensor(noise) / scale) * math.sqrt(self.dimension)

    def constrain_states(self, states: Tensor) -> Tensor:
        """Return the nearest (..., state) states that observations can have."""
        return states

    def constrain_flow_map(self, flow_map: RowFunction) -> RowFunction:
        """Return ``flow_map``, with ``constrain_states`` applied to its input and its output."""
        return flow_map

    def compute_tangent_bases(self, states: Tensor, scale: Tensor) -> Tensor:
        """Return (point, state, direction) bases of their tangent spaces, in units of ``scale``."""
        return build_identity(self.dimension, states).expand(len(states), -1, -1)

    def encode_trajectory(self, samples: Tensor) -> Tensor:
        """Map (..., time, channel) samples to (..., time - delays, state)."""
        return self.encode_windows(samples.unfold(-2, self.delays + 1, 1).mT)

    def encode_samples(self, buffer: SampleBuffer, indices: Tensor) -> Tensor:
        """Return the (index, state) states of the windows that end at ``indices``."""
        blocks = indices.split(WINDOW_BLOCK_SIZE)
        windows = (buffer.gather_windows(block, before=self.delays) for block in blocks)
        return torch.cat([self.encode_windows(block) for block in windows])

    def select_windows(self, points: Points, name: str = "points") -> Array | Tensor:
        """Return a (point, delays + 1, channel) view of a user's observations or histories."""
        values = flatten_observations(points, self.names, name)
        histories = values if values.ndim == 3 else values.reshape(-1, 1, self.channel_count)
        if values.ndim > 3 or histories.shape[1] <= self.delays:
            axes = "*observation_shape" if self.observation_shape[1:] else "state"
            shape = (*values.shape[:-1], *self.observation_shape)
            raise DataError(
                f"`{name}` must be (point, time, {axes}) histories of at least {self.delays + 1} "
                f"samples, the latest last; got shape {shape}. "
                + ("For single samples, fit with delays=0." if self.delays else "Rows also work.")
            )
        return histories[:, -1 - self.delays :]

    def as_windows(self, points: Points, name: str = "points") -> Tensor:
        """Return ``select_windows`` as finite float64 values on the CPU."""
        return _check_finite(self.select_windows(points, name), name)

    def encode_points(self, points: Points, name: str = "points") -> Tensor:
        """Check and encode a user's (point, *shape) samples or (point, time, *shape) histories.

        The state of a window that is unlike the training data is NaN.
        """
        histories, blocks = self.select_windows(points, name), []
        size = max(1, POINT_BLOCK_VALUES // ((self.delays + 1) * self.channel_count))
        for start in range(0, max(1, len(histories)), size):
            windows = _check_finite(histories[start : start + size], name, start)
            states, mask = self.encode_windows(windows), self.contains_windows(windows)
            blocks.append(states if mask.all() else states.where(mask[:, None], torch.nan))
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def compute_support_points(self, buffer: SampleBuffer) -> Tensor:
        """Return (point, state) states distributed evenly over the region that the data visit."""
        if not self.delays:
            return self.encode_windows(buffer.support_points[:, None])
        indices = buffer.subsample_indices(SUPPORT_POINT_COUNT, before=self.delays, after=0)
        return self.encode_samples(buffer, indices)


class LatentEmbedding(StateEmbedding):
    """Standardizes each window and encodes it. Input and output may be on any device.

    Args:
        names: The channels' names.
        delays: The number of samples before the latest one.
        mean: (channel,) subtracted from each sample.
        std: (channel,) by which each sample is then divided.
        encoder: Maps (batch, (delays + 1) * channel) to (batch, dimension), in its own dtype.
        decoder: Maps (batch, dimension) to the latest standardized sample, in its own dtype.
        dimension: The latent dimension.
        max_error: The largest ``compute_errors`` of a window that resembles the training data.
    """

    is_reduced = True
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        names: tuple[str, ...],
        delays: int,
        mean: Tensor,
        std: Tensor,
        encoder: nn.Module,
        decoder: nn.Module,
        dimension: int,
        max_error: float = math.inf,
    ) -> None:
        super().__init__(names, delays)
        self.encoder, self.decoder, self.dimension = encoder, decoder, dimension
        self.is_linear, self.max_error = isinstance(decoder, LinearMap), max_error
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def encode_windows(self, windows: Tensor) -> Tensor:
        standardized = (windows.to(self.mean) - self.mean).div_(self.std)
        return _apply_module(self.encoder, standardized.flatten(-2)).to(windows.device)

    def decode_states(self, states: Tensor) -> Tensor:
        standardized = _apply_module(self.decoder, states.to(self.mean))
        return torch.addcmul(self.mean, standardized, self.std).to(states.device)

    def compute_errors(self, windows: Tensor) -> Tensor:
        """Return the (...,) RMS reconstruction errors of the last samples, in units of ``std``."""
        errors = self.decode_states(self.encode_windows(windows)) - windows[..., -1, :]
        return (errors / self.std.to(errors.device)).square().mean(dim=-1).sqrt()

    def contains_windows(self, windows: Tensor) -> Tensor:
        if self.max_error == math.inf:
            return super().contains_windows(windows)
        return self.compute_errors(windows) <= self.max_error

    def project_states(self, states: Tensor, projection: Tensor) -> Tensor:
        if not isinstance(self.decoder, LinearMap):
            return super().project_states(states, projection)
        # Composing the matrices avoids forming all the channels.
        return states @ (self.decoder.matrix * self.std @ projection) + self.mean @ projection


class LinearMap(nn.Module):
    """A linear encoder or decoder: multiplies rows by a fixed (input, output) ``matrix``."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, rows: Tensor) -> Tensor:
        return rows @ self.matrix


def _check_finite(histories: Array | Tensor, name: str, first_row: int = 0) -> Tensor:
    windows = as_tensor(histories, f"`{name}`").cpu()
    if not windows.abs().sum().isfinite():
        rows = ((~windows.abs().sum(dim=(1, 2)).isfinite()).nonzero()[:, 0] + first_row).tolist()
        raise DataError(f"`{name}` must be finite; rows {format_list(rows)} hold NaN or inf.")
    return windows


def _apply_module(module: nn.Module, values: Tensor) -> Tensor:
    """Apply a module to the last axis of float64 values, in the dtype of its parameters."""
    dtype = next(module.parameters(), values).dtype
    outputs: Tensor = module(values.reshape(-1, values.shape[-1]).to(dtype))
    return outputs.double().reshape(*values.shape[:-1], outputs.shape[-1])
