import json

import numpy as np
import pandas as pd


def read_metrics(output_directory):
    return json.loads((output_directory / "metrics.json").read_text())


def test_basins_task_labels_and_evaluates_file(launch, simulate_random, tmp_path):
    runs = np.array(simulate_random({"x": "x - x**3"}, [[-2, 2]], runs=20, steps=60).runs)
    table = {"run": np.repeat(range(20), 61), "time": np.tile(np.arange(61) / 10, 20)}
    pd.DataFrame(table | {"$x$": runs.ravel()}).to_csv(tmp_path / "runs.csv", index=False)
    source = ("data=file", f"data.path={tmp_path / 'runs.csv'}")
    output_directory = launch("task=basins", *source, render=True)
    assert pd.read_csv(output_directory / "labels.csv")["attractor"].tolist() == list(
        runs[:, 0, 0] > 0
    )
    evaluation_directory = launch(
        "task=evaluate", f"checkpoint={output_directory / 'model.ckpt'}", *source
    )
    assert read_metrics(evaluation_directory)["accuracy"] == 1
