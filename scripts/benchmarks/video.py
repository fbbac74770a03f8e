"""Forecasts, basins and conjugacies from many sensors, video and fields."""

import time
from collections.abc import Iterator
from functools import cache
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import deepkoop as dk
from benchmarks.meters import measure_memory, run_in_subprocess
from benchmarks.observations import CASES
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Duffing
from deepkoop.systems.observers import compute_signal_std, draw_blob

HORIZON, FORECAST_COUNT, LABEL_COUNT = 20, 500, 4_000
FORECAST_STREAM, LABEL_STREAM = 100, 101
DUFFING_RATE = complex(-0.25, 31**0.5 / 4)
# One state near each attractor, and two far from both.
PINS = np.array([[1.2, 0.2], [-0.8, 0.2], [0.0, 1.5], [0.0, -1.5]])
MAIN_CASES = ("tanh sensors", "place cells", "video")
_MAIN_TARGETS = {
    "CPU seconds": "150",
    "latent dimension": "2",
    "attractors": "2",
    "labels wrong": "0.002",
    "labels unclassified": "0.01",
    "relative error of the rates": "0.01",
}
TARGETS = {
    "tanh sensors": _MAIN_TARGETS | {"NRMSE": "0.015"},
    "place cells": _MAIN_TARGETS | {"NRMSE": "0.015"},
    "video": _MAIN_TARGETS | {"NRMSE": "0.025"},
    "noisy video": {"attractors": "2", "labels right": "0.97"},
    "Chafee-Infante": {"NRMSE": "0.01", "labels right": "0.99"},
    "RNN of 32 units": {"attractors": "4", "labels right": "0.98"},
    "RNN of 48 units": {"attractors": "4", "labels right": "0.98"},
    "RNN with one input": {"attractors": "2", "labels right": "0.98"},
    "pendulum video": {},
    "driven pendulum video": {},
    "Van der Pol video": {},
    "toggle, cosine sensors": {},
    "Lorenz, cosine sensors": {},
}
COMPARISONS = {
    **dict.fromkeys(combinations(("state", *MAIN_CASES), 2), "at most 0.005"),
    ("video", "state, damping 0.7"): "at least 0.03",
    ("Chafee-Infante", "Chafee-Infante, 64 points"): "at most 0.02",
    ("RNN of 48 units", "RNN of 48 units, rotated"): "at most 0.02",
    ("RNN of 48 units", "RNN of 32 units"): "below the next",
    ("RNN of 48 units", "RNN with one input"): "",
}
MATCHES = {("tanh sensors", "place cells"): "0.01", ("state", "video"): "0.03"}


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield the scores of each case, of comparisons and maps between them, and the memory."""
    for case, targets in TARGETS.items():
        if options.is_selected(case):
            scores = [score_case(case, seed) for seed in options.seeds]
            for measure in dict.fromkeys(key for score in scores for key in score):
                values = [score[measure] for score in scores if measure in score]
                yield Row(case, measure, values, targets.get(measure, ""), ".3g")
    for pair, target in COMPARISONS.items():
        if options.is_selected(case := "compare {} with {}".format(*pair)):
            yield Row(case, "distance", [compare_cases(*pair, x) for x in options.seeds], target)
    for pair, target in MATCHES.items():
        if options.is_selected(case := "match {} to {}".format(*pair)):
            errors, mapped = zip(*(match_cases(*pair, x) for x in options.seeds), strict=True)
            yield Row(case, "NRMSE", errors, target)
            yield Row(case, "mapped", mapped, "0.99", ".3g")
    for frame_count, target in (160, "300"), (1_600, "twice that"):
        if options.is_selected(case := f"memory, {frame_count} frames of 120 x 120"):
            megabytes = run_in_subprocess(measure_video_memory, frame_count)
            yield Row(case, "added MB", [megabytes], target, ".0f")


@cache
def fit_case(case: str, seed: int) -> tuple[dk.Trajectories, dk.KoopmanModel, float]:
    """Return a case's data, its default model, and the CPU seconds of the fit."""
    data = CASES[case].simulate_training_data(seed, stream=list(CASES).index(case))
    return data, *time_call(lambda: dk.fit(data, seed=seed), time.process_time)


