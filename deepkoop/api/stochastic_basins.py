"""The basins of a model that may be stochastic, or of data that turn out to be."""

from contextlib import suppress

from deepkoop.api.fit import fit_flow_model
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.find import compute_basins
from deepkoop.basins.metastable import compute_metastable_sets, is_training_data
from deepkoop.basins.result import Basins
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.cross_validation import ValidationWindows
from deepkoop.estimation.process_noise import detect_process_noise
from deepkoop.exceptions import AccuracyWarning, DeepKoopError, emit_warning
from deepkoop.models.model import KoopmanModel
from deepkoop.models.stochastic import StochasticModel

# A limit cycle is looked for if the slowest mode turns through this many radians as it decays.
MIN_CYCLE_COHERENCE = 5.0


def find_stochastic_basins(data: Trajectories, dynamics: ScaledDynamics, seed: int) -> Basins:
    """Return a stochastic model's metastable sets, or its limit cycle if that is its only set."""
    sets = compute_metastable_sets(data, dynamics, seed)
    rates = sets.attractors[0].rates
    if (abs(rates.imag) > MIN_CYCLE_COHERENCE * abs(rates.real)).any():
        with suppress(DeepKoopError):
            basins = compute_basins(data, dynamics, seed)
            if [attractor.kind for attractor in basins.attractors] == ["cycle"]:
                return basins
    return sets


def find_model_basins(data: Trajectories, dynamics: ScaledDynamics, seed: int) -> Basins:
    """Return the basins of a given model.

    A stochastic model is fitted in its place, with a warning, if process noise leaves its flow map
    without attractors, or if it is a stochastic model of other data.
    """
    if isinstance(model := dynamics.model, StochasticModel):
        if is_training_data(data, model):
            return find_stochastic_basins(data, dynamics, seed)
        reason, dictionary = "Transition rates need the data that `model` was fitted to", None
    else:
        try:
            return compute_basins(data, dynamics, seed)
        except DeepKoopError:
            if not isinstance(model, KoopmanModel) or not _has_process_noise(data, seed):
                raise
        reason = "The data have strong process noise, and `model` is deterministic"
        is_reusable = model.embedding.is_identity and model.dictionary.constant
        dictionary = model.dictionary if is_reusable else None
    emit_warning(
        f"{reason}, so a stochastic model was fitted to `data` in its place, with "
        f"{'its' if dictionary else 'the default'} dictionary.",
        AccuracyWarning,
    )
    keywords = {"stochastic": True, "seed": seed, "device": dynamics.device}
    refitted = fit_flow_model(data, dictionary=dictionary, **keywords)
    dynamics = ScaledDynamics.from_model(refitted, data.names, dynamics.device, dynamics.options)
    return find_stochastic_basins(data, dynamics, seed)


def _has_process_noise(data: Trajectories, seed: int) -> bool:
    buffer = SampleBuffer.from_trajectories(data.encode_angles(), seed=seed)
    windows = ValidationWindows.from_folds(folds := TrajectoryKFold(buffer, seed=seed), 0)
    evidence = windows and detect_process_noise(folds, windows.projection)
    return bool(evidence and evidence.is_conclusive and not evidence.delays)
