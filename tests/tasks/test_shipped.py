"""A short version of every shipped experiment meets its known answer and draws its figures."""

import json

import pytest

from deepkoop.api import learn_presets
from deepkoop.cli import CONFIGS
from deepkoop.reporting.metrics import describe_metric
from deepkoop.reporting.report import flatten_dict
from deepkoop.training.dictionaries import data as serving

EXACT = {"error": (0, 1e-10)}
STITCHED = {"size": (60, 60), "unit_multipliers": (2, 2), "accuracy": (0.99, 1)}
# Per experiment: overrides that shorten it, expected metric ranges, and expected figures.
CASES = {
    "basins_video": (
        "data.runs=60 data.steps=8 +data.observer.size=24 task.delays=1",
        {"count": (2, 2)},
        "basins attractors",
    ),
    "match_sensors": (
        "data.runs=60 target.runs=60 data.steps=15 target.steps=15 data.noise=0 target.noise=0 "
        "data.box=[[-1.5,1.5],[-1,1]] target.box=[[-1.5,1.5],[-1,1]] +data.observer.count=16 "
        "+target.observer.count=20 task.pins.states=[[1.2,0.2],[-0.8,0.2]] "
        "target.observer._target_=deepkoop.systems.observers.observe_tanh",
        {"coverage": (0.95, 1), "defect": (0, 0.01)},
        "portraits",
    ),
    # Unequal numbers of attractors would give at least 0.5.
    "compare_rnns": ("", {"distance": (0.05, 0.45)}, "spectra"),
    "autoencoder_duffing": (
        "data.runs=100 trainer.max_epochs=1 task.batch_size=32 logger=csv",
        {"held_out/linear": (0, 0.4)},
        "spectrum forecasts training",
    ),
    "continuous_spectrum_pendulum": (
        "data.runs=100 trainer.max_epochs=1 task.horizon=10 task.batch_size=32 logger=csv",
        {"held_out/linear": (0, 0.05)},
        "forecasts training",
    ),
    "vamp_double_well": (
        "data.runs=20 trainer.max_epochs=1 task.batches_per_epoch=30 logger=csv",
        {"val/loss": (-3.5, -2.5)},
        "spectrum training",
    ),
    "basins_duffing": ("data.runs=200", {"count": (2, 2), "accuracy": (0.99, 1)}, "basins runs"),
    "bifurcation_toggle": (
        "data.runs=40 task.count=2 dictionary=polynomials dictionary.degree=7 "
        "data.box=[[0,2.5],[0,2.5]] data.controls.alpha2=[0.4,1.0]",
        {"branch_count": (2, 2), "bifurcation_count": (1, 1)},
        "bifurcations branches",
    ),
    "edmd_second_order": ("", {"unit_multipliers": (3, 3)}, "spectrum unit_eigenfunctions"),
    "edmd_toggle": ("", {"unit_multipliers": (2, 2)}, "portrait spectrum unit_eigenfunctions"),
    "explore_toggle": (
        "data.noise=0 data.steps=200 task.rounds=2",
        {"count": (2, 2), "wrong": (0, 0.02)},
        "basins exploration",
    ),
    "learn_duffing": (
        "data.runs=60 learn.rounds=2 learn.hidden=[16] learn.optimizer=adam",
        {"best_round": (1, 2), "rmse/x": (0, 0.05)},
        "forecasts training",
    ),
    "level_set_van_der_pol": ("task.grid=20 data.box=[[-0.6,0.6],[-0.6,0.6]]", EXACT, "level_set"),
    "match_duffing": ("data.runs=60 data.steps=40", {"error": (0, 1e-2)}, "grid spectra"),
    "match_limit_cycle": ("data.runs=60", {"error": (0, 1e-2)}, "grid spectra"),
    "match_linear": ("", EXACT, "grid"),
    "match_quadratic": ("", EXACT, "level_sets"),
    "match_van_der_pol": (
        "data.runs=60 learn.hidden=[10,10] learn.rounds=1",
        {"best_round": (1, 1), "error": (0, 0.01)},
        "portraits dictionary training",
    ),
    "match_van_der_pol_paper": (
        "data.runs=60 learn.rounds=1",
        {"best_round": (1, 1), "error": (0, 0.1)},
        "portraits dictionary training",
    ),
    "metastable_toggle": (
        "data.runs=100 data.steps=100",
        {"count": (2, 2), "spectral_gap": (3, 100)},
        "memberships runs spectrum chapman_kolmogorov",
    ),
    "rectify_blowup": ("", EXACT, "eigenfunction"),
    "rectify_quadratic": ("", EXACT, "free_function routes"),
    # The grid's nine initial conditions on the separatrix end on the saddle.
    "stitch_second_order": ("", STITCHED | {"unlabelled_runs": (9, 9)}, "sparsity forecasts"),
    "stitch_toggle": ("data.steps=300", STITCHED, "sparsity spectrum eigenfunctions forecasts"),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("experiment/*.yaml")))
def test_experiment_meets_known_answer(launch, monkeypatch, name):
    monkeypatch.setattr(serving, "MINIBATCHES_PER_EPOCH", 20)
    monkeypatch.setattr(learn_presets, "MAX_PAIRS_PER_SYSTEM", 300)
    overrides, ranges, figures = CASES[name]
    directory = launch(f"experiment={name}", *overrides.split(), render=True)
    metrics = flatten_dict(json.loads((directory / "metrics.json").read_text()))
    for metric, (low, high) in ranges.items():
        assert low <= metrics[metric] <= high, metric
    scalars = [key for key, value in metrics.items() if isinstance(value, int | float)]
    assert [key for key in scalars if not describe_metric(key)] == []
    assert set(figures.split()) <= {path.stem for path in (directory / "figures").iterdir()}
    if "stitch" in name:
        assert metrics["linear_rmse/stitched"] < metrics["linear_rmse/global"]
