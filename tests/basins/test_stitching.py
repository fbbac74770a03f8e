import numpy as np
import pytest

import deepkoop as dk


@pytest.fixture(scope="module")
def stitched(data, basins):
    return dk.stitch(data, basins=basins, dictionary=[dk.RBF(40), dk.Polynomials(5)])


def compute_forecast_error(stitched, wells, points):
    expected = np.array(dk.simulate(wells, points, dt=0.1, steps=50).runs)
    return np.sqrt(np.mean((stitched.predict(points, 50) - expected) ** 2))


def test_operator_is_block_diagonal_with_unit_eigenvalues(stitched):
    operator = stitched.operator
    assert operator.shape == (43 + 21, 43 + 21)
    assert not operator[:43, 43:].any()
    assert not operator[43:, :43].any()
    assert len(stitched.spectrum.unit_multipliers()) == 2


def test_operator_advances_stitched_features(stitched, wells, points):
    next_states = np.array(dk.simulate(wells, points, dt=0.1, steps=1).runs)[:, 1]
    errors = stitched.lift(points) @ stitched.operator - stitched.lift(next_states)
    assert np.sqrt(np.mean(errors**2)) < 0.01


def test_unit_eigenfunctions_are_basin_indicators(stitched, points):
    values = np.abs(stitched.eigenfunctions(points)[:, stitched.spectrum.unit_multipliers()])
    sides = np.column_stack([points[:, 0] < 0, points[:, 0] > 0])
    np.testing.assert_allclose(values[:, np.argsort(values[sides[:, 1]][0])], sides, atol=1e-3)


def test_predict_converges_to_correct_attractor(stitched, wells, points):
    assert compute_forecast_error(stitched, wells, points) < 0.03


def test_predict_returns_nan_without_block(stitched):
    forecasts = stitched.predict([[0.0, 1.0], [1.0, 1.0], [9.0, 9.0]], 3)
    assert np.isnan(forecasts).all(axis=(1, 2)).tolist() == [True, False, True]
    assert np.isfinite(forecasts[1]).all()


def test_stitch_with_dictionary_and_ridge_is_plain_edmd(data, basins):
    keywords = {"dictionary": dk.Monomials(2), "ridge": 0.0}
    expected = dk.fit(data.select(np.flatnonzero(basins.labels == 1)), **keywords)
    block = dk.stitch(data, basins=basins, **keywords).blocks[1]
    np.testing.assert_allclose(block.operator, expected.operator, atol=1e-12)


def test_stitch_orders_blocks_by_labels(data, basins, points):
    labels = np.array(["west", "east"])[basins.labels]
    stitched = dk.stitch(data, basins=basins, labels=labels, dictionary=dk.Identity())
    np.testing.assert_array_equal(stitched.assign(points), points[:, 0] < 0)


def test_stitch_uses_nearest_data_when_labels_are_not_basins(data, basins):
    labels = [run[0, 1] > 0 for run in data.runs]
    with pytest.warns(dk.AccuracyWarning, match="nearest"):
        stitched = dk.stitch(data, basins=basins, labels=labels, dictionary=dk.Identity())
    assert stitched.assign([[1, -1], [1, 1], [9, 9]]).tolist() == [0, 1, -1]


def test_stitch_combines_models_without_data(data, basins, points):
    parts = [data.select(np.flatnonzero(basins.labels == side)) for side in (1, 0)]
    models = [dk.fit(part, dictionary=dk.Polynomials(7)) for part in parts]
    stitched = dk.stitch(models)
    assert list(stitched.blocks) == models
    labels = stitched.assign(points)
    assert np.mean(labels == (points[:, 0] < 0)) > 0.97
    assert not np.any(labels == (points[:, 0] > 0))


def test_split_improves_linear_forecasts(data, wells, points):
    model = dk.fit(data, dictionary=dk.Polynomials(5))
    expected = np.array(dk.simulate(wells, points, dt=0.1, steps=50).runs)
    global_error = np.sqrt(np.mean((model.predict(points, 50, linear=True) - expected) ** 2))
    assert compute_forecast_error(dk.split(model), wells, points) < global_error / 3


def test_stitched_model_survives_save_and_load(stitched, points, tmp_path):
    dk.save(stitched, tmp_path / "stitched.ckpt")
    loaded = dk.load(tmp_path / "stitched.ckpt")
    np.testing.assert_array_equal(loaded.predict(points, 5), stitched.predict(points, 5))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dictionary": [dk.Identity()] * 3}, "2 sets and 3 dictionaries"),
        ({"labels": [0, 1]}, "each of the 40 trajectories"),
        ({"labels": [-1] * 40}, "Every label"),
        ({"ridge": -1}, "ridge"),
    ],
)
def test_stitch_rejects_invalid_arguments(data, basins, keywords, message):
    with pytest.raises(dk.DeepKoopError, match=message):
        dk.stitch(data, basins=basins, **keywords)


def test_stitch_rejects_models_of_different_dt(data, basins):
    other = dk.fit(dk.Trajectories(data.runs, 0.2, data.names), dictionary=dk.Identity(), ridge=0)
    with pytest.raises(dk.DataError, match="dt"):
        dk.stitch([basins.model, other])


def test_unpredictive_models_use_nearest_data_and_cannot_be_split(data, basins):
    keywords = {"dictionary": dk.RBF(20, 0.4, constant=False, state=False), "ridge": 0.0}
    models = [dk.fit(data.select(np.flatnonzero(basins.labels == i)), **keywords) for i in (0, 1)]
    with pytest.warns(dk.AccuracyWarning, match="nearest"):
        assert dk.stitch(models).assign([[-1, 0.5], [1, 0.5]]).tolist() == [0, 1]
    with pytest.raises(dk.DeepKoopError, match="too poorly"):
        dk.split(models[0])
