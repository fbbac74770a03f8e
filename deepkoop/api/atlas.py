"""``Atlas``: active learning of basins (the stitching paper's section IV-A)."""

from collections import Counter
from dataclasses import replace
from enum import StrEnum

import numpy as np
import torch

from deepkoop import exceptions
from deepkoop.api.basin_search import BasinSearch
from deepkoop.api.stitch import stitch
from deepkoop.basins.attractor import Attractor
from deepkoop.basins.novelty import ResidualTest
from deepkoop.basins.options import BasinOptions
from deepkoop.basins.result import Basins
from deepkoop.basins.stitched import StitchedModel
from deepkoop.basins.suggestions import suggest_states
from deepkoop.basins.tails import TrajectoryTails
from deepkoop.data.angles import check_cuts_exist, encode_angles, wrap_angles
from deepkoop.data.trajectories import Trajectories, check_trajectories
from deepkoop.exceptions import ArgumentError, DataError, DeepKoopError, emit_warning
from deepkoop.models.dictionaries import DictionaryLike
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.devices import Device, resolve_device
from deepkoop.numerics.tensors import Array, Points, as_tensor
from deepkoop.systems.simulation import random_starts
from deepkoop.validation import check_integer, check_options

MAX_SUGGESTIONS = 10_000


class Verdict(StrEnum):
    """What one trajectory adds to an ``Atlas``. "New ground" means out of distribution.

    Example:
        >>> import deepkoop as dk
        >>> dk.Verdict.NEW_REGIME == "new regime"
        True
    """

    KNOWN = "known regime"
    NEW_GROUND = "known regime, new ground"
    NEW_REGIME = "new regime"
    UNDECIDED = "undecided"

    def __repr__(self) -> str:
        return repr(self.value)


