"""``train_model`` on published problems, beside peers and a plain loop, and under kills."""

import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

import deepkoop as dk
from benchmarks import training_cases as cases
from benchmarks import training_peers as peers
from benchmarks.cases import create_case
from benchmarks.forecasts import compute_rms
from benchmarks.table import BenchmarkOptions, Row, time_call
from deepkoop import cli
from deepkoop.serialization.file import read_checkpoint

Metrics = dict[str, float]

TARGETS = {
    "pendulum": {"MSE at 50": "1e-5", "median frequency error": "0.002", "CPU seconds": "180"},
    "double well": {"slowest eigenvalue's relative error": "0.05"},
    "autoencoder": {"ratio to the better peer": "0.5", "CPU seconds": "60"},
    "step": {"ratio to a plain loop": "1.3"},
    "kills": {"checkpoints that open and resume": "20"},
}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu"}
PEER_SECONDS, AUTOENCODER_EPOCHS = 60.0, 42
KILL_COUNT, MAX_KILL_DELAY = 20, 1.0
KILLED_JOB = (
    *("task=train", "data=duffing", "data.runs=20", "data.steps=5", "task.batches_per_epoch=1"),
    *("encoder=mlp", "decoder=mlp", "task.latent_dim=2", "logger=csv"),
)


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield each metric of each selected case, on one thread."""
    torch.set_num_threads(1)
    measures: dict[str, Callable[[int], Metrics]] = {
        "pendulum": _measure_pendulum,
        "double well": _measure_double_well,
        "autoencoder": _measure_autoencoder,
        "step": _measure_step,
        "learn on 4,096 channels": _measure_wide_dictionary,
        "kills": _measure_kills,
    }
    for name in filter(options.is_selected, measures):
        values = defaultdict(list)
        for seed in options.seeds[: 1 if name == "kills" else None]:
            for metric, value in measures[name](seed).items():
                values[metric].append(value)
        for metric, seed_values in values.items():
            yield Row(name, metric, seed_values, TARGETS.get(name, {}).get(metric, ""), ".3g")


def _train_model(data: dk.Trajectories, **options: object) -> tuple[dk.NetworkModel, float]:
    return time_call(partial(dk.train_model, data, progress=False, **options), time.process_time)


def _measure_pendulum(seed: int) -> Metrics:
    states = np.stack(cases.simulate_pendulum(16_000, seed).runs)
    data, test_set = dk.Trajectories(states[:15_000], cases.PENDULUM_DT), states[15_000:]
    operator = dk.StateDependentOperator(complex_pairs=1)
    model, seconds = _train_model(data, operator=operator, seed=seed)
    errors = model.predict(test_set[:, 0], cases.PENDULUM_STEPS) - test_set
    latents = torch.tensor(model.encode_observations(test_set[:, 0])).float()
    frequencies = operator.compute_exponents(latents)[:, 0].imag.abs().detach().numpy() / data.dt
    ratios = frequencies / cases.compute_pendulum_frequency(test_set[:, 0])
    return {
        "MSE at 50": compute_rms(errors[:, 1:]) ** 2,
        "median frequency error": float(np.median(np.abs(ratios - 1))),
        "CPU seconds": seconds,
    }


def _measure_double_well(seed: int) -> Metrics:
    system = dk.System({"x": "x - x**3"}, diffusion={"x": 0.5})
    data = dk.systems.Simulation(system, [[-1.5, 1.5]], 0.25, 1_000, 100).draw(seed)
    torch.manual_seed(seed)
    model, seconds = _train_model(
        data,
        encoder=peers.build_mlp(1, 4, [32, 32]),
        loss=dk.losses.VAMPLoss(),
        optimizer=partial(torch.optim.AdamW, lr=3e-3),
        trainer=lightning.Trainer(**QUIET, max_epochs=50, callbacks=[EarlyStopping("val/loss")]),
        seed=seed,
    )
    error = abs(np.sort(model.spectrum.rates.real)[-2] / cases.DOUBLE_WELL_RATE - 1)
    return {"slowest eigenvalue's relative error": error, "CPU seconds": seconds}


def _measure_autoencoder(seed: int) -> Metrics:
    """Score each library by the better of its linear and its re-encoded 10-step forecasts."""
    simulation = create_case("Duffing", long=False)
    data, test_set = (
        simulation.draw(seed),
        np.stack(simulation.simulate_test_set(1000, 10, seed).runs),
    )
    starts, targets = test_set[:, 0], test_set[:, 1:]
    model, seconds = _train_model(data, latent_dim=25, max_epochs=AUTOENCODER_EPOCHS, seed=seed)
    metrics = {"RMSE at 10": compute_rms(model.predict(starts, 10)[:, 1:] - targets)}
    for name, train in {
        "dlkoopman": peers.train_dlkoopman,
        "kooplearn": peers.train_kooplearn,
    }.items():
        torch.manual_seed(seed)
        forecast = partial(
            peers.forecast_states, *train(np.stack(data.runs), 25, PEER_SECONDS), starts
        )
        metrics[name] = min(compute_rms(forecast(10, linear) - targets) for linear in (True, False))
    ratio = metrics["RMSE at 10"] / min(metrics["dlkoopman"], metrics["kooplearn"])
    return metrics | {"ratio to the better peer": ratio, "CPU seconds": seconds}


def _measure_step(seed: int) -> Metrics:
    """Time epochs of Adam on the default batch and loss, in turn with the same written by hand."""
    data, widths, step_count = create_case("Duffing", long=False).draw(seed), [256] * 3, 20
    states = torch.tensor(np.stack(data.runs)).float()
    encoder, decoder = peers.build_mlp(2, 16, widths), peers.build_mlp(16, 2, widths)
    operator = torch.nn.Linear(16, 16, bias=False)
    parameters = list(torch.nn.ModuleList([encoder, operator, decoder]).parameters())
    optimizer, timestamps = torch.optim.Adam(parameters), []

    def run_plain_epoch(*_: object) -> None:
        timestamps.append(time.process_time())
        for _ in range(step_count):
            windows = states[torch.randint(len(states), (186,))]
            latents = encoder(windows)
            sequence = [latents[:, 0]]
            for _ in range(10):
                sequence.append(operator(sequence[-1]))
            predicted, mse = torch.stack(sequence[1:], dim=1), torch.nn.functional.mse_loss
            loss = mse(decoder(latents), windows) + mse(decoder(predicted), windows[:, 1:])
            optimizer.zero_grad()
            (loss + mse(predicted, latents[:, 1:])).backward()
            optimizer.step()
        timestamps.append(time.process_time())

    callbacks = [LambdaCallback(on_train_epoch_start=run_plain_epoch)]
    trainer = lightning.Trainer(**QUIET, max_epochs=4, callbacks=callbacks, limit_val_batches=0)
    parts = {"encoder": dk.MLP(widths), "decoder": dk.MLP(widths), "optimizer": torch.optim.Adam}
    _train_model(data, **parts, batch_size=186, batches_per_epoch=step_count, trainer=trainer)
    plain, ours = (1e3 * np.diff(timestamps)[k::2].min() / step_count for k in (0, 1))
    return {"milliseconds": ours, "ratio to a plain loop": ours / plain}


def _measure_wide_dictionary(seed: int) -> Metrics:
    data, generator = create_case("Duffing", long=False).draw(seed), np.random.default_rng(seed)
    weights, offsets = generator.normal(size=(2, 4096)), generator.normal(size=4096)
    sensors = dk.Trajectories(np.tanh(np.stack(data.runs)[:300] @ weights + offsets), data.dt)
    epochs: list[dk.Progress] = []
    train = partial(dk.learn, sensors, rounds=5, seed=seed, progress=False, callback=epochs.append)
    seconds = time_call(train, time.process_time)[1]
    errors = [epochs[k].metrics["held_out_error"] for k in (0, epochs[-1].best_round)]
    return {"untrained error": errors[0], "error after 5 epochs": errors[1], "CPU seconds": seconds}


def _measure_kills(seed: int) -> Metrics:
    delays = np.random.default_rng(seed).uniform(0, MAX_KILL_DELAY, KILL_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        _run_job(Path(directory, "imports"), "trainer.max_epochs=1")
        count = sum(_kill_and_resume(Path(directory, str(k)), x) for k, x in enumerate(delays))
    return {"checkpoints that open and resume": count}


def _run_job(directory: Path, *overrides: str) -> None:
    sys.argv = ["deepkoop", *KILLED_JOB, *overrides, f"hydra.run.dir={directory}"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        cli.main()


def _kill_and_resume(directory: Path, delay: float) -> bool:
    """Kill a job that mostly writes checkpoints, ``delay`` seconds after its first one."""
    arguments, path = (directory, "trainer.max_epochs=100000"), directory / "checkpoints/last.ckpt"
    (
        process := multiprocessing.get_context("fork").Process(target=_run_job, args=arguments)
    ).start()
    while not path.exists() and process.is_alive():
        time.sleep(0.01)
    time.sleep(delay)
    was_running = process.is_alive()
    process.kill()
    process.join()
    try:
        forecasts = [dk.load(x).predict([[0.1, 0.2]], 1) for x in path.parent.glob("*.ckpt")]
        steps = read_checkpoint(path)["global_step"]
        _run_job(directory / "resumed", f"resume={path}", f"trainer.max_epochs={steps + 1}")
        resumed = read_checkpoint(directory / "resumed/checkpoints/last.ckpt")
    except (dk.CheckpointError, SystemExit):
        return False
    return was_running and np.isfinite(forecasts).all() and resumed["global_step"] == steps + 1
