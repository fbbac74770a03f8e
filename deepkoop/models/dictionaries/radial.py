"""Radial basis functions."""

import math
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from deepkoop.exceptions import ArgumentError
from deepkoop.models.dictionaries.base import Dictionary, check_dimension
from deepkoop.models.dictionaries.placement import PLACEMENTS
from deepkoop.numerics.tensors import Points, as_tensor, compute_std
from deepkoop.validation import check_choice, check_integer


def as_width(width: Points | None) -> Tensor | None:
    """Return a width that is one positive number or one per state."""
    if width is None:
        return None
    values = as_tensor(width, "width")
    if values.ndim > 1 or not ((values > 0) & values.isfinite()).all():
        raise ArgumentError(f"`width` must be a positive number, or one per state; got {width}.")
    return values


def format_width(width: Tensor | None) -> str:
    """Return a width for a dictionary's repr; nothing for a long one."""
    if width is None or width.numel() > 4:
        return ""
    text = ", ".join(f"{value:.3g}" for value in width.flatten().tolist())
    return f", width={text}" if width.ndim == 0 else f", width=[{text}]"


class Radial(Dictionary):
    """Functions of the distance to each center. See ``RBF`` for the arguments."""

    centers: Tensor | None
    width: Tensor | None
    _origin: Tensor
    _expansion: Tensor

    def __init__(
        self,
        centers: int | Points = 100,
        width: Points | None = None,
        *,
        placement: str = "farthest",
        constant: bool = True,
        state: bool = True,
    ) -> None:
        super().__init__(constant=constant, state=state)
        self.placement = check_choice("placement", placement, PLACEMENTS)
        values = None if isinstance(centers, Integral) else as_tensor(centers, "centers")
        if values is not None and (values.ndim != 2 or not values.isfinite().all()):
            raise ArgumentError(
                f"`centers` must be a count or a finite (center, state) array; got {centers}."
            )
        self._count = check_integer("centers", centers if values is None else len(values))
        self.register_buffer("centers", values)
        self.register_buffer("width", as_width(width))
        if values is not None and self.width is not None:
            self.count_features(values.shape[1])
            # |x - c|^2 is one product of [x, |x|^2, 1] with this; centering avoids cancellation.
            origin = values.mean(dim=0)
            scaled = ((values - origin) / self.width).T
            squares = scaled.square().sum(dim=0, keepdim=True)
            expansion = torch.cat([-2 * scaled, torch.ones_like(squares), squares])
            self.register_buffer("_origin", origin, persistent=False)
            self.register_buffer("_expansion", expansion, persistent=False)

    def compute_squared_distances(self, points: Tensor, factor: float = 1.0) -> Tensor:
        """Return (point, center) squared distances in widths, times ``factor``."""
        origin, width = self._origin, self.width
        assert width is not None
        check_dimension(self, origin.shape[0], points.shape[1])
        scaled = (points.T.contiguous() - origin.unsqueeze(1)) / width.view(-1, 1)
        squares = (scaled * scaled).sum(dim=0, keepdim=True)
        terms = torch.cat([scaled, squares, torch.ones_like(squares)])
        return (factor * self._expansion.T @ terms).T

    def count_features(self, dimension: int) -> int:
        if self.centers is not None:
            check_dimension(self, self.centers.shape[1], dimension)
        if self.width is not None and self.width.ndim:
            check_dimension(self, len(self.width), dimension)
        return self._count

    @property
    def ready(self) -> bool:
        return self.centers is not None and self.width is not None

    def adapt(self, points: Tensor, *, seed: int = 0) -> Self:
        self.count_features(points.shape[1])
        if self.ready:
            return self
        unit = compute_std(points) if self.width is None else self.width
        centers, width = self.centers, self.width
        if centers is None:
            centers = PLACEMENTS[self.placement](points / unit, self._count, seed).to(unit) * unit
        if width is None:
            distances = (
                torch.cdist(centers / unit, centers / unit).fill_diagonal_(torch.inf).amin(dim=1)
            )
            # Neighbors must overlap well for their sum to be smooth.
            width = unit * (3 * float(distances.median().nan_to_num(posinf=1.0)) or 1.0)
        return self.replace_arguments(centers=centers, width=width)

    def get_arguments(self) -> dict[str, Any]:
        centers = self._count if self.centers is None else self.centers
        own = {"centers": centers, "width": self.width, "placement": self.placement}
        return super().get_arguments() | own

    def extra_repr(self) -> str:
        return f"{self._count} centers{format_width(self.width)}"


class RBF(Radial):
    """Gaussian radial basis functions, ``exp(-|x - c|^2 / width^2)``.

    Args:
        centers: (center, state) in the data's units, or how many to position on the data.
        width: In the data's units, for all states or for each. By default it follows each state's
            standard deviation and the spacing of the centers.
        placement: "farthest" (farthest-point sampling), "kmeans" or "grid".
        constant: Whether the constant is included.
        state: Whether the state is included.

    Raises:
        ArgumentError: If ``centers`` is not finite, or ``width`` is not positive.

    Example:
        >>> import deepkoop as dk
        >>> dk.RBF([[0.0]], width=1.0)([[1.0]]).round(4)
        array([[1.    , 1.    , 0.3679]])
    """

    bounded = True

    def features(self, points: Tensor) -> Tensor:
        # exp2 keeps its speed where the result underflows, and exp is ten times slower there.
        return self.compute_squared_distances(points, -math.log2(math.e)).exp2_()


class ThinPlate(Radial):
    """Thin-plate splines, ``r^2 log r`` with ``r = |x - c| / width``. The arguments are ``RBF``'s.

    Example:
        >>> import deepkoop as dk
        >>> dk.ThinPlate([[0.0]], width=1.0)([[2.0]]).round(4)
        array([[1.    , 2.    , 2.7726]])
    """

    def features(self, points: Tensor) -> Tensor:
        squares = self.compute_squared_distances(points).clamp(min=torch.finfo(torch.float64).tiny)
        return squares * squares.log() / 2
