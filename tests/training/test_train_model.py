import random

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import deepkoop as dk
from deepkoop.systems import Linear, random_starts

RATE = -0.2 + 1j
STARTS = random_starts([[-1, 1], [-1, 1]], 40)
DATA = dk.simulate(Linear([[-0.2, 1], [-1, -0.2]]), STARTS, dt=0.2, steps=12)
STATES = np.stack(DATA.runs)
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
QUIET |= {"logger": False, "enable_checkpointing": False}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(1, 3, batch_first=True)

    def forward(self, windows):
        return self.gru(windows[..., None].float())[1][0]


def train_briefly(data=DATA, **options):
    defaults = {"encoder": dk.MLP([8]), "decoder": dk.MLP([8]), "batches_per_epoch": 4}
    defaults |= {"batch_size": 16, "horizon": 3}
    defaults |= {} if "trainer" in options else {"max_epochs": 2, "progress": False}
    return dk.train_model(data, **defaults | options)


def build_affine_model(data=DATA, **options):
    """Return a model that is exact on a linear system, without training."""
    parts = {"encoder": dk.MLP([]), "operator": dk.EDMDOperator(1e-14), "latent_dim": 2}
    return train_briefly(data, **parts | {"loss": dk.losses.VAMPLoss(), "max_epochs": 1} | options)


@pytest.mark.parametrize("operator", [dk.LinearOperator, dk.StableOperator, dk.EDMDOperator])
def test_autoencoder_recovers_linear_system(operator):
    model = dk.train_model(
        DATA,
        encoder=dk.ResidualMLP([]),
        decoder=dk.ResidualMLP([]),
        operator=operator(),
        latent_dim=2,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.05),
        max_epochs=1,
        batches_per_epoch=150,
        horizon=3,
        batch_size=32,
        progress=False,
    )
    assert np.abs(model.spectrum.rates - RATE).min() < 0.05
    assert model.validation.linear < 0.1 * model.validation.no_change


def test_parts_without_gradient_are_solved_by_least_squares():
    model = build_affine_model(operator=dk.LinearOperator())
    assert "EDMDOperator, LeastSquaresDecoder" in repr(model)
    assert np.abs(model.spectrum.rates - RATE).min() < 1e-5
    np.testing.assert_allclose(model.predict(STARTS, 12), STATES, atol=1e-5)
    np.testing.assert_allclose(
        model.decode_states(model.encode_observations(STARTS)), STARTS, atol=1e-5
    )
    np.testing.assert_allclose(model.eigenfunctions(STARTS) @ model.modes, STARTS, atol=1e-5)
    np.testing.assert_allclose(
        model.lift(STARTS) @ model.operator, model.lift(STATES[:, 1]), atol=1e-5
    )
    lower, upper = model.predict_interval(STARTS, 5)
    assert 0 < (upper - lower).max() < 1e-3
    output = model(dk.TrajectoryBatch.from_observations(torch.as_tensor(STATES)))
    np.testing.assert_allclose(output.predictions.detach(), STATES[:, 1:], atol=1e-4)


@pytest.mark.parametrize("channel_count", [2, 6])
def test_model_works_in_every_analysis(channel_count, tmp_path):
    mixing = np.random.default_rng(0).normal(size=(2, channel_count))
    data = dk.Trajectories(STATES @ mixing + 5, DATA.dt)
    model = build_affine_model(data)
    basins = dk.find_basins(data, model=model)
    dk.save(basins, tmp_path / "basins.ckpt")
    (attractor,) = dk.load(tmp_path / "basins.ckpt").attractors
    np.testing.assert_allclose(attractor.location, 5, atol=1e-4)
    assert np.abs(attractor.rates - RATE).min() < 1e-4
    stitched = dk.stitch(data, basins=basins)
    np.testing.assert_allclose(stitched.predict(data.runs[0][:1], 12)[0], data.runs[0], atol=1e-3)
    assert dk.compare(data, DATA, models=(model, None)).distance < 1e-4
    h = dk.match(data, DATA, models=(model, None), pins=(data.runs[0][:1], STARTS[:1]))
    np.testing.assert_allclose(h(STATES[:, 3] @ mixing + 5), STATES[:, 3], atol=1e-3)
    assert dk.plot(model).axes


