"""Polynomials of bounded total degree."""

import math
from functools import cache
from itertools import combinations, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from deepkoop.exceptions import ArgumentError
from deepkoop.models.dictionaries.base import Dictionary, check_dimension
from deepkoop.numerics.tensors import Points, RowFunction, as_tensor, compute_std
from deepkoop.validation import check_integer

# torch's Legendre polynomial is one operation, but repeats the recursion for each degree and has no
# gradient. It is the faster way to fewer values than this.
MAX_DIRECT_VALUES = 3_000


class Monomials(Dictionary):
    """Products of the states, in the data's units, ordered by degree: 1, x, y, x^2, xy, y^2, ...

    Args:
        degree: The maximum total degree.
        interactions: The maximum number of states in one product. A small value keeps high
            degrees affordable in many dimensions.
        constant: Whether the constant is included.
        state: Whether the state is included.

    Example:
        >>> import deepkoop as dk
        >>> dk.Monomials(2)([[2.0, 3.0]])
        array([[1., 2., 3., 4., 6., 9.]])
    """

    def __init__(
        self,
        degree: int = 3,
        *,
        interactions: int | None = None,
        constant: bool = True,
        state: bool = True,
    ) -> None:
        super().__init__(constant=constant, state=state)
        self.degree = check_integer("degree", degree)
        self.interactions = (
            None if interactions is None else check_integer("interactions", interactions)
        )

    def _count_factors(self, dimension: int) -> int:
        return min(dimension, self.degree, self.interactions or dimension)

    def build_factor_function(self) -> RowFunction:
        """Return the map from (..., point, state) to (degree, state, ..., point), from degree 0."""

        def compute_powers(points: Tensor) -> Tensor:
            columns = points.movedim(-1, 0).contiguous()
            powers = [torch.ones_like(columns)]
            for _ in range(self.degree):
                powers.append(powers[-1] * columns)
            return torch.stack(powers)

        return compute_powers

    def features(self, points: Tensor) -> Tensor:
        return self._build_product_function(points.shape[1], points.device)(points).T

    def _build_product_function(self, dimension: int, device: torch.device) -> RowFunction:
        """Return the map from (..., point, state) to (term, ..., point)."""
        self.count_columns(dimension)
        compute_factors, factor_count = self.build_factor_function(), self._count_factors(dimension)
        first, *others = _get_factor_rows(dimension, self.degree, factor_count, device)

        def compute_products(points: Tensor) -> Tensor:
            table = compute_factors(points).flatten(0, 1)
            product = table.index_select(0, first)
            for rows in others:
                product *= table.index_select(0, rows)
            return product

        return compute_products

    def _bind_feature_weights(self, weights: Tensor, dimension: int) -> RowFunction:
        if dimension != 2 or self._count_factors(2) != 2:
            compute_products = self._build_product_function(dimension, weights.device)
            return lambda points: weights @ compute_products(points).movedim(0, -2)
        # In the plane a sum is a bilinear form in the two states' factors, so no term is formed.
        side, compute_factors = self.degree + 1, self.build_factor_function()
        form = weights.new_zeros(*weights.shape[:-1], side * side)
        form[..., _get_bilinear_indices(self.degree, form.device)] = weights
        form = form.view(*form.shape[:-2], -1, side)

        def sum_terms(points: Tensor) -> Tensor:
            first, second = compute_factors(points).movedim(0, -2).unbind()
            inner = form @ second
            inner = inner.view(*inner.shape[:-2], weights.shape[-2], side, inner.shape[-1])
            return inner.mul_(first.unsqueeze(-3)).sum(dim=-2)

        return sum_terms

    def count_features(self, dimension: int) -> int:
        sizes = range(1, self._count_factors(dimension) + 1)
        return sum(math.comb(dimension, n) * math.comb(self.degree, n) for n in sizes) - dimension

    def get_arguments(self) -> dict[str, Any]:
        return super().get_arguments() | {"degree": self.degree, "interactions": self.interactions}

    def extra_repr(self) -> str:
        limit = f", interactions={self.interactions}" if self.interactions else ""
        return f"degree={self.degree}{limit}"


