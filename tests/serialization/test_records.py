import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.systems import Duffing, Simulation

STARTS = np.array([[0.5, 0.5], [-1, 0.2]])


@pytest.fixture(scope="module")
def data():
    return Simulation(Duffing(), [[-2, 2]] * 2, dt=0.25, steps=10, runs=60).draw(0)


@pytest.fixture
def saved(data, tmp_path):
    dk.save(dk.fit(data, dictionary=dk.Identity(), ridge=0.0), tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize(
    "options",
    [
        {"dictionary": dk.RBF(9, placement="grid") + dk.ThinPlate(5) + dk.Monomials(2)},
        {"dictionary": dk.Fourier(9) + dk.Polynomials(3) + dk.Neural(3), "ridge": 1e-6},
        {"dictionary": dk.Polynomials(2), "delays": 2, "rank": 3},
    ],
)
def test_model_round_trip(data, options, tmp_path):
    model = dk.fit(data, **options)
    dk.save(model, tmp_path / "model.ckpt")
    loaded, histories = dk.load(tmp_path / "model.ckpt"), np.stack(data.runs)[:5]
    assert repr(loaded) == repr(model)
    assert (loaded.eigenfunctions(histories) == model.eigenfunctions(histories)).all()
    for linear in (False, True):
        forecasts = [item.predict(histories, 5, linear=linear) for item in (loaded, model)]
        np.testing.assert_allclose(*forecasts, atol=1e-12)


def test_checkpoint_loads_in_new_process(saved):
    program = (
        "import sys, deepkoop as dk; model = dk.load(sys.argv[1]);"
        f"print(model.names, model.dt, model.predict({STARTS.tolist()}, 3).round(10).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, saved], text=True)
    assert printed == f"('x', 'v') 0.25 {dk.load(saved).predict(STARTS, 3).round(10).tolist()}\n"


class Waves(dk.Dictionary):
    def __init__(self, frequency):
        super().__init__()
        self.frequency = frequency
        self.mixing = torch.nn.Linear(2, 5, dtype=torch.float64)

    def features(self, points):
        return torch.sin(self.frequency * self.mixing(points))


def test_user_class_loads_only_when_named(data, tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh())
    model = dk.fit(data, dictionary=Waves(1.7) + network, ridge=1e-8)
    dk.save(model, tmp_path / "own.ckpt")
    with pytest.raises(dk.CheckpointError, match=r"classes=\[Waves\]"):
        dk.load(tmp_path / "own.ckpt")
    loaded = dk.load(tmp_path / "own.ckpt", classes=[Waves])
    assert (loaded.predict(STARTS, 5) == model.predict(STARTS, 5)).all()


def test_save_rejects_function_and_keeps_existing_file(data, saved):
    before = saved.read_bytes()
    with pytest.raises(dk.CheckpointError, match=r"Cannot save .* sin"):
        dk.save(dk.fit(data, dictionary=torch.sin, ridge=0.0), saved)
    assert saved.read_bytes() == before


def test_save_is_atomic_when_disk_is_full(saved, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(dk.CheckpointError, match="No space left"):
        dk.save(dk.Identity(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_truncated_file_raises(saved):
    saved.write_bytes(saved.read_bytes()[:-100])
    with pytest.raises(dk.CheckpointError, match="damaged"):
        dk.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a deepkoop checkpoint"),
        ({"version": 99}, "version 99"),
        ({"result": {"type": "pathlib.Path", "fields": {}}}, "damaged or comes from a newer"),
        ({"result": Path("pickled")}, "damaged"),
    ],
)
def test_foreign_contents_raise(saved, change, message):
    torch.save(torch.load(saved, weights_only=True) | change, saved)
    with pytest.raises(dk.CheckpointError, match=message):
        dk.load(saved)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = torch.nn.GRU(2, 3, batch_first=True), torch.nn.BatchNorm1d(3)
        self.waves = Waves(0.5).requires_grad_(False)

    def forward(self, points):
        return self.norm(self.cell(points[:, None])[0][:, 0])


def test_module_round_trip_restores_parameters_and_buffers(tmp_path):
    module, points = Recurrent().eval(), torch.tensor(STARTS).float()
    dk.save(module, tmp_path / "module.ckpt")
    loaded = dk.load(tmp_path / "module.ckpt", classes=[Recurrent()])
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert [(type(x), x.requires_grad) for x in loaded.parameters()] == [
        (torch.nn.Parameter, x.requires_grad) for x in module.parameters()
    ]
    torch.testing.assert_close(loaded(points), module(points))
    loaded(points).sum().backward()
    assert loaded.cell.weight_ih_l0.grad.abs().sum() > 0


def test_any_flipped_bit_gives_same_outputs_or_checkpoint_error(tmp_path):
    dictionary, path = dk.RBF(STARTS, 0.7), tmp_path / "dictionary.ckpt"
    dk.save(dictionary, path)
    original, error_count = path.read_bytes(), 0
    for index in range(0, 8 * len(original), 3):
        damaged = bytearray(original)
        damaged[index // 8] ^= 1 << index % 8
        with path.open("r+b") as file:
            file.write(damaged)
        try:
            assert (dk.load(path)(STARTS) == dictionary(STARTS)).all()
        except dk.CheckpointError:
            error_count += 1
    assert error_count > STARTS.nbytes


def test_save_and_load_expand_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    dk.save(dk.Monomials(4), "~/dictionary.ckpt")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert dk.load("~/dictionary.ckpt").degree == 4


def test_save_removes_partial_file_of_killed_process(saved):
    program = (
        "import os, sys, deepkoop as dk; os.fsync = lambda _: os._exit(9);"
        "dk.save(dk.Identity(), sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", program, saved]).returncode == 9
    assert len(list(saved.parent.iterdir())) == 2
    dk.save(dk.load(saved), saved)
    assert list(saved.parent.iterdir()) == [saved]


def test_concurrent_saves_to_one_path_all_succeed(tmp_path):
    path = tmp_path / "dictionary.ckpt"
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda degree: dk.save(dk.Monomials(degree), path), range(1, 41)))
    assert 1 <= dk.load(path).degree <= 40
    assert list(tmp_path.iterdir()) == [path]


def test_save_and_load_accept_file_name_with_leading_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dk.save(dk.Monomials(3), "~backup.ckpt")
    assert (tmp_path / "~backup.ckpt").is_file()
    assert dk.load("~backup.ckpt").degree == 3


def test_save_rejects_swapped_arguments():
    with pytest.raises(dk.ArgumentError, match=r"`path` must be .*; got Monomials"):
        dk.save("model.ckpt", dk.Monomials(3))


def test_load_accepts_single_class_without_list(tmp_path):
    class Quadratics(dk.Monomials):
        pass

    dk.save(Quadratics(2), tmp_path / "dictionary.ckpt")
    assert type(dk.load(tmp_path / "dictionary.ckpt", classes=Quadratics)) is Quadratics
