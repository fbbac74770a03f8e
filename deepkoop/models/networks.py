"""Encoders and decoders, whose layers are built when the data's shape is known."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from deepkoop.exceptions import ArgumentError
from deepkoop.validation import check_choice, check_integer

ACTIVATIONS = {"silu": nn.SiLU, "tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU, "elu": nn.ELU}
# A last axis of at most this size, after the spatial ones, holds color channels.
MAX_COLOR_CHANNELS = 4

Shape = tuple[int, ...]


class LazyNetwork(nn.Module):
    """A network between a window, (frame, *observation_shape), and a latent vector."""

    def __init__(self, name: str, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        if isinstance(widths, str) or not isinstance(widths, Sequence):
            raise ArgumentError(f"`{name}` must list layer widths, like [64, 64]; got {widths!r}.")
        self.widths = tuple(check_integer(name, width) for width in widths)
        self.activation = check_choice("activation", activation, ACTIVATIONS)
        self.layers = nn.Sequential()

    def build_layers(self, input_shape: Shape, output_shape: Shape) -> None:
        """Create the layers, with random weights."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        if not len(self.layers):
            raise ArgumentError(f"This {type(self).__name__} has no layers until it is trained.")
        outputs: Tensor = self.layers(inputs)
        return outputs

    def extra_repr(self) -> str:
        return f"{self.widths}, {self.activation}"


class MLP(LazyNetwork):
    """A multilayer perceptron, as an encoder or a decoder.

    Args:
        hidden: The widths of the hidden layers. Without any, the map is affine.
        activation: "silu", "tanh", "relu", "gelu" or "elu".

    Example:
        >>> import deepkoop as dk
        >>> encoder = dk.MLP(hidden=[32, 32], activation="tanh")
    """

    def __init__(self, hidden: Sequence[int] = (64, 64, 64), activation: str = "silu") -> None:
        super().__init__("hidden", hidden, activation)

    def build_layers(self, input_shape: Shape, output_shape: Shape) -> None:
        layers: list[nn.Module] = [nn.Flatten()]
        for sizes in pairwise([math.prod(input_shape), *self.widths, math.prod(output_shape)]):
            layers += [nn.Linear(*sizes), ACTIVATIONS[self.activation]()]
        self.layers = nn.Sequential(*layers[:-1])


class ResidualMLP(MLP):
    """An ``MLP`` plus a linear skip connection, which starts as the identity.

    An autoencoder of two of them starts nearly invertible, so its latent space is rarely folded.

    Example:
        >>> import deepkoop as dk
        >>> encoder = dk.ResidualMLP(hidden=[80, 80, 80])
    """

    def build_layers(self, input_shape: Shape, output_shape: Shape) -> None:
        super().build_layers(input_shape, output_shape)
        self.skip = nn.Linear(math.prod(input_shape), math.prod(output_shape), bias=False)
        nn.init.eye_(self.skip.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = super().forward(inputs) + self.skip(inputs.flatten(1))
        return outputs


class ConvolutionalNetwork(LazyNetwork):
    """Convolutions over an observation's ``dimensions`` spatial axes."""

    def __init__(
        self,
        dimensions: int | None = None,
        channels: Sequence[int] = (16, 32, 32),
        activation: str = "silu",
    ) -> None:
        super().__init__("channels", channels, activation)
        if dimensions not in (None, 1, 2) or not self.widths:
            raise ArgumentError(
                "`dimensions` must be 1, 2 or None, and `channels` must not be empty; got "
                f"{dimensions!r} and {channels!r}."
            )
        self.dimensions = dimensions

    def _plan_layers(self, shape: Shape) -> tuple[list[int], list[Shape]]:
        """Return the number of channels and the spatial shape, of the window and of each layer."""
        dimensions = self.dimensions or min(2, len(shape) - 1)
        if len(shape) - 1 not in (dimensions, dimensions + 1):
            raise ArgumentError(
                f"{type(self).__name__} with `dimensions`={dimensions} needs observations with "
                f"{dimensions} spatial axes and at most one more; got shape {shape[1:]}."
            )
        is_color = len(shape) == dimensions + 2 and shape[-1] <= MAX_COLOR_CHANNELS < shape[1]
        self.is_channels_last = is_color
        sizes = [shape[1:-1] if is_color else shape[-dimensions:]]
        for _ in self.widths:
            sizes.append(tuple((size + 1) // 2 for size in sizes[-1]))
        self.window_shape = shape
        return [math.prod(shape) // math.prod(sizes[0]), *self.widths], sizes


class ConvolutionalEncoder(ConvolutionalNetwork):
    """Convolutions of stride 2, and a linear layer. Delayed frames are further channels.

    Args:
        dimensions: The number of spatial axes: 1 for a field on a line, 2 for an image. By default
            2, if observations have several axes. One more axis holds channels: the first, or the
            last if it has at most 4 entries.
        channels: The number of channels of each convolution.
        activation: As in ``MLP``.

    Example:
        >>> import deepkoop as dk
        >>> encoder = dk.ConvolutionalEncoder(dimensions=2, channels=[16, 32])
    """

    def build_layers(self, input_shape: Shape, output_shape: Shape) -> None:
        channels, sizes = self._plan_layers(input_shape)
        convolution = nn.Conv1d if len(sizes[0]) == 1 else nn.Conv2d
        layers: list[nn.Module] = [nn.Flatten(), nn.Unflatten(1, (channels[0], *sizes[0]))]
        for inputs, outputs in pairwise(channels):
            layers += [convolution(inputs, outputs, 5, 2, 2), ACTIVATIONS[self.activation]()]
        linear = nn.Linear(channels[-1] * math.prod(sizes[-1]), math.prod(output_shape))
        self.layers = nn.Sequential(*layers, nn.Flatten(), linear)

    def forward(self, inputs: Tensor) -> Tensor:
        if len(self.layers) and self.is_channels_last:
            inputs = inputs.reshape(len(inputs), *self.window_shape).movedim(-1, 2)
        return super().forward(inputs)


class ConvolutionalDecoder(ConvolutionalNetwork):
    """A dense layer, and transposed convolutions of stride 2. See ``ConvolutionalEncoder``.

    Example:
        >>> import deepkoop as dk
        >>> decoder = dk.ConvolutionalDecoder(dimensions=2, channels=[16, 32])
    """

    def build_layers(self, input_shape: Shape, output_shape: Shape) -> None:
        channels, sizes = self._plan_layers(output_shape)
        convolution = nn.ConvTranspose1d if len(sizes[0]) == 1 else nn.ConvTranspose2d
        linear = nn.Linear(math.prod(input_shape), channels[-1] * math.prod(sizes[-1]))
        layers: list[nn.Module] = [linear, nn.Unflatten(1, (channels[-1], *sizes[-1]))]
        for index in reversed(range(len(self.widths))):
            # Even kernels give even sizes without checkerboard artifacts, and odd kernels odd ones.
            kernel = tuple(4 - size % 2 for size in sizes[index])
            layer = convolution(channels[index + 1], channels[index], kernel, 2, 1)  # type: ignore[arg-type]
            layers += [ACTIVATIONS[self.activation](), layer]
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = super().forward(inputs)
        if self.is_channels_last:
            outputs = outputs.unflatten(1, (self.window_shape[0], -1)).movedim(2, -1)
        return outputs.flatten(1)
