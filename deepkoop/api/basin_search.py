"""Selecting the model for basin analysis, which short forecasts alone do not validate."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from deepkoop.api.fit import fit_flow_model
from deepkoop.api.stochastic_basins import find_stochastic_basins
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.encoding import requires_encoding
from deepkoop.basins.evidence import is_approached
from deepkoop.basins.find import compute_basins
from deepkoop.basins.options import BasinOptions
from deepkoop.basins.oversampling import correct_decay_rates, refine_time_step
from deepkoop.basins.result import Basins
from deepkoop.basins.tails import TrajectoryTails
from deepkoop.data.splitting import FOLD_COUNT
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.dictionary_search import DEGREES
from deepkoop.estimation.options import SearchOptions
from deepkoop.exceptions import DeepKoopError
from deepkoop.models.dictionaries import RBF, DictionaryLike, Identity, Polynomials
from deepkoop.models.model import KoopmanModel
from deepkoop.models.stochastic import StochasticModel
from deepkoop.numerics.devices import Device

# Channels whose flow map has a smaller relative validation error are the full state.
MAX_FULL_STATE_ERROR = 0.15
# A strided fit divides the validation horizon, about a quarter period, into this many steps.
STRIDES_PER_HORIZON = 4
# The delays that replace a longer window, and the rank up to which a cubic model is affordable.
SHORT_DELAYS, MAX_SHORT_WINDOW_RANK = (4, 8, 16), 8


def fit_state_model(
    data: Trajectories,
    dictionary: DictionaryLike | None = None,
    delays: int | None = None,
    *,
    stochastic: bool | None = None,
    seed: int = 0,
    device: Device = None,
) -> KoopmanModel:
    """Fit a model that has delays only if the channels are not the full state."""
    fit = partial(fit_flow_model, data, dictionary=dictionary, seed=seed, device=device)
    model = fit(delays=delays, stochastic=stochastic)
    if isinstance(model, StochasticModel):
        return model
    if delays is None and model.delays and not requires_encoding(model.embedding):
        # Delays can also just compensate for a dictionary's error, and points need histories.
        candidate = fit(delays=0, stochastic=False)
        return candidate if candidate.validation_error < MAX_FULL_STATE_ERROR else model
    return model


@dataclass(frozen=True)
class BasinSearch:
    """Fits a model and computes its basins. The attributes are the arguments of ``find_basins``."""

    dictionary: DictionaryLike | None
    delays: int | None
    options: BasinOptions
    seed: int
    device: torch.device

    def fit_basins(self, data: Trajectories) -> Basins:
        """Return the basins of the default fit, refitted where its validation has a known gap."""
        model = self._fit_model(data)
        if isinstance(model, StochasticModel):
            return self._compute_basins(data, model)
        if requires_encoding(model.embedding):  # A refit would fit another encoder.
            return self._compute_basins(data, model)
        try:
            basins = self._compute_basins(data, model)
        except DeepKoopError:
            if (stride := self._select_stride(model)) >= STRIDES_PER_HORIZON:
                with suppress(DeepKoopError):
                    basins = self._compute_basins(data, self._fit_strided_model(data, stride))
                    return correct_decay_rates(basins, data)
            for refit in (self._refit_without_delays, self._refit_short_window):
                with suppress(DeepKoopError):
                    if model.delays and not self.delays and (refitted := refit(data, model)):
                        return refitted
            raise
        return self._refit_rare_regimes(data, basins)

    def improve_labels(self, data: Trajectories, basins: Basins) -> Basins:
        """Try other dictionaries while too many initial conditions are unclassified.

        Noise hides the differences between dictionaries in short forecasts, but not near a steep
        nonlinearity over long ones. A dictionary must forecast as well as the selected one, and
        label more trajectories correctly with no fewer attractors.
        """
        dynamics, search = basins.dynamics, SearchOptions()
        if isinstance(basins.model, StochasticModel):
            return basins
        if self.dictionary or not dynamics.embedding.is_identity or not dynamics.is_predictive:
            return basins
        max_error = (1 + search.min_margin) * basins.model.validation_error
        additive = Polynomials(DEGREES[-1], interactions=1) + Polynomials(3)
        for dictionary in (additive, RBF(2 * search.max_features // 3)):
            # A count that one standard error explains is no reason for a refit.
            count = basins.unclassified_fraction * len(data)
            if count - count**0.5 <= self.options.max_unclassified_fraction * len(data):
                break
            with suppress(DeepKoopError):
                model = self._fit_flow_model(data, dictionary, 0)
                if model.validation_error < max_error:
                    other = self._compute_basins(data, model)
                    is_better = (other.accuracy or 0) > (basins.accuracy or 0)
                    if is_better and len(other.attractors) >= len(basins.attractors):
                        basins = other
        return basins

    def _fit_flow_model(
        self,
        data: Trajectories,
        dictionary: DictionaryLike | None,
        delays: int | None,
        rank: int | None = None,
    ) -> KoopmanModel:
        keywords = {"rank": rank, "stochastic": False, "seed": self.seed, "device": self.device}
        return fit_flow_model(data, dictionary=dictionary, delays=delays, **keywords)

    def _compute_basins(self, data: Trajectories, model: KoopmanModel) -> Basins:
        dynamics = ScaledDynamics.from_model(model, data.names, self.device, self.options)
        find = find_stochastic_basins if isinstance(model, StochasticModel) else compute_basins
        return find(data, dynamics, self.seed)

    def _fit_model(self, data: Trajectories, stochastic: bool | None = None) -> KoopmanModel:
        return fit_state_model(
            data,
            self.dictionary,
            self.delays,
            stochastic=stochastic,
            seed=self.seed,
            device=self.device,
        )

    def _select_stride(self, model: KoopmanModel) -> int:
        """Return the stride of a refit; 1 if measurement noise explains the validation error."""
        floor = self.options.stationary_tolerance + self.options.noise_margin * model.noise_radius
        if self.delays or not model.validation or model.validation.error < floor:
            return 1
        return model.validation.horizon // STRIDES_PER_HORIZON

    def _fit_strided_model(self, data: Trajectories, stride: int) -> KoopmanModel:
        """Return a one-step model that is fitted to every ``stride``-th sample."""
        samples = [x[::stride] for x in data.runs]
        strided = Trajectories.from_angles(samples, stride * data.dt, data.names, data.angles)
        model = self._fit_model(strided, stochastic=False)
        if isinstance(model.dictionary, Identity) and not self.dictionary:
            # Phase jitter dominates the forecast error, so a linear model ties with a cycle's
            # planar, cubic normal form. Only the latter can measure the attraction. It is small
            # enough to fit to all the offsets, although their folds are correlated.
            offsets = [x[k::stride] for x in data.runs for k in range(min(stride, len(x)))]
            strided = strided.replace_runs(offsets)
            rank = min(2, model.embedding.dimension) if model.embedding.is_reduced else None
            model = self._fit_flow_model(strided, Polynomials(3), model.delays, rank)
        return refine_time_step(model, data, stride, self.options.merge_distance)

    def _refit_without_delays(self, data: Trajectories, model: KoopmanModel) -> Basins | None:
        """Return the basins of the undelayed model, if the delayed one is inaccurate too.

        No fold can forecast a regime that only one trajectory shows, which can make a linear delay
        model seem the better one.
        """
        if model.validation_error < MAX_FULL_STATE_ERROR:
            return None
        return self._compute_approached_basins(data, self._fit_flow_model(data, self.dictionary, 0))

    def _refit_short_window(self, data: Trajectories, model: KoopmanModel) -> Basins | None:
        """Return the basins of a cubic model with few delays, if trajectories approach them.

        Under noise, a long window forecasts best, but it consumes the transients that show the
        attraction, and leaves a linear model of the motion on the attractor.
        """
        rank = 2 * data.encode_angles().dimension
        windows = [delays for delays in SHORT_DELAYS if delays <= model.delays]
        if self.dictionary or not windows or rank > MAX_SHORT_WINDOW_RANK:
            return None
        models = (self._fit_flow_model(data, Polynomials(3), delays, rank) for delays in windows)
        return self._compute_approached_basins(data, min(models, key=lambda x: x.validation_error))

    def _compute_approached_basins(self, data: Trajectories, model: KoopmanModel) -> Basins | None:
        """Return the basins of a model that validated worse, if the data show the attraction."""
        basins = self._refit_rare_regimes(data, self._compute_basins(data, model))
        tails = TrajectoryTails.from_trajectories(data, basins.dynamics)
        return basins if is_approached(tails, [x.limit_set for x in basins.attractors]) else None

    def _refit_rare_regimes(self, data: Trajectories, basins: Basins) -> Basins:
        """Refit if the model misses a regime that fewer trajectories reach than it has folds.

        Cross-validation cannot reward such a regime. Cut into segments, with the same
        snapshot pairs, those trajectories are in every fold.
        """
        model = basins.model
        unmodeled = [k for k, x in enumerate(basins.attractors) if not x.limit_set.is_modeled]
        is_rare = np.isin(basins.labels, unmodeled)
        assert isinstance(model, KoopmanModel)
        if not model.validation or model.delays:
            return basins
        # A long trajectory that keeps moving, and reaches no attractor, is on one that is missing.
        is_lost = (basins.labels < 0) & (data.lengths > FOLD_COUNT**2 * model.validation.horizon)
        if is_lost.any():
            tails = TrajectoryTails.from_trajectories(data, basins.dynamics)
            is_lost &= tails.pad_values(~tails.is_stationary, False)
        if not 0 < (is_rare := is_rare | is_lost).sum() < FOLD_COUNT:
            return basins
        segments, horizon = [], model.validation.horizon + 1
        for trajectory, is_cut in zip(data.runs, is_rare, strict=True):
            steps = horizon if is_cut else len(trajectory)
            starts = range(0, len(trajectory) - 1, steps)
            segments += [trajectory[k : k + steps + 1] for k in starts]
        with suppress(DeepKoopError):
            model = self._fit_flow_model(data.replace_runs(segments), self.dictionary, 0)
            refitted = self._compute_basins(data, model)
            added_count = len(refitted.attractors) - len(basins.attractors)
            if 0 <= added_count <= is_lost.sum():
                return refitted
        return basins
