"""Inputs on which ``fit`` could be confidently wrong: spectra, delays, stability and noise."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import torch

import deepkoop as dk
from benchmarks.cases import SYSTEMS
from benchmarks.table import BenchmarkOptions, Row
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Duffing, Simulation, System

MODE_RATES = np.array([-0.05 + 1j, -0.1 + 2.3j, -0.2 + 3.7j])
# A Stuart-Landau oscillator: a limit cycle of radius one around an unstable focus.
OSCILLATOR = System(
    {
        "x": "0.1*x - y - (0.1*x + 0.15*y)*(x**2 + y**2)",
        "y": "0.1*y + x - (0.1*y - 0.15*x)*(x**2 + y**2)",
    }
)


def build_pendulum(damping: float) -> System:
    return System({"a": "v", "v": f"-sin(a) - {damping}*v"})


def compute_focus_rate(damping: float, stiffness: float = 1.0) -> complex:
    """Return the eigenvalue of ``x'' = -stiffness x - damping x'`` with a positive frequency."""
    return complex(-damping / 2, (stiffness - damping**2 / 4) ** 0.5)


def compute_lattice_distances(rates: Array, focus_rate: complex) -> Array:
    """Return each rate's distance from the sums of a focus's two eigenvalues."""
    sums = [m * focus_rate + n * focus_rate.conjugate() for m, n in product(range(10), repeat=2)]
    distances: Array = np.abs(rates[:, None] - sums).min(axis=1)
    return distances


def apply_tanh_sensors(data: dk.Trajectories, channel_count: int, seed: int) -> Array:
    """Return (trajectory, time, channel) values of random sigmoidal sensors."""
    rng = np.random.default_rng(seed)
    weights, biases = rng.normal(size=(2, channel_count)), rng.normal(size=channel_count)
    values: Array = np.tanh(np.stack(data.runs) @ weights + biases)
    return values


def has_focus_spectrum(model: dk.KoopmanModel, focus_rate: complex) -> bool:
    """Whether the focus's eigenvalue leads, and every trusted rate is a sum of its two."""
    spectrum = model.spectrum
    leading = spectrum.get_leading_indices()[0]
    principal = spectrum.rates[spectrum.principal]
    return bool(
        spectrum.principal[leading]
        and (np.abs(principal.real + 1j * np.abs(principal.imag) - focus_rate) < 0.02).all()
        and (compute_lattice_distances(spectrum.rates[spectrum.trusted], focus_rate) < 0.1).all()
    )


def check_single_transient(seed: int) -> bool:
    data = dk.simulate(build_pendulum(0.2), [[3, 0]], dt=0.2, steps=800, noise=0.002, seed=seed)
    return has_focus_spectrum(dk.fit(data, seed=seed), compute_focus_rate(0.2))


def simulate_pendulum(seed: int) -> dk.Trajectories:
    return Simulation(build_pendulum(0.3), [[-1.5, 1.5], [-1, 1]], 0.2, 60, 40).draw(seed)


def check_pendulum_spectrum(seed: int) -> bool:
    return has_focus_spectrum(dk.fit(simulate_pendulum(seed), seed=seed), compute_focus_rate(0.3))


def check_duffing_spectrum(seed: int) -> bool:
    data = Simulation(Duffing(), [[-2, 2]] * 2, 0.25, 40, 100).draw(seed)
    return has_focus_spectrum(dk.fit(data, seed=seed), compute_focus_rate(0.5, 2.0))


def check_noisy_modes(seed: int) -> bool:
    signal = np.exp(np.outer(0.05 * np.arange(500), MODE_RATES)).real.sum(axis=1)
    noise = 0.3 * signal.std() * np.random.default_rng(seed).normal(size=len(signal))
    rates = dk.fit(dk.Trajectories(signal + noise, dt=0.05), seed=seed).spectrum.rates
    return bool((np.abs(rates[:, None] - MODE_RATES).min(axis=0) < 0.03).all())


