"""Forecasts and spectra of ``fit`` with no options."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import deepkoop as dk
from benchmarks.cases import SYSTEMS, create_case
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.tensors import Array

# By system, whether the trajectories are long, and whether they are noisy.
TARGETS = {
    ("Duffing", False, False): "2e-4",
    ("toggle", True, False): "0.005",
    ("toggle", True, True): "0.02",
}
BEAM_MODES = (695.6, 1898.0)


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield the forecast and spectrum errors on simulated and measured data."""
    yield from _score_simulated(options)
    if options.is_selected("Duffing, long, position only"):
        yield _score_position_only(options)
    if options.data_directory and options.is_selected("measured pendulum"):
        yield _score_pendulum(options.data_directory / "pendulum", options)
    if options.data_directory and options.is_selected("measured beam"):
        yield from _score_beam(options.data_directory / "beam", options)


def compute_forecast_errors(model: KoopmanModel, windows: Array, history: int = 1) -> Array:
    """Return the (window, step, state) errors after each window's start ``history`` samples."""
    forecasts = model.predict(windows[:, :history], windows.shape[1] - history)
    difference: Array = forecasts[:, 1:] - windows[:, history:]
    return difference


def compute_rms(values: Array) -> float:
    """Return the root mean square of all values."""
    return float(np.sqrt(np.mean(values**2)))


def _score_simulated(options: BenchmarkOptions) -> Iterator[Row]:
    for system, long, noisy in product(SYSTEMS, (True, False), (False, True)):
        name = f"{system}, {'long' if long else 'short'}, {'noisy' if noisy else 'clean'}"
        if not options.is_selected(name):
            continue
        simulation = create_case(system, long=long, noise=0.01 * noisy)
        horizon = 100 if system == "toggle" else 50
        scores, seconds = [], []
        for seed in options.seeds:
            model, elapsed = time_call(partial(dk.fit, simulation.draw(seed), seed=seed))
            windows = np.stack(simulation.simulate_test_set(1000, horizon, seed).runs)
            scores.append(compute_rms(compute_forecast_errors(model, windows)))
            seconds.append(elapsed)
        yield Row(name, f"RMSE at {horizon}", scores, TARGETS.get((system, long, noisy), ""))
        yield Row(name, "fit, s", seconds, "15" if noisy else "5")


def _score_position_only(options: BenchmarkOptions) -> Row:
    simulation, scores = create_case("Duffing", long=True), []
    for seed in options.seeds:
        positions = dk.Trajectories([run[:, 0] for run in simulation.draw(seed).runs], dt=0.1)
        windows = np.stack(simulation.simulate_test_set(1000, 69, seed).runs)[..., :1]
        scores.append(
            compute_rms(compute_forecast_errors(dk.fit(positions, seed=seed), windows, history=20))
        )
    return Row("Duffing, long, position only", "RMSE at 50, from 20 samples", scores, "0.01")


def _score_pendulum(directory: Path, options: BenchmarkOptions) -> Row:
    train, test = dk.read(directory / "train.csv"), dk.read(directory / "test.csv")
    windows = np.stack(
        [run[start : start + 201] for run in test.runs for start in range(100, 701, 25)]
    )
    scores = [
        compute_rms(compute_forecast_errors(dk.fit(train, seed=seed), windows)[..., 0])
        for seed in options.seeds
    ]
    return Row("measured pendulum", "angle's RMSE over 2 s, rad", scores, "0.006")


def beam_sensors(directory: Path) -> dict[str, dk.Trajectories]:
    """Return each sensor's data from 15 to 100 ms."""
    window = (0.015, 0.1)
    return {
        "accelerometer": dk.read(
            directory / "camera.lvm", dt=2e-5, window=window, states=["Acceleration"]
        ),
        "camera": dk.read(
            directory / "displacements_lk.npy", dt=1 / 15000, axes="state,time,0", window=window
        ),
    }


def _score_beam(directory: Path, options: BenchmarkOptions) -> Iterator[Row]:
    for sensor, data in beam_sensors(directory).items():
        spectra = [dk.fit(data, seed=seed).spectrum for seed in options.seeds]
        for mode in BEAM_MODES:
            offsets = [np.abs(x.frequencies[x.trusted] / mode - 1).min() for x in spectra]
            measure = f"nearest trusted mode to {mode:g} Hz, off by"
            yield Row(f"measured beam, {sensor}", measure, offsets, "0.2%", ".3%")
