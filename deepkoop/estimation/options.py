"""The thresholds of model selection."""

from dataclasses import dataclass

from deepkoop.data.pairs import PAIR_BUDGET
from deepkoop.data.splitting import FOLD_COUNT
from deepkoop.validation import check_integer, check_thresholds


@dataclass(frozen=True)
class SearchOptions:
    """The thresholds that decide which model ``fit`` selects, and which modes it trusts.

    Attributes:
        fold_count: The number of cross-validation folds.
        pair_budget: The number of snapshot pairs on which candidates are fitted.
        max_features: The size of the largest nonlinear dictionary that is tried.
        min_margin: The fraction by which a larger dictionary must lower the validation error. It
            grows as the data get fewer.
        max_margin: The limit of that growth.
        embedding_margin: The same fraction for more principal components or a longer window. It is
            small because errors fall slowly near the noise level.
        max_unreduced_channels: Data with more channels are reduced to principal components.
        min_unexplained: Delays are tried only if this fraction of the motion is unexplained. It
            grows with the squared dimension, as the dictionary's own error does.
        max_unexplained: The limit of that growth.
        delay_margin: The fraction by which delays must lower the error. They oblige users to give
            histories, and also lower the error merely by averaging noise.
        min_noise_correlation: Measurement noise is detected if consecutive residuals are this
            anticorrelated. Pure noise gives 0.5, and model error a negative value.
        max_correction_cost: A correction for noise or instability has failed if it raises the error
            by this factor. From a noisy initial condition, a biased model can forecast better.
        max_residual_ratio: A trusted mode's residual is at most this fraction of its change
            in one step. A bound on the residual alone would pass any mode at a small enough ``dt``.
        max_window_residual: A trusted mode's residual over a whole delay window is below this.
            Consecutive windows overlap, so even noise has small one-step residuals.
        max_eigenvalue_error: The estimated error of a trusted rate is at most this fraction of it.
        max_eigenvalue_shift: A trusted rate whose estimated error exceeds this fraction of it must
            be reproduced to this fraction by smaller dictionaries.
        max_rollout_error_ratio: ``predict`` is linear by default if the validation error of
            rollouts exceeds that of linear forecasts by this factor, and is more than
            ``min_unexplained`` of the persistence baseline's.

    Raises:
        ArgumentError: If a value is not positive, ``fold_count`` is 1, or a margin is not below 1.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data = dk.Trajectories(0.9 ** np.arange(50), dt=0.1)
        >>> model = dk.fit(data, options=dk.SearchOptions(max_features=50))
    """

    fold_count: int = FOLD_COUNT
    pair_budget: int = PAIR_BUDGET
    max_features: int = 300
    min_margin: float = 0.1
    max_margin: float = 0.5
    embedding_margin: float = 0.02
    max_unreduced_channels: int = 12
    min_unexplained: float = 0.03
    max_unexplained: float = 0.5
    delay_margin: float = 0.3
    min_noise_correlation: float = 0.1
    max_correction_cost: float = 1.5
    max_residual_ratio: float = 0.1
    max_window_residual: float = 0.25
    max_eigenvalue_error: float = 0.05
    max_eigenvalue_shift: float = 0.005
    max_rollout_error_ratio: float = 2.0

    def __post_init__(self) -> None:
        check_thresholds(self, fraction_suffix="_margin")
        check_integer("fold_count", self.fold_count, minimum=2)