def test_delays_give_state_of_single_channel():
    data = dk.Trajectories(STATES[..., :1], DATA.dt)
    for latent_dim, delays in (2, 1), (2, 3):
        model = build_affine_model(data, delays=delays, latent_dim=latent_dim)
        for linear in (True, False):
            forecasts = model.predict(STATES[:, :4, :1], 9, linear=linear)
            np.testing.assert_allclose(forecasts, STATES[:, 3:, :1], atol=1e-3)


def test_images_come_back_in_their_shape():
    video = (STATES @ np.random.default_rng(0).normal(size=(2, 30))).reshape(40, 13, 5, 6)
    data = dk.Trajectories(video, DATA.dt)
    np.testing.assert_allclose(build_affine_model(data).predict(video[:, 0], 12), video, atol=1e-4)
    model = train_briefly(data, encoder=None, decoder=None, delays=1, latent_dim=2, max_epochs=1)
    assert "ConvolutionalEncoder" in repr(model)
    assert model.predict(video[:2, :2], 3).shape == (2, 4, 5, 6)


def test_forecasts_wrap_around_circle():
    angles = (np.linspace(0, 360, 10)[:, None, None] + 25.0 * np.arange(30)[:, None]) % 360
    model = build_affine_model(dk.Trajectories(angles, dt=1.0))
    np.testing.assert_allclose(model.predict([[340.0]], 2).ravel(), [340, 5, 30], atol=1e-2)


def test_controls_drive_forecasts():
    controls, states = (
        50 + 10 * np.random.default_rng(0).normal(size=(30, 9, 1)),
        np.ones((30, 9, 1)),
    )
    for step in range(8):
        states[:, step + 1] = 0.8 * states[:, step] + 0.1 * controls[:, step]
    model = build_affine_model(dk.Trajectories(states, 1.0, controls=controls), latent_dim=1)
    assert np.abs(model.spectrum.multipliers - 0.8).min() < 1e-5
    np.testing.assert_allclose(model.predict(states[:, 0], 8, controls=controls), states, rtol=1e-4)
    lower, upper = model.predict_interval(states[:, 0], 8, controls=controls)
    assert 0 < (upper - lower).max() < 1e-2
    assert model.to_state_space().A[1, 1] == pytest.approx(0.8)
    (attractor,) = dk.find_basins(
        dk.Trajectories(states, 1.0, controls=controls), model=model, controls=[50]
    ).attractors
    assert attractor.location == pytest.approx(25, rel=1e-4)


def test_units_do_not_change_result():
    scale, offset = np.array([1e-4, 1e3]), np.array([0.0, 1e9])
    first, second = train_briefly(), train_briefly(dk.Trajectories(STATES * scale + offset, 60.0))
    forecasts = (second.predict(STARTS * scale + offset, 3) - offset) / scale
    np.testing.assert_allclose(forecasts, first.predict(STARTS, 3), atol=1e-3)


def test_seed_fixes_result_without_changing_global_state(tmp_path, monkeypatch, capfd):
    def get_global_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    monkeypatch.chdir(tmp_path)
    before = get_global_state()
    with torch.inference_mode():
        first = train_briefly(seed=1).lift(STARTS)
    assert np.array_equal(train_briefly(seed=1).lift(STARTS), first)
    assert not np.allclose(train_briefly(seed=2).lift(STARTS), first)
    assert get_global_state() == before
    assert (list(tmp_path.iterdir()), capfd.readouterr()) == ([], ("", ""))


