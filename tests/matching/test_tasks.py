import json

import numpy as np
import pandas as pd
import pytest

import deepkoop as dk
from deepkoop.systems import Linear, VanDerPol

FOCUS = VanDerPol(reverse=True)


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


def write_csv(data, path, names):
    tables = [
        pd.DataFrame(samples, columns=names).assign(
            run=index, time=data.dt * np.arange(len(samples))
        )
        for index, samples in enumerate(data.runs)
    ]
    pd.concat(tables).to_csv(path, index=False)
    return path


@pytest.fixture
def files(simulate_data, transform_states, tmp_path):
    a = write_csv(simulate_data(FOCUS, 0.5, count=40), tmp_path / "a.csv", ["x", "v"])
    b = write_csv(
        simulate_data(FOCUS, 0.5, count=40, transform=transform_states),
        tmp_path / "b.csv",
        ["$p", "q$"],
    )
    return ["data=file", f"data.path={a}", "target=file", f"target.path={b}"]


def test_evaluate_reproduces_match_metrics(launch):
    settings = "data=van_der_pol", "data.runs=40", "target=log", "task.relative_error=true"
    output_directory = launch("task=match", *settings, "task.pins=[[0.24,-0.18]]")
    first = read_metrics(output_directory)
    reloaded = read_metrics(
        launch("task=evaluate", f"checkpoint={output_directory / 'model.ckpt'}")
    )
    assert first["error"] < 1e-4
    assert first["affine_error"] == pytest.approx(0.023, abs=0.003)
    assert reloaded["error"] == pytest.approx(first["error"])


def test_match_task_reads_pins_file(launch, files, transform_states, tmp_path):
    pin = np.array([[0.24, -0.18]])
    table = pd.DataFrame(np.hstack([transform_states(pin), pin]), columns=["$p", "q$", "x", "v"])
    table.to_csv(tmp_path / "pins.csv", index=False)
    output_directory = launch(
        "task=match", *files, f"task.pins={tmp_path / 'pins.csv'}", render=True
    )
    np.testing.assert_allclose(
        dk.load(output_directory / "model.ckpt")(-pin), transform_states(-pin), rtol=1e-4
    )


def test_compare_task_computes_distance_matrix(launch, files, simulate_data, tmp_path):
    other = write_csv(
        simulate_data(VanDerPol(mu=0.5, reverse=True), 0.5), tmp_path / "c.csv", ["x", "v"]
    )
    first, *_ = read_metrics(launch("task=compare", *files, f"task.others=[{other}]", render=True))[
        "distances"
    ].values()
    assert first[1] < 1e-5 < 0.1 < first[2]


def test_match_task_takes_sample_indices_as_pins_of_delayed_channel(
    launch, simulate_data, tmp_path
):
    state = simulate_data(Linear([[-0.3, 2], [-2, -0.3]]), 1, count=20, steps=20)
    position = dk.Trajectories([run[:, :1] for run in state.runs], state.dt)
    a, b = (
        write_csv(position, tmp_path / "a.csv", ["x"]),
        write_csv(state, tmp_path / "b.csv", ["x", "y"]),
    )
    files = "data=file", f"data.path={a}", "target=file", f"target.path={b}"
    output_directory = launch("task=match", *files, "task.pins={source:[[3,5]],target:[[3,5]]}")
    h = dk.load(output_directory / "model.ckpt")
    np.testing.assert_allclose(h(position.runs[7][None, :9]), state.runs[7][8:9], atol=1e-6)
