"""Selecting the structure of a model with controls by its cross-validated free-run error."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, product

from torch import Tensor

from deepkoop.estimation.controlled.candidates import (
    COUPLINGS,
    ControlledCandidate,
    Structure,
    fit_one_step,
)
from deepkoop.estimation.controlled.excitation import has_feedback
from deepkoop.estimation.controlled.free_runs import MAX_HORIZON, FreeRuns
from deepkoop.estimation.controlled.latent import LatentSearch
from deepkoop.estimation.controlled.output_error import (
    MAX_PARAMETERS,
    OutputErrorFit,
    fit_output_error,
)
from deepkoop.estimation.controlled.refinement import refine_candidate, select_window_steps
from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.estimation.dictionary_search import (
    DEGREES,
    EXACT_ERROR,
    MIN_PAIRS_PER_FEATURE,
    DictionarySearch,
)
from deepkoop.estimation.options import SearchOptions
from deepkoop.exceptions import DataError
from deepkoop.models.control_maps import InputWindow
from deepkoop.models.dictionaries import Dictionary, Identity, Polynomials
from deepkoop.numerics.tensors import compute_rms

DELAYS = (1, 2, 4, 8, 16, 32)
# A history takes at most these fractions of a trajectory and of the horizon, and this many values.
MAX_LENGTH_FRACTION, MAX_HORIZON_FRACTION, MAX_HISTORY_VALUES = 0.25, 0.55, 200
DEPTHS = (1, 2, 3)
# Delays are compared with a linear model and with a polynomial of this degree.
PROBE_DEGREE = 3
# In standard deviations. A model with a smaller error needs no delays and no refinement.
NEGLIGIBLE_ERROR = 1e-4
# Below this error, delays would mostly compensate for a nonlinear dictionary's own.
DICTIONARY_ERROR = 0.005
# Under white noise, a larger model must lower the validation loss by this many noise variances.
MIN_LOSS_GAIN = 10.0
# Larger polynomials are tried for white noise while the residuals are at most this correlated.
MAX_NOISE_CORRELATION_TIME = 5.0
# The selected structure is refitted on this many times more pairs.
FINAL_BUDGET_FACTOR = 5
HIDDEN_COUNTS, LATENT_DEGREES, MIN_ENCODER_DELAYS = (1, 2, 4, 6), (3, 4, 5), 8
# A higher latent degree is tried only if the last is within this factor of the best error.
MAX_LATENT_ERROR_RATIO = 1.5


class ControlledSearch:
    """Selects the coupling, the delays, the dictionary and the state. The arguments are ``fit``'s.

    Attributes:
        runs: The validation windows, which have the history that the current candidates need.
        indices: The samples that start the pairs of the regressions, with that history.
        cache: The candidates that were fitted on those.
        is_closed_loop: Whether the selection found feedback, and so used the one-step error.
    """

    runs: FreeRuns
    indices: Tensor
    cache: dict[object, ControlledCandidate]

    def __init__(
        self,
        samples: ControlledSamples,
        dictionary: Dictionary | None,
        ridge: float | None,
        delays: int | None,
        options: SearchOptions,
    ) -> None:
        self.samples, self.dictionary, self.ridge = samples, dictionary, ridge
        self.delays, self.options = delays, options
        self.is_driven, self.is_closed_loop = bool(samples.is_control_changing.any()), False
        if not self._set_history(delays or 0):
            raise DataError(f"The trajectories are too short to validate `delays`={delays}.")
        max_values = min(MAX_HISTORY_VALUES, len(self.indices) // MIN_PAIRS_PER_FEATURE)
        self.max_history = min(
            MAX_LENGTH_FRACTION * int(samples.buffer.future_counts.max()),
            MAX_HORIZON_FRACTION * self.runs.horizon,
            max_values / samples.buffer.values.shape[1] - 1,
        )

    def select_candidate(self) -> tuple[ControlledCandidate, Tensor | None]:
        """Return the best candidate, and the (channel,) measurement noise if any was found."""
        delays = self.delays or 0
        layout = Layout(delays, InputWindow(delays * self.is_driven))
        select = (
            partial(self._select_coupling, dictionary=self.dictionary)
            if self.dictionary
            else self._select_dictionary
        )
        best = select(layout)
        if best.score < NEGLIGIBLE_ERROR or (self.dictionary and self.ridge is not None):
            return best, None
        if self.is_driven and has_feedback(self.samples):
            return self._select_in_closed_loop(layout, select), None
        fit = self._correct_noise_bias(best)
        if best.score < DICTIONARY_ERROR and best.flow_map.dictionary.is_nonlinear:
            return (fit.candidate, fit.noise) if fit else (best, None)
        state, history = (self.runs, self.indices, self.cache), max([delays, *self.list_delays()])
        if not self.dictionary and self._set_history(history):
            baseline = best.revalidate(self.runs)
            # The effect of a missing row of white controls looks like white noise too.
            direct = fit and self._extend_layout(baseline, self._select_layout(False), False)
            if direct and self._is_better(direct, baseline):
                best = baseline = direct
                fit, state = self._correct_noise_bias(best), (self.runs, self.indices, self.cache)
            if delayed := self._select_output_delays(baseline, fit, history):
                return delayed
        self.runs, self.indices, self.cache = state
        return (fit.candidate, fit.noise) if fit else (self._refine(best), None)

    def _select_in_closed_loop(
        self, layout: Layout, select: Callable[[Layout], ControlledCandidate]
    ) -> ControlledCandidate:
        """Select by the one-step error, without feedthrough (the direct method).

        Controls that react to disturbances reveal them, so a free run rewards the inverse of the
        controller, and not the plant.
        """
        self.is_closed_loop = True
        history = max([layout.history, *self.list_delays()])
        if self.dictionary or not self._set_history(history):
            self._set_history(layout.history)
        best = select(layout)
        delayed = (
            None if self.dictionary else self._extend_layout(best, self._select_layout(True), True)
        )
        best = self._select_first([best, delayed], self.options.embedding_margin)
        self.runs = FreeRuns.from_samples(self.samples, best.structure.layout.history) or self.runs
        return best.revalidate(self.runs)

    def _select_output_delays(
        self, baseline: ControlledCandidate, fit: OutputErrorFit | None, history: int
    ) -> tuple[ControlledCandidate, Tensor | None] | None:
        """Return a model with delays or a latent state, and its noise, if it beats ``baseline``."""
        probe = self._select_layout(True)
        # Nothing predicts white noise, so output delays that do no better only average it.
        floor = compute_rms(fit.noise / self.samples.scale) if fit else math.inf
        if compute_rms(probe.errors[:, 0]) > (1 - self.options.min_margin) * floor:
            return None
        if not (delayed := self._extend_layout(baseline, probe, True)):
            return None
        if self._is_better(delayed, baseline) and (corrected := self._correct_noise_bias(delayed)):
            return corrected.candidate, corrected.noise
        delayed = self._select_latent(self._refine(delayed), history)
        return (delayed, None) if self._is_better(delayed, baseline) else None

    def _extend_layout(
        self, baseline: ControlledCandidate, probe: ControlledCandidate, has_output_delays: bool
    ) -> ControlledCandidate | None:
        """Return the best model near a probe's layout; None if that is the baseline's."""
        layout, other = probe.structure.layout, baseline.structure.layout
        if (layout.delays, layout.window) == (other.delays, other.window):
            return None
        return self._prune_layout(self._select_dictionary(layout), has_output_delays)

    def _set_history(self, history: int) -> bool:
        """Validate on windows that ``history`` samples precede, if every fold has some."""
        if runs := FreeRuns.from_samples(
            self.samples, history, 1 if self.is_closed_loop else MAX_HORIZON
        ):
            self.runs = runs
            self.indices = self.samples.select_pairs(history, self.options.pair_budget)
            self.cache = {}
        return runs is not None

    def list_delays(self) -> list[int]:
        """Return the numbers of delays to try, besides the given number or zero."""
        return [x for x in DELAYS if x <= self.max_history and self.delays is None]

    def _is_better(self, candidate: ControlledCandidate, best: ControlledCandidate) -> bool:
        return (
            best.score > EXACT_ERROR
            and candidate.score < (1 - self.options.min_margin) * best.score
        )

    def _select_first(
        self, candidates: Iterable[ControlledCandidate | None], margin: float
    ) -> ControlledCandidate:
        """Return the last candidate that undercuts the best before it by a fraction ``margin``."""
        iterator = filter(None, candidates)
        best = next(iterator)
        while best.score > EXACT_ERROR and (candidate := next(iterator, None)):
            best = candidate if candidate.score < (1 - margin) * best.score else best
        return best

    def _fit(self, structure: Structure, base: Dictionary) -> ControlledCandidate | None:
        """Fit a dictionary, adapted to the structure's arguments; None if it is too large."""
        layout, columns = structure.layout, structure.get_columns(self.samples)
        key = layout.delays, layout.window, structure.coupling, str(columns), repr(base)
        if key not in self.cache:
            regressors = self.samples.gather_regressors(layout, self.indices)
            points = regressors[:, structure.get_arguments(self.samples)]
            base = base.adapt(points, seed=self.samples.seed)
            dictionary = structure.build_dictionary(base, self.samples, regressors)
            size = dictionary.count_features(regressors.shape[1])
            capacity = min(
                self.options.max_features,
                len(points) // MIN_PAIRS_PER_FEATURE - regressors.shape[1] - 1,
            )
            if size > max(capacity, 0) and not (self.dictionary and structure.coupling == "affine"):
                return None
            self.cache[key] = fit_one_step(structure, base, self.indices, self.runs, self.ridge)
        return self.cache[key]

    def _select_coupling(self, layout: Layout, dictionary: Dictionary) -> ControlledCandidate:
        """Select how the controls enter a given dictionary. With a given ridge, they are added."""
        couplings = COUPLINGS[: 2 if self.ridge is None else 1]
        structures = (Structure(layout, coupling, layout.delays + 1) for coupling in couplings)
        return self._select_first(
            (self._fit(x, dictionary) for x in structures), self.options.min_margin
        )

    def _select_dictionary(self, layout: Layout) -> ControlledCandidate:
        """Select the structure with polynomials, and then try other dictionaries on it."""
        depths = [depth for depth in DEPTHS if depth <= layout.delays + 1]
        structures = [Structure(layout, *pair) for pair in product(COUPLINGS, depths)]
        margin, failure_count = self.options.min_margin, 0
        best = self._select_first([self._fit(structures[0], Identity())], margin)
        # Every structure is tried before the next degree, since a lower degree extrapolates better.
        for degree in (1, *DEGREES):
            base, previous = Polynomials(degree) if degree > 1 else Identity(), best
            fits = (
                self._fit(x, base) for x in structures if degree > 1 or x.coupling == "bilinear"
            )
            if best.score > EXACT_ERROR and (first := next(filter(None, fits), None)):
                winner = self._select_first(chain([first], fits), margin / 2)
                best = self._select_first([best, winner], margin)
            failure_count = failure_count + 1 if best is previous and degree > 2 else 0
            if failure_count == 2:
                break
        if best.score < NEGLIGIBLE_ERROR:
            return best
        structure = best.structure
        points = self.samples.gather_regressors(layout, self.indices)[
            :, structure.get_arguments(self.samples)
        ]
        search = DictionarySearch(
            lambda base: self._fit(structure, base) or best,
            points,
            max_features=self.options.max_features // 2,
            margin=margin,
        )
        return self._select_first([best, search.select_dictionary()], margin)

    def _select_layout(self, has_output_delays: bool) -> ControlledCandidate:
        """Select the delays and the feedthrough, with a linear and a small nonlinear model."""
        layouts = [
            Layout(
                delays * has_output_delays, InputWindow(delays * self.is_driven, has_feedthrough)
            )
            for delays in [self.delays or 0, *self.list_delays()]
            for has_feedthrough in (False, True)[: 1 + (self.is_driven and not self.is_closed_loop)]
        ]
        probes = (Identity(), 1), (Polynomials(PROBE_DEGREE), 2)
        candidates = (
            self._fit(Structure(layout, "affine", depth), base)
            for layout, (base, depth) in product(layouts, probes)
        )
        return self._select_first(candidates, self.options.embedding_margin)

    def _prune_layout(
        self, best: ControlledCandidate, has_output_delays: bool
    ) -> ControlledCandidate:
        """Select the delays of the outputs and then those of the controls, the fewest first."""
        base, counts = best.flow_map.dictionary.base, [0, *self.list_delays()]

        def select_layout(
            best: ControlledCandidate, layouts: Iterable[Layout]
        ) -> ControlledCandidate:
            size = len(best.structure.get_arguments(self.samples))
            structures = (replace(best.structure, layout=layout) for layout in layouts)
            fits = (
                self._fit(x, base)
                for x in structures
                if isinstance(base, Identity) or len(x.get_arguments(self.samples)) == size
            )
            return self._select_first(chain(fits, [best]), self.options.embedding_margin)

        if self.delays is None and has_output_delays:
            best = select_layout(best, [replace(best.structure.layout, delays=x) for x in counts])
        if self.delays is None and self.is_driven:
            layout = best.structure.layout
            windows = (layout.window._replace(delays=count) for count in counts)
            best = select_layout(best, [replace(layout, window=window) for window in windows])
        return best

    def _refine(self, candidate: ControlledCandidate) -> ControlledCandidate:
        """Refit on more pairs, and then on the multi-step error."""
        if candidate.score < NEGLIGIBLE_ERROR:
            return candidate
        structure, base = candidate.structure, candidate.flow_map.dictionary.base
        budget = FINAL_BUDGET_FACTOR * self.options.pair_budget
        indices = self.samples.select_pairs(structure.layout.history, budget)
        refitted = fit_one_step(structure, base, indices, self.runs, self.ridge)
        return refine_candidate(
            min(refitted, candidate, key=lambda x: x.score), self.runs, self.indices
        )

    def _correct_noise_bias(self, candidate: ControlledCandidate) -> OutputErrorFit | None:
        """Return the output-error fit, if white noise explains all that it does not.

        The noise in the initial conditions then dominates the free-run error, and hides the
        difference between two good models. So the output-error loss selects the degree.
        """
        if candidate.structure.layout.delays or candidate.score < NEGLIGIBLE_ERROR:
            return None
        steps, fits = select_window_steps(candidate), list[OutputErrorFit]()
        structure, base = candidate.structure, candidate.flow_map.dictionary.base
        degrees = [
            x for x in DEGREES if x >= max(3, getattr(base, "degree", 0)) and not self.dictionary
        ]
        larger = (
            self._fit(replace(structure, coupling="nonlinear"), Polynomials(x)) for x in degrees
        )
        for index, start in enumerate(chain([candidate], larger)):
            if start is None or start.flow_map.weights.numel() > MAX_PARAMETERS:
                break
            if index and start is candidate:
                continue
            fit = fit_output_error(start, self.runs, self.indices, steps)
            if fit.correlation_time > MAX_NOISE_CORRELATION_TIME:
                break
            if not fits or fit.loss < fits[-1].loss - MIN_LOSS_GAIN * fit.variance:
                fits.append(fit)
            elif index > 1:
                break
            # A missing nonlinear term shrinks with the degree. A hidden state does not.
            if (
                index > 1
                and not fit.is_white
                and fit.loss > (1 - self.options.min_margin) * fits[-2].loss
            ):
                break
        max_score = self.options.max_correction_cost * candidate.score
        return (
            fits[-1]
            if fits and fits[-1].is_white and fits[-1].candidate.score < max_score
            else None
        )

    def _select_latent(self, best: ControlledCandidate, history: int) -> ControlledCandidate:
        """Return a model with a latent state if one validates better than ``best``."""
        if self.delays is not None or history < MIN_ENCODER_DELAYS or best.score < NEGLIGIBLE_ERROR:
            return best
        layout = best.structure.layout
        delays = min(max(layout.history, 2 * MIN_ENCODER_DELAYS), history)
        build_search = partial(
            LatentSearch, self.runs, self.indices, layout.window._replace(delays=0)
        )
        searches, fits = list[LatentSearch](), [best]
        for hidden_count in HIDDEN_COUNTS:
            search = build_search(delays, hidden_count)
            linear = search.fit_polynomial(1)
            if linear is None or (searches and not self._is_better(linear, fits[-1])):
                break
            searches, fits = [search], [*fits, linear]
        if not searches:
            return best
        if delays > MIN_ENCODER_DELAYS:  # A shorter history depends less on the linear model.
            searches.append(build_search(MIN_ENCODER_DELAYS, searches[0].hidden_count))
        # An odd nonlinearity has no quadratic terms, so degree 2 is only for lack of capacity.
        for degree in LATENT_DEGREES if searches[0].is_affordable(LATENT_DEGREES[0]) else (2,):
            trials = [(fit, x) for x in searches if (fit := x.fit_polynomial(degree))]
            if not trials:
                break
            candidate, search = min(trials, key=lambda trial: trial[0].score)
            if candidate.score > (1 - self.options.embedding_margin) * fits[-1].score:
                break
            searches, fits = [search], [*fits, candidate]
            if candidate.score > MAX_LATENT_ERROR_RATIO * best.score:
                break
        return min(fits, key=lambda x: x.score)