def test_users_trainer_logs_terms_and_stops_early(tmp_path):
    options = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    options |= {"logger": CSVLogger(tmp_path), "callbacks": [EarlyStopping("val/loss", 1e3, 2)]}
    trainer = lightning.Trainer(**QUIET | options, max_epochs=50)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau
    train_briefly(
        trainer=trainer, loss=dk.losses.AutoencoderLoss(consistency=1), scheduler=scheduler
    )
    terms = "loss", "reconstruction", "prediction", "linearity", "consistency"
    columns = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split()[0].split(",")
    assert {f"{split}/{term}" for split in ("train", "val") for term in terms} <= set(columns)
    assert (trainer.current_epoch, trainer.global_step) == (3, 6)


def test_module_trained_by_hand_equals_train_model():
    model = dk.build_model(DATA, encoder=dk.MLP([8]), decoder=dk.MLP([8]))
    untrained_error = model.validation.linear
    datamodule = dk.TrajectoryDataModule(DATA, horizon=3, batch_size=16, batches_per_epoch=4)
    trainer = lightning.Trainer(**QUIET, max_epochs=2, gradient_clip_val=1.0)
    trainer.fit(module := dk.KoopmanModule(model), datamodule=datamodule)
    np.testing.assert_allclose(model.predict(STARTS, 3), train_briefly().predict(STARTS, 3))
    assert model.validation.linear < untrained_error
    (metrics,) = trainer.validate(module, datamodule=datamodule, verbose=False)
    assert metrics["val/loss"] == pytest.approx(module.best.loss)


def test_lightning_checkpoint_opens_and_resumes_exactly(tmp_path):
    def train_with_checkpoints(directory, **options):
        callback = ModelCheckpoint(directory, "{epoch}", save_top_k=-1)
        settings = QUIET | {"enable_checkpointing": True, "callbacks": [callback]}
        return train_briefly(trainer=lightning.Trainer(**settings, max_epochs=3), **options)

    uninterrupted = train_with_checkpoints(tmp_path)
    resumed = train_with_checkpoints(tmp_path / "resumed", ckpt_path=tmp_path / "epoch=0.ckpt")
    expected = uninterrupted.predict(STARTS, 3)
    assert np.array_equal(resumed.predict(STARTS, 3), expected)
    np.testing.assert_allclose(dk.load(tmp_path / "epoch=2.ckpt").predict(STARTS, 3), expected)
    finished = train_with_checkpoints(tmp_path / "finished", ckpt_path=tmp_path / "epoch=2.ckpt")
    assert np.array_equal(finished.predict(STARTS, 3), expected)
    untrained = dk.build_model(DATA, encoder=dk.MLP([8]), decoder=dk.MLP([8]))
    module = dk.KoopmanModule.load_from_checkpoint(tmp_path / "epoch=2.ckpt", model=untrained)
    np.testing.assert_allclose(module.model.predict(STARTS, 3), expected)
    for change in ({"latent_dim": 3}, {"optimizer": torch.optim.Adam}):
        with pytest.raises(dk.ArgumentError, match="Resume with the original settings"):
            train_briefly(ckpt_path=tmp_path / "epoch=0.ckpt", **change)


def test_recurrent_encoder_is_saved_and_trains_further(tmp_path):
    data, histories = dk.Trajectories(STATES[..., :1], DATA.dt), STATES[:, :4, :1]
    torch.manual_seed(0)
    model = train_briefly(data, encoder=Recurrent(), operator=nn.Linear(3, 3), delays=3)
    dk.save(model, path := tmp_path / "model.ckpt")
    with pytest.raises(dk.CheckpointError, match=r"classes=\[Recurrent\]"):
        dk.load(path)
    loaded = dk.load(path, classes=[Recurrent])
    assert np.array_equal(*(x.predict(histories, 3, linear=False) for x in (loaded, model)))
    datamodule = dk.TrajectoryDataModule(data, horizon=3, batch_size=16, batches_per_epoch=3)
    before = model.lift(histories)
    for trained in (loaded, model):
        module = dk.KoopmanModule(trained, dk.losses.PredictionLoss())
        lightning.Trainer(**QUIET, max_epochs=1).fit(module, datamodule=datamodule)
    assert not np.allclose(loaded.lift(histories), before)
    assert np.array_equal(loaded.lift(histories), model.lift(histories))


