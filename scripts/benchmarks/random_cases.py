"""Measurements of random systems: sensors, units, noise and sampling, with the known answers."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter
from scipy.spatial import KDTree
from scipy.stats import ortho_group

import deepkoop as dk
from benchmarks.random_systems import FAMILIES, RandomSystem, TrueAttractor

# The trajectory count and the step count, for a vector field and for a map.
SAMPLINGS = {
    "few": ((6, 140), (10, 50)),
    "medium": ((20, 40), (25, 20)),
    "short": ((80, 10), (80, 6)),
}
NOISE_PROBABILITIES = {"clean": 0.2, "white": 0.3, "colored": 0.3, "quantized": 0.2}
# In standard deviations of each channel. Quantization has a step of sqrt(12) times this.
NOISE_RANGE = (0.002, 0.04)
# A case is answerable if this many trajectories come this close to each attractor that any reaches,
# in standard deviations. Otherwise the data do not show it.
MIN_APPROACH_COUNT, APPROACH_DISTANCE = 2, 0.25
PINS_PER_BASIN = 3


@dataclass(frozen=True)
class Sensor:
    """An invertible map: a shear, a monotonic curve of each state, a rotation, and units."""

    center: np.ndarray
    radius: np.ndarray
    curvature: float
    phases: np.ndarray
    matrix: np.ndarray
    offset: np.ndarray

    @classmethod
    def draw_random(cls, system: RandomSystem, rng: Generator) -> "Sensor":
        (low, high), size = np.transpose(system.bounds), len(system.bounds)
        curvature = rng.uniform(0.1, 0.3) * (rng.random() < 0.7)
        units = 10 ** rng.uniform(-2, 2, size)
        rotation = ortho_group.rvs(size, random_state=rng) if size > 1 else np.ones((1, 1))
        phases, offset = rng.uniform(0, 2 * np.pi, size), rng.normal(0, 3, size) * units
        return cls((low + high) / 2, (high - low) / 2, curvature, phases, rotation * units, offset)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        values = (states - self.center) / self.radius
        values = values + self.curvature * np.sin(1.5 * np.roll(values, 1, axis=-1) + self.phases)
        return (values + self.curvature * np.sinh(values)) @ self.matrix + self.offset


@dataclass(frozen=True)
class Recording:
    """Measured `data`, with the true (trajectory, time, state) `states` and attractor `labels`."""

    data: dk.Trajectories
    sensor: Sensor
    states: np.ndarray
    attractors: list[TrueAttractor]
    labels: np.ndarray


@dataclass(frozen=True)
class Protocol:
    """How a system is measured. The data's time is the equations' time times `time_unit`."""

    system: RandomSystem
    sampling: str
    dt: float
    time_unit: float
    noise_kind: str
    noise_level: float
    correlation: float

    @classmethod
    def draw_random(cls, family: str, variant: int, rng: Generator) -> "Protocol":
        system = FAMILIES[family][variant % len(FAMILIES[family])](rng)
        kind = str(rng.choice(list(NOISE_PROBABILITIES), p=list(NOISE_PROBABILITIES.values())))
        return cls(
            system,
            sampling=str(rng.choice(list(SAMPLINGS))),
            dt=1.0 if system.is_discrete else rng.uniform(0.08, 0.25),
            time_unit=10 ** rng.uniform(-2, 2),
            noise_kind=kind,
            noise_level=np.exp(rng.uniform(*np.log(NOISE_RANGE))) * (kind != "clean"),
            correlation=rng.uniform(0.3, 0.9) * (kind == "colored"),
        )

    def __str__(self) -> str:
        noise = f" {self.noise_level:.3f}" * bool(self.noise_level)
        noise += f" at correlation {self.correlation:.2f}" * bool(self.correlation)
        return f"{self.system.name}, {self.sampling}, {self.noise_kind}{noise}"

    def draw_recording(self, rng: Generator) -> Recording | None:
        """Measure new trajectories through a new sensor; None if the case is not answerable."""
        system = self.system
        trajectory_count, step_count = SAMPLINGS[self.sampling][system.is_discrete]
        initial = system.draw_states(trajectory_count, rng)
        if (found := system.find_attractors(initial)) is None:
            return None
        attractors, labels = found
        states = system.simulate_states(initial, self.dt * np.arange(step_count + 1))
        scale = states.std(axis=(0, 1))
        for index, attractor in enumerate(attractors):
            distances = KDTree(attractor.points / scale).query(states[labels == index] / scale)[0]
            if (distances.min(axis=1) < APPROACH_DISTANCE).sum() < MIN_APPROACH_COUNT:
                return None
        sensor = Sensor.draw_random(system, rng)
        data = dk.Trajectories(self._add_noise(sensor(states), rng), dt=self.dt * self.time_unit)
        return Recording(data, sensor, states, attractors, labels)

    def _add_noise(self, values: np.ndarray, rng: Generator) -> np.ndarray:
        level = self.noise_level * values.std(axis=(0, 1))
        if self.noise_kind == "quantized":
            return np.round(values / (12**0.5 * level)) * 12**0.5 * level
        return values + level * draw_colored_noise(values.shape, self.correlation, rng)


@dataclass(frozen=True)
class Case:
    """One recording of a random system, which its `seed` and `index` reproduce."""

    seed: int
    index: int
    protocol: Protocol
    recording: Recording

    def __str__(self) -> str:
        return f"case ({self.seed}, {self.index}): {self.protocol}"

    def draw_conjugate(self) -> tuple[Recording, np.ndarray] | None:
        """Return an independent recording of the same attractors, and (pin, state) true states.

        The pins lie in both data sets, away from the attractors. None if there are no such pins, or
        if an attractor is chaotic, which `match` does not support.
        """
        rng, source = np.random.default_rng([self.seed, self.index, 1]), self.recording
        if any(attractor.kind == "other" for attractor in source.attractors):
            return None
        for _ in range(10):
            target = self.protocol.draw_recording(rng)
            if target and len(target.attractors) == len(source.attractors):
                pins = [_draw_pins(source, target, i, rng) for i in range(len(source.attractors))]
                if all(len(basin_pins) == PINS_PER_BASIN for basin_pins in pins):
                    return target, np.concatenate(pins)
        return None


def draw_colored_noise(shape: tuple[int, ...], correlation: float, rng: Generator) -> np.ndarray:
    """Return (trajectory, time, channel) stationary AR(1) noise of unit variance."""
    innovations = rng.normal(size=shape)
    innovations[:, 1:] *= (1 - correlation**2) ** 0.5
    return lfilter([1], [1, -correlation], innovations, axis=1)


def get_family(index: int) -> str:
    return list(FAMILIES)[index % len(FAMILIES)]


def draw_case(seed: int, index: int) -> Case:
    """Draw until a case is answerable, which depends only on the equations and the true states."""
    rng = np.random.default_rng([seed, index])
    while True:
        protocol = Protocol.draw_random(get_family(index), seed + index // len(FAMILIES), rng)
        if recording := protocol.draw_recording(rng):
            return Case(seed, index, protocol, recording)


def _draw_pins(source: Recording, target: Recording, label: int, rng: Generator) -> np.ndarray:
    scale, points = source.states.std(axis=(0, 1)), source.attractors[label].points
    attractor = KDTree(points / scale)
    gaps = [attractor.query(other.points / scale)[0].max() for other in target.attractors]
    if min(gaps) > APPROACH_DISTANCE:
        return points[:0]
    # The first samples are on the boundary of the data.
    candidates, target_states = (
        np.concatenate(recording.states[recording.labels == index, 1:])
        for recording, index in ((source, label), (target, np.argmin(gaps)))
    )
    is_shared = KDTree(target_states / scale).query(candidates / scale)[0] < APPROACH_DISTANCE / 2
    distances = attractor.query(candidates / scale)[0]
    is_eligible = is_shared & (distances > APPROACH_DISTANCE) & (distances < 1)
    return rng.permutation(candidates[is_eligible])[:PINS_PER_BASIN]
