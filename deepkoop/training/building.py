"""Assembling a network from a user's parts, whose shapes are checked on a batch of the data."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deepkoop.data.observations import Shape
from deepkoop.data.window_split import WindowSplit
from deepkoop.exceptions import ArgumentError
from deepkoop.models.autoencoder import KoopmanAutoencoder, Standardizer, get_dtype, set_mode
from deepkoop.models.latent_operators import (
    LatentOperator,
    LinearOperator,
    ModuleOperator,
    StateDependentOperator,
)
from deepkoop.models.networks import (
    ConvolutionalDecoder,
    ConvolutionalEncoder,
    LazyNetwork,
    ResidualMLP,
)
from deepkoop.models.operators import KoopmanOperator
from deepkoop.validation import check_integer

DEFAULT_LATENT_DIM, MAX_LATENT_DIM = 16, 2_000
# Unlike any likely size of another axis, so that a transposed result is noticed.
PROBE_SIZE = 7


def build_network(
    split: WindowSplit,
    encoder: nn.Module | None,
    decoder: nn.Module | None,
    operator: nn.Module | None,
    latent_dim: int | None,
) -> KoopmanAutoencoder:
    """Return the network of these parts, with a default for each that is None.

    Raises:
        ArgumentError: If a part is not a module, or its shapes do not fit the data or the others.
    """
    for name, part in {"encoder": encoder, "decoder": decoder, "operator": operator}.items():
        if part is not None and not isinstance(part, nn.Module):
            raise ArgumentError(f"`{name}` must be a torch.nn.Module instance; got {part!r:.80}.")
    if encoder is not None and encoder is decoder:
        raise ArgumentError("`encoder` and `decoder` must be two modules; got the same one.")
    standardizer = Standardizer(split.probe, split.delays, split.data.angles)
    batch = standardizer(split.probe, torch.float64)
    indices = torch.arange(PROBE_SIZE) % len(batch.mask)
    windows, controls = batch.observations[indices, 0], batch.controls[indices, :1]
    frames_shape = (split.delays + 1, *standardizer.sample_shape)
    is_image = len(standardizer.sample_shape) in (2, 3)

    if latent_dim is not None:
        latent_dim = check_integer("latent_dim", latent_dim)
    elif isinstance(operator, StateDependentOperator):
        latent_dim = operator.required_dim
    if (latent_dim or 0) > MAX_LATENT_DIM:
        raise ArgumentError(f"`latent_dim` must be at most {MAX_LATENT_DIM:,}; got {latent_dim:,}.")
    if encoder is None:
        encoder = ConvolutionalEncoder() if is_image else ResidualMLP()
    _build_layers(encoder, frames_shape, (latent_dim or DEFAULT_LATENT_DIM,))
    latents = _probe_part("encoder", encoder, encoder, windows)
    latent_dim = latent_dim or (latents.shape[-1] if latents.ndim > 1 else 1)
    _check_shape("encoder", windows, latents, (latent_dim,))

    if decoder is None:
        decoder = ConvolutionalDecoder() if is_image else ResidualMLP()
    _build_layers(decoder, (latent_dim,), frames_shape)
    decoded = _probe_part("decoder", decoder, decoder, latents)
    if decoded.shape != (PROBE_SIZE, math.prod(frames_shape)):
        _check_shape("decoder", latents, decoded, standardizer.window_shape)

    if operator is None:
        operator = LinearOperator()
    if not isinstance(operator, KoopmanOperator):
        operator = ModuleOperator(operator)
    if isinstance(operator, LatentOperator) and not operator.latent_dim:
        operator.build_parameters(latent_dim, controls.shape[-1], split.step_length)
    if isinstance(operator, LatentOperator) and operator.control_count != controls.shape[-1]:
        raise ArgumentError(
            f"`operator` was built for {operator.control_count} controls, and the data have "
            f"{controls.shape[-1]}. Give a new one."
        )
    if controls.numel() and type(operator).forward is KoopmanOperator.forward:
        raise ArgumentError(
            f"The data have controls, which `operator` ({type(operator).__name__}) would ignore. "
            "Define its forward(features, controls)."
        )
    advanced = _probe_part(
        "operator", operator, lambda x: operator(x, controls[:, 0].to(x)), latents
    )
    _check_shape("operator", latents, advanced, (latent_dim,))
    return KoopmanAutoencoder(standardizer, encoder, decoder, operator, latent_dim).cpu()


def _build_layers(network: nn.Module, input_shape: Shape, output_shape: Shape) -> None:
    if isinstance(network, LazyNetwork) and not len(network.layers):
        network.build_layers(input_shape, output_shape)


@torch.no_grad()
def _probe_part(
    name: str, part: nn.Module, function: Callable[[Tensor], Any], inputs: Tensor
) -> Tensor:
    """Return a part's output, and raise an error that names the part if it has none."""
    try:
        with set_mode(part.cpu(), training=False):
            outputs = function(inputs.to(get_dtype(part)))
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        weight = next((x for x in part.parameters() if x.ndim > 1), None)
        layer = "" if weight is None else f", whose first weight has shape {tuple(weight.shape)},"
        source = "the data give" if name == "encoder" else "the encoder gives"
        raise ArgumentError(
            f"`{name}`{layer} fails on the shape that {source}, {_format_shape(inputs.shape[1:])}. "
            f"On a batch of {len(inputs)}: {error}"
        ) from error
    if not isinstance(outputs, Tensor):
        raise ArgumentError(f"`{name}` must return one tensor; got {type(outputs).__name__}.")
    if not outputs.isfinite().all():
        raise ArgumentError(f"`{name}` returns NaN or infinity on the standardized data.")
    return outputs


def _check_shape(name: str, inputs: Tensor, outputs: Tensor, expected: Shape) -> None:
    if outputs.shape != (len(inputs), *expected):
        is_batched = outputs.shape[:1] == inputs.shape[:1]
        actual = _format_shape(outputs.shape[1:]) if is_batched else tuple(outputs.shape)
        raise ArgumentError(
            f"`{name}` must map {_format_shape(inputs.shape[1:])} to {_format_shape(expected)}; it "
            f"returns {actual}."
        )


def _format_shape(shape: Shape) -> str:
    return f"({', '.join(map(str, ['batch', *shape]))})"
