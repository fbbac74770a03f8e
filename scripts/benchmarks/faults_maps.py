"""Inputs on which `compare` and `match` can be confidently wrong, with their expected results."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import deepkoop as dk
from benchmarks.pairs import PointMap
from benchmarks.table import BenchmarkOptions, Row
from deepkoop.systems import Duffing, Linear

PENDULUM = dk.System({"a": "v", "v": "-sin(a) - 0.3*v"})
FOCUS = Linear([[-0.3, 2], [-2, -0.3]])
STAR, JORDAN = Linear([[-1, 0], [0, -1]]), Linear([[-1, 1], [0, -1]])
NODE, RESONANT = Linear([[-1, 0], [0, -2]]), dk.System({"x": "-x", "y": "-2*y + x**2"})
STIFF_NODE = Linear([[-0.3, 0], [0, -7.1]])
# Each system's half-widths of the initial conditions, trajectory count, time step and step count.
SAMPLINGS = {
    "pendulum": ([1.5, 1], 40, 0.2, 60),
    "focus": ([1, 1], 30, 0.1, 80),
    "node": ([1, 1], 40, 0.1, 30),
    "stiff node": ([2, 2], 60, 0.1, 30),
    "wells": ([1.5, 1.5], 100, 0.1, 60),
    "sensors": ([2, 2], 100, 0.2, 40),
}
MAX_CONJUGATE_DISTANCE = 0.01


def simulate_data(
    system: dk.System,
    sampling: str,
    rng: np.random.Generator,
    sensor: PointMap = np.asarray,
    noise: float = 0.0,
) -> dk.Trajectories:
    """Return new trajectories through `sensor`, with white `noise` of that standard deviation."""
    half_widths, trajectory_count, dt, step_count = SAMPLINGS[sampling]
    initial = half_widths * rng.uniform(-1, 1, (trajectory_count, len(half_widths)))
    samples = sensor(np.stack(dk.simulate(system, initial, dt=dt, steps=step_count).runs))
    return dk.Trajectories(samples + noise * rng.normal(size=samples.shape), dt)


def embed_angle(states: np.ndarray) -> np.ndarray:
    return np.stack([np.sin(states[..., 0]), np.cos(states[..., 0]), states[..., 1]], axis=-1)


def measure_quadratic(states: np.ndarray) -> np.ndarray:
    return states[..., :1] + 0.3 * states[..., :1] ** 2


def measure_curved(states: np.ndarray) -> np.ndarray:
    x, v = np.moveaxis(states, -1, 0)
    return np.stack([np.sinh(x) + 0.3 * v**2, np.sinh(v)], axis=-1)


def draw_tanh_sensors(rng: np.random.Generator) -> PointMap:
    weights, offsets = rng.normal(size=(2, 100)), rng.normal(size=100)
    return lambda states: np.tanh(states @ weights + offsets)


def check_sensor_invariance(
    system: dk.System, sampling: str, sensor: PointMap, seed: int, noise: float = 0.0
) -> bool:
    """Whether a system is at distance zero from itself through `sensor`."""
    rng = np.random.default_rng(seed)
    a, b = simulate_data(system, sampling, rng), simulate_data(system, sampling, rng, sensor, noise)
    comparison = dk.compare(a, b)
    return comparison.distance < MAX_CONJUGATE_DISTANCE and len(comparison.paired) == 2


def check_resonance_detected(first: dk.System, second: dk.System, seed: int) -> bool:
    """Whether two systems with equal eigenvalues are reported as not smoothly conjugate."""
    rng = np.random.default_rng(seed)
    comparison = dk.compare(simulate_data(first, "node", rng), simulate_data(second, "node", rng))
    return comparison.distance > 0.1 and "not smoothly conjugate" in str(comparison)


def check_many_sensors(seed: int) -> bool:
    """Whether two wells through 100 sensors give distance zero, or NaN with a cause."""
    rng = np.random.default_rng(seed)
    a = simulate_data(Duffing(), "sensors", rng)
    b = simulate_data(Duffing(), "sensors", rng, draw_tanh_sensors(rng))
    with warnings.catch_warnings(action="ignore", category=dk.AccuracyWarning):
        comparison = dk.compare(a, b)
    if np.isnan(comparison.distance):
        return "the target" in comparison.cause
    return comparison.distance < MAX_CONJUGATE_DISTANCE


def check_stiff_node_map(seed: int) -> bool:
    """Whether each point of a node with a fast direction is mapped accurately, or to NaN."""
    rng, pin = np.random.default_rng(seed), np.array([[1, 0.5]])
    a, b = (simulate_data(STIFF_NODE, "stiff node", rng, f) for f in (np.asarray, np.sinh))
    h = dk.match(a, b, pins=(pin, np.sinh(pin)))
    points = np.vstack([[0, 1], rng.uniform(-2, 2, (500, 2))])
    errors = np.nan_to_num(np.abs(h.images(points) - np.sinh(points)))
    return bool(errors[0].max() < 0.02 and errors.max() < 0.15)


def check_curved_sensor_map(seed: int) -> bool:
    """Whether two wells are matched with themselves through a strongly curved sensor."""
    rng, pins = np.random.default_rng(seed), np.array([[1.2, 0.2], [-0.8, 0.2]])
    a, b = (simulate_data(Duffing(), "wells", rng, f) for f in (np.asarray, measure_curved))
    h, points = dk.match(a, b, pins=(pins, measure_curved(pins))), rng.uniform(-1.2, 1.2, (200, 2))
    errors = np.abs(h.images(points) - measure_curved(points)).max(axis=1)
    return bool(np.mean(errors < 0.05) > 0.9)


CASES: dict[str, Callable[[int], bool]] = {
    "pendulum as sine and cosine": partial(
        check_sensor_invariance, PENDULUM, "pendulum", embed_angle
    ),
    "one quadratic sensor": partial(check_sensor_invariance, FOCUS, "focus", measure_quadratic),
    "one noisy quadratic sensor": partial(
        check_sensor_invariance, FOCUS, "focus", measure_quadratic, noise=0.005
    ),
    "Jordan block against diagonal": partial(check_resonance_detected, STAR, JORDAN),
    "resonant term against none": partial(check_resonance_detected, NODE, RESONANT),
    "two wells through 100 sensors": check_many_sensors,
    "map of a stiff node": check_stiff_node_map,
    "map through a curved sensor": check_curved_sensor_map,
}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield each selected case's fraction of seeds with the expected result."""
    for name, check_case in CASES.items():
        if options.is_selected(name):
            results = [_run_case(check_case, seed) for seed in options.seeds]
            yield Row(name, "seeds with the expected result", [np.mean(results)], "100%", ".0%")


def _run_case(check_case: Callable[[int], bool], seed: int) -> bool:
    try:
        return check_case(seed)
    except dk.DeepKoopError:
        return False
