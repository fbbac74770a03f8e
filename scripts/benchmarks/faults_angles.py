"""Wrapped angles: attractors and forecasts across the cut, against known answers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

import deepkoop as dk
from benchmarks.table import BenchmarkOptions, Row
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Simulation

PENDULUM = dk.System({"a": "v", "v": "4*sin(a) - v/2"})
PENDULUM_RATES = -0.25 + np.array([1j, -1j]) * math.sqrt(4 - 0.25**2)
OSCILLATION = Simulation(PENDULUM, [[2, 4.2], [-1, 1]], dt=0.1, steps=200, runs=20)
FULL_TURNS = Simulation(PENDULUM, [[-3.14, 3.14], [-6, 6]], dt=0.1, steps=200, runs=30)
# Its cycle's Floquet exponent is the divergence, -0.5. The period is from a direct integration.
ROTOR = Simulation(
    dk.System({"a": "v", "v": "1.5 - sin(a) - v/2"}), [[-3, 3], [0, 5]], dt=0.1, steps=200, runs=20
)
ROTOR_PERIOD = 2.10718


@dataclass(frozen=True)
class AngleSensor:
    """Reports the first state in ``[low, low + period)``, with Gaussian noise in radians."""

    low: float = -math.pi
    period: float = math.tau
    noise: float = 0.0
    channel_count: int = 2

    def wrap_states(self, states: Array) -> Array:
        """Return the noise-free readings of (..., state) states."""
        values = np.array(states, dtype=float)[..., : self.channel_count]
        angles = values[..., 0] * self.period / math.tau
        values[..., 0] = (angles - self.low) % self.period + self.low
        return values

    def draw_data(self, simulation: Simulation, seed: int) -> dk.Trajectories:
        """Return measured trajectories, with no declaration of the angle."""
        states = np.stack(simulation.draw(seed).runs)
        states += self.noise * np.random.default_rng(seed).standard_normal(states.shape)
        names = simulation.system.names[: self.channel_count]
        return dk.Trajectories(self.wrap_states(states), simulation.dt, names)

    def compute_errors(self, readings: Array, angles: Array | float) -> Array:
        """Return the distances in radians from readings to true ``angles``; inf out of range."""
        errors = np.abs(np.angle(np.exp(1j * (readings * math.tau / self.period - angles))))
        return np.where(
            (readings >= self.low) & (readings < self.low + self.period), errors, np.inf
        )


def check_pendulum(simulation: Simulation, sensor: AngleSensor, seed: int) -> bool:
    """Whether ``find_basins`` gives one point at pi, with exactly the pendulum's two rates."""
    attractors = dk.find_basins(sensor.draw_data(simulation, seed)).attractors
    if [(x.kind, len(x.rates)) for x in attractors] != [("point", 2)]:
        return False
    location_error = sensor.compute_errors(attractors[0].location[0], math.pi)
    rate_error = np.abs(attractors[0].rates - PENDULUM_RATES).max()
    return bool(max(location_error, rate_error) < 1e-4 + 2 * sensor.noise)


def check_rotor(sensor: AngleSensor, seed: int) -> bool:
    """Whether the rotor has one cycle with its period and rate, and is forecast over 40 turns."""
    model = dk.fit(data := sensor.draw_data(ROTOR, seed))
    attractors = dk.find_basins(data, model=model).attractors
    if [(x.kind, len(x.rates)) for x in attractors] != [("cycle", 1)]:
        return False
    states = np.stack(ROTOR.simulate_test_set(20, 900 + model.delays, seed).runs)
    forecasts = model.predict(sensor.wrap_states(states[:, : model.delays + 1]), 900)
    errors = sensor.compute_errors(forecasts[..., 0], states[:, model.delays :, 0]).max(axis=1)
    return bool(
        abs(attractors[0].period - ROTOR_PERIOD) < 1e-4 + sensor.noise / 10
        and abs(attractors[0].rates[0] + 0.5) < 1e-3 + sensor.noise
        and np.median(errors) < 1e-4 + 10 * sensor.noise
    )


def check_noisy_lone_angle(simulation: Simulation, kind: str, rates: Array, seed: int) -> bool:
    """Whether a noisy angle alone gives one attractor, with just its rates, within their errors."""
    data = AngleSensor(noise=0.02, channel_count=1).draw_data(simulation, seed)
    try:
        attractors = dk.find_basins(data).attractors
    except dk.DeepKoopError:
        return False
    if [(x.kind, len(x.rates)) for x in attractors] != [(kind, len(rates))]:
        return False
    return bool((np.abs(attractors[0].rates - rates) <= 3 * attractors[0].rate_errors).all())


CASES: dict[str, Callable[[int], bool]] = {
    "A4, [-pi, pi)": partial(check_pendulum, OSCILLATION, AngleSensor()),
    "A4, [0, 2 pi)": partial(check_pendulum, OSCILLATION, AngleSensor(0.0)),
    "A4, [-180, 180)": partial(check_pendulum, OSCILLATION, AngleSensor(-180.0, 360.0)),
    "A4, [0, 360)": partial(check_pendulum, OSCILLATION, AngleSensor(0.0, 360.0)),
    "A4, noisy": partial(check_pendulum, OSCILLATION, AngleSensor(noise=0.02)),
    "A4, angle only": partial(check_pendulum, OSCILLATION, AngleSensor(channel_count=1)),
    "full turns": partial(check_pendulum, FULL_TURNS, AngleSensor(0.0, 360.0)),
    "full turns, noisy": partial(check_pendulum, FULL_TURNS, AngleSensor(noise=0.02)),
    "rotor": partial(check_rotor, AngleSensor(0.0)),
    "rotor, angle only": partial(check_rotor, AngleSensor(channel_count=1)),
    "full turns, noisy angle only": partial(
        check_noisy_lone_angle, FULL_TURNS, "point", PENDULUM_RATES
    ),
    "rotor, noisy angle only": partial(check_noisy_lone_angle, ROTOR, "cycle", np.array([-0.5])),
}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield, for each case, the fraction of the seeds with the expected result."""
    for name, check_case in CASES.items():
        if options.is_selected(case := f"wrapped angle: {name}"):
            fraction = np.mean([check_case(seed) for seed in options.seeds])
            yield Row(case, "seeds with the expected result", [float(fraction)], "100%", ".0%")
