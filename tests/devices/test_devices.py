"""A GPU gives the CPU's results, and returns them on the CPU."""

from functools import partial

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.systems import Duffing, VanDerPol, random_starts

POINTS = random_starts([[-0.4, 0.4]] * 2, 20, seed=5)
PINS = np.array([[0.3, -0.2]]), np.sinh([[0.3, -0.2]])
DICTIONARIES = dk.RBF(5, placement="kmeans") + dk.Fourier(3) + dk.Neural(2) + dk.Polynomials(2)


def simulate_data(system, half_width, *, sensor=np.asarray, count=40, noise=0.0, seed=0):
    starts = random_starts([[-half_width, half_width]] * 2, count, seed=seed)
    data = dk.simulate(system, starts, dt=0.25, steps=12, noise=noise)
    return dk.Trajectories(sensor(np.stack(data.runs)), data.dt)


def simulate_focus(**options):
    return simulate_data(VanDerPol(reverse=True), 0.5, **options)


def simulate_pair():
    return simulate_focus(), simulate_focus(sensor=np.sinh, seed=1)


def run_plain_fit(device):
    model = dk.fit(
        simulate_focus(), dictionary=DICTIONARIES + torch.nn.Tanh(), ridge=1e-8, device=device
    )
    return model.update(simulate_focus(seed=1), device=device), lambda model: model.predict(
        POINTS, 5
    )


class Waves(dk.Dictionary):
    def __init__(self):
        super().__init__()
        self.frequencies = torch.tensor([1.0, 2.0], dtype=torch.float64)  # Not a buffer.

    def features(self, points):
        return torch.sin(self.frequencies * points)


def run_user_dictionary_fit(device):
    model = dk.fit(simulate_focus(), dictionary=Waves(), device=device)
    return model, lambda model: model.predict(POINTS, 5)


def run_noisy_fit(device):
    return dk.fit(simulate_focus(noise=0.01), device=device), lambda model: model.predict(POINTS, 5)


def run_delay_fit(device):
    data = dk.Trajectories(np.cos(0.2 * np.arange(200)), dt=0.1)
    return dk.fit(data, device=device), lambda model: model.predict(data.runs[0][None], 5)


def run_stitch(device):
    result = dk.stitch(simulate_data(Duffing(), 1.5, count=60), dictionary=dk.RBF(8), device=device)
    return result, lambda result: result.basins.assign(3 * POINTS, device=device)


def run_match(device):
    return dk.match(*simulate_pair(), pins=PINS, device=device), lambda h: h(POINTS)


def run_compare(device):
    return dk.compare(*simulate_pair(), device=device), lambda result: result.paired[0].mean


def run_learn_forecast(device):
    options = {"hidden": [4], "outputs": 2, "rounds": 1, "optimizer": "adam", "progress": False}
    return dk.learn(simulate_focus(), **options, device=device), lambda features: features(POINTS)


def run_learn_principal(device):
    epochs = []
    options = {"hidden": [4], "rounds": 1, "progress": False, "device": device}
    dk.learn(*simulate_pair(), pins=PINS, callback=epochs.append, **options)
    result = dk.learn(*simulate_pair(), pins=PINS, resume=epochs[0].state, **options)
    return result, lambda result: result.source(POINTS) + epochs[1].dictionary.target(POINTS)


def run_learn_full_spectrum(device):
    options = {"method": "full_spectrum", "device": device}
    pair = dk.learn(
        *simulate_pair(), outputs=1, similarity=100, rounds=1, progress=False, **options
    )
    return dk.match(*simulate_pair(), pins=PINS, dictionary=pair, **options), lambda h: h(POINTS)


def run_train_model(device, **options):
    parts = {"encoder": dk.MLP([4]), "decoder": dk.MLP([4]), "latent_dim": 2}
    sizes = {"max_epochs": 2, "batches_per_epoch": 2, "horizon": 2, "batch_size": 16}
    options = parts | sizes | {"optimizer": partial(torch.optim.SGD, lr=0.01)} | options
    model = dk.train_model(simulate_focus(), **options, device=device, progress=False)
    return model, lambda model: model.predict(POINTS, 2) / 100  # The networks are float32.


def run_train_vamp(device):
    return run_train_model(device, loss=dk.losses.VAMPLoss(), latent_dim=1)


def run_train_state_dependent(device):
    loss = dk.losses.AutoencoderLoss(consistency=1)
    return run_train_model(device, operator=dk.StateDependentOperator(hidden=[4]), loss=loss)


@pytest.mark.parametrize(
    "run_case",
    [
        *(run_plain_fit, run_noisy_fit, run_delay_fit, run_stitch, run_match, run_compare),
        *(run_train_model, run_train_vamp, run_train_state_dependent),
        *(
            run_user_dictionary_fit,
            run_learn_forecast,
            run_learn_principal,
            run_learn_full_spectrum,
        ),
    ],
)
def test_gpu_matches_cpu_and_returns_cpu_result(run_case, request, tmp_path):
    result, compute_output = run_case(None)
    expected = compute_output(result)
    count_operations = request.getfixturevalue("gpu")
    before = count_operations()
    result, compute_output = run_case("cuda")
    assert count_operations() > before + 100
    np.testing.assert_allclose(compute_output(result), expected, atol=1e-6)
    dk.save(result, tmp_path / "model.ckpt")
    np.testing.assert_array_equal(
        compute_output(dk.load(tmp_path / "model.ckpt", classes=[Waves])), compute_output(result)
    )
    assert torch.get_default_device().type == "cpu"


def test_result_is_on_input_device(gpu):
    model = dk.fit(simulate_focus(), dictionary=dk.Monomials(3), ridge=0.0)
    forecasts = model.predict(torch.tensor(POINTS, device="cuda"), 3)
    assert forecasts.device.type == "cuda"
    np.testing.assert_allclose(forecasts.cpu(), model.predict(POINTS, 3))


def test_command_computes_on_configured_device(gpu, launch):
    before = gpu()
    launch("data=linear", "dictionary=identity", "task.ridge=0", "device=cuda")
    assert gpu() > before + 100


@pytest.mark.parametrize("device", ["cuda:99", "meta", "gpu"])
def test_unavailable_device_raises(device):
    with pytest.raises(dk.DeepKoopError, match=f"on the device {device}.*Omit `device`"):
        dk.fit(simulate_focus(), device=device)


@pytest.mark.parametrize("override", ["device=[0,1]", "device='cuda:0,1'"])
def test_several_devices_raise_with_sweep_hint(override, launch):
    with pytest.raises(SystemExit, match=r"one device.*sweep"):
        launch("experiment=learn_duffing", override)


def test_model_moves_with_module_to(gpu):
    model = dk.fit(dk.Trajectories(np.cos(0.2 * np.arange(200)), dt=0.1))
    histories = np.cos(0.2 * np.arange(20))[None, :, None]
    expected, before = (model.predict(histories, 5), model.eigenfunctions(histories)), gpu()
    model.to("cuda")
    np.testing.assert_allclose(model.predict(histories, 5), expected[0], atol=1e-9)
    np.testing.assert_allclose(model.eigenfunctions(histories), expected[1], atol=1e-9)
    assert gpu() > before + 10