def has_bounded_forecasts(
    model: dk.KoopmanModel, data: dk.Trajectories, linear: bool | None = None
) -> bool:
    """Whether 1,500 steps from 200 training states stay within two ranges of the data's mean."""
    samples = np.concatenate(data.runs)
    forecasts = model.predict(samples[:: len(samples) // 200], 1_500, linear=linear)
    return bool((np.abs(forecasts - samples.mean(axis=0)) < 2 * np.ptp(samples, axis=0)).all())


def simulate_pod_cycle(seed: int, dt: float) -> dk.Trajectories:
    """Return 20 POD coordinates of a field that approaches a cycle from an unstable focus."""
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, 5)
    initial = 0.02 * np.column_stack([np.cos(angles), np.sin(angles)])
    states = dk.simulate(OSCILLATOR, initial, dt=dt, steps=round(80 / dt))
    field = apply_tanh_sensors(states, 200, seed)
    field -= field.mean(axis=(0, 1))
    pod_modes = np.linalg.svd(np.concatenate(field), full_matrices=False)[2][:20]
    return dk.Trajectories(field @ pod_modes.T, dt=dt)


def check_pod_cycle(seed: int) -> bool:
    """The rollouts themselves must be bounded, without the projection of ``predict``."""
    data = simulate_pod_cycle(seed, 0.2)
    return has_bounded_forecasts(dk.fit(data, seed=seed), data, linear=False)


def check_coarse_pod_cycle(seed: int) -> bool:
    return dk.fit(simulate_pod_cycle(seed, 1.0), seed=seed).noise is None


def check_noisy_lorenz(seed: int) -> bool:
    data = Simulation(*SYSTEMS["Lorenz"], 0.02, 200, 15, noise=[0.2, 0.25, 0.25]).draw(seed)
    return has_bounded_forecasts(dk.fit(data, seed=seed), data)


def lift_circle(points: torch.Tensor) -> torch.Tensor:
    """Return harmonics on the unit circle that, like learned features, are arbitrary beside it."""
    angles = torch.atan2(points[:, 1], points[:, 0]) + 1e5 * (points.norm(dim=1) - 1)
    phases = angles[:, None] * torch.arange(2, 9)
    return torch.cat([phases.cos(), phases.sin()], dim=1)


def check_unstable_rollout(seed: int) -> bool:
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, (10, 1)) + 0.15 * np.arange(60)
    angles = phases + 0.5 * np.sin(phases)
    samples = np.stack([np.cos(angles), np.sin(angles)], axis=2)
    model = dk.fit(dk.Trajectories(samples[:8], dt=1.0), dictionary=lift_circle, seed=seed)
    default_error, rollout_error = (
        np.abs(model.predict(samples[8:, 0], 59, linear=flag) - samples[8:]).mean()
        for flag in (None, False)
    )
    return bool(default_error < 0.01 < rollout_error)


def has_short_history(data: dk.Trajectories, seed: int) -> bool:
    return dk.fit(data, seed=seed).delays == 0


def check_vibrating_pendulum(seed: int) -> bool:
    """Like the measured pendulum, the whole state is observed, with a faint vibration and noise."""
    system = System({"a": "v", "v": "-64*sin(a) - 0.07*v"})
    initial = [[0.55, 0], [0.4, 0.5]]
    data = dk.simulate(system, initial, dt=0.01, steps=900, noise=[1e-4, 8e-3], seed=seed)
    vibration = np.outer(np.sin(0.9 * np.arange(901)), [0, 0.045])
    return has_short_history(dk.Trajectories(np.stack(data.runs) + vibration, dt=0.01), seed)


def check_noise_free_sensors(seed: int) -> bool:
    states = Simulation(Duffing(), [[-2, 2]] * 2, 0.2, 40, 15).draw(seed)
    data = dk.Trajectories(apply_tanh_sensors(states, 100, seed), dt=0.2)
    with warnings.catch_warnings(action="error", category=dk.AccuracyWarning):
        try:
            return dk.fit(data, seed=seed).noise is None
        except dk.AccuracyWarning:
            return False


CASES: dict[str, Callable[[int], bool]] = {
    "one pendulum transient: the principal eigenvalue leads": check_single_transient,
    "pendulum: trusted rates are eigenvalues": check_pendulum_spectrum,
    "Duffing: trusted rates are eigenvalues": check_duffing_spectrum,
    "three modes in 30% noise: all within 0.03": check_noisy_modes,
    "limit cycle in 20 POD coordinates: bounded rollouts": check_pod_cycle,
    "the same cycle, coarsely sampled: no claim of noise": check_coarse_pod_cycle,
    "noisy Lorenz: bounded forecasts": check_noisy_lorenz,
    "unstable rollout: the linear forecast": check_unstable_rollout,
    "vibrating pendulum: no delays": check_vibrating_pendulum,
    "100 noise-free sensors: no claim of noise": check_noise_free_sensors,
}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    cases = dict(CASES)
    if options.data_directory:
        data = dk.read(options.data_directory / "pendulum" / "test.csv")
        cases["measured pendulum: no delays"] = partial(has_short_history, data)
    for name, check_case in cases.items():
        if options.is_selected(name):
            fraction = float(np.mean([check_case(seed) for seed in options.seeds]))
            yield Row(name, "seeds with the expected result", [fraction], "100%", ".0%")