def test_nan_loss_stops_with_best_weights():
    snapshots, factors = [], [1.0]

    def record_epoch(trainer, module):
        snapshots.append(module.take_snapshot())
        factors[0] = np.nan

    def compute_loss(output, batch):
        return factors[0] * dk.losses.PredictionLoss()(output, batch)

    trainer = lightning.Trainer(
        **QUIET, callbacks=[LambdaCallback(on_train_epoch_end=record_epoch)]
    )
    with pytest.raises(dk.TrainingError, match=r"at step 4\. .* from epoch 1") as caught:
        train_briefly(loss=compute_loss, trainer=trainer)
    assert np.array_equal(caught.value.model.lift(STARTS), snapshots[0].lift(STARTS))


def test_result_has_weights_of_best_epoch():
    snapshots = []

    def corrupt_weights(trainer, module):
        snapshots.append(module.take_snapshot())
        module.model.network.operator.weights.data += 10

    callbacks = [LambdaCallback(on_train_epoch_end=corrupt_weights)]
    model = train_briefly(trainer=lightning.Trainer(**QUIET, max_epochs=2, callbacks=callbacks))
    assert np.array_equal(model.operator, snapshots[0].operator)


def test_pair_shares_encoder_and_gives_dictionary_for_match():
    target = dk.Trajectories(STATES[::-1] * [2, -3] + 1, DATA.dt)
    pair = train_briefly(target=target, latent_dim=2, loss=dk.losses.JointEDMDLoss())
    assert pair.source.network.encoder is pair.target.network.encoder
    pins = STARTS[:1], STARTS[:1] * [2, -3] + 1
    h = dk.match(DATA, target, pins=pins, dictionary=pair.dictionary)
    np.testing.assert_allclose(h(STATES[:, 3]), STATES[:, 3] * [2, -3] + 1, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": nn.Linear(5, 3)}, r"`encoder`.*\(3, 5\).*\(batch, 2\)"),
        ({"encoder": nn.Linear(2, 3), "latent_dim": 4}, r"`encoder`.*\(batch, 4\).*\(batch, 3\)"),
        ({"decoder": nn.Linear(16, 3)}, r"`decoder`.*\(batch, 2\).*\(batch, 3\)"),
        ({"decoder": nn.Linear(4, 2)}, r"`decoder`.*\(2, 4\).*\(batch, 16\)"),
        ({"operator": nn.Linear(16, 3)}, r"`operator`.*\(batch, 16\).*\(batch, 3\)"),
        ({"operator": dk.StateDependentOperator(), "latent_dim": 3}, r"`operator`.*\(2,\).*\(3,\)"),
        ({"encoder": nn.GRU(2, 3)}, "`encoder` must return one tensor"),
        ({"encoder": dk.MLP}, "`encoder` must be a torch.nn.Module instance"),
        ({"loss": dk.losses.VAMPLoss}, "`loss` must be"),
        ({"loss": lambda output, batch: output.features}, "`loss` must return a scalar"),
        ({"optimizer": "adam"}, "`optimizer` must be"),
        ({"optimizer": lambda parameters: None}, "`optimizer` must return"),
        ({"horizon": 50}, "needs 51 samples"),
        ({"trainer": "ddp"}, "`trainer` must be"),
    ],
)
def test_train_model_rejects_invalid_part(options, message):
    with pytest.raises(dk.DeepKoopError, match=message):
        train_briefly(**options)


def test_module_rejects_model_without_parameters():
    with pytest.raises(dk.ArgumentError, match="build_model or train_model"):
        dk.KoopmanModule(dk.fit(DATA, dictionary=dk.Identity(), ridge=0))


