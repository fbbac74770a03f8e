"""Systems that are seen through many sensors, as video or as fields."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import deepkoop as dk
from deepkoop.numerics.tensors import Array
from deepkoop.systems import ToggleSwitch, observers
from deepkoop.systems.flip_flop import rotate_units, train_flip_flop

# Maps a seed and (..., state) states to (..., *observation_shape) observations.
Observer = Callable[[int, Array], Array]
# Maps a seed, a generator, a run count and a step count to (run, time, state) states.
Integrator = Callable[[int, np.random.Generator, int, int], Array]


@dataclass(frozen=True)
class ObservedCase:
    """A system and its sensors. ``noise`` is relative to the root of the mean channel variance."""

    integrate: Integrator
    observe: Observer
    dt: float
    run_count: int = 500
    steps: int = 40
    noise: float = 0.01
    # Maps (run, state) final states to one label per attractor.
    classify: Callable[[Array], Array] = lambda states: states[:, 0] > 0

    def simulate_training_data(self, seed: int, stream: int = 0) -> dk.Trajectories:
        """Return noisy trajectories. Different streams have different initial conditions."""
        observations = self.simulate_runs(seed, stream, self.run_count, self.steps)[2]
        return dk.Trajectories(observations, self.dt)

    def simulate_runs(
        self, seed: int, stream: int, count: int, steps: int
    ) -> tuple[Array, Array, Array]:
        """Return the states, and the clean and the noisy observations."""
        generator = np.random.default_rng([seed, stream])
        states = self.integrate(seed, generator, count, steps)
        clean = self.observe(seed, states).astype(np.float32)
        return states, clean, observers.add_noise(clean, self.noise, generator)

    def compute_labels(self, seed: int, stream: int, count: int) -> Array:
        """Return the attractor of each run of ``simulate_runs``."""
        generator = np.random.default_rng([seed, stream])
        return self.classify(self.integrate(seed, generator, count, 10 * self.steps)[:, -1])


def build_integrator(system: dk.System, box: list[list[float]], dt: float) -> Integrator:
    """Return the integrator of uniform initial conditions in a box."""

    def integrate(seed: int, generator: np.random.Generator, count: int, steps: int) -> Array:
        starts = generator.uniform(*np.transpose(box), (count, len(box)))
        return np.stack(dk.simulate(system, starts, dt=dt, steps=steps).runs)

    return integrate


def observe_tanh(seed: int, states: Array) -> Array:
    return observers.observe_tanh(states, seed=seed)


def observe_place_cells(seed: int, states: Array) -> Array:
    return observers.observe_place_cells(states, seed=seed)


def observe_video(seed: int, states: Array) -> Array:
    return observers.observe_video(states)


def observe_cosines(seed: int, states: Array, scale: float = 1.0) -> Array:
    """Return 60 sensors that are not monotonic, and whose units differ by up to 1,000 times."""
    generator = np.random.default_rng([seed, 12])
    weights = generator.standard_normal((states.shape[-1], 60)) / scale
    return np.cos(states @ weights + generator.uniform(0, 7, 60)) * np.geomspace(1e-3, 1, 60)


def observe_rod(seed: int, states: Array, size: int = 24) -> Array:
    """Return frames of a rod at the angle ``states[..., 0]``."""
    x, y = np.meshgrid(*[np.linspace(-1.2, 1.2, size, dtype=np.float32)] * 2)
    sine, cosine = (f(np.float32(states[..., :1, None])) for f in (np.sin, np.cos))
    along, across = x * sine + y * cosine, x * cosine - y * sine
    return np.exp(-(across**2 + (along - along.clip(0, 1)) ** 2) / 0.05)


def integrate_chafee_infante(
    seed: int, generator: np.random.Generator, count: int, steps: int
) -> Array:
    """Return the first 24 sine coefficients of ``u_t = u_xx + 5 u - u^3``, at dt 0.1."""
    modes, state, step = np.arange(1, 25), np.zeros((count, 24)), 0.01
    state[:, :4] = generator.uniform(-1.5, 1.5, (count, 4)) / modes[:4]
    basis, decay = observe_field(seed, np.eye(24), 63), np.exp((5 - modes**2) * step / 2)

    def compute_increment(coefficients: Array) -> Array:
        field = coefficients @ basis
        return (field * field * field) @ basis.T * (-step / 32)

    states = [state]
    for _ in range(10 * min(steps, 80)):  # By then the first mode's sign is settled.
        # Fourth-order Runge-Kutta, with an integrating factor for the stiff linear term.
        first = compute_increment(state)
        second = compute_increment(decay * (state + first / 2))
        third = compute_increment(decay * state + second / 2)
        fourth = compute_increment(decay * (decay * state + third))
        state = decay * (decay * (state + first / 6) + (second + third) / 3) + fourth / 6
        states.append(state)
    return np.stack(states[::10], axis=1)


def observe_field(seed: int, coefficients: Array, size: int = 128) -> Array:
    """Return a sine series at ``size`` interior grid points."""
    grid = np.pi * np.arange(1, size + 1) / (size + 1)
    return coefficients @ np.sin(np.arange(1, 25)[:, None] * grid)


def build_flip_flop(unit_count: int, input_count: int, *, is_rotated: bool = False) -> ObservedCase:
    """Return a trained network without input. Its states are the outputs, then the units."""

    def integrate(seed: int, generator: np.random.Generator, count: int, steps: int) -> Array:
        network = train_flip_flop(unit_count, input_count, seed)
        units = network.simulate_units(generator, count, steps)
        return np.concatenate([np.tanh(units) @ network.outputs, units], axis=-1)

    def observe(seed: int, states: Array) -> Array:
        units = states[..., input_count:]
        return rotate_units(units, seed) if is_rotated else units

    def classify(states: Array) -> Array:
        return (states[:, :input_count] > 0) @ 2 ** np.arange(input_count)

    return ObservedCase(integrate, observe, 1.0, 300, noise=0.0, classify=classify)


def build_duffing(observe: Observer, noise: float = 0.01, damping: float = 0.5) -> ObservedCase:
    """Return Duffing's oscillator, seen through ``observe``."""
    system = dk.System({"x": "v", "v": f"-{damping}*v + x - x**3"})
    return ObservedCase(build_integrator(system, [[-2, 2]] * 2, 0.2), observe, 0.2, noise=noise)