class Polynomials(Monomials):
    """Products of Legendre polynomials: the span of the monomials, far better conditioned.

    Args:
        degree: The maximum total degree.
        interactions: The maximum number of states in one product.
        box: The (state, 2) bounds over which they are orthogonal; by default the data's.
        constant: Whether the constant is included.
        state: Whether the state is included.

    Raises:
        ArgumentError: If ``box`` is not one increasing (low, high) row per state.

    Example:
        >>> import deepkoop as dk
        >>> dk.Polynomials(2, box=[[-1, 1]])([[0.5]])
        array([[ 1.   ,  0.5  , -0.125]])
    """

    bounded = True
    box: Tensor | None

    def __init__(
        self,
        degree: int = 3,
        *,
        interactions: int | None = None,
        box: Points | None = None,
        constant: bool = True,
        state: bool = True,
    ) -> None:
        super().__init__(degree, interactions=interactions, constant=constant, state=state)
        bounds = None if box is None else as_tensor(box, "box")
        if bounds is not None and (bounds.shape[1:] != (2,) or not (bounds.diff() > 0).all()):
            raise ArgumentError(
                f"`box` must have one [low, high] row per state, low < high; got {box}."
            )
        self.register_buffer("box", bounds)

    def build_factor_function(self) -> RowFunction:
        assert self.box is not None
        low, high = self.box.unbind(dim=1)
        middle, gain = (low + high) / 2, (high - low).reciprocal_().mul_(2)
        return lambda points: _evaluate_legendre(points, middle, gain, self.degree)

    def count_features(self, dimension: int) -> int:
        if self.box is not None:
            check_dimension(self, len(self.box), dimension)
        return super().count_features(dimension)

    @property
    def ready(self) -> bool:
        return self.box is not None

    def adapt(self, points: Tensor, *, seed: int = 0) -> Self:
        if self.ready:
            return self
        low, high = points.aminmax(dim=0)
        middle, half = (low + high) / 2, torch.maximum((high - low) / 2, compute_std(points))
        return self.replace_arguments(box=torch.stack([middle - half, middle + half], dim=1))

    def get_arguments(self) -> dict[str, Any]:
        return super().get_arguments() | {"box": self.box}


def _evaluate_legendre(points: Tensor, middle: Tensor, gain: Tensor, degree: int) -> Tensor:
    """Return the (degree, state, ..., point) Legendre polynomials of the scaled points."""
    scaled = ((points - middle) * gain).movedim(-1, 0).contiguous()
    if scaled.numel() * degree < MAX_DIRECT_VALUES and not scaled.requires_grad:
        degrees = _get_degrees(degree, scaled.ndim, scaled.device)
        table: Tensor = torch.special.legendre_polynomial_p(scaled, degrees)
        return table
    values = [torch.ones_like(scaled), scaled]
    for n in range(1, degree):
        # Bonnet's recursion: (n + 1) P[n + 1] = (2n + 1) x P[n] - n P[n - 1].
        values.append(torch.lerp(values[-2], scaled * values[-1], (2 * n + 1) / (n + 1)))
    return torch.stack(values)


@cache
def _get_degrees(degree: int, ndim: int, device: torch.device) -> Tensor:
    return torch.arange(degree + 1.0, dtype=torch.float64, device=device).view(-1, *[1] * ndim)


@cache
def _get_bilinear_indices(degree: int, device: torch.device) -> Tensor:
    """Return each term's index in the flattened table of (first state's degree, second's)."""
    rows = torch.stack(_get_factor_rows(2, degree, 2, device))
    return (rows // 2 * torch.where(rows % 2 == 0, degree + 1, 1)).sum(dim=0)


@cache
def _get_factor_rows(
    dimension: int, degree: int, factor_count: int, device: torch.device
) -> list[Tensor]:
    """Return, for each factor of a term, its (term,) rows in the table of (degree, state)."""
    terms = {}
    for size in range(1, factor_count + 1):
        for totals in combinations(range(1, degree + 1), size):
            powers = [high - low for low, high in pairwise((0, *totals))]
            for states in combinations(range(dimension), size):
                factors = list(zip(states, powers, strict=True))
                monomial = tuple(state for state, power in factors for _ in range(power))
                rows = [power * dimension + state for state, power in factors]
                terms[len(monomial), monomial] = rows + [0] * (factor_count - size)
    ordered = [terms[key] for key in sorted(terms)][dimension:]
    return list(
        torch.tensor(ordered, device=device).long().reshape(-1, factor_count).T.contiguous()
    )
