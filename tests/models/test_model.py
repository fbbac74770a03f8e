"""KoopmanModel as a torch module, with parts that are not the ones that ``fit`` builds."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.models.embedding import LatentEmbedding

MATRIX = np.array([[0.9, 0.2], [-0.1, 0.7]])
STARTS = np.random.default_rng(0).normal(size=(30, 2))
RUNS = np.stack([STARTS @ np.linalg.matrix_power(MATRIX, step) for step in range(8)], axis=1)


class DenseOperator(dk.KoopmanOperator):
    def __init__(self, matrix, output_matrix):
        super().__init__(output_matrix)
        self.matrix = torch.nn.Parameter(matrix)

    def compute_matrix(self):
        return self.matrix


@pytest.mark.parametrize("options", [{}, {"delays": 2}, {"rank": 2}], ids=str)
def test_forward_predicts_and_reconstructs_linear_system(options):
    model = dk.fit(dk.Trajectories(RUNS, dt=1), **options)
    output = model(dk.TrajectoryBatch.from_observations(torch.tensor(RUNS)))
    assert isinstance(model, torch.nn.Module)
    assert isinstance(model, dk.DiscreteDynamics)
    assert_allclose(output.reconstructions, RUNS[:, model.delays :], atol=1e-10)
    assert_allclose(output.predictions, RUNS[:, model.delays + 1 :], atol=1e-10)
    assert_allclose(output.predicted_features, output.features[:, 1:], atol=1e-10)
    assert_allclose(model.decode_states(model.encode_observations(RUNS)), RUNS[:, -1], atol=1e-10)
    assert_allclose(model.advance_states(output.states[:, 0]), output.states[:, 1], atol=1e-10)


def test_user_operator_forecasts_trains_and_saves(tmp_path):
    model = dk.fit(dk.Trajectories(RUNS, dt=1), dictionary=dk.Identity(constant=False), ridge=0.0)
    model.koopman_operator = DenseOperator(torch.eye(2).double(), torch.eye(2).double())
    batch = dk.TrajectoryBatch.from_observations(torch.tensor(RUNS[:, :2]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(100):
        optimizer.zero_grad()
        (model(batch).predictions - batch.observations[:, 1:]).square().mean().backward()
        optimizer.step()
    dk.save(model, tmp_path / "model.ckpt")
    loaded = dk.load(tmp_path / "model.ckpt", classes=[DenseOperator])
    assert_allclose(loaded.operator, MATRIX, atol=1e-10)
    assert_allclose(loaded.predict(STARTS, 7, linear=True), RUNS, atol=1e-9)


def test_latent_embedding_standardizes_and_keeps_module_dtype():
    encoder, decoder = torch.nn.Linear(4, 1, bias=False), torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.ones_(encoder.weight), torch.nn.init.ones_(decoder.weight)
    mean, std = torch.tensor([[10.0, 20.0], [2.0, 4.0]], dtype=torch.float64)
    embedding = LatentEmbedding(("a", "b"), 1, mean, std, encoder, decoder, 1)
    states = embedding.encode_points([[[12.0, 24.0], [14.0, 20.0]]])
    assert (states.tolist(), states.dtype) == ([[4.0]], torch.float64)
    assert embedding.decode_states(states).tolist() == [[18.0, 36.0]]
    assert encoder.weight.dtype == torch.float32


@pytest.mark.skipif(sys.platform != "linux", reason="Needs an enforced address-space limit.")
def test_predict_names_size_when_memory_is_insufficient():
    program = """
import resource, numpy as np, deepkoop as dk
model = dk.fit(dk.Trajectories(0.9 ** np.arange(50), dt=1))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 4 * 10**9,) * 2)
try:
    model.predict(np.ones((9000, 1)), steps=100_000)
except dk.ArgumentError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "900,000,000 values and need 21.6 GB" in output


def test_forward_rejects_unwrapped_tensor():
    model = dk.fit(dk.Trajectories(RUNS, dt=1), dictionary=dk.Identity(), ridge=0.0)
    with pytest.raises(dk.ArgumentError, match=r"`batch` must be .*; got Tensor"):
        model(torch.tensor(RUNS))


def test_model_cast_to_float32_raises():
    model = dk.fit(dk.Trajectories(RUNS, dt=1), dictionary=dk.Identity(), ridge=0.0).float()
    with pytest.raises(dk.ArgumentError, match=r"float64; got torch\.float32"):
        model.predict(STARTS, 1)
    with pytest.raises(dk.ArgumentError, match=r"float64; got torch\.float32"):
        model(dk.TrajectoryBatch.from_observations(torch.tensor(RUNS)))
