"""Systems with controls: identification, measured rigs and bifurcation diagrams."""

import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
from scipy.io import loadmat

import deepkoop as dk
from benchmarks.forecasts import compute_rms
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop.numerics.tensors import Array

DUFFING = dk.System({"x": "v", "v": "-0.5*v + x - x**3 + u"}, controls=["u"])
FOLD = dk.System({"x": "x - x**3 + u", "y": "-y"}, controls=["u"])
HOPF = dk.System({"x": "(u - x**2 - y**2)*x - y", "y": "(u - x**2 - y**2)*y + x"}, controls=["u"])
FOLD_CONTROL = 2 / 27**0.5
# 1% of the half-width of the box [-2, 2]^2.
NOISE = 0.02
# A free run on a measured rig starts from this many samples.
HISTORY = 50
PEER_ORDERS, PEER_CENTER_COUNTS, PEER_RIDGES = (1, 3, 5, 7), (100,), (0.0, 1e-3, 1.0)


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield the errors and the CPU times of default fits of data with controls."""
    if options.is_selected("linear system"):
        errors = [_score_linear_system(seed) for seed in options.seeds]
        yield Row("linear system", "largest error of A and B", errors, "1e-8")
    for noise, target in (0.0, "1e-4"), (NOISE, "0.03"):
        if options.is_selected(case := f"forced Duffing, {'noisy' if noise else 'clean'}"):
            errors, peers, seconds = np.array([_score_duffing(x, noise) for x in options.seeds]).T
            yield Row(case, "RMSE at 50 steps", errors, target)
            yield Row(case, "CPU seconds", seconds)
            if find_spec("pykoop"):
                yield Row(case, "pykoop's best RMSE", peers)
                yield Row(case, "ratio to pykoop's best", errors / peers, "0.5")
    for case in filter(options.is_selected, ("fold", "Hopf")):
        distances, errors, seconds = np.array([_score_diagram(case, x) for x in options.seeds]).T
        yield Row(case, "error of the bifurcations' controls", distances, "0.01")
        yield Row(case, "values with a wrong count or kind", errors, "0", "g")
        yield Row(case, "CPU seconds, with the fit", seconds)
    rigs = {"Silverbox": _score_silverbox, "cascaded tanks": _score_tanks, "FASTER": _score_faster}
    for case in filter(options.is_selected, rigs if options.data_directory else ()):
        scores = [rigs[case](options.data_directory, seed) for seed in options.seeds]
        for measure, (_, target) in scores[0].items():
            yield Row(case, measure, [score[measure][0] for score in scores], target, ".3g")


def _fit_model(data: dk.Trajectories, seed: int) -> tuple[dk.ControlledModel, float]:
    return time_call(partial(dk.fit, data, seed=seed), time.process_time)


def _score_linear_system(seed: int) -> float:
    generator = np.random.default_rng(seed)
    a, b = generator.normal(size=(4, 4)), generator.normal(size=(4, 2))
    a *= 0.95 / np.abs(np.linalg.eigvals(a)).max()
    controls, states = generator.normal(size=(500, 2)), [generator.normal(size=4)]
    for row in controls[:-1]:
        states.append(a @ states[-1] + b @ row)
    model = dk.fit(dk.Trajectories(np.array(states), dt=1.0, controls=controls), seed=seed)
    plant = model.to_state_space()
    return float(max(np.abs(plant.A[1:, 1:] - a).max(), np.abs(plant.B[1:] - b).max()))


def _simulate_duffing(count: int, steps: int, noise: float, seed: int) -> dk.Trajectories:
    generator = np.random.default_rng([seed, steps])
    starts, controls = (
        generator.uniform(-2, 2, (count, 2)),
        generator.uniform(-1, 1, (count, steps + 1, 1)),
    )
    return dk.simulate(
        DUFFING, starts, dt=0.1, steps=steps, controls=controls, noise=noise, seed=seed
    )


def _score_duffing(seed: int, noise: float) -> tuple[float, float, float]:
    data, test = _simulate_duffing(300, 40, noise, seed), _simulate_duffing(1_000, 50, 0.0, seed)
    model, seconds = _fit_model(data, seed)
    states, controls = np.array(test.runs), np.array(test.controls)
    error = compute_rms((model.predict(states[:, 0], 50, controls=controls) - states)[:, 1:])
    return error, min(_score_peer(data, states, controls, seed), default=np.nan), seconds


def _score_peer(
    data: dk.Trajectories, states: Array, controls: Array, seed: int
) -> Iterator[float]:
    """Yield pykoop's test errors over the grid, with and without lifting again at every step."""
    if not find_spec("pykoop"):
        return
    import pykoop

    pairs = enumerate(zip(data.runs, data.controls, strict=True))
    table = np.vstack([np.column_stack([np.full(len(x), k), x, u]) for k, (x, u) in pairs])
    liftings = [pykoop.PolynomialLiftingFn(order=order) for order in PEER_ORDERS]
    for count, kind in product(PEER_CENTER_COUNTS, ("thin_plate", "gaussian")):
        centers = pykoop.QmcCenters(n_centers=count, random_state=seed)
        liftings.append(pykoop.RbfLiftingFn(rbf=kind, centers=centers, shape=0.5))
    for lifting, ridge in product(liftings, PEER_RIDGES):
        for function in lifting, pykoop.SplitPipeline([("state", lifting)], None):
            pipeline = pykoop.KoopmanPipeline([("lift", function)], pykoop.Edmd(alpha=ridge))
            weights = pipeline.fit(table, n_inputs=1, episode_feature=True).regressor_.coef_
            # Its own forecasts loop over the trajectories, so all are advanced at once here.
            for is_relifted in (True, False)[: 1 + (function is not lifting)]:
                forecasts = [states[:, 0]]
                for step, inputs in enumerate(controls[:, :-1].swapaxes(0, 1)):
                    if is_relifted or not step:
                        lifted = pipeline.lift(np.hstack([forecasts[-1], inputs]), False)
                    else:
                        lifted = np.hstack([lifted, inputs])
                    lifted = lifted @ weights
                    forecasts.append(lifted[:, :2].clip(-10, 10))
                yield compute_rms(np.stack(forecasts, axis=1)[:, 1:] - states[:, 1:])


