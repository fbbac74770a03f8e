"""The thresholds of matching and comparison."""

from dataclasses import dataclass

from deepkoop.exceptions import ArgumentError
from deepkoop.validation import check_thresholds


@dataclass(frozen=True)
class MatchOptions:
    """The thresholds that decide which eigenvalues agree, and which maps ``match`` accepts.

    Distances are in standard deviations, and conjugacy residuals are fractions of a step's length.

    Attributes:
        max_standard_errors: Two eigenvalues agree within this many standard errors. Those
            include the models' bias, and the test statistic has heavier tails than a normal one.
        relative_tolerance: This fraction of the eigenvalue is added to that tolerance, for errors
            that no estimate detects.
        max_relative_error: ``compare`` drops an eigenvalue with a larger relative standard error,
            since it belongs to a direction that no trajectory explores.
        min_variance_fraction: An operator's mode that explains less of the variance is ignored.
        redundancy_tolerance: Coordinates are redundant if the others predict them to this error.
        max_basin_residual: Above this residual, only the part of a basin near its attractor is
            tried, because eigenfunctions are singular on the basin's boundary.
        residual_warning_threshold: A map with a larger residual gives an ``AccuracyWarning``.
        residual_error_threshold: A map with this residual is rejected. A mirror image has about 2.
        max_pin_error: Point correspondences are contradictory if the map misses them by more.
        min_pin_magnitude: An eigenfunction of unit RMS must be this large at the point
            correspondences. Their errors are amplified by its reciprocal.
        support_radius_factor: The domain's radius around the samples, as a multiple of the largest
            distance from a validation sample to the training samples.
        min_support_radius: A lower bound on that radius, over which a smooth fit extrapolates well.
        support_quantile: The fraction of the validation samples in a support without a margin.
        max_unchecked_distance: Farther from every sample, a fitted function is compared with its
            tangent at the nearest sample.
        max_tangent_deviation: A point is outside the domain if that relative deviation is larger.
        max_map_error: A point is outside the domain if its image's estimated error is larger.
        max_unexplained_variance: An operator's modes show that trajectories share one attractor
            only if they and the noise leave at most this fraction of the variance.
        max_undetected_gap: ``match`` raises a ``DataError`` unless the data show that an eigenvalue
            agrees to this fraction.

    Raises:
        ArgumentError: If a value is not positive, or ``support_quantile`` exceeds 1.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> a, b = (dk.Trajectories(x ** np.arange(50), dt=1.0) for x in (0.9, 0.901))
        >>> options = dk.MatchOptions(relative_tolerance=0.05)
        >>> len(dk.compare(a, b).paired), len(dk.compare(a, b, options=options).paired)
        (0, 1)
    """

    max_standard_errors: float = 4.0
    relative_tolerance: float = 1e-3
    max_relative_error: float = 0.3
    min_variance_fraction: float = 1e-5
    redundancy_tolerance: float = 0.1
    max_basin_residual: float = 0.02
    residual_warning_threshold: float = 0.1
    residual_error_threshold: float = 0.5
    max_pin_error: float = 0.25
    min_pin_magnitude: float = 0.02
    support_radius_factor: float = 2.0
    min_support_radius: float = 0.2
    support_quantile: float = 0.99
    max_unchecked_distance: float = 0.05
    max_tangent_deviation: float = 0.25
    max_map_error: float = 0.1
    max_unexplained_variance: float = 0.2
    max_undetected_gap: float = 0.1

    def __post_init__(self) -> None:
        check_thresholds(self)
        if (quantile := self.support_quantile) > 1:
            raise ArgumentError(f"`support_quantile` must be at most 1; got {quantile}.")


DEFAULT_OPTIONS = MatchOptions()
