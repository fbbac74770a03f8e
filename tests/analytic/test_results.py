"""Checkpoints and figures of results from equations, and the tasks that produce them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.reporting import report

PENDULUM = (
    "data=equations",
    'data.system.equations={x: v, v: "-c*v - sin(x)"}',
    "data.system.parameters={c: 0.5}",
    "data.box=[[-1, 1], [-1, 1]]",
)


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def save_and_load(result, directory):
    dk.save(result, directory / "result.ckpt")
    return dk.load(directory / "result.ckpt")


@pytest.fixture(autouse=True)
def low_resolution(monkeypatch):
    monkeypatch.setattr(report, "DOTS_PER_INCH", 30)


@pytest.fixture
def no_rendering(monkeypatch):
    monkeypatch.setattr(report, "_render_figure", lambda *_: "")


def test_checkpoint_round_trips_every_map_type(pendulum, quadratic, level_curve, tmp_path):
    numerical = dk.integrating_factor(dk.System({"x": "cos(x) - x"}), 1j, box=[-2, 2], seconds=0.1)
    for result, point in [
        (dk.linearize(pendulum).inverted(), [0.3, 0.2]),
        (dk.rectify(pendulum, [1, 0]), [0.3, 0.2]),
        (dk.rectify(quadratic, [0.5, 0.3], q="y + y**5", seconds=0.5), [0.5, 0.3]),
        (
            dk.characteristics(level_curve.eigenfunction.system, 1j, on=level_curve, values="x1"),
            [0.3, 0.2],
        ),
        (numerical, [1.5]),
    ]:
        loaded = save_and_load(result, tmp_path)
        assert repr(loaded) == repr(result)
        assert_allclose(loaded(point), result(point), rtol=1e-14)


def test_load_does_not_execute_stored_formula(blowup, tmp_path):
    path, marker = tmp_path / "result.ckpt", tmp_path / "marker"
    dk.save(dk.integrating_factor(blowup, 1), path)
    contents = torch.load(path, weights_only=True)
    contents["result"]["fields"]["function"]["fields"]["texts"] = (f"open({str(marker)!r}, 'w')",)
    torch.save(contents, path)
    with pytest.raises(dk.CheckpointError, match="Cannot use"):
        dk.load(path)
    assert not marker.exists()


def test_save_rejects_python_function(blowup, tmp_path):
    g = dk.eigenfunction(blowup, lambda x: np.exp(-1 / x[:, 0]), 1, box=[1, 2])
    with pytest.raises(dk.CheckpointError, match="holds no code"):
        dk.save(g, tmp_path / "result.ckpt")


def test_plot_draws_level_set_generator_and_transverse_set(quadratic, level_curve, tmp_path):
    figure = dk.plot(level_curve)
    assert_allclose(figure.axes[0].lines[0].get_xydata()[:-1], level_curve.points)
    figure = dk.plot(save_and_load(dk.generator(quadratic, 2), tmp_path))
    assert_allclose(np.diag(figure.axes[0].images[0].get_array()), [-1, -0.7, -2, -1.7, -1.4])
    figure = dk.plot(dk.transverse_set(quadratic, "x1 - x2**2 = 1", box=[[0, 2], [-1, 1]]))
    x1, x2 = figure.axes[0].collections[0].get_offsets().T
    assert_allclose(x1 - x2**2, 1)
    pyplot.close("all")


@pytest.mark.usefixtures("no_rendering")
def test_evaluate_and_predict_tasks_accept_analytic_checkpoints(launch, level_curve, tmp_path):
    (tmp_path / "points.csv").write_text("x,x1,x2\n2,0.5,0\n")
    points = "data=file", f"data.path={tmp_path / 'points.csv'}"
    dk.save(dk.rectify(dk.System({"x": "-4*x"})), tmp_path / "map.ckpt")
    dk.save(level_curve, tmp_path / "level_curve.ckpt")
    checkpoint = f"checkpoint={tmp_path / 'map.ckpt'}"
    assert read_metrics(launch("task=evaluate", checkpoint))["defect"] < 1e-14
    assert pd.read_csv(launch("task=predict", checkpoint, *points) / "mapped.csv")["z"][
        0
    ] == pytest.approx(-np.log(2) / 4)
    directory = launch("task=predict", f"checkpoint={tmp_path / 'level_curve.ckpt'}", *points)
    assert pd.read_csv(directory / "values.csv")["real"][0] == pytest.approx(0.516802204368)


@pytest.mark.usefixtures("no_rendering")
def test_linearize_task_scores_fit_to_user_equations(launch):
    settings = "task=linearize", "task.from_data=true", "data.runs=60", "data.steps=20"
    metrics = read_metrics(launch(*PENDULUM, *settings))
    assert metrics["error"] < 1e-3
    assert_allclose(metrics["rates"], [[-0.25, 15**0.5 / 4]], atol=1e-6)


@pytest.mark.usefixtures("no_rendering")
def test_evaluate_task_repeats_linearization_assessment(launch):
    directory = launch("task=linearize", "data=quadratic")
    (checkpoint,) = directory.glob("*.ckpt")
    metrics = read_metrics(launch("task=evaluate", f"checkpoint={checkpoint}"))
    assert_allclose(metrics["rates"], [[-1, 0], [-0.7, 0]])


def test_load_parses_version_1_domain_into_clauses():
    directory = Path(__file__).parents[1] / "checkpoints" / "version_1"
    h, g = dk.load(directory / "linearized.ckpt"), dk.load(directory / "pulled_back.ckpt")
    assert h.inverted().domain == "where its image lies in the basin of (0, 0)"
    assert [kind for kind, _ in g.clauses] == ["condition", "note"]
    assert g.domain == "where cos(x)/2 + 1 != 0, and wherever Newton's method inverts it"


def test_map_predict_rejects_model_without_forecasts():
    system = dk.System({"x": "-x"})
    with pytest.raises(dk.ArgumentError, match="`model` must be a result of fit; got System"):
        dk.conjugacy(system, system, ["2*x"]).predict(system, [[1.0]], steps=1)
