"""The trainable part of a model: an encoder, an operator and a decoder on standardized data."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain

import torch
from torch import Tensor, nn

from deepkoop.data.angles import Angles, encode_angles
from deepkoop.data.observations import Shape
from deepkoop.data.pairs import TrajectoryBatch
from deepkoop.models.latent_operators import EDMDOperator
from deepkoop.models.operators import KoopmanOperator
from deepkoop.models.outputs import ModelOutput
from deepkoop.numerics.moments import prepend_ones
from deepkoop.numerics.tensors import compute_rms, compute_std

# Latent directions with a smaller fraction of the largest variance are float32 rounding error.
DECODER_TOLERANCE = 1e-11


class Standardizer(nn.Module):
    """Turns a batch in the user's units into the input of the networks and the losses.

    Angles become continuous coordinates, every column is standardized, and each sample is stacked
    with its ``delays`` predecessors on the first observation axis.

    Args:
        batch: Windows from which the statistics are taken. The pixels of an image share one scale,
            so that the noise of a constant background is not amplified.
        delays: The number of samples before the latest one.
        angles: The periodic channels.
    """

    mean: Tensor
    std: Tensor
    control_mean: Tensor
    control_std: Tensor

    def __init__(self, batch: TrajectoryBatch, delays: int, angles: Angles) -> None:
        super().__init__()
        self.delays, self.angles = delays, angles
        samples = encode_angles(batch.observations[batch.mask].double(), angles)
        self.sample_shape: Shape = tuple(samples.shape[1:])
        samples, controls = samples.flatten(1), batch.controls[batch.mask].double()
        std = compute_std(samples)
        if len(self.sample_shape) > 1:
            std = torch.full_like(std, compute_rms(samples - samples.mean(dim=0)) or 1.0)
        self.register_buffer("mean", samples.mean(dim=0))
        self.register_buffer("std", std)
        self.register_buffer("control_mean", controls.mean(dim=0))
        self.register_buffer("control_std", compute_std(controls) if controls.numel() else std[:0])

    @property
    def window_shape(self) -> Shape:
        """The shape of the encoder's input and of the decoder's output."""
        return ((self.delays + 1) * self.sample_shape[0], *self.sample_shape[1:])

    def forward(self, batch: TrajectoryBatch, dtype: torch.dtype) -> TrajectoryBatch:
        samples = encode_angles(batch.observations, self.angles).flatten(2)
        # Subtracting in float32 would lose the digits of float64 data with a large offset.
        mean = self.mean.to(torch.promote_types(samples.dtype, dtype))
        samples = (samples - mean).div_(self.std.to(mean)).to(dtype)
        windows = samples.unfold(1, self.delays + 1, 1).mT.flatten(2)
        controls = self.standardize_controls(batch.controls[:, self.delays :]).to(dtype)
        mask = batch.mask[:, self.delays :]
        return TrajectoryBatch(windows.unflatten(2, self.window_shape), controls, mask)

    def standardize_controls(self, controls: Tensor) -> Tensor:
        """Return (..., control) controls in standard deviations from their mean."""
        return (controls - self.control_mean) / self.control_std

    def restore_units(self, windows: Tensor) -> Tensor:
        """Invert the standardization of (..., (delays + 1) * coordinate) flat windows."""
        samples = windows.unflatten(-1, (self.delays + 1, len(self.mean)))
        return torch.addcmul(self.mean, samples.to(self.mean), self.std).flatten(-2)


class LeastSquaresDecoder(nn.Module):
    """An affine decoder that is solved for, with (1 + latent, output) ``weights``."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights)

    def forward(self, latents: Tensor) -> Tensor:
        return latents @ self.weights[1:] + self.weights[0]


