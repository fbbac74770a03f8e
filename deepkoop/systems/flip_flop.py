"""A recurrent network that is trained to hold the last pulse on each input.

This is the flip-flop task of Sussillo and Barak (2013). With n inputs, the network has 2^n stable
fixed points, whatever its size.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from deepkoop.data.trajectories import Trajectories
from deepkoop.numerics.tensors import Array, draw_normal
from deepkoop.validation import check_integer

LEAK, INPUT_GAIN = 0.25, 4.0
TRAINING_STEPS, TRIAL_COUNT, TRIAL_LENGTH, PULSE_PROBABILITY = 300, 32, 50, 0.06


@dataclass(frozen=True)
class FlipFlop:
    """The network ``h <- 0.75 h + 0.25 (tanh(h) @ recurrent + 4 u @ inputs)``.

    Attributes:
        recurrent: (unit, unit) weights.
        inputs: (input, unit) weights.
        outputs: (unit, input) weights, with which ``tanh(h)`` gives the held pulses.
    """

    recurrent: Array
    inputs: Array
    outputs: Array

    def simulate_units(self, generator: np.random.Generator, runs: int, steps: int) -> Array:
        """Return (run, time, unit) activity without input, after a pulse of random strengths."""
        units = [generator.uniform(-1, 1, (runs, len(self.inputs))) @ self.inputs]
        for _ in range(steps):
            units.append((1 - LEAK) * units[-1] + LEAK * np.tanh(units[-1]) @ self.recurrent)
        return np.stack(units, axis=1)


@cache
@torch.enable_grad()
def train_flip_flop(unit_count: int, input_count: int, seed: int) -> FlipFlop:
    """Train a network by backpropagation through time, from random weights."""
    generator = torch.Generator().manual_seed(1000 * seed + 10 * unit_count + input_count)
    shapes = (unit_count, unit_count), (input_count, unit_count), (unit_count, input_count)
    weights = [(torch.randn(x, generator=generator) / x[0] ** 0.5).requires_grad_() for x in shapes]
    (recurrent, inputs, outputs), optimizer = weights, torch.optim.Adam(weights, lr=0.01)
    for _ in range(TRAINING_STEPS):
        draws = torch.rand(2, TRIAL_LENGTH, TRIAL_COUNT, input_count, generator=generator)
        draws[0, 0] = 0  # Every trial starts with a pulse on every input.
        pulses = (draws[0] < PULSE_PROBABILITY) * (draws[1] - 0.5).sign()
        units, held, rates, targets = torch.zeros(TRIAL_COUNT, unit_count), pulses[0], [], []
        rate = units
        for pulse, drive in zip(pulses, INPUT_GAIN * pulses @ inputs, strict=True):
            units = units.lerp(torch.addmm(drive, rate, recurrent), LEAK)
            rates.append(rate := units.tanh())
            targets.append(held := held.where(pulse == 0, pulse))
        errors = torch.stack(rates) @ outputs - torch.stack(targets)
        optimizer.zero_grad()
        torch.autograd.backward(TRIAL_LENGTH * errors.square().mean())
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    return FlipFlop(*(x.detach().double().numpy() for x in weights))


def rotate_units(units: Array, seed: int) -> Array:
    """Return (..., unit) activity in a random orthonormal basis."""
    rotation: Array = np.linalg.qr(draw_normal(*units.shape[-1:] * 2, seed=seed).numpy()).Q
    return units @ rotation


def simulate_flip_flop(
    unit_count: int, input_count: int, *, runs: int = 300, steps: int = 40, seed: int = 0
) -> Trajectories:
    """Train a network, and record its units while it has no input.

    Args:
        unit_count: The number of recurrent units.
        input_count: The number of inputs, each of which doubles the number of attractors.
        runs: The number of trajectories.
        steps: The number of samples after the initial condition.
        seed: Fixes the training and the initial conditions.

    Returns:
        The units' activity, at a time step of one.

    Raises:
        ArgumentError: If a count is not a positive integer.
    """
    sizes = check_integer("unit_count", unit_count), check_integer("input_count", input_count)
    network, generator = train_flip_flop(*sizes, seed), np.random.default_rng(seed)
    lengths = check_integer("runs", runs), check_integer("steps", steps)
    return Trajectories(network.simulate_units(generator, *lengths), 1.0, periods=False)
