"""The thresholds of basin analysis."""

from dataclasses import dataclass

from deepkoop.validation import check_thresholds


@dataclass(frozen=True)
class BasinOptions:
    """The thresholds that decide which attractors ``find_basins`` reports, and how it labels.

    Distances are in standard deviations of the model's support points.

    Attributes:
        merge_distance: Limit sets that are closer than this are one set.
        period_tolerance: An orbit is periodic if it repeats to this fraction of its size.
        stationary_tolerance: A trajectory is stationary if its tail varies by less than this,
            beyond its noise.
        noise_margin: The multiple of the RMS noise by which a measured sample may be displaced.
        max_validation_error: A flow map with a larger relative error does not explain the motion.
        min_z_score: The standard errors by which a set must attract if no trajectory reaches it,
            and the factor by which an observed approach must exceed the fluctuation that remains.
        min_contraction: Attraction below the model's resolution is accepted if it predicts a
            contraction by this many e-foldings along a trajectory, and the data show it.
        max_outlier_fraction: The fraction of the trajectories that may fail a test of attraction,
            by converging to no isolated set, by not converging as forecast, or by leaving a set.
        max_family_size: More tori than this, or more steady states of one trajectory each, can be
            a continuum.
        max_unclassified_fraction: With more unclassified initial conditions, other dictionaries
            are tried.
        escape_margin: An orbit has escaped beyond this multiple of the data's range.
        ensemble_scale: A label must be robust to this many standard errors of the flow map.
        perturbation: Each ensemble member starts this far from the state, so that a state on a
            basin boundary is unclassified even if all members agree on that boundary.
        capture_fraction: An attractor captures orbits within this fraction of the distance to the
            nearest state that is known to converge elsewhere, and of the data's RMS radius. A set
            that the ensemble or a refit moves by less is the same set.
        support_margin: Points beyond the data's bounds by this fraction of their range are
            unclassified. A few dozen random initial conditions fall that far short of their bounds.
        support_radius_factor: So are points further from the data than this multiple of the largest
            distance from an initial condition to the other trajectories.
        min_support_radius: The lower limit of that radius.
        max_radius_per_dimension: Its upper limit, divided by the state dimension.
        min_regime_trajectories: An ``Atlas`` reports an attractor that no trajectory is observed
            on as a new regime once this many converge toward it.
        min_spectral_gap: Metastable sets relax within themselves this many times faster than they
            exchange probability.
        min_crispness_fraction: The sets explain this fraction of each slow mode's variance. An
            arbitrary split of a diffusion in one region explains up to 0.81.

    Raises:
        ArgumentError: If a value is not positive, or a fraction is not below 1.

    Example:
        >>> import deepkoop as dk
        >>> data = dk.simulate(dk.System({"x": "-x"}), [[-1.0], [2.0]], dt=0.1, steps=100)
        >>> basins = dk.find_basins(data, options=dk.BasinOptions(support_margin=0.01))
        >>> basins.assign([[1.9], [2.1]])
        array([ 0, -1])
    """

    # The attractors' count and kind.
    merge_distance: float = 0.05
    period_tolerance: float = 2e-3
    stationary_tolerance: float = 0.01
    noise_margin: float = 1.5
    max_validation_error: float = 0.5
    min_z_score: float = 3.0
    min_contraction: float = 0.1
    max_outlier_fraction: float = 0.25
    max_family_size: int = 2
    # Labels and their support.
    max_unclassified_fraction: float = 0.02
    escape_margin: float = 1.0
    ensemble_scale: float = 1.5
    perturbation: float = 2e-4
    capture_fraction: float = 0.3
    support_margin: float = 0.12
    support_radius_factor: float = 1.5
    min_support_radius: float = 0.6
    max_radius_per_dimension: float = 0.9
    # Active learning.
    min_regime_trajectories: int = 10
    # Metastable sets.
    min_spectral_gap: float = 3.0
    min_crispness_fraction: float = 0.83

    def __post_init__(self) -> None:
        check_thresholds(self)