class KoopmanAutoencoder(nn.Module):
    """An encoder, an operator on its latent vectors and a decoder, each in its own dtype."""

    def __init__(
        self,
        standardizer: Standardizer,
        encoder: nn.Module,
        decoder: nn.Module,
        operator: KoopmanOperator,
        latent_dim: int,
    ) -> None:
        super().__init__()
        self.standardizer, self.latent_dim = standardizer, latent_dim
        self.encoder, self.decoder, self.operator = encoder, decoder, operator

    @property
    def window_size(self) -> int:
        """The number of values that the encoder takes."""
        return math.prod(self.standardizer.window_shape)

    def standardize_batch(self, batch: TrajectoryBatch) -> TrajectoryBatch:
        """Return the input of ``forward``, on this module's device, given the user's units."""
        batch = TrajectoryBatch(*(x.to(self.standardizer.mean.device) for x in batch))
        standardized: TrajectoryBatch = self.standardizer(batch, get_dtype(self.encoder))
        return standardized

    def encode_windows(self, windows: Tensor) -> Tensor:
        """Map (..., window_size) standardized values to (..., latent)."""
        latents = apply_network(self.encoder, windows.reshape(-1, *self.standardizer.window_shape))
        return latents.reshape(*windows.shape[:-1], self.latent_dim)

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Map (..., latent) vectors to (..., window_size) standardized values."""
        windows = apply_network(self.decoder, latents.reshape(-1, self.latent_dim))
        return windows.reshape(*latents.shape[:-1], self.window_size)

    def advance_latents(self, latents: Tensor, controls: Tensor) -> Tensor:
        """Map (start, latent) and standardized (start, step, control) to (start, step, latent)."""
        return _compute_rollout(self.operator, latents, controls)

    def forward(self, batch: TrajectoryBatch, stride: int = 1) -> ModelOutput:
        """Encode every ``stride``-th standardized sample, advance the first, and decode both."""
        latents = self.encode_windows(batch.observations[:, ::stride].flatten(2))
        if isinstance(operator := self.operator, EDMDOperator) and self.training:
            operator = operator.fit_pairs(*select_pairs(latents, batch))
        predicted = _compute_rollout(operator, latents[:, 0], batch.controls[:, :-1])
        predicted = predicted[:, stride - 1 :: stride]
        windows = self.decode_latents(torch.cat([latents, predicted.to(latents)], dim=1))
        windows = windows.to(batch.observations).unflatten(2, self.standardizer.window_shape)
        reconstructions, predictions = windows.tensor_split([latents.shape[1]], dim=1)
        return ModelOutput(latents, latents, predicted, predictions, reconstructions, operator)

    @property
    def has_solved_parts(self) -> bool:
        """Whether the operator or the decoder is solved for by least squares."""
        is_solved = isinstance(self.operator, EDMDOperator)
        return is_solved or isinstance(self.decoder, LeastSquaresDecoder)

    @torch.no_grad()
    def solve_parts(self, batches: Iterable[TrajectoryBatch]) -> None:
        """Fit a least-squares operator and decoder to standardized batches."""
        pairs, moments = [], []
        for batch in batches if self.has_solved_parts else ():
            latents = self.encode_windows(windows := batch.observations.flatten(2))
            pairs.append(select_pairs(latents, batch))
            if isinstance(self.decoder, LeastSquaresDecoder):
                inputs = prepend_ones(latents[batch.mask].double())
                moments.append(inputs.T @ torch.cat([inputs, windows[batch.mask].double()], dim=1))
                moments = [torch.stack(moments).sum(dim=0)]
        if isinstance(self.operator, EDMDOperator):
            columns = map(torch.cat, zip(*pairs, strict=True))
            self.operator.weights = self.operator.fit_pairs(*columns).weights
        if isinstance(self.decoder, LeastSquaresDecoder):
            gram, cross_gram = moments[0].tensor_split([1 + self.latent_dim], dim=1)
            inverse = torch.linalg.pinv(gram.nan_to_num(), rtol=DECODER_TOLERANCE, hermitian=True)
            self.decoder.weights = inverse @ cross_gram


def select_pairs(latents: Tensor, batch: TrajectoryBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the latent vectors, the controls and the next vectors of a batch's snapshot pairs."""
    mask = batch.mask[:, 1:]
    return latents[:, :-1][mask], batch.controls[:, :-1][mask].to(latents), latents[:, 1:][mask]


@contextmanager
def set_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Put a module in training or evaluation mode, and restore each submodule's mode afterward."""
    modes = [(part, part.training) for part in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


def get_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype of a module's first floating-point tensor; float64 if it has none."""
    tensors = chain(module.parameters(), module.buffers())
    return next((x.dtype for x in tensors if x.is_floating_point()), torch.float64)


def apply_network(network: nn.Module, inputs: Tensor) -> Tensor:
    """Apply a module in its dtype. Under mixed precision, the result has that dtype too."""
    dtype = get_dtype(network)
    outputs: Tensor = network(inputs.to(dtype)).to(dtype)
    return outputs


def _compute_rollout(operator: KoopmanOperator, latents: Tensor, controls: Tensor) -> Tensor:
    """Apply an operator in full precision: a half-precision step near the identity is rounded."""
    has_tensors = next(chain(operator.parameters(), operator.buffers()), None) is not None
    dtype, device = get_dtype(operator) if has_tensors else latents.dtype, latents.device.type
    is_mixed = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_mixed else nullcontext():
        return operator.compute_rollout(latents.to(dtype), controls.to(dtype))
