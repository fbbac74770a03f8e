"""A dictionary of the regressors ``[state, controls]``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deepkoop.models.dictionaries.base import Dictionary, Identity
from deepkoop.numerics.tensors import RowFunction


class ControlDictionary(Dictionary):
    """All regressors, a dictionary of some of them, and its products with some others.

    Args:
        base: The nonlinear features. Its constant is kept.
        columns: The regressors that ``base`` takes.
        factors: The regressors that multiply ``columns`` and the features of ``base``.
        standardization: (2, regressor) the center and the scale of the regressors in products.
        is_base_standardized: Whether ``base`` takes those too, instead of the data's units.
    """

    standardization: Tensor

    def __init__(
        self,
        base: Dictionary,
        columns: Sequence[int],
        factors: Sequence[int],
        standardization: Tensor,
        is_base_standardized: bool = False,
    ) -> None:
        super().__init__(constant=base.constant)
        self.base, self.columns, self.factors = base, list(columns), list(factors)
        self.is_base_standardized = is_base_standardized
        self.bounded = base.bounded or is_base_standardized or isinstance(base, Identity)
        self.register_buffer("standardization", standardization)

    @property
    def is_nonlinear(self) -> bool:
        """Whether there are features besides the constant and the regressors."""
        return self.count_features(self.standardization.shape[1]) > 0

    def features(self, points: Tensor) -> Tensor:
        if not (self.factors or self.is_base_standardized):
            return self.base.features(points[:, self.columns])
        center, scale = self.standardization
        scaled = (points - center) / scale
        arguments = (scaled if self.is_base_standardized else points)[:, self.columns]
        features = self.base.features(arguments)
        if not self.factors:
            return features
        products = scaled.T[self.factors, None] * torch.cat([scaled.T[self.columns], features.T])
        return torch.cat([features.T, products.flatten(0, 1)]).T

    def _bind_feature_weights(self, weights: Tensor, dimension: int) -> RowFunction:
        count, factor_count = self.base.count_features(len(self.columns)), len(self.factors)
        center, scale = self.standardization
        columns, factors = (
            torch.tensor(x, dtype=torch.long, device=weights.device)
            for x in (self.columns, self.factors)
        )
        own, products = weights.tensor_split([count], dim=-1)
        # Each factor's weights are further outputs, so that ``base`` is evaluated once.
        products = products.unflatten(-1, (factor_count, len(columns) + count))
        products = products.transpose(-2, -3).flatten(-3, -2)
        linear, nonlinear = products.tensor_split([len(columns)], dim=-1)
        sum_base = self.base._bind_feature_weights(torch.cat([own, nonlinear], -2), len(columns))

        def sum_features(points: Tensor) -> Tensor:
            scaled = (
                (points - center) / scale if factor_count or self.is_base_standardized else points
            )
            sums = sum_base(
                (scaled if self.is_base_standardized else points).index_select(-1, columns)
            )
            if not factor_count:
                return sums
            total, terms = sums.tensor_split([own.shape[-2]], dim=-2)
            terms = (terms + linear @ scaled.index_select(-1, columns).mT).unflatten(
                -2, (factor_count, -1)
            )
            weighted: Tensor = terms * scaled.index_select(-1, factors).mT.unsqueeze(-2)
            return total + weighted.sum(dim=-3)

        return sum_features

    def count_features(self, dimension: int) -> int:
        count = self.base.count_features(len(self.columns))
        return count + len(self.factors) * (len(self.columns) + count)

    def get_arguments(self) -> dict[str, Any]:
        names = "base", "columns", "factors", "standardization", "is_base_standardized"
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        return f"{self.base} of {len(self.columns)} regressors"
