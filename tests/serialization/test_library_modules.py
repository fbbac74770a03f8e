"""The attributes of deepkoop's own networks are the file format, so changes must be deliberate."""

from pathlib import Path

import numpy as np
from torch import nn

import deepkoop as dk
from deepkoop.serialization.codec import Encoder
from deepkoop.serialization.library_modules import MODULES_BY_TAG, TAGS_BY_MODULE

SNAPSHOT = Path(__file__).parents[1] / "checkpoints" / "modules.txt"
SAMPLES = np.sin(np.arange(20)[:, None] / 3 + np.arange(3))


def test_modules_load_and_match_committed_list(tmp_path):
    data, fields = dk.Trajectories(SAMPLES, dt=1.0), {}
    for encoder, decoder, operator, latent_dim in (
        (dk.MLP([2]), dk.ResidualMLP([2]), dk.LinearOperator(), 3),
        (dk.ConvolutionalEncoder(1, [2]), dk.ConvolutionalDecoder(1, [2]), dk.StableOperator(), 2),
        (dk.MLP([]), dk.MLP([]), dk.StateDependentOperator(hidden=[2]), 2),
        (dk.MLP([]), dk.MLP([]), nn.Linear(2, 2), 2),
    ):
        parts = {"encoder": encoder, "decoder": decoder, "operator": operator}
        model = dk.build_model(data, **parts, latent_dim=latent_dim)
        if isinstance(operator, nn.Linear):  # This loss has both other parts solved for.
            module = dk.KoopmanModule(model, dk.losses.VAMPLoss())
            module.prepare_networks(dk.TrajectoryDataModule(data))
        dk.save(model, tmp_path / "model.ckpt")
        loaded = dk.load(tmp_path / "model.ckpt")
        assert np.array_equal(loaded.lift(SAMPLES), model.lift(SAMPLES))
        for part in (x for x in model.modules() if type(x) in TAGS_BY_MODULE):
            stored = Encoder().encode_value(part)
            names = {*stored["attributes"], *stored["children"], *stored["state_dict"]}
            fields[stored["module"]] = " ".join(sorted(names - set(vars(nn.Module()))))
    assert fields.keys() == MODULES_BY_TAG.keys()
    lines = [f"{tag}: {names}" for tag, names in sorted(fields.items())]
    assert lines == SNAPSHOT.read_text(encoding="utf-8").splitlines()
