"""Attractors over a range of constant controls: their branches and their bifurcations."""

from dataclasses import dataclass

import numpy as np

from deepkoop.basins.attractor import Attractor
from deepkoop.basins.result import Basins
from deepkoop.exceptions import format_list
from deepkoop.numerics.tensors import Array


@dataclass(frozen=True, eq=False)
class Branch:
    """One attractor, as it changes with the controls.

    Attributes:
        controls: (value, control) the values at which it was found.
        attractors: The attractor at each, with its rates and its basin fraction, ``share``.
    """

    controls: Array
    attractors: tuple[Attractor, ...]

    @property
    def kind(self) -> str:
        """One of "point", "cycle" and "other"."""
        return self.attractors[0].kind

    @property
    def locations(self) -> Array:
        """(value, channel) the fixed points, or the means over the sets."""
        return np.array([attractor.location for attractor in self.attractors])

    def __repr__(self) -> str:
        first, last = map(_format_values, self.controls[[0, -1]])
        return f"{self.kind} from {first} to {last}"


@dataclass(frozen=True, eq=False)
class Bifurcation:
    """Controls at which a fixed point vanishes or loses its stability.

    Attributes:
        kind: "fold" (it meets a saddle and vanishes), "hopf" (a complex pair of eigenvalues
            crosses), "branch point" (a real one crosses, as in a pitchfork) or "flip" (period
            doubling).
        controls: (control,) its location.
        error: (control,) the jackknife standard error of that; NaN if unknown.
        point: (channel,) the fixed point there.
        frequency: Of the critical eigenvalue, in cycles per unit time.
        branch: The index of the branch that ends there.
    """

    kind: str
    controls: Array
    error: Array
    point: Array
    frequency: float
    branch: int

    def __repr__(self) -> str:
        error = "" if np.isnan(self.error).any() else f" +/- {_format_values(self.error, 2)}"
        frequency = f", frequency {self.frequency:.4g}" * (self.kind == "hopf")
        location = _format_values(self.controls)
        return f"{self.kind} of branch {self.branch} at {location}{error}{frequency}"


@dataclass(frozen=True, eq=False)
class BifurcationDiagram:
    """How the attractors and their basins depend on the controls. ``track_attractors`` returns one.

    Attributes:
        controls: (value, control) the constant controls.
        basins: The result of ``find_basins`` at each value; None where it found no attractor.
        causes: For each value, why ``basins`` is None; otherwise empty.
        branches: The attractors, linked from value to value.
        bifurcations: In the order of the values.
        unstable_points: For each value, the (point, channel) unstable fixed points.
        names: The channels' names.
        control_names: The controls' names.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> values = np.linspace(-1, 1, 30)[:, None]
        >>> system = dk.System({"x": "u - x"}, controls=["u"])
        >>> data = dk.simulate(system, values**2, dt=0.5, steps=10, controls=values)
        >>> dk.track_attractors(data, controls=[0.0, 0.5]).branches[0].locations.round(6) + 0
        array([[0. ],
               [0.5]])
    """

    controls: Array
    basins: tuple[Basins | None, ...]
    causes: tuple[str, ...]
    branches: tuple[Branch, ...]
    bifurcations: tuple[Bifurcation, ...]
    unstable_points: tuple[Array, ...]
    names: tuple[str, ...]
    control_names: tuple[str, ...]

    @property
    def counts(self) -> Array:
        """(value,) the number of attractors; -1 where none could be established."""
        return np.array([len(basins.attractors) if basins else -1 for basins in self.basins])

    @property
    def summary(self) -> str:
        """The result in one sentence."""
        counts = {
            "branch": ("branches", self.branches),
            "bifurcation": ("bifurcations", self.bifurcations),
        }
        found = " and ".join(
            f"{len(items)} {one if len(items) == 1 else many}"
            for one, (many, items) in counts.items()
        )
        return f"{found} over {len(self.controls)} values of {format_list(self.control_names)}"

    def __repr__(self) -> str:
        lines = [f"branch {index}: {branch}" for index, branch in enumerate(self.branches)]
        lines += map(repr, self.bifurcations)
        if len(undecided := self.controls[self.counts < 0]):
            lines.append(f"undecided at {format_list([_format_values(x) for x in undecided])}")
        return "\n  ".join([f"Bifurcation diagram: {self.summary}", *lines])


def _format_values(values: Array, digits: int = 4) -> str:
    text = format_list([f"{value:.{digits}g}" for value in values])
    return text if len(values) == 1 else f"({text})"
