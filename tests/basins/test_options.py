from pathlib import Path

import pytest

import deepkoop as dk


def test_perturbation_widens_unclassified_band_and_is_saved(data, basins, tmp_path):
    options, points = dk.BasinOptions(perturbation=0.5), [[0.05, 1.0], [1.0, 1.0]]
    dk.save(dk.find_basins(data, model=basins.model, options=options), tmp_path / "basins.ckpt")
    loaded = dk.load(tmp_path / "basins.ckpt")
    assert loaded.options == options
    assert loaded.assign(points).tolist() == [-1, 1]
    assert basins.assign(points).tolist() == [1, 1]


def test_atlas_passes_options_to_its_basins(data):
    options = dk.BasinOptions(support_margin=0.5, min_support_radius=1.5)
    atlas = dk.Atlas(data, dictionary=dk.Polynomials(5), options=options)
    assert atlas.basins.covers([[2.8, 0.0], [9.0, 0.0]]).tolist() == [True, False]


def test_version_1_basins_keep_version_1_thresholds():
    options = dk.load(Path(__file__).parents[1] / "checkpoints/version_1/basins.ckpt").options
    assert (options.ensemble_scale, options.perturbation, options.escape_margin) == (1.5, 2e-4, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("merge_distance", 0), ("max_family_size", 1.5), ("max_outlier_fraction", 1.0)],
)
def test_options_reject_invalid_value(name, value):
    with pytest.raises(dk.ArgumentError, match=name):
        dk.BasinOptions(**{name: value})


@pytest.mark.parametrize("function", [dk.find_basins, dk.Atlas])
def test_options_of_another_class_are_rejected(data, function):
    with pytest.raises(dk.ArgumentError, match="BasinOptions"):
        function(data, options=dk.SearchOptions())
