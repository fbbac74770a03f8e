"""The outputs that are recorded for each frozen checkpoint, and the user classes in those files.

Only the documented API is used, so the same code records a release's outputs and checks them in
every later release.
"""

import warnings
from operator import attrgetter

import numpy as np
import torch

import deepkoop as dk

POINTS = np.array([[0.4, 0.1], [0.6, 0.3], [-0.3, 0.2], [-0.05, -0.45], [0.9, -0.8], [9.0, 9.0]])
# Recorded for every result that has them.
ATTRIBUTES = (
    *("operator", "modes", "noise", "delays", "dt", "labels", "accuracy", "unit_multipliers"),
    *("defect", "coverage", "pin_error", "time_ratio", "distance", "matrix", "rate", "residual"),
    *("proved", "points", "closure", "samples", "unpaired_source", "unpaired_target"),
    *(f"spectrum.{name}" for name in ("multipliers", "residuals", "trusted", "shares")),
    *(f"validation.{name}" for name in ("horizon", "error", "linear", "dmd", "no_change")),
)
POINT_METHODS = (
    *("__call__", "lift", "eigenfunctions", "assign", "covers", "indicators", "inverse"),
    *("jacobian", "gradient", "time", "foot"),
)
ATTRACTOR_ATTRIBUTES = ("points", "rates", "rate_errors", "share", "extrapolated")


class Waves(dk.Dictionary):
    """A user's dictionary with a plain attribute and a torch layer."""

    def __init__(self, frequency: float) -> None:
        super().__init__()
        self.frequency = frequency
        self.mixing = torch.nn.Linear(2, 3, dtype=torch.float64)

    def features(self, points: torch.Tensor) -> torch.Tensor:
        return torch.sin(self.frequency * self.mixing(points))


class SquaredRBF(dk.RBF):
    """A user's subclass of a built-in dictionary, which inherits private attributes."""

    def features(self, points: torch.Tensor) -> torch.Tensor:
        return super().features(points).square()


USER_CLASSES = (Waves, SquaredRBF)


def compute_outputs(result: object, input_shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Return a result's numeric attributes and its values at points of ``input_shape``."""
    with warnings.catch_warnings(action="ignore", category=dk.DeepKoopWarning):
        points = np.stack([np.resize(point, input_shape) for point in POINTS])
        return {name: np.asarray(value) for name, value in _collect_outputs(result, points).items()}


def _collect_outputs(result: object, points: np.ndarray) -> dict[str, object]:
    if isinstance(result, list | tuple):
        return {"points": [item.point for item in result], "rates": [item.rates for item in result]}
    if hasattr(result, "source") and not callable(result):
        return {"source": result.source(points), "target": result.target(points)}
    if hasattr(result, "monomials"):
        return {"matrix": np.array(result.matrix, complex)}
    outputs = {}
    for name in ATTRIBUTES:
        if hasattr(result, name.partition(".")[0]):
            parent = attrgetter(name.partition(".")[0])(result)
            if parent is not None:
                outputs[name] = attrgetter(name)(result)
    for name in POINT_METHODS:
        if hasattr(result, name) and not (name == "__call__" and hasattr(result, "spectrum")):
            outputs[name] = getattr(result, name)(points)
    if hasattr(result, "spectrum"):
        outputs["predict"] = result.predict(points[:-1], 5)
    if hasattr(result, "validation"):
        outputs["predict_linear"] = result.predict(points[:-1], 5, linear=True)
    for index, attractor in enumerate(result.attractors if hasattr(result, "saddles") else ()):
        outputs |= {f"{index}.{name}": getattr(attractor, name) for name in ATTRACTOR_ATTRIBUTES}
    return outputs
