"""What every change of coordinates offers, whether it is fitted to data or found from equations."""

from abc import abstractmethod
from typing import Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from deepkoop.data.observations import (
    flatten_observations,
    get_observation_shape,
    shape_observations,
)
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError, OutOfDistributionWarning, emit_warning
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.tensors import ArrayOrTensor, NestedList, Points, as_tensor, convert_like
from deepkoop.validation import check_integer


@runtime_checkable
class CoordinateMap(Protocol):
    """A conjugacy ``h`` between two systems: ``h(F_source(x)) = F_target(h(x))``.

    Its methods take (..., *shape) observations, or (point, time, *shape) histories of a system that
    needs delays. They return a differentiable tensor for a tensor and a NumPy array otherwise.
    Points outside the map's domain give NaN rows.

    Attributes:
        source_names: The source's states.
        target_names: The target's states.

    Example:
        >>> import deepkoop as dk
        >>> h = dk.conjugacy(dk.System({"x": "-x"}), dk.System({"y": "-y"}), ["2*x"])
        >>> isinstance(h, dk.CoordinateMap), h([[1.0]]), h.inverse([[1.0]])
        (True, array([[2.]]), array([[0.5]]))
    """

    source_names: tuple[str, ...]
    target_names: tuple[str, ...]

    @property
    @abstractmethod
    def defect(self) -> float:
        """The conjugacy residual, which needs no knowledge of the true map."""

    @property
    @abstractmethod
    def domain(self) -> str:
        """A description of where the map holds. ``covers`` decides it for given points."""

    @abstractmethod
    def transform_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        """Map checked (..., state) CPU points to the target or, if ``inverse``, to the source."""

    @abstractmethod
    def tested_on(self, data: Trajectories) -> Self:
        """Return the same map, with the conjugacy residual on other trajectories of the source."""

    def __call__(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map the source's points to the target's, with one warning for any NaN rows."""
        images = self.transform_points(as_observations(points, self.source_names))
        images = _warn_if_unmapped(images, "domain", self.domain)
        return convert_like(shape_observations(images, self.target_names), points)

    def inverse(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map the target's points to the source's, with one warning for any NaN rows."""
        images = self.transform_points(as_observations(points, self.target_names), inverse=True)
        images = _warn_if_unmapped(images, "range", self.domain)
        return convert_like(shape_observations(images, self.source_names), points)

    def images(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Map the source's points to the target's, without a warning."""
        images = self.transform_points(as_observations(points, self.source_names))
        return convert_like(shape_observations(images, self.target_names), points)

    def covers(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Return whether each of the source's points is in the map's domain."""
        images = self.transform_points(as_observations(points, self.source_names))
        return convert_like(images.isfinite().all(dim=-1), points)

    def predict(
        self, model: KoopmanModel, starts: ArrayOrTensor | NestedList, *, steps: int
    ) -> ArrayOrTensor:
        """Forecast the target with a model of the source.

        Args:
            model: A model of the source.
            starts: (start, state) initial conditions of the target.
            steps: The forecast horizon, in time steps of the model.

        Returns:
            (start, steps + 1, state) forecasts of the target; NaN where the map does not hold.
        """
        if not hasattr(model, "predict"):
            raise ArgumentError(f"`model` must be a result of fit; got {type(model).__name__}.")
        if getattr(model, "delays", 0):
            raise ArgumentError(
                "`model` must have no delays, since an inverse image is a single sample; got "
                f"{model.delays}. Match with the other system as the source."
            )
        points = torch.as_tensor(self.inverse(as_observations(starts, self.target_names, "starts")))
        points = points.reshape(-1, len(self.source_names))
        shape = (
            len(points),
            check_integer("steps", steps) + 1,
            *get_observation_shape(self.target_names),
        )
        forecasts = points.new_full(shape, torch.nan)
        if (is_mapped := points.isfinite().all(dim=1)).any():
            forecasts[is_mapped] = torch.as_tensor(self(model.predict(points[is_mapped], steps)))
        return convert_like(forecasts, starts)


def as_observations(points: Points, names: tuple[str, ...], name: str = "points") -> Tensor:
    """Return a user's observations of the channels ``names`` as (..., channel) on the CPU."""
    return as_tensor(flatten_observations(points, names, name), f"`{name}`").cpu()


def compute_conjugacy_residuals(
    images: Tensor, next_images: Tensor, expected: Tensor, scale: Tensor
) -> Tensor:
    """Return each pair's ``|h(x_next) - F_target(h(x))|``, as a fraction of the mean step length.

    Args:
        images: (pair, state) ``h(x)``.
        next_images: (pair, state) ``h(x_next)``.
        expected: (pair, state) ``F_target(h(x))``; NaN where it is unknown.
        scale: (state,) the target's unit of distance.
    """
    step_length = ((expected - images) / scale).norm(dim=1).nanmean()
    residuals: Tensor = ((next_images - expected) / scale).norm(dim=1) / step_length
    return residuals


def _warn_if_unmapped(images: Tensor, side: str, domain: str) -> Tensor:
    if count := int(images.isnan().any(dim=-1).sum()):
        emit_warning(
            f"{count} of {images[..., 0].numel()} points lie outside the map's {side}, and are "
            f"mapped to NaN. It holds {domain}.",
            OutOfDistributionWarning,
        )
    return images
