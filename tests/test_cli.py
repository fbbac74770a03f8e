import html
import json
import os
import subprocess
import sys

import pytest

SMALL_FIT = ["data.runs=5", "data.steps=10", "dictionary=identity", "task.ridge=0"]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["data=file", "data.path=absent.csv"], "absent.csv"),
        (["experiment=absent"], "no experiment/absent. Choose from: "),
        (["task.rigde=1"], "task.rigde"),
        (["data=toggle", "+task.rigde=1"], "rigde"),
        (["data=toggle", "+data.nosie=1"], "nosie"),
        (["data=toggle", "+sede=1"], "no setting sede"),
        (["data=toggle", "+trainer.devices=2"], "task=train trainer=ddp"),
        (["data=toggle", "data.runs=0"], "`runs` must be an integer"),
        (["task._target_=mine.run"], "'mine.run'. Check the name"),
        (["--config-dir=absent"], "`--config-dir` must be a directory"),
        (["task=fit"], "needs data"),
        (["data=toggle", "data.box=[[0,1]]"], "must hold the 2 states"),
        (
            ["data=toggle", "dictionary=rbf", "dictionary.width=-1"],
            "`width` must be a positive",
        ),
        (["data=toggle", "seed=first"], "`seed` must be an integer"),
        (
            ["experiment=learn_duffing", "task.ridge=-1"],
            "`task.ridge` must be a finite non-negative",
        ),
        (["experiment=match_van_der_pol", "task.polish=no"], "`task.polish` must be true or false"),
        (["experiment=match_van_der_pol", "task.method=best"], "`task.method` must be one of"),
        (["experiment=edmd_toggle", "dictionary.state=no"], "`state` must be true or false"),
        (["data=van_der_pol", "data.system.reverse=no"], "`reverse` must be true or false"),
        (["data=toggle", "data.system._target_=mine.Cell"], "'mine.Cell'. Check the name"),
        (["task=evaluate", "checkpoint=absent.ckpt"], "no checkpoint file at absent.ckpt"),
    ],
)
def test_invalid_input_gives_one_line_error_with_cause(launch, capsys, overrides, cause):
    with pytest.raises(SystemExit) as exit_info:
        launch(*overrides)
    assert cause in exit_info.value.code
    assert "\n" not in exit_info.value.code
    assert not capsys.readouterr().err


def test_invalid_input_exits_with_status_1(tmp_path):
    command = [sys.executable, "-m", "deepkoop", "experiment=absent"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("error: ")


@pytest.mark.parametrize(
    ("arguments", "module"),
    [("--help", "torch"), ("data=linear data.runs=5 dictionary=identity", "lightning")],
)
def test_command_skips_unneeded_import(tmp_path, arguments, module):
    command = [sys.executable, "-X", "importtime", "-m", "deepkoop", *arguments.split()]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "hydra" in modules
    assert module not in modules


@pytest.mark.parametrize(
    ("filename", "content", "overrides"),
    [
        (
            "experiment/edmd_toggle.yaml",
            "# @package _global_\ndefaults: [override /data: duffing]",
            ["experiment=edmd_toggle"],
        ),
        ("data/toggle.yaml", "defaults: [duffing]", ["data=toggle"]),
        (
            "task/fit_without_target.yaml",
            "{name: fit, ridge: 0.0, delays: null, rank: null, horizon: 3}",
            ["task=fit_without_target", "data=duffing"],
        ),
    ],
)
def test_user_config_overrides_shipped_config(launch, tmp_path, filename, content, overrides):
    path = tmp_path / "mine" / filename
    path.parent.mkdir(parents=True)
    path.write_text(content)
    directory = launch("--config-dir", str(tmp_path / "mine"), *overrides, *SMALL_FIT)
    assert list(json.loads((directory / "metrics.json").read_text())["rmse"]) == ["x", "v"]
    report = html.unescape((directory / "report.html").read_text())
    assert f"deepkoop --config-dir={tmp_path / 'mine'} {overrides[0]}" in report


@pytest.mark.parametrize("arguments", [[], ["--help"], ["-m", "hydra/launcher=parallel"]])
def test_command_escapes_names_on_cp1252_stdout(tmp_path, arguments):
    rows = "".join(f"{step},{0.9**step}\n" for step in range(30))
    (tmp_path / "decay.csv").write_text(f"time,θ\n{rows}", encoding="utf-8")
    overrides = ["data=file", "data.path=decay.csv", "data.states=[θ]", "dictionary=identity"]
    command = [sys.executable, "-m", "deepkoop", *arguments, *overrides]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert rb"\u03b8" in subprocess.check_output(command, cwd=tmp_path, env=environment)


def test_summarize_expands_home_directory(launch, monkeypatch):
    job = launch("data=duffing", *SMALL_FIT)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(job.parent))
    directory = launch("task=summarize", f"task.sweep=~/{job.name}")
    assert json.loads((directory / "metrics.json").read_text())["runs"] == 1
