import itertools
import os
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from deepkoop.cli import main
from deepkoop.reporting import report
from deepkoop.reporting.figures import use_figure_style

# Tests run in one process per core, and their subprocesses inherit these variables.
os.environ |= {"OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"}


def draw_without_rendering(spec):
    """Run a figure's drawing code, but not Matplotlib's layout, which is most of a short job."""
    with use_figure_style():
        spec.draw_on(Figure(spec.size))
    return np.zeros((1, 1, 3), np.uint8)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Return a function that runs the command in this process and returns its output directory."""
    job_numbers = itertools.count()
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def run_command(*overrides, render=False):
        output_directory = tmp_path / f"run{next(job_numbers)}"
        monkeypatch.setattr(
            sys, "argv", ["deepkoop", *overrides, f"hydra.run.dir={output_directory}"]
        )
        with monkeypatch.context() as patch:
            if not render:
                patch.setattr(report, "render_pixels", draw_without_rendering)
            main()
        return output_directory

    return run_command