def score_case(case: str, seed: int) -> dict[str, float]:
    """Return the scores of the default model and its basins, on new noisy observations."""
    (data, model, seconds), system = fit_case(case, seed), CASES[case]
    length = model.delays + 1
    _, clean, noisy = system.simulate_runs(seed, FORECAST_STREAM, FORECAST_COUNT, length + HORIZON)
    forecasts = model.predict(noisy[:, :length], HORIZON)[:, 1:]
    error, covered = compute_nrmse(forecasts, clean[:, length:-1], clean)
    scores = {"NRMSE": error, "forecasts that are NaN": 1 - covered, "CPU seconds": seconds}
    scores |= {"latent dimension": model.embedding.dimension, "frames": length}
    try:
        basins = dk.find_basins(data, model=model, seed=seed)
    except dk.DeepKoopError:
        return scores | {"attractors": 0}
    histories = system.simulate_runs(seed, LABEL_STREAM, LABEL_COUNT, length)[2][:, :length]
    labels = basins.assign(histories)
    expected = system.compute_labels(seed, LABEL_STREAM, LABEL_COUNT).astype(int)
    # Each basin that was found stands for the true one that most of its points are in.
    right = sum(np.bincount(expected[labels == k]).max() for k in np.unique(labels[labels >= 0]))
    scores |= {"attractors": len(basins.attractors), "labels right": right / LABEL_COUNT}
    scores["labels wrong"] = ((labels >= 0).sum() - right) / LABEL_COUNT
    scores["labels unclassified"] = (labels < 0).mean()
    if case in (*MAIN_CASES, "noisy video"):
        errors = np.array(
            [
                abs(x.rates[0].real + 1j * abs(x.rates[0].imag) - DUFFING_RATE)
                for x in basins.attractors
            ]
        )
        scores["relative error of the rates"] = errors.max() / abs(DUFFING_RATE)
        stated = [attractor.rate_errors[0] for attractor in basins.attractors]
        scores["rate error over its stated error"] = (errors / stated).max()
    return scores


def compute_nrmse(values: Array, expected: Array, reference: Array) -> tuple[float, float]:
    """Return the normalized RMS error of the rows that are not NaN, and their fraction."""
    squares = np.square(values - expected).reshape(len(values), -1).mean(axis=1)
    error = np.nanmean(squares) ** 0.5 / compute_signal_std(reference)
    return float(error), float(np.isfinite(squares).mean())


def compare_cases(source: str, target: str, seed: int) -> float:
    """Return the distance between two cases' default models."""
    (a, first, _), (b, second, _) = fit_case(source, seed), fit_case(target, seed)
    return dk.compare(a, b, models=(first, second), seed=seed).distance


def match_cases(source: str, target: str, seed: int) -> tuple[float, float]:
    """Return the error of the map between two views of Duffing's oscillator, and its coverage."""
    (a, first, _), (b, second, _) = fit_case(source, seed), fit_case(target, seed)
    steps = max(1, first.delays, second.delays)
    states = np.stack(dk.simulate(Duffing(), PINS, dt=a.dt, steps=steps).runs)
    pins = CASES[source].observe(seed, states), CASES[target].observe(seed, states)
    try:
        h = dk.match(a, b, pins=pins, models=(first, second), seed=seed)
    except dk.DeepKoopError:
        return np.nan, 0.0
    inputs, outputs = (
        CASES[x].simulate_runs(seed, FORECAST_STREAM, 1_000, HORIZON) for x in (source, target)
    )
    images = h(inputs[2][:, : steps + 1] if first.delays else inputs[2][:, steps])
    return compute_nrmse(images, outputs[1][:, steps], outputs[1])


def measure_video_memory(frame_count: int) -> float:
    """Return the megabytes that the default fit of one memory-mapped video adds."""
    states = dk.simulate(Duffing(damping=0.05), [[1.9, 0.0]], dt=0.1, steps=frame_count - 1).runs[0]
    fit = dk.fit  # Importing is not part of the fit.
    with TemporaryDirectory() as directory:
        np.save(path := Path(directory) / "video.npy", draw_blob(states[:, 0], states[:, 1], 120))
        frames = np.load(path, mmap_mode="r")
        return measure_memory(lambda: fit(dk.Trajectories(frames, 0.1, axes="time,row,column")))[1]
