"""Comparing a model's forecasts with test data."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from deepkoop.data.angles import Angles, wrap_differences
from deepkoop.data.trajectories import Trajectories, check_compatible, check_model_angles
from deepkoop.exceptions import DataError
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.tensors import Array
from deepkoop.validation import check_integer

MAX_WINDOWS = 1_000
MAX_VALUES = 20_000_000


@dataclass(frozen=True)
class Forecasts:
    """Three (window, horizon + 1, state) arrays, each with the initial condition first."""

    targets: Array
    rollouts: Array
    linear: Array
    dt: float
    names: tuple[str, ...]
    angles: Angles = ()

    @classmethod
    def from_model(cls, model: KoopmanModel, data: Trajectories, horizon: int) -> "Forecasts":
        """Forecast from evenly spaced samples among those that ``horizon`` more samples follow."""
        check_compatible(data, model.names, model.dt, model.control_names)
        check_model_angles(data, angles := model.embedding.angles)
        length = model.delays + 1 + check_integer("horizon", horizon)
        counts = np.maximum(data.lengths - length + 1, 0)
        if not counts.any():
            raise DataError(
                f"`horizon`={horizon} needs {length} samples, and the longest trajectory has "
                f"{data.lengths.max()}. Shorten the horizon."
            )
        count = min(counts.sum(), MAX_WINDOWS, 1 + MAX_VALUES // (length * data.dimension))
        positions = np.linspace(0, counts.sum() - 1, count).round().astype(int)
        indices = np.searchsorted(counts.cumsum(), positions, side="right")
        starts = list(zip(indices, positions - (counts.cumsum() - counts)[indices], strict=True))
        windows, controls = (
            np.stack(
                [arrays[index][start : start + length] for index, start in starts], dtype=float
            )
            for arrays in (data.runs, data.controls)
        )
        predict = partial(model.predict, windows[:, : model.delays + 1], horizon)
        rollouts, linear = (
            np.reshape(
                predict(linear=flag, controls=controls if model.control_names else None),
                (count, horizon + 1, -1),
            )
            for flag in (None, True)
        )
        return cls(windows[:, model.delays :], rollouts, linear, model.dt, model.names, angles)

    def compute_rmse(self, *, linear: bool = False, axis: tuple[int, ...] = (0, 1)) -> Array:
        """Return the RMS error after the initial condition; by default one for each state."""
        errors = ((self.linear if linear else self.rollouts) - self.targets)[:, 1:]
        errors = wrap_differences(errors, self.angles)
        with np.errstate(over="ignore", invalid="ignore"):
            rmse: Array = np.sqrt(np.square(errors).mean(axis=axis))
        return rmse
