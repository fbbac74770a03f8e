"""Attractors, and the saddles between their basins."""

from dataclasses import dataclass

import numpy as np

from deepkoop.basins.limit_sets import LimitSet
from deepkoop.data.angles import Angles, compute_circular_mean
from deepkoop.exceptions import format_list
from deepkoop.numerics.tensors import Array, as_tensor


@dataclass(frozen=True, eq=False)
class Attractor:
    """A set to which trajectories converge.

    Attributes:
        points: (point, *observation_shape) one for a fixed point, one period evenly spaced in time
            for a limit cycle, and a segment of an orbit otherwise.
        rates: Complex, per unit time, slowest first: a fixed point's continuous-time eigenvalues,
            a cycle's Floquet exponents without the trivial one, or else the Lyapunov exponents.
            They are NaN if no model explains the trajectories.
        rate_errors: Each rate's jackknife standard error; NaN if unknown.
        period: A cycle's period, in units of time.
        share: The fraction of the trajectories that converge to it.
        extrapolated: Whether only the model reaches it, and no trajectory ends near it.
        limit_set: The same set in the model's states.
        angles: The periodic channels.

    Example:
        >>> import deepkoop as dk
        >>> data = dk.simulate(dk.System({"x": "1 - x"}), [[-1.0], [2.0]], dt=0.1, steps=100)
        >>> (attractor,) = dk.find_basins(data).attractors
        >>> attractor.kind, attractor.location.round(3), attractor.rates.real.round(3)
        ('point', array([1.]), array([-1.]))
    """

    points: Array
    rates: Array
    rate_errors: Array
    period: float | None
    share: float
    extrapolated: bool
    limit_set: LimitSet
    angles: Angles = ()

    @property
    def kind(self) -> str:
        """One of "point", "cycle", "metastable" and "other" (chaos or a torus)."""
        return self.limit_set.kind

    @property
    def location(self) -> Array:
        """The fixed point, or the mean observation; for an angle, the circular mean."""
        return compute_circular_mean(as_tensor(self.points), self.angles).numpy()

    def __repr__(self) -> str:
        prefixes = {"point": "point at", "cycle": f"cycle of period {self.period or 0:.5g} around"}
        location = _format_point(self.location, self.limit_set)
        return (
            f"{prefixes.get(self.kind, f'{self.kind} set around')} {location}, rates "
            f"{_format_rates(self.rates)}, {self.share:.1%} of trajectories"
            + (", extrapolated" if self.extrapolated else "")
        )


@dataclass(frozen=True, eq=False)
class Saddle:
    """An equilibrium whose one-dimensional unstable manifold leads to two different attractors.

    Attributes:
        point: One observation.
        rates: The continuous-time eigenvalues, the unstable one first.
        between: The indices of the two attractors.
        limit_set: The same point in the model's states.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> starts = np.linspace(-2, 2, 20)[:, None]
        >>> data = dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100)
        >>> dk.find_basins(data, dictionary=dk.Polynomials(7)).saddles[0].between
        (0, 1)
    """

    point: Array
    rates: Array
    between: tuple[int, int]
    limit_set: LimitSet

    def __repr__(self) -> str:
        text = f"saddle at {_format_point(self.point, self.limit_set)} between {self.between[0]}"
        return f"{text} and {self.between[1]}, rates {_format_rates(self.rates)}"


def _format_rates(rates: Array) -> str:
    """Format the slowest rates, a conjugate pair as one."""
    if not len(rates):
        return "none"
    upper = rates[rates.imag >= 0]
    texts = [f"{x.real:.4g}" + (f" +/- {abs(x.imag):.4g}i" if x.imag else "") for x in upper]
    return "unknown" if np.isnan(rates).all() else format_list(texts, 4)


def _format_point(point: Array, limit_set: LimitSet) -> str:
    """Format an observation or, for an image or a field, the model's state."""
    if point.ndim > 1:
        return f"the state {_format_point(limit_set.states.mean(dim=0).numpy(), limit_set)}"
    point = np.where(np.abs(point) < 1e-7 * np.abs(point).max(), 0.0, point)
    return f"({format_list([f'{value:.4g}' for value in point])})"
