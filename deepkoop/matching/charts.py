"""The parts of a fitted map: data supports, charts on them, and the conjugacy residual."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.data.support import DataSupport
from deepkoop.matching.coordinate_map import compute_conjugacy_residuals
from deepkoop.matching.options import DEFAULT_OPTIONS, MatchOptions
from deepkoop.models.expansion import BasisExpansion
from deepkoop.numerics.newton import DIFFERENCE_STEP, compute_jacobian, invert_function
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import RowFunction, compute_std

# The number of samples that are tried in turn as initial guesses for Newton's method.
MAX_NEWTON_ATTEMPTS = 3
MAX_BATCH_SIZE = 50_000


def estimate_pair_support(
    pairs: SnapshotPairs, options: MatchOptions = DEFAULT_OPTIONS, *, tight: bool = False
) -> DataSupport:
    """Return the support of some pairs; if ``tight``, without a margin for extrapolation."""
    distances = DataSupport(pairs.training.states).compute_distances(pairs.validation.states)
    radius = max(options.min_support_radius, options.support_radius_factor * float(distances.max()))
    if tight:
        quantile = float(distances.quantile(options.support_quantile))
        radius = max(options.min_support_radius / 4, quantile)
    return DataSupport(pairs.states, radius)


@dataclass(frozen=True)
class Chart:
    """A function from one system's states to coordinates that both systems share.

    Attributes:
        support: The region of its data.
        function: Maps (point, state) to (point, coordinate); None for the identity.
        options: The thresholds of its domain.
        replicates: Other estimates of ``function``. Their squared deviations sum to its variance.
        min_error: (state,) the error that every point mapped to this chart has; None if the errors
            were not estimated.
    """

    support: DataSupport
    function: BasisExpansion | None = None
    options: MatchOptions = DEFAULT_OPTIONS
    replicates: tuple[BasisExpansion, ...] = ()
    min_error: Tensor | None = None

    def __call__(self, points: Tensor) -> Tensor:
        return points if self.function is None else self.function(points)

    @torch.no_grad()
    def contains_points(self, points: Tensor, distances: Tensor | None = None) -> Tensor:
        """Return which points are in the domain, given any known ``distances`` from the samples."""
        distances = self.support.compute_distances(points) if distances is None else distances
        is_inside = distances <= self.support.radius
        is_far = is_inside & (distances > self.options.max_unchecked_distance)
        if self.function is not None and is_far.any():
            nearest = self.support.points[self.support.find_nearest_indices(points[is_far], 1)]
            base, offsets, scale = self(nearest), points[is_far] - nearest, self._image.scale
            tangent = (self(nearest + DIFFERENCE_STEP * offsets) - base) / DIFFERENCE_STEP
            deviations = ((self(points[is_far]) - base - tangent) / scale).norm(dim=1)
            limits = self.options.max_tangent_deviation * (tangent / scale).norm(dim=1)
            is_inside[is_far] = deviations <= limits
        return is_inside

    @cached_property
    def _image(self) -> DataSupport:
        return DataSupport(self(self.support.points))

    def inverse(self, values: Tensor) -> Tensor:
        """Return the points of the domain that have these coordinates; NaN rows for none."""
        if self.function is None:
            return torch.where(self.support.contains_points(values)[:, None], values, torch.nan)
        samples, unsolved = self.support.points, torch.arange(len(values))
        points = values.new_full((len(values), samples.shape[1]), torch.nan)
        for attempt in range(MAX_NEWTON_ATTEMPTS):
            guesses = samples[self._image.find_nearest_indices(values[unsolved], 4**attempt)]
            solutions = invert_function(self, values[unsolved], guesses, self.support.scale)
            is_inside = self.contains_points(solutions)
            points = points.index_put((unsolved[is_inside],), solutions[is_inside])
            if not len(unsolved := unsolved[~is_inside]):
                break
        return points

    def compute_deviations(self, points: Tensor) -> Tensor:
        """Return the (point, coordinate, replicate) deviations of the replicates."""
        values = torch.stack([self(points), *(function(points) for function in self.replicates)], 2)
        return values[..., 1:] - values[..., :1]


@torch.no_grad()
def _estimate_errors(origin: Chart, destination: Chart, points: Tensor, images: Tensor) -> Tensor:
    """Propagate both charts' deviations to (point, state) errors of ``images``, to first order."""
    if destination.min_error is None:
        return 0 * images
    sides = origin.compute_deviations(points), destination.compute_deviations(images)
    deviations = torch.cat(sides, dim=2)
    if destination.function is not None:
        jacobians = compute_jacobian(destination, images, destination.support.scale)
        if jacobians.shape[1] > jacobians.shape[2]:
            jacobians, deviations = jacobians.mT @ jacobians, jacobians.mT @ deviations
        deviations = torch.linalg.solve_ex(jacobians, deviations).result
    errors: Tensor = deviations.norm(dim=2).hypot(destination.min_error)
    return errors


def transform_points(points: Tensor, source: Sequence[Chart], target: Sequence[Chart]) -> Tensor:
    """Map (point, state) through the pair of charts with the nearest data; NaN rows outside."""
    return transform_with_errors(points, source, target)[0]


def transform_with_errors(
    points: Tensor, source: Sequence[Chart], target: Sequence[Chart]
) -> tuple[Tensor, Tensor]:
    """Return (point, state) images and their errors; NaN rows where the error is too large too."""
    if len(points) > MAX_BATCH_SIZE:
        batches = track_progress(points.split(MAX_BATCH_SIZE), "Mapping")
        parts = [transform_with_errors(batch, source, target) for batch in batches]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])
    distances, nearest = torch.stack([x.support.compute_distances(points) for x in source]).min(0)
    images, errors = torch.full_like(points, torch.nan), torch.full_like(points, torch.nan)
    for index, (origin, destination) in enumerate(zip(source, target, strict=True)):
        rows = origin.contains_points(points, distances.where(nearest == index, torch.inf))
        if rows.any():
            images = images.index_put((rows,), destination.inverse(origin(points[rows])))
            errors[rows] = _estimate_errors(origin, destination, points[rows], images[rows])
    scale = compute_std(torch.cat([chart.support.points for chart in target]))
    is_mapped = (errors <= target[0].options.max_map_error * scale) & images.isfinite()
    is_mapped = is_mapped.all(dim=1, keepdim=True)
    return images.where(is_mapped, torch.nan), errors.where(is_mapped, torch.nan)


@dataclass(frozen=True)
class ConjugacyResidual:
    """Evaluates images of the source's snapshot pairs against the target's dynamics.

    Attributes:
        flow_map: The target's flow map over one time step of the source.
        support: The region in which that flow map holds.
        scale: (state,) the target's unit of distance.
        floor: The residual that the errors of the two flow maps alone could cause.
    """

    flow_map: RowFunction
    support: DataSupport
    scale: Tensor
    floor: float

    def evaluate_charts(
        self, pairs: SnapshotPairs, source: Sequence[Chart], target: Sequence[Chart]
    ) -> Tensor:
        """Return ``evaluate_images`` for the images of ``pairs`` under a map's charts."""
        images = (transform_points(x, source, target) for x in (pairs.states, pairs.next_states))
        return self.evaluate_images(*images)

    def evaluate_images(self, images: Tensor, next_images: Tensor) -> Tensor:
        """Return each pair's residual, relative to the mean step; NaN outside the target's data."""
        is_known = self.support.contains_points(images) & next_images.isfinite().all(dim=1)
        expected = torch.where(is_known[:, None], self.flow_map(images), torch.nan)
        return compute_conjugacy_residuals(images, next_images, expected, self.scale)
