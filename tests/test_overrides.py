import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from deepkoop.exceptions import ArgumentError
from deepkoop.overrides import quote_override


def parse_override(override):
    return OverridesParser.create().parse_overrides([override])[0]


def write_decay(path, separator=","):
    Path(path).parent.mkdir(exist_ok=True)
    table = pd.DataFrame({"time": np.arange(30), "x": 0.9 ** np.arange(30)})
    table.to_csv(path, index=False, sep=separator)


def read_rmse(directory):
    return json.loads((directory / "metrics.json").read_text())["rmse"]["x"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.path=Messung_ü.csv", "Messung_ü.csv"),
        ("data.path=run (1).csv", "run (1).csv"),
        ("data.path=run [1]/*.csv", "run [1]/*.csv"),
        ("data.path=gain=2.csv", "gain=2.csv"),
        (r"data.path=C:\Messung ü\a.csv", r"C:\Messung ü\a.csv"),
        ("data.path=2024_01", "2024_01"),
        ("checkpoint=1.10", "1.10"),
        ("data.separator=;", ";"),
        ("data.separator=,", ","),
        ("data.states=[θ, t (°C), 2]", ["θ", "t (°C)", 2]),
        ("task.others=[2024_01,b.csv]", ["2024_01", "b.csv"]),
        ("data.path='a,b.csv'", "a,b.csv"),
        ("data.path=${name}.csv", "${name}.csv"),
        ("data.time=0", 0),
        ("data.time=null", None),
        ("data.steps=1_000", 1000),
        ("data.box=[[-2, 2],[0,1e-3]]", [[-2, 2], [0, 0.001]]),
    ],
)
def test_quote_override_preserves_value(override, expected):
    assert parse_override(quote_override(override)).value() == expected


@pytest.mark.parametrize("override", ["seed=0,1", "seed=range(0,3)", "seed=range(3)", "~seed"])
def test_quote_override_keeps_hydra_syntax(override):
    assert quote_override(override) == override


def test_quote_override_quotes_each_sweep_value():
    sweep = parse_override(quote_override("data.path=2024_01,ü.csv")).value()
    assert [item.text for item in sweep.list] == ["2024_01", "ü.csv"]


@pytest.mark.parametrize("value", ["Bob's.csv", "run (1,2).csv", "[1].csv"])
def test_quote_override_error_shows_working_quoted_form(value):
    with pytest.raises(ArgumentError) as error_info:
        quote_override(f"data.path={value}")
    suggestion = str(error_info.value).split('"')[1]
    assert parse_override(quote_override(suggestion)).value() == value


@pytest.mark.parametrize("path", ["Messung_ü (1).csv", "2024_01"])
def test_command_reads_unquoted_path_and_separator(launch, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    write_decay(path if path.endswith(".csv") else f"{path}/a.csv", separator=";")
    overrides = [f"data.path={path}", "data.separator=;", "dictionary=identity", "task.ridge=0"]
    assert read_rmse(launch("data=file", *overrides)) < 1e-9


def test_relative_paths_resolve_when_hydra_changes_directory(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_decay("decay.csv")
    overrides = ["data=file", "data.path=decay.csv", "hydra.job.chdir=true"]
    checkpoint = launch(*overrides, "dictionary=identity").relative_to(tmp_path) / "model.ckpt"
    assert read_rmse(launch(*overrides, "task=evaluate", f"checkpoint={checkpoint}")) < 1e-9
    summary = launch("task=summarize", "task.sweep=.", "hydra.job.chdir=true") / "summary.csv"
    assert len(pd.read_csv(summary)) == 2
