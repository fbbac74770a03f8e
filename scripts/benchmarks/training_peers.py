"""The peers' Koopman autoencoders, each trained for a given CPU time with a decaying rate."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

WIDTHS = [64, 64, 64]
LEARNING_RATE = 3e-3

# An encoder, an operator and a decoder, on states divided by a scale.
Parts = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]


def train_dlkoopman(states: np.ndarray, latent_dim: int, seconds: float) -> tuple[Parts, float]:
    """Train on (trajectory, time, state) data. It has no schedule, so each rate is a new call."""
    from dlkoopman.config import Config
    from dlkoopman.traj_pred import TrajPred, TrajPredDataHandler

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        handler = TrajPredDataHandler(states, cfg=Config(use_cuda=False))
        model = TrajPred(handler, latent_dim, WIDTHS)
        for rate in _iterate_rates(seconds):
            model.train_net(50, batch_size=128, lr=rate, decoder_loss_weight=1.0)
    return (model.ae.encoder, model.Knet, model.ae.decoder), handler.Xscale


def train_kooplearn(states: np.ndarray, latent_dim: int, seconds: float) -> tuple[Parts, float]:
    """Train networks like ours on kooplearn's autoencoder loss, which takes snapshot pairs."""
    from kooplearn.torch.nn import AutoEncoderLoss

    dimension, compute_loss = states.shape[-1], AutoEncoderLoss()
    first, second = (torch.tensor(x).float().flatten(0, 1) for x in (states[:, :-1], states[:, 1:]))
    encoder, decoder = build_mlp(dimension, latent_dim), build_mlp(latent_dim, dimension)
    operator = nn.Linear(latent_dim, latent_dim, bias=False)
    optimizer = torch.optim.Adam(nn.ModuleList([encoder, operator, decoder]).parameters())
    for rate in _iterate_rates(seconds):
        optimizer.param_groups[0]["lr"] = rate
        indices = torch.randint(len(first), (512,))
        latents, x, y = encoder(first[indices]), first[indices], second[indices]
        advanced = operator(latents)
        optimizer.zero_grad()
        compute_loss(x, y, decoder(latents), encoder(y), advanced, decoder(advanced)).backward()
        optimizer.step()
    return (encoder, operator, decoder), 1.0


def build_mlp(inputs: int, outputs: int, widths: list[int] = WIDTHS) -> nn.Module:
    """Return a SiLU network, as a user would write it."""
    sizes, layers = [inputs, *widths], []
    for size, next_size in zip(sizes, widths, strict=False):
        layers += [nn.Linear(size, next_size), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], outputs))


@torch.no_grad()
def forecast_states(
    parts: Parts, scale: float, starts: np.ndarray, steps: int, linear: bool
) -> np.ndarray:
    """Return (start, steps, state) forecasts: linear, or with re-encoding at every step."""
    encode, advance, decode = parts
    latents, forecasts = encode(torch.tensor(starts / scale).float()), []
    for _ in range(steps):
        forecasts.append(decode(latents := advance(latents)))
        latents = latents if linear else encode(forecasts[-1])
    return scale * torch.stack(forecasts, dim=1).numpy()


def _iterate_rates(seconds: float) -> Iterator[float]:
    start_time = time.process_time()
    while (fraction := (time.process_time() - start_time) / seconds) < 1:
        yield LEARNING_RATE * np.cos(np.pi / 2 * fraction) ** 2
