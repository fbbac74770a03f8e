"""No column is dropped or given a role silently. An unexpected warning fails a test."""

import numpy as np
import pandas as pd
import pytest

from deepkoop.exceptions import DataWarning
from deepkoop.io.reading import read

TIMES = 0.25 * np.arange(8)
SIGNAL = np.sin(np.arange(8.0))


@pytest.mark.parametrize("name", ["t (°C)", "t/°C", "t [degC]", "t", "T"])
def test_temperature_named_t_beside_time_is_state(name):
    data = read(pd.DataFrame({"time": TIMES, name: 20 + np.sqrt(TIMES), "rh": SIGNAL}))
    assert (data.names, data.dt) == ((name, "rh"), 0.25)


@pytest.mark.parametrize(("name", "time"), [("t (°C)", None), ("t (°C)", False), ("t", False)])
def test_temperature_named_t_without_time_column_is_state(name, time):
    frame = pd.DataFrame({name: 20 + SIGNAL, "rh": SIGNAL})
    assert read(frame, dt=1, time=time).names == (name, "rh")


@pytest.mark.parametrize("repeat_count", [1, 2])
@pytest.mark.parametrize(
    "current",
    [
        [3, 5, 3, 2, 2, 5, 3, 1],
        [5, 3, 2, 1, 1, 0, 0, 0],
        [0, 0, 0, 0, 1, 1, 1, 1],
        [0] * 8,
        [90, 81, 60, 55, 41, 30, 12, 3],
    ],
)
def test_integer_current_named_id_is_state(current, repeat_count):
    frame = pd.DataFrame({"time": TIMES, "Id": current, "Iq": [7, 2, 2, 9, 4, 4, 1, 8]})
    data = read(pd.concat([frame] * repeat_count, ignore_index=True))
    assert (data.names, data.lengths.tolist()) == (("Id", "Iq"), [8] * repeat_count)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [7] * 4 + [3] * 4},
        {"id": [7, 3] * 4},
        {"time": [0, 1, 2, 3] * 2, "ID": [7] * 4 + [3] * 4},
        {"time": [0, 0, 1, 1, 2, 2, 3, 3], "Id": [7, 3] * 4},
        {"time": range(8), "id": [1] * 4 + [2] * 4},
        {"time": range(8), "id": list("aaaabbbb")},
    ],
)
def test_repeating_id_labels_trajectories_with_warning(columns):
    with pytest.warns(DataWarning, match="(?i)'id' as the trajectory label"):
        data = read(pd.DataFrame({**columns, "x": SIGNAL}), dt=1)
    assert (data.names, data.lengths.tolist()) == (("x",), [4, 4])


@pytest.mark.parametrize("name", ["step", "index", "frame", "sample"])
@pytest.mark.parametrize("values", [[0, 0, 1, 1, 0, 0, 1, 1], [4, 9, 2, 2, 7, 1, 9, 3]])
def test_integer_measurement_with_counter_name_is_state(name, values):
    frame = pd.DataFrame({"run": [0] * 4 + [1] * 4, "time": TIMES, "x": SIGNAL, name: values})
    assert read(frame).names == ("x", name)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Sample", range(8)),
        ("id", range(8)),
        ("t_ms", 1000 * TIMES),
        ("t", 5 + TIMES),
        ("day", 3),
        ("note", "ok"),
        ("spare", np.nan),
        ("logged", pd.date_range("2024-01-01", periods=8)),
    ],
)
def test_column_that_is_not_state_is_reported(name, values):
    frame = pd.DataFrame({"time": TIMES, "x": SIGNAL, name: values})
    with pytest.warns(DataWarning, match=repr(name)):
        assert read(frame).names == ("x",)
    assert read(frame, states="x").names == ("x",)


@pytest.mark.parametrize("options", [{"run": "trial"}, {"run": False}])
def test_unused_label_column_is_reported(options):
    frame = pd.DataFrame({"trial": 1, "series": 2, "time": TIMES, "x": SIGNAL})
    with pytest.warns(DataWarning, match="Ignored.*'series'"):
        assert read(frame, **options).names == ("x",)


def test_capital_t_is_time_only_with_warning():
    with pytest.warns(DataWarning, match="'T' as the time"):
        data = read(pd.DataFrame({"T": np.round(np.arange(8) / 30, 3), "x": SIGNAL}))
    assert data.dt == pytest.approx(1 / 30, rel=1e-2)


def test_single_value_column_named_ts_gives_time_step(read_text, assert_trajectories):
    table = '"u","y","Ts",\n3.5,5.25,4,\n3.25,5.5,,\n2.5,5.125,,\n\n'
    with pytest.warns(DataWarning, match="'Ts' as the time step, 4"):
        assert_trajectories(read_text(table, states="y"), [[5.25, 5.5, 5.125]], dt=4)


@pytest.mark.parametrize("current", [[3, 5, 3, 2, 2, 5, 3, 1], [9, 5, 3, 2, 1, 1, 0, 0]])
def test_integer_measurement_named_id_is_state_without_sibling(current):
    frame = pd.DataFrame({"time": TIMES, "Id": current, "Vd": SIGNAL})
    assert read(frame).names == ("Id", "Vd")


@pytest.mark.parametrize("name", ["t (a.u.)", "t/ms", "T [s]", "t (µs)"])
def test_t_with_time_unit_is_time(name):
    data = read(pd.DataFrame({name: TIMES, "x": SIGNAL}))
    assert (data.names, data.dt) == (("x",), 0.25)


def test_ramp_beside_named_time_is_state_without_warning():
    frame = pd.DataFrame({"run": 0, "time": TIMES, "position": 1 + 2 * TIMES, "x": SIGNAL})
    assert read(frame).names == ("position", "x")


@pytest.mark.parametrize("temperature", [20 + SIGNAL, 20 + np.sqrt(TIMES)])
@pytest.mark.parametrize("times", [TIMES, pd.to_datetime(TIMES, unit="s")])
def test_capital_t_beside_inferred_time_is_state(times, temperature):
    with pytest.warns(DataWarning, match="'Zeit' as the time"):
        data = read(pd.DataFrame({"Zeit": times, "T": temperature}))
    assert (data.names, data.dt) == (("T",), 0.25)
