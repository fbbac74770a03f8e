"""The configuration of a simulated data set, from which independent data sets are drawn."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deepkoop.data.angle_detection import Periods
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError, format_list
from deepkoop.numerics.tensors import Array, Points, as_real_array
from deepkoop.systems.simulation import grid_starts, random_starts, simulate
from deepkoop.systems.system import Conjugate, System
from deepkoop.validation import check_choice, check_integer

# Independent streams of one seed. Changing a number changes the data that checkpoints redraw.
RANDOM_STREAMS = {"data": 0, "target": 1, "test": 2, "target test": 3, "pins": 4}


@dataclass(frozen=True)
class Simulation:
    """Trajectories of a system from initial conditions within bounds.

    Attributes:
        system: The equations.
        box: One (low, high) row per state; for a ``Conjugate``, in the original coordinates.
        dt: The sampling interval.
        steps: The number of samples after the initial condition.
        runs: The number of random initial conditions.
        grid: If given, the initial conditions are a grid with this many points per axis instead.
        noise: The standard deviation of the measurement noise: a scalar, or one per state.
        periods: The states that are angles, as in ``Trajectories``.
        controls: For each of the system's controls, a number, or [low, high] bounds within which
            it is drawn uniformly.
        hold_steps: The number of steps after which the controls are drawn again. By default they
            are constant within each trajectory.
    """

    system: System | Conjugate
    box: list[list[float]]
    dt: float
    steps: int
    runs: int = 100
    grid: int | None = None
    noise: float | list[float] = 0.0
    periods: Periods = None
    controls: Mapping[str, float | list[float]] | None = None
    hold_steps: int | None = None

    def draw(self, seed: int, stream: str = "data") -> Trajectories:
        """Simulate training data.

        Args:
            seed: The seed of the initial conditions and the noise.
            stream: A key of ``RANDOM_STREAMS``. Different streams give independent data.

        Returns:
            Trajectories of ``steps + 1`` samples each.

        Raises:
            SimulationError: If a trajectory cannot be integrated.
        """
        if self.grid is None:
            points = self.draw_initial_conditions(check_integer("runs", self.runs), seed, stream)
        else:
            points = self._map_points(grid_starts(self.box, check_integer("grid", self.grid)))
        data = self._simulate(points, self.steps, self.noise, _derive_seed(seed, stream))
        controls = {"controls": data.controls, "control_names": data.control_names}
        keywords: dict[str, Any] = controls if data.control_names else {}
        return Trajectories(data.runs, data.dt, data.names, periods=self.periods, **keywords)

    def simulate_test_set(self, count: int, steps: int, seed: int) -> Trajectories:
        """Simulate ``count`` independent trajectories without measurement noise."""
        points = self.draw_initial_conditions(count, seed)
        return self._simulate(points, steps, 0.0, _derive_seed(seed, "test"))

    def fix_controls(self, values: Points) -> "Simulation":
        """Return the simulation of the autonomous system at these (control,) constant values."""
        system = self.system
        if isinstance(system, Conjugate):
            system = Conjugate(system.system.fix_controls(values), system.mapping)
        else:
            system = system.fix_controls(values)
        return replace(self, system=system, controls=None, hold_steps=None)

    def draw_initial_conditions(self, count: int, seed: int, stream: str = "test") -> Array:
        """Return (count, state) random initial conditions, in the coordinates of ``system``."""
        points = random_starts(self.box, count, seed=_derive_seed(seed, stream))
        return self._map_points(points)

    def _simulate(
        self, points: Array, steps: int, noise: float | list[float], seed: int
    ) -> Trajectories:
        controls = self._draw_controls(len(points), check_integer("steps", steps) + 1, seed)
        return simulate(
            self.system, points, dt=self.dt, steps=steps, noise=noise, seed=seed, controls=controls
        )

    def _draw_controls(self, count: int, length: int, seed: int) -> Array | None:
        """Return (count, length, control) inputs, or None for an autonomous system."""
        names, ranges = getattr(self.system, "control_names", ()), self.controls or {}
        is_valid = isinstance(ranges, Mapping) and set(ranges) == set(names)
        bounds = [as_real_array(ranges[name], "`controls`") for name in names if is_valid]
        if not is_valid or any(x.shape not in ((), (2,)) or x.flat[0] > x.flat[-1] for x in bounds):
            raise ArgumentError(
                "`controls` must map each of the system's controls "
                f"({format_list(names) or 'it has none'}) to a number or to [low, high]; got "
                f"{self.controls!r}."
            )
        if not names:
            return None
        hold = length if self.hold_steps is None else check_integer("hold_steps", self.hold_steps)
        low, high = np.transpose([np.broadcast_to(x, 2) for x in bounds])
        shape = (count, -(-length // hold), len(names))
        return np.random.default_rng([seed, 3]).uniform(low, high, shape)[
            :, np.arange(length) // hold
        ]

    def _map_points(self, points: Array) -> Array:
        """Map points from the coordinates of ``box`` to those of ``system``."""
        return self.system.forward(points) if isinstance(self.system, Conjugate) else points


def _derive_seed(seed: int, stream: str) -> int:
    """Return the seed of one of ``RANDOM_STREAMS``."""
    stream_number = RANDOM_STREAMS[check_choice("stream", stream, RANDOM_STREAMS)]
    entropy = [check_integer("seed", seed, minimum=0), stream_number]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
