"""Random Fourier features."""

import math
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepkoop.models.dictionaries.base import Dictionary, check_dimension
from deepkoop.models.dictionaries.radial import as_width, format_width
from deepkoop.numerics.tensors import Points, as_tensor, compute_std
from deepkoop.validation import check_integer


class Fourier(Dictionary):
    """Random Fourier features ``cos(w . x + b)`` (Rahimi and Recht, 2007).

    Their products average to half the Gaussian of ``RBF``.

    Args:
        waves: How many to draw; or (wave, state + 1), each wave vector followed by its phase.
        width: The Gaussian's, in the data's units; by default two standard deviations.
        constant: Whether the constant is included.
        state: Whether the state is included.

    Example:
        >>> import deepkoop as dk
        >>> dk.Fourier([[2.0, 0.0]])([[0.0]])
        array([[1., 0., 1.]])
    """

    bounded = True
    waves: Tensor | None
    width: Tensor | None

    def __init__(
        self,
        waves: int | Points = 100,
        width: Points | None = None,
        *,
        constant: bool = True,
        state: bool = True,
    ) -> None:
        super().__init__(constant=constant, state=state)
        matrix = None if isinstance(waves, Integral) else as_tensor(waves, "waves")
        self._count = check_integer(
            "waves", waves if matrix is None or matrix.ndim != 2 else len(matrix)
        )
        self.register_buffer("waves", matrix)
        self.register_buffer("width", as_width(width))

    def features(self, points: Tensor) -> Tensor:
        self.count_features(points.shape[1])
        assert self.waves is not None
        return torch.addmm(self.waves[:, -1:], self.waves[:, :-1], points.T).cos().T

    def count_features(self, dimension: int) -> int:
        if self.waves is not None:
            check_dimension(self, self.waves.shape[1] - 1, dimension)
        if self.width is not None and self.width.ndim:
            check_dimension(self, len(self.width), dimension)
        return self._count

    @property
    def ready(self) -> bool:
        return self.waves is not None

    def adapt(self, points: Tensor, *, seed: int = 0) -> Self:
        if self.ready:
            return self
        count, generator = self.count_features(points.shape[1]), np.random.default_rng(seed)
        width = 2 * compute_std(points) if self.width is None else self.width
        vectors = as_tensor(generator.normal(0, math.sqrt(2), (count, points.shape[1])))
        vectors = vectors.to(points) / width
        phases = as_tensor(generator.uniform(0, 2 * math.pi, count)).to(points)
        waves = torch.column_stack([vectors, phases - vectors @ points.mean(dim=0)])
        return self.replace_arguments(waves=waves, width=width)

    def get_arguments(self) -> dict[str, Any]:
        waves = self._count if self.waves is None else self.waves
        return super().get_arguments() | {"waves": waves, "width": self.width}

    def extra_repr(self) -> str:
        return f"{self._count} waves{format_width(self.width)}"
