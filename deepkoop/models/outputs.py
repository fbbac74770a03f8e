"""What a model returns besides forecasts: its forward pass, and its validation errors."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from deepkoop.models.operators import KoopmanOperator


class ModelOutput(NamedTuple):
    """The result of ``KoopmanModel.forward``. The time axis starts at the first complete window.

    Attributes:
        states: (batch, time, state) the encoded observations.
        features: (batch, time, feature) the dictionary's values at those states.
        predicted_features: (batch, time - 1, feature) the first features, advanced by the operator.
        predictions: (batch, time - 1, channel) the observations decoded from those.
        reconstructions: (batch, time, channel) the observations decoded from ``states``.
        operator: The operator that gave ``predicted_features``, for a loss that penalizes it.
    """

    states: Tensor
    features: Tensor
    predicted_features: Tensor
    predictions: Tensor
    reconstructions: Tensor
    operator: KoopmanOperator | None = None


@dataclass(frozen=True)
class ValidationResult:
    """Cross-validated RMS forecast errors, in standard deviations of each channel.

    Attributes:
        horizon: The number of steps that the errors cover.
        error: Of the model's rollouts, which re-encode at every step.
        linear: Of its linear forecasts.
        dmd: Of plain dynamic mode decomposition.
        no_change: Of the persistence baseline, which repeats the initial condition.
    """

    horizon: int
    error: float
    linear: float
    dmd: float
    no_change: float

    def __str__(self) -> str:
        return (
            f"validation error over {self.horizon} steps, in standard deviations: {self.error:.2g} "
            f"(linear {self.linear:.2g}, DMD {self.dmd:.2g}, persistence {self.no_change:.2g})"
        )
