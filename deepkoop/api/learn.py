"""``learn``: a trained dictionary for one system, or a pair over one network for two."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from inspect import signature
from typing import Any, TypedDict, Unpack, overload

import torch

from deepkoop.api.learn_presets import ONE_SYSTEM, TWO_SYSTEMS
from deepkoop.api.match import unwrap_system
from deepkoop.data.trajectories import Trajectories, check_trajectories
from deepkoop.exceptions import ArgumentError
from deepkoop.matching.pins import Pins
from deepkoop.models.dictionaries import DictionaryPair, Neural
from deepkoop.numerics.devices import Device, resolve_device
from deepkoop.numerics.tensors import Points
from deepkoop.training.dictionaries.monitor import ProgressCallback, TrainingMonitor
from deepkoop.validation import check_integer


class _Keywords(TypedDict, total=False):
    pins: tuple[Points, Points] | None
    method: str | None
    hidden: Sequence[int] | None
    outputs: int | None
    horizon: int | None
    optimizer: str | None
    similarity: float | None
    rounds: int | None
    seed: int
    device: Device
    progress: bool
    callback: ProgressCallback | None
    resume: Mapping[str, Any] | None


@overload
def learn(data: Trajectories, target: None = None, **_: Unpack[_Keywords]) -> Neural: ...
@overload
def learn(data: Trajectories, target: Trajectories, **_: Unpack[_Keywords]) -> DictionaryPair: ...
def learn(
    data: Trajectories,
    target: Trajectories | None = None,
    *,
    pins: tuple[Points, Points] | None = None,
    method: str | None = None,
    hidden: Sequence[int] | None = None,
    outputs: int | None = None,
    horizon: int | None = None,
    optimizer: str | None = None,
    similarity: float | None = None,
    rounds: int | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
    callback: ProgressCallback | None = None,
    resume: Mapping[str, Any] | None = None,
) -> Neural | DictionaryPair:
    """Train a neural dictionary, and return that of the epoch with the lowest validation loss.

    This is EDMD with dictionary learning: the operator K is solved for by least squares inside the
    loss. "forecast" minimizes ``log(one-step error) + 3 log(linear error over the horizon)``,
    "principal" minimizes ``|phi(x_next) - exp(rate * time) * phi(x)|^2`` over both systems'
    principal eigenfunctions, and "full_spectrum" the sum over both systems of
    ``|lift(x_next) - lift(x) @ K|^2``. An option that is None takes the method's default. Nothing
    is written to disk.

    Args:
        data: The trajectories of a system.
        target: Those of a second system, to be matched with the first.
        pins: Point correspondences: (pin, state) points of each system, at which "principal" makes
            both systems' features equal. "full_spectrum" needs them only in ``match``.
        method: "forecast" for one system. For two, the method of ``match`` that will use the
            result: "principal" (the default), or "full_spectrum", the matching paper's method.
        hidden: The widths of the tanh layers.
        outputs: The number of learned features, besides the constant and the state.
        horizon: The number of steps of the linear forecast in the loss.
        optimizer: "adam" on minibatches, "lbfgs" on the full batch, or "auto": Adam, followed on
            small data by L-BFGS.
        similarity: The weight of the paper's similarity step, which it sets to 100; 0 disables it.
        rounds: The maximum number of epochs. 0 gives the untrained network.
        seed: Fixes the initial weights, the validation split and the batches.
        device: Where to compute, such as "cuda". The result is on the CPU.
        progress: Whether to report on stderr: a bar in a terminal, and otherwise a few lines.
        callback: Receives a ``Progress`` before training and after each epoch.
        resume: The ``Progress.state`` of an earlier call with these arguments, to continue from.

    Returns:
        A ``Neural`` dictionary for one system, and a ``DictionaryPair`` for two.

    Raises:
        ArgumentError: If an option is out of range, or does not apply to the method.
        DataError: If there are too few samples or, for "principal", several attractors or a
            resonance.
        NotConjugateError: If, for "principal", the systems' attractors or eigenvalues differ.
        PinError: If ``pins`` do not determine the map.
        TrainingError: If the loss becomes non-finite. It holds the best dictionary until then.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> data = dk.Trajectories(0.9 ** np.arange(50), dt=0.1)
        >>> dk.learn(data, hidden=[4], outputs=2, rounds=1, progress=False)
        Neural(outputs=2, hidden=(4,))
    """
    check_trajectories(data)
    datasets, presets, subject = [data.encode_angles()], ONE_SYSTEM, "one system"
    if target is not None:
        check_trajectories(target, "target")
        datasets = [unwrap_system(system, None)[0] for system in (data, target)]
        presets, subject = TWO_SYSTEMS, "two systems"
        if pins is not None and (data.angles or target.angles):
            points = Pins.from_argument(pins, data.dimension)
            pins = astuple(points.encode_angles(data.angles, target.angles))
    method = next(iter(presets)) if method is None else method
    if method not in list(presets):
        raise ArgumentError(f"For {subject}, `method` must be in {list(presets)}; got {method!r}.")
    rounds = None if rounds is None else check_integer("rounds", rounds, minimum=0)
    options: dict[str, object] = {"pins": pins, "hidden": hidden, "outputs": outputs}
    options.update(horizon=horizon, optimizer=optimizer, similarity=similarity, rounds=rounds)
    options = {name: value for name, value in options.items() if value is not None}
    if unused := [name for name in options if name not in signature(presets[method]).parameters]:
        raise ArgumentError(f'`{unused[0]}` does not apply to method="{method}". Omit it.')
    if callback is not None and not callable(callback):
        raise ArgumentError(f"`callback` must be a function of a `Progress`; got {callback!r}.")
    seed = check_integer("seed", seed, minimum=0)
    with torch.inference_mode(False), torch.enable_grad():
        module = presets[method](*datasets, seed=seed, device=resolve_device(device), **options)
        monitor = TrainingMonitor(module, callback, progress)
        if resume is not None:
            monitor.restore_state(resume)
        return monitor.train_dictionary()
