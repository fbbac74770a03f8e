"""The wall time of whole commands, and checkpoint integrity when a training job is killed."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import deepkoop as dk
from benchmarks.scale import PINS, build_scaling_row, simulate_pair, simulate_wells, write_csv
from benchmarks.table import BenchmarkOptions, Row, time_call

COMMAND = ["-m", "deepkoop"]
STARTUP_CASES = {
    "import deepkoop": (["-c", "import deepkoop"], "0.3"),
    "deepkoop --help": ([*COMMAND, "--help"], "1"),
    "experiment=edmd_toggle": ([*COMMAND, "experiment=edmd_toggle"], "8"),
}
ONE_FILE = "data=file data.path=wells.csv"
TWO_FILES = "data=file data.path=a.csv target=file target.path=b.csv"
TASKS = {
    "fit": f"{ONE_FILE} hydra.run.dir=fitted",
    "evaluate": f"{ONE_FILE} checkpoint=fitted/model.ckpt",
    "predict": f"{ONE_FILE} checkpoint=fitted/model.ckpt task.steps=1",
    "basins": ONE_FILE,
    "stitch": ONE_FILE,
    "explore": ONE_FILE,
    "match": f"{TWO_FILES} task.pins={np.hstack(PINS).tolist()}".replace(", ", ","),
    "compare": TWO_FILES,
}
TRAJECTORY_COUNT = 200
KILL_COUNT = 20
# The maximum delay before a kill: a few epochs, each of which replaces the checkpoint.
MAX_KILL_DELAY = 0.5


def generate_rows(options: BenchmarkOptions) -> Iterator[Row]:
    """Yield the startup times, the scaling of each task, and the number of intact checkpoints."""
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for name, (arguments, target) in STARTUP_CASES.items():
            if options.is_selected(name):
                yield Row(
                    name, "seconds", [_time_command(directory, arguments) for _ in range(3)], target
                )
        if options.is_selected("tasks"):
            typical, large = (
                _time_tasks(directory / str(count), count)
                for count in (TRAJECTORY_COUNT, 10 * TRAJECTORY_COUNT)
            )
            for task in TASKS:
                name = f"task={task}, {TRAJECTORY_COUNT:,} / {10 * TRAJECTORY_COUNT:,} trajectories"
                yield build_scaling_row(name, typical[task], large[task])
        if options.is_selected("kills"):
            delays = np.random.default_rng(options.seeds[0]).uniform(0, MAX_KILL_DELAY, KILL_COUNT)
            intact_count = sum(
                _kill_and_load(directory / f"kill{k}", delay) for k, delay in enumerate(delays)
            )
            yield Row(
                f"{KILL_COUNT} kills of a training job",
                "checkpoints that load",
                [intact_count],
                "20",
            )


def _time_command(directory: Path, arguments: list[str]) -> float:
    command = [sys.executable, *arguments]
    call = partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
    return time_call(call)[1]


def _time_tasks(directory: Path, count: int) -> dict[str, float]:
    directory.mkdir()
    for name, data in zip(
        ("wells", "a", "b"), (simulate_wells(count), *simulate_pair(count)), strict=True
    ):
        write_csv(data, directory / f"{name}.csv")
    return {
        task: _time_command(directory, [*COMMAND, f"task={task}", *overrides.split()])
        for task, overrides in TASKS.items()
    }


def _kill_and_load(directory: Path, delay: float) -> bool:
    """Kill a job ``delay`` seconds after its first checkpoint, and return whether that loads."""
    overrides = "experiment=learn_duffing data.runs=30 learn.optimizer=lbfgs learn.hidden=[4]"
    command = [sys.executable, *COMMAND, *overrides.split(), f"hydra.run.dir={directory}"]
    path = directory / "dictionary.ckpt"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(delay)
        was_running = process.poll() is None
        process.kill()
    try:
        return was_running and bool(np.isfinite(dk.load(path)([[0.1, 0.2]])).all())
    except dk.CheckpointError:
        return False
