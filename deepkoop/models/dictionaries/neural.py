"""A tanh network as a dictionary, and a pair of them over one shared network."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from deepkoop.exceptions import ArgumentError
from deepkoop.models.dictionaries.base import MAX_FEATURES, Dictionary, check_dimension
from deepkoop.numerics.tensors import as_tensor, compute_std
from deepkoop.validation import check_integer

# Smaller random weights give features too smooth to be trained into eigenfunctions; larger ones
# give rough features, whose rollouts are worse.
INITIAL_GAIN = 1.3


def apply_tanh_layers(trunk: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """Apply tanh layers, each an (input + 1, output) matrix whose last row is the bias."""
    for layer in trunk:
        inputs = torch.addmm(layer[-1], inputs, layer[:-1]).tanh_()
    return inputs


class Neural(Dictionary):
    """A multilayer perceptron: standardization, tanh layers and a linear head.

    ``fit`` draws the weights at random, and ``learn`` trains them.

    Args:
        outputs: The number of features.
        hidden: The widths of the tanh layers.
        center: (state,) subtracted from the state.
        scale: (state,) by which it is then divided.
        layers: The tanh layers and then the head, each (input + 1, output) with the bias last.
        skip: (state, output) a linear skip connection from the standardized state.
        constant: Whether the constant is included.
        state: Whether the state is included.

    Raises:
        ArgumentError: If ``hidden`` is empty, or a width is not from 1 to 5,000.

    Example:
        >>> import deepkoop as dk
        >>> dk.Neural(outputs=8, hidden=[16, 16])
        Neural(outputs=8, hidden=(16, 16))
    """

    center: Tensor
    scale: Tensor
    skip: Tensor | None

    def __init__(
        self,
        outputs: int = 22,
        hidden: Sequence[int] = (48, 48),
        *,
        center: Tensor | None = None,
        scale: Tensor | None = None,
        layers: Sequence[Tensor] = (),
        skip: Tensor | None = None,
        constant: bool = True,
        state: bool = True,
    ) -> None:
        super().__init__(constant=constant, state=state)
        self.outputs = check_integer("outputs", outputs)
        if not isinstance(hidden, Sequence) or not hidden:
            raise ArgumentError(f"`hidden` must list layer widths, like [48, 48]; got {hidden}.")
        self.hidden = tuple(check_integer("hidden", width) for width in hidden)
        if max(self.hidden) > MAX_FEATURES:
            raise ArgumentError(
                f"Each width in `hidden` must be at most {MAX_FEATURES:,}; got {hidden}."
            )
        self.register_buffer("center", center)
        self.register_buffer("scale", scale)
        self.register_buffer("skip", skip)
        self.layers = nn.ParameterList(nn.Parameter(layer, requires_grad=False) for layer in layers)

    def clone_detached(self) -> Self:
        """Return this dictionary with a copy of its weights, which takes no gradient."""
        return self.replace_arguments(layers=[layer.detach().clone() for layer in self.layers])

    def standardize_points(self, points: Tensor) -> Tensor:
        """Return the network's input for (..., state) points."""
        self.count_features(points.shape[-1])
        return (points - self.center) / self.scale

    def features(self, points: Tensor) -> Tensor:
        *trunk, head = self.layers
        inputs = self.standardize_points(points)
        outputs = torch.addmm(head[-1], apply_tanh_layers(trunk, inputs), head[:-1])
        return outputs if self.skip is None else outputs + inputs @ self.skip

    def count_features(self, dimension: int) -> int:
        if self.ready:
            check_dimension(self, len(self.center), dimension)
        return self.outputs

    @property
    def ready(self) -> bool:
        return len(self.layers) > 0

    def adapt(self, points: Tensor, *, seed: int = 0) -> Self:
        if self.ready:
            return self
        generator, layers = np.random.default_rng(seed), []
        for inputs, outputs in pairwise([points.shape[1], *self.hidden, self.outputs]):
            draws = generator.uniform(-INITIAL_GAIN, INITIAL_GAIN, (inputs + 1, outputs))
            layers.append(as_tensor(draws / inputs**0.5).to(points))
        return self.replace_arguments(
            center=points.mean(dim=0), scale=compute_std(points), layers=layers
        )

    def get_arguments(self) -> dict[str, Any]:
        return super().get_arguments() | {
            "outputs": self.outputs,
            "hidden": self.hidden,
            "center": self.center,
            "scale": self.scale,
            "layers": [layer.detach() for layer in self.layers],
            "skip": self.skip,
        }

    def extra_repr(self) -> str:
        return f"outputs={self.outputs}, hidden={self.hidden}"


@dataclass(frozen=True)
class DictionaryPair:
    """One dictionary for each of two systems, as ``learn`` returns for a ``target``.

    Example:
        >>> import deepkoop as dk
        >>> dk.DictionaryPair(dk.Monomials(2), dk.Identity()).target
        Identity()
    """

    source: Dictionary
    target: Dictionary