def test_default_loss_takes_every_fourth_sample_of_long_window():
    data = dk.simulate(Linear([[-0.2, 1], [-1, -0.2]]), STARTS, dt=0.04, steps=20)
    model, datamodule = (
        dk.build_model(data, latent_dim=2),
        dk.TrajectoryDataModule(data, horizon=20),
    )
    (module := dk.KoopmanModule(model)).prepare_networks(datamodule)
    batch = next(iter(datamodule.train_dataloader()))
    errors = (model(batch).predictions - batch.observations[:, 1:]) / model.network.standardizer.std
    expected = errors[:, 3::4].square().mean().item()
    assert module(batch)["prediction"].item() == pytest.approx(expected, rel=1e-4)


def test_default_loss_takes_every_sample_of_fast_rotation():
    data = dk.simulate(Linear([[0, 1], [-1, 0]]), STARTS, dt=1.0, steps=30)
    datamodule = dk.TrajectoryDataModule(data, horizon=30)
    dk.KoopmanModule(dk.build_model(data)).prepare_networks(datamodule)
    assert datamodule.get_stride(datamodule.splits[0]) == 1


def test_steps_after_last_validation_are_kept():
    trainers = [lightning.Trainer(**QUIET, max_steps=steps) for steps in (4, 7)]
    first, second = (
        train_briefly(trainer=x, optimizer=dk.SOAP).validation.linear for x in trainers
    )
    assert second < first
    with pytest.raises(dk.ArgumentError, match="Give a new Trainer"):
        train_briefly(trainer=trainers[0])


def test_model_stays_consistent_after_exception(tmp_path):
    def raise_error(*_):
        raise RuntimeError("failed")

    model = dk.build_model(DATA, encoder=dk.MLP([8]), decoder=dk.MLP([8]))
    untrained = model.lift(STARTS)
    trainer = lightning.Trainer(**QUIET, callbacks=[LambdaCallback(on_train_epoch_end=raise_error)])
    with pytest.raises(RuntimeError, match="failed"):
        trainer.fit(dk.KoopmanModule(model), dk.TrajectoryDataModule(DATA, batches_per_epoch=2))
    dk.save(model, tmp_path / "model.ckpt")
    assert not np.allclose(model.lift(STARTS), untrained)
    assert np.array_equal(dk.load(tmp_path / "model.ckpt").lift(STARTS), model.lift(STARTS))


def test_parametrized_operator_is_saved_as_its_value(tmp_path):
    operator = nn.utils.parametrizations.orthogonal(nn.Linear(3, 3))
    model = train_briefly(operator=operator, latent_dim=3)
    dk.save(model, tmp_path / "model.ckpt")
    np.testing.assert_allclose(dk.load(tmp_path / "model.ckpt").operator, model.operator, atol=1e-6)
    np.testing.assert_allclose(np.abs(model.spectrum.multipliers), 1, atol=1e-5)


def test_reused_operator_rejects_other_controls():
    dk.build_model(DATA, operator=(operator := dk.LinearOperator()))
    with pytest.raises(dk.ArgumentError, match="built for 0 controls"):
        dk.build_model(DATA.replace_controls(STATES[..., :1]), operator=operator)


@pytest.mark.parametrize("latent_dim", [1, 3])
def test_default_forecast_is_reencoded_after_each_horizon(latent_dim):
    model = dk.build_model(DATA, latent_dim=latent_dim)
    model.prefers_linear, model.is_bounded, horizon = True, False, model.validation.horizon
    forecasts = model.predict(STARTS, horizon + 2)
    np.testing.assert_allclose(forecasts[:, :-2], model.predict(STARTS, horizon, linear=True))
    latents = torch.as_tensor(model.lift(forecasts[:, -3])) @ torch.as_tensor(model.operator)
    np.testing.assert_allclose(forecasts[:, -2], model.decode_states(latents[:, 1:]), atol=1e-9)