def _score_diagram(case: str, seed: int) -> tuple[float, float, float]:
    """Return the largest error of a location, the number of wrong values, and the CPU time."""
    is_fold, generator = case == "fold", np.random.default_rng(seed)
    system, bounds = (FOLD, (-0.8, 0.8)) if is_fold else (HOPF, (-0.5, 1.0))
    expected = np.array([-FOLD_CONTROL, FOLD_CONTROL] if is_fold else [0.0])
    starts, controls = generator.uniform(-2, 2, (400, 2)), generator.uniform(*bounds, (400, 1))
    data = dk.simulate(system, starts, dt=0.1, steps=40, controls=controls, noise=NOISE, seed=seed)
    grid = np.linspace(*bounds, 9)
    grid = grid[np.abs(grid[:, None] - expected).min(axis=1) > 0.03]
    values = np.sort(np.concatenate([grid, expected - 0.03, expected + 0.03]))
    track = partial(dk.track_attractors, data, controls=values, seed=seed)
    diagram, seconds = time_call(track, time.process_time)
    error_count = 0
    for value, basins in zip(values, diagram.basins, strict=True):
        kinds = (
            ["point"] * (1 + (abs(value) < FOLD_CONTROL))
            if is_fold
            else ["cycle" if value > 0 else "point"]
        )
        error_count += basins is None or [x.kind for x in basins.attractors] != kinds
    if [x.kind for x in diagram.bifurcations] != [case.lower()] * len(expected):
        return np.inf, error_count, seconds
    found = np.array([x.controls[0] for x in diagram.bifurcations])
    return float(np.abs(found - expected).max()), error_count, seconds


def _score_free_run(model: dk.ControlledModel, outputs: Array, inputs: Array) -> Array:
    """Return the (channel,) RMSE of one free run through a record, after its first samples."""
    outputs, steps = outputs.reshape(len(outputs), -1), len(outputs) - HISTORY
    forecasts = model.predict(outputs[None, :HISTORY], steps, controls=inputs)[0, 1:]
    return np.sqrt(np.mean((forecasts - outputs[HISTORY:]) ** 2, axis=0))


def _score_silverbox(directory: Path, seed: int) -> dict[str, tuple[float, str]]:
    record = loadmat(directory / "silverbox" / "SNLS80mV.mat")
    inputs, outputs, training = record["V1"].ravel(), record["V2"].ravel(), slice(40_650, 105_712)
    data = dk.Trajectories(outputs[training], dt=1 / 610.35, controls=inputs[training])
    model, seconds = _fit_model(data, seed)
    tests = {
        "multisine": (slice(105_712, 127_400), "0.30"),
        "arrow": (slice(100, 40_575), "0.35"),
        "arrow within the training range": (slice(100, 32_100), "0.30"),
    }
    return {
        f"{name}, RMSE in mV": (1e3 * _score_free_run(model, outputs[k], inputs[k])[0], target)
        for name, (k, target) in tests.items()
    } | {"CPU seconds": (seconds, "180")}


def _score_tanks(directory: Path, seed: int) -> dict[str, tuple[float, str]]:
    path = directory / "tanks" / "dataBenchmark.csv"
    inputs, test_inputs, outputs, test_outputs = np.loadtxt(
        path, delimiter=",", skiprows=1, usecols=range(4), unpack=True
    )
    model, seconds = _fit_model(dk.Trajectories(outputs, dt=4.0, controls=inputs), seed)
    error = _score_free_run(model, test_outputs, test_inputs)[0]
    return {"RMSE in V": (error, "0.28"), "CPU seconds": (seconds, "180")}


def _score_faster(directory: Path, seed: int) -> dict[str, tuple[float, str]]:
    table = np.genfromtxt(directory / "faster" / "faster.csv", delimiter=",", names=True)
    outputs, inputs, half = np.column_stack([table["y"], table["d"]]), table["u"], len(table) // 2
    data = dk.Trajectories(outputs[:half], dt=table["t"][1], controls=inputs[:half])
    model, seconds = _fit_model(data, seed)
    errors = _score_free_run(model, outputs[half:], inputs[half:]) / np.abs(outputs).max(axis=0)
    names = "force, relative RMSE", "displacement, relative RMSE"
    scores = {name: (error, "0.13") for name, error in zip(names, errors, strict=True)}
    return scores | {"CPU seconds": (seconds, "180")}