class Atlas:
    """Active learning of basins. Unlike other results, it changes as trajectories are added.

    Args:
        data: The first trajectories.
        box: The bounds of suggestions, one (low, high) row per state; by default the data's.
        dictionary: As in ``fit``.
        delays: As in ``fit``.
        options: The thresholds of the analysis.
        seed: Fixes all randomness.
        device: Where to fit, and to evaluate the flow map.

    Attributes:
        data: All the trajectories.
        regimes: The attractors, in the order of their discovery.
        verdicts: One for each added trajectory.
        unit_multipliers: For each fit, the number of trajectories and of eigenvalues at one.

    Raises:
        DataError: If ``box`` does not have one row per state.
        DeepKoopError: As ``find_basins`` does.

    Example:
        >>> import deepkoop as dk
        >>> system = dk.System({"x": "-x"})
        >>> atlas = dk.Atlas(dk.simulate(system, [[-1.0], [1.0], [2.0]], dt=0.1, steps=100))
        >>> atlas.add(dk.simulate(system, [[9.0]], dt=0.1, steps=100))
        ['known regime, new ground']
    """

    def __init__(
        self,
        data: Trajectories,
        *,
        box: Points | None = None,
        dictionary: DictionaryLike | None = None,
        delays: int | None = None,
        options: BasinOptions | None = None,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        check_trajectories(data)
        if box is not None and (count := random_starts(box, 1).shape[1]) != data.dimension:
            raise DataError(f"`box` must have one row per state, {data.dimension}; got {count}.")
        self.data, self.box = data, None if box is None else as_tensor(box).numpy(force=True)
        self.verdicts: list[Verdict] = []
        self.unit_multipliers: list[tuple[int, int]] = []
        self._dictionary, self._delays, self._seed = dictionary, delays, seed
        self._options, self._device = check_options(options, BasinOptions), resolve_device(device)
        self._is_typical, self._has_suggested = np.ones(len(data), dtype=bool), False
        self._stitched: StitchedModel | None = None
        self._fit_basins()
        self.regimes = list(self._basins.attractors)

    @property
    def basins(self) -> Basins:
        """The basins of all the trajectories so far, refitted on demand."""
        if len(self._basins.labels) < len(self.data):
            self._fit_basins()
        return self._basins

    @property
    def operator(self) -> KoopmanModel:
        """The paper's global operator. Trajectories that are in distribution do not change it."""
        return self._residual_test.model

    @property
    def stitched(self) -> StitchedModel:
        """One operator for each basin, from all the trajectories so far."""
        if self._stitched is None:
            basins = self.basins
            self._stitched = stitch(self.data, basins=basins, seed=self._seed, device=self._device)
        return self._stitched

    @torch.no_grad()
    def add(self, runs: Trajectories | Points) -> list[Verdict]:
        """Add trajectories, and refit unless they are all known and in distribution.

        Args:
            runs: Trajectories, or (time, state) arrays with the atlas's time step and states.

        Returns:
            What each trajectory shows, relative to what was known before this call.

        Raises:
            DataError: If the states or the time step differ. The atlas is then unchanged.
        """
        data = runs if isinstance(runs, Trajectories) else Trajectories(runs, self.data.dt)
        is_known = self._is_known_regime(self._basins.label(data))
        is_novel = self._residual_test.flag_trajectories(data) | self._is_outside_support(data)
        # A trajectory that is observed on a known attractor needs no model; a refit labels others.
        is_confirmed = is_known & (self._is_on_attractor(data) | ~is_novel)
        self.data = self.data.replace_runs([*self.data.runs, *data.runs], data.angles)
        self._is_typical, self._stitched = np.concatenate([self._is_typical, is_known]), None
        verdicts = [Verdict.KNOWN] * len(data)
        if not (is_known & ~is_novel).all():
            verdicts = self._refit_regimes(data, is_confirmed, is_novel)
        self.verdicts += verdicts
        return verdicts

    @torch.no_grad()
    def suggest(self, count: int = 1) -> Array:
        """Select initial conditions on uncertain basin boundaries and far from the data.

        Args:
            count: The number of initial conditions.

        Returns:
            (count, state) initial conditions, the most informative first.

        Raises:
            ArgumentError: If ``count`` is not from 1 to 10,000.
            DeepKoopError: If the channels are not the model's state.
        """
        if check_integer("count", count) > MAX_SUGGESTIONS:
            raise ArgumentError(f"`count` must be at most {MAX_SUGGESTIONS:,}; got {count}.")
        basins, model, bounds = self.basins, self._model, self.box
        if model.delays or model.embedding.is_reduced:
            raise DeepKoopError(
                "The model needs delays or principal components, so the channels do not define an "
                "initial condition. Record just the state, and give delays=0."
            )
        check_cuts_exist(angles := model.embedding.angles, model.names, "`suggest`")
        if bounds is None:
            low, high = (x.numpy() for x in model.support_points.aminmax(dim=0))
            noise = 0.0 if model.noise is None else model.noise
            # Noise carries samples beyond the feasible states.
            inset = np.minimum(self._options.min_z_score * noise, (high - low) / 4)
            bounds = np.column_stack([low + inset, high - inset])
        centers = as_tensor(bounds.mean(axis=1))
        bounds = bounds + (encode_angles(centers, angles) - centers).numpy()[:, None]
        starts = encode_angles(as_tensor([x[0] for x in self.data.runs]), angles)
        self._has_suggested = True
        states = suggest_states(basins, starts, bounds, count, self._seed + len(self.data))
        return wrap_angles(states, angles).numpy()

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(self.verdicts).items())
        title = f"Atlas of {len(self.data)} trajectories" + (counts and f"; added: {counts}")
        return "\n  ".join([title, *(f"regime {k}: {x}" for k, x in enumerate(self.regimes))])

    @torch.no_grad()
    def _fit_basins(self) -> None:
        search = BasinSearch(
            self._dictionary, self._delays, self._options, self._seed, self._device
        )
        data, basins = self.data, search.fit_basins(self.data)
        if basins.attractors[0].kind == "metastable":
            raise DeepKoopError(
                "The data have strong process noise, so an initial condition does not decide a "
                "trajectory's set, as an Atlas assumes. Use find_basins for the metastable sets."
            )
        assert isinstance(basins.model, KoopmanModel)
        self._model, dynamics = basins.model, basins.get_dynamics(self._device)
        # Suggestions lie on boundaries, so their accuracy is not that of other initial conditions.
        self._basins = replace(basins, accuracy=None) if self._has_suggested else basins
        self._residual_test = ResidualTest.fit(data, dynamics, self._is_typical)
        self.unit_multipliers.append((len(data), basins.unit_multipliers))

    def _refit_regimes(self, data: Trajectories, is_known: Array, is_novel: Array) -> list[Verdict]:
        """Refit all the data, update ``regimes``, and return the verdicts of the new ``data``."""
        try:
            labels = self.basins.labels[-len(data) :]
        except DeepKoopError as error:
            emit_warning(f"The atlas keeps its previous fit. {error}", exceptions.AccuracyWarning)
            labels = np.full(len(data), -1)
        is_known = is_known | self._is_known_regime(labels)
        is_observed, is_new = self._is_on_attractor(data), np.zeros(len(data), dtype=bool)
        for label in np.unique(labels[~is_known & (labels >= 0)]):
            mask, count = ~is_known & (labels == label), (self._basins.labels == label).sum()
            if is_observed[mask].any() or count >= self._options.min_regime_trajectories:
                self.regimes.append(self._basins.attractors[label])
                is_new |= mask
        for attractor in self._basins.attractors:
            if (index := self._find_regime(attractor)) is not None:
                self.regimes[index] = attractor
        choices = [Verdict.NEW_REGIME, Verdict.NEW_GROUND, Verdict.KNOWN]
        values = np.select([is_new, is_known & is_novel, is_known], choices, Verdict.UNDECIDED)
        return [Verdict(value) for value in values]

    def _is_on_attractor(self, data: Trajectories) -> Array:
        """Return which trajectories are observed on one of the latest fit's attractors."""
        tails = TrajectoryTails.from_trajectories(data, self._basins.dynamics)
        limit_sets = [attractor.limit_set for attractor in self._basins.attractors]
        return tails.pad_values(tails.is_on_sets(*limit_sets), False)

    def _is_outside_support(self, data: Trajectories) -> Array:
        """Return which trajectories begin or end outside the support of the latest fit."""
        n, covers = self._basins.delays + 1, self._basins.covers
        return np.array([len(x) >= n and not covers([x[:n], x[-n:]]).all() for x in data.runs])

    def _is_known_regime(self, labels: Array) -> Array:
        """Return which labels of the latest fit belong to one of ``regimes``."""
        is_known = [self._find_regime(x) is not None for x in self._basins.attractors]
        return np.array([*is_known, False])[labels]

    def _find_regime(self, attractor: Attractor) -> int | None:
        """Return the index in ``regimes`` of an attractor of the latest fit, if it is known."""
        measure, tolerance = self._compute_distance, self._basins.dynamics.max_capture_radius
        distances = [max(measure(attractor, x), measure(x, attractor)) for x in self.regimes]
        regime = self.regimes[index := int(np.argmin(distances))]
        # Of two attractors near one regime, only the nearer is that regime.
        nearest = min(measure(regime, x) for x in self._basins.attractors)
        is_same = min(distances) < tolerance and measure(regime, attractor) <= nearest
        return index if is_same else None

    def _compute_distance(self, target: Attractor, source: Attractor) -> float:
        """Return the median distance from the points of ``source`` to ``target``."""
        distances = self._basins.dynamics.compute_channel_distances(source.points, target.points)
        return float(np.median(distances))