def _classify_as_one(states: Array) -> Array:
    return np.zeros(len(states), dtype=int)


_PENDULUM = dk.System({"a": "v", "v": "-0.4*v - sin(a)"})
_DRIVEN_PENDULUM = dk.System({"a": "v", "v": "0.6 - 0.3*v - sin(a)"})
_VAN_DER_POL = dk.System({"x": "v", "v": "(1 - x**2)*v - x"})
_LORENZ = dk.System({"x": "10*(y - x)", "y": "x*(28 - z) - y", "z": "x*y - 8*z/3"})

CASES = {
    "state": build_duffing(lambda seed, states: states, noise=0.0),
    "state, damping 0.7": build_duffing(lambda seed, states: states, noise=0.0, damping=0.7),
    "tanh sensors": build_duffing(observe_tanh),
    "place cells": build_duffing(observe_place_cells),
    "video": build_duffing(observe_video),
    "noisy video": build_duffing(observe_video, noise=0.1),
    "Chafee-Infante": ObservedCase(integrate_chafee_infante, observe_field, 0.1, 300, noise=0.0),
    "Chafee-Infante, 64 points": ObservedCase(
        integrate_chafee_infante, partial(observe_field, size=64), 0.1, 300, noise=0.0
    ),
    "RNN of 32 units": build_flip_flop(32, 2),
    "RNN of 48 units": build_flip_flop(48, 2),
    "RNN of 48 units, rotated": build_flip_flop(48, 2, is_rotated=True),
    "RNN with one input": build_flip_flop(48, 1),
    "pendulum video": ObservedCase(
        build_integrator(_PENDULUM, [[-np.pi, np.pi], [-2, 2]], 0.2),
        observe_rod,
        0.2,
        300,
        classify=_classify_as_one,
    ),
    "driven pendulum video": ObservedCase(
        build_integrator(_DRIVEN_PENDULUM, [[-np.pi, np.pi], [-2, 3]], 0.2),
        observe_rod,
        0.2,
        300,
        classify=lambda states: states[:, 1] > 0.3,
    ),
    "Van der Pol video": ObservedCase(
        build_integrator(_VAN_DER_POL, [[-2.5, 2.5]] * 2, 0.1),
        lambda seed, states: observers.draw_blob(states[..., 0], 0.8 * states[..., 1], 24),
        0.1,
        100,
        100,
        classify=_classify_as_one,
    ),
    "toggle, cosine sensors": ObservedCase(
        build_integrator(ToggleSwitch(), [[0, 4]] * 2, 0.2),
        observe_cosines,
        0.2,
        300,
        noise=0.0,
        classify=lambda states: states[:, 0] > states[:, 1],
    ),
    "Lorenz, cosine sensors": ObservedCase(
        build_integrator(_LORENZ, [[-10, 10], [-10, 10], [15, 35]], 0.02),
        partial(observe_cosines, scale=10.0),
        0.02,
        10,
        1000,
        noise=0.0,
        classify=_classify_as_one,
    ),
}
