"""Pairs of data sets that show one system in different coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

import deepkoop as dk
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Duffing, ToggleSwitch, VanDerPol

Sampler = Callable[[np.random.Generator, int], Array]
PointMap = Callable[[Array], Array]
DT = 0.1


def apply_log_map(points: Array) -> Array:
    """The matching paper's Eq. 127."""
    return np.log(1.2 + np.exp(-1.5 * points))


def draw_diffeomorphism(random: np.random.Generator, dimension: int) -> PointMap:
    """Return a fixed nonlinear map, then a random orthogonal map, offset and scaling."""
    orthogonal = np.linalg.qr(random.normal(size=(dimension, dimension)))[0]
    units = random.choice([-1, 1], dimension) * 10 ** random.uniform(-2, 2, dimension)
    offset = 3 * random.normal(size=dimension)

    def transform_points(points: Array) -> Array:
        distorted = points + 0.25 * np.sin(1.1 * np.roll(points, 1, axis=-1) + 0.3)
        return ((distorted + 0.15 * np.tanh(distorted)) @ orthogonal + offset) * units

    return transform_points


def build_box_sampler(*bounds: list[float]) -> Sampler:
    return lambda random, count: random.uniform(*np.transpose(bounds), (count, len(bounds)))


def build_ring_sampler(low: float, high: float) -> Sampler:
    """Points of Van der Pol's cycle, scaled by a random factor."""
    return lambda random, count: (
        random.choice(_simulate_cycle(), count) * random.uniform(low, high, (count, 1))
    )


def build_constant_sampler(*points: list[float]) -> Sampler:
    return lambda random, count: np.array(points)


def _sample_circle(random: np.random.Generator, count: int) -> Array:
    angle = random.uniform(0, 2 * np.pi, count)
    return 0.3 * np.column_stack([np.cos(angle), np.sin(angle)])


@cache
def _simulate_cycle() -> Array:
    return dk.simulate(VanDerPol(), [[2.0086198609, 0]], dt=6.6632868593e-4, steps=9999).runs[0]


@dataclass(frozen=True)
class Pair:
    """A system and how it is sampled. ``is_paper_case`` selects the paper's map and error."""

    system: dk.System
    sample_states: Sampler
    trajectory_count: int
    step_count: int
    sample_pins: Sampler
    is_paper_case: bool = False

    def draw_true_map(self, random: np.random.Generator) -> PointMap:
        return (
            apply_log_map
            if self.is_paper_case
            else draw_diffeomorphism(random, len(self.system.names))
        )

    def simulate_data(
        self, random: np.random.Generator, transform: PointMap = np.asarray, noise: float = 0.0
    ) -> dk.Trajectories:
        """Return new trajectories, with ``noise`` as a fraction of each standard deviation."""
        states = self.sample_states(random, self.trajectory_count)
        data = dk.simulate(self.system, states, dt=DT, steps=self.step_count)
        samples = transform(np.stack(data.runs))
        errors = noise * samples.std(axis=(0, 1)) * random.normal(size=samples.shape)
        return dk.Trajectories(samples + errors, DT)


def build_van_der_pol_pair(mu: float = 1.0, half_width: float = 0.5, step_count: int = 20) -> Pair:
    system = VanDerPol(mu=mu, reverse=True)
    return Pair(
        system,
        build_box_sampler(*[[-half_width, half_width]] * 2),
        500,
        step_count,
        _sample_circle,
        is_paper_case=True,
    )


def build_spiral_pair(dimension: int) -> Pair:
    equations = {}
    for state in range(dimension):
        decay, frequency = [(-0.3, 1), (-0.41, 1.7), (-0.37, 2.45)][state // 2]
        linear = f"{decay}*x{state} + {frequency if state % 2 else -frequency}*x{state ^ 1}"
        coupling = f"0.3*x{(state - 1) % dimension}*x{(state - 2) % dimension}"
        equations[f"x{state}"] = f"{linear} + {coupling}"
    sample_states = build_box_sampler(*[[-0.4, 0.4]] * dimension)
    return Pair(
        dk.System(equations), sample_states, 1000, 10, build_constant_sampler([0.3] * dimension)
    )


PAIRS = {
    "Van der Pol": build_van_der_pol_pair(),
    "wide Van der Pol": build_van_der_pol_pair(half_width=1.0, step_count=100),
    "node": Pair(
        ToggleSwitch(),
        build_box_sampler([1.5, 2.6], [0, 0.6]),
        500,
        30,
        build_constant_sampler([2.4, 0.5]),
    ),
    "cycle": Pair(
        VanDerPol(), build_ring_sampler(0.8, 1.2), 1500, 10, build_ring_sampler(1.15, 1.15)
    ),
    "4-D": build_spiral_pair(4),
    "6-D": build_spiral_pair(6),
    "two wells": Pair(
        Duffing(),
        build_box_sampler(*[[-1.5, 1.5]] * 2),
        400,
        60,
        build_constant_sampler([1.2, 0.2], [-0.8, 0.2]),
    ),
}
