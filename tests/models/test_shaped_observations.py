import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.exceptions import ArgumentError, DataError, OutOfDistributionWarning

ROWS, COLUMNS = np.mgrid[:3, :4]
TIMES = np.arange(60)[:, None, None]
# A damped traveling wave, which is exactly linear in two coordinates.
FIELD = 0.98**TIMES * np.sin(ROWS + 0.7 * COLUMNS - 0.3 * TIMES)
DATA = dk.Trajectories(FIELD, dt=1, observation_shape=(3, 4))


@pytest.fixture(scope="module")
def model():
    return dk.fit(DATA, dictionary=dk.Identity(), ridge=0, rank=2)


@pytest.mark.parametrize(
    "starts",
    [FIELD[5], FIELD[5:6], FIELD[None, :6], FIELD[5:6].reshape(1, 12), torch.tensor(FIELD[5:6])],
    ids=["frame", "frames", "history", "flat", "tensor"],
)
def test_forecast_has_observation_shape(model, starts):
    assert_allclose(model.predict(starts, 10), FIELD[None, 5:16], atol=1e-9)


def test_decoded_states_and_modes_have_observation_shape(model):
    assert_allclose(model.decode_states(model.encode_observations(FIELD)), FIELD, atol=1e-9)
    assert_allclose(np.tensordot(model.eigenfunctions(FIELD), model.modes, 1), FIELD, atol=1e-9)
    assert repr(model).startswith("Koopman model of 3 x 4 values")


def test_shape_survives_copy_and_update(model):
    assert copy.deepcopy(model).observation_shape == model.update(DATA).observation_shape == (3, 4)


def test_transposed_observations_raise(model):
    with pytest.raises(DataError, match=r"observation shape \(3, 4\)"):
        model.predict(FIELD.swapaxes(1, 2), 1)
    with pytest.raises(DataError, match="4 x 3 values"):
        model.update(dk.Trajectories(FIELD.swapaxes(1, 2)[None], dt=1))


def test_autonomous_model_rejects_controls(model):
    with pytest.raises(ArgumentError, match="without controls"):
        model.predict(FIELD, 1, controls=[0.5])


def test_rejected_observation_gives_nan_forecast(model, monkeypatch):
    monkeypatch.setattr(model.embedding, "contains_windows", lambda x: x.amax(dim=(1, 2)) < 2)
    with pytest.warns(OutOfDistributionWarning, match="conditions 1 are unlike") as records:
        forecasts = model.predict([FIELD[0], FIELD[0] + 5], 3)
    assert len(records) == 1
    assert_allclose(forecasts[0], FIELD[:4], atol=1e-9)
    assert np.isnan(forecasts[1, 1:]).all()
