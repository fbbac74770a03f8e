"""The conjugacy that ``match`` fits to two data sets."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from deepkoop.basins.encoding import encode_trajectories
from deepkoop.data.angles import Angles, encode_angles, wrap_angles
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.observations import shape_observations
from deepkoop.data.pairs import PAIR_BUDGET, SnapshotPairs
from deepkoop.data.trajectories import Trajectories, check_model_angles, check_trajectories
from deepkoop.exceptions import DataError, DeepKoopError
from deepkoop.matching.charts import (
    Chart,
    ConjugacyResidual,
    transform_points,
    transform_with_errors,
)
from deepkoop.matching.coordinate_map import CoordinateMap, as_observations
from deepkoop.matching.observation import ObservationModel
from deepkoop.matching.pins import Pins
from deepkoop.matching.rates import RatePair
from deepkoop.numerics.tensors import ArrayOrTensor, NestedList, convert_like


@dataclass(frozen=True, eq=False)
class FittedMap(CoordinateMap):
    """The change of coordinates ``h`` from a source system to a target system, fitted to data.

    Attributes:
        source: One chart, or one for each basin.
        target: The corresponding charts: ``target[i](h(x)) = source[i](x)``.
        method: "principal", "polished" (after Gauss-Newton refinement) or "full_spectrum".
        rates: The two systems' paired principal eigenvalues.
        time_ratio: The target's time that passes in one unit of the source's.
        pins: The point correspondences.
        dt: The source's time step.
        validation_pairs: Snapshot pairs of the source to which ``h`` was not fitted.
        residual_evaluator: The target's dynamics over ``dt``.
        source_angles: The source's periodic states. Charts and pins use their continuous values.
        target_angles: The same for the target.
        source_observation: Encodes the source's observations; None if they are its state. Charts,
            pins and pairs are in the encoded state.
        target_observation: The same for the target.
        is_unique: False if ``match`` chose the correspondences, so that this is one map of many.

    Example:
        >>> import numpy as np
        >>> import deepkoop as dk
        >>> x = 0.9 ** np.arange(50)
        >>> h = dk.match(dk.Trajectories(x, 1.0), dk.Trajectories(2 * x, 1.0), pins=([1], [2]))
        >>> h.inverse([[1.0]]).round(6), h.defect < 1e-6
        (array([[0.5]]), True)
    """

    source: tuple[Chart, ...]
    target: tuple[Chart, ...]
    method: str
    rates: tuple[RatePair, ...]
    time_ratio: float
    pins: Pins
    dt: float
    validation_pairs: SnapshotPairs
    residual_evaluator: ConjugacyResidual
    source_names: tuple[str, ...]
    target_names: tuple[str, ...]
    source_angles: Angles = ()
    target_angles: Angles = ()
    source_observation: ObservationModel | None = None
    target_observation: ObservationModel | None = None
    is_unique: bool = True

    @property
    def delays(self) -> tuple[int, int]:
        """The samples before the latest one that the source's and the target's histories need."""
        source, target = self.source_observation, self.target_observation
        return source.embedding.delays if source else 0, target.embedding.delays if target else 0

    @cached_property
    def defects(self) -> Tensor:
        """(pair,) the conjugacy residuals ``|h(x_next) - F_target(h(x))|``, relative to a step."""
        evaluator = self.residual_evaluator
        return evaluator.evaluate_charts(self.validation_pairs, self.source, self.target)

    @property
    def defect(self) -> float:
        """The mean conjugacy residual on the validation pairs."""
        return float(self.defects.nanmean())

    @cached_property
    def coverage(self) -> float:
        """The fraction of the source's validation samples that are mapped."""
        images = self.transform_states(self.validation_pairs.states)
        return float(images.isfinite().all(dim=1).double().mean())

    @cached_property
    def pin_error(self) -> float:
        """The RMS error at the point correspondences, in the target's standard deviations."""
        errors = self.transform_states(self.pins.source) - self.pins.target
        return float((errors / self.residual_evaluator.scale).square().nanmean().sqrt())

    def estimate_error(self, points: ArrayOrTensor | NestedList) -> ArrayOrTensor:
        """Estimate the map's absolute error at each point, without knowledge of the true map.

        It is the root sum of squares of the map's changes under other polynomial degrees, other
        training folds and the uncertainty of both flow maps, of its errors at the pins, and of
        the target's decoder.

        Args:
            points: Observations of the source, as for ``h(points)``.

        Returns:
            Errors in the shape and the units of ``h(points)``; NaN where a point is not mapped.

        Raises:
            DeepKoopError: If the map was saved by a release that did not estimate errors.
        """
        if self.target[0].min_error is None:
            raise DeepKoopError(
                "This map has no error estimate, because an earlier release of deepkoop fitted it. "
                "Call `match` again on its data."
            )
        values = as_observations(points, self.source_names).detach()
        states = _encode_points(values, self.source_angles, self.source_observation)
        rows = states.reshape(-1, states.shape[-1])
        images, errors = (
            x.reshape(states.shape) for x in transform_with_errors(rows, self.source, self.target)
        )
        if self.target_observation:
            errors = self.target_observation.decode_errors(images, errors)
        return convert_like(shape_observations(errors, self.target_names), points)

    def tested_on(self, data: Trajectories) -> "FittedMap":
        """Evaluate the map on other data.

        Args:
            data: Trajectories of the source, with its states and time step.

        Returns:
            The same map, with the ``defect`` and ``coverage`` of those trajectories.

        Raises:
            DataError: If the dimension or the time step differs, or there is no snapshot pair.
        """
        check_trajectories(data)
        min_length = 2 + self.delays[0]
        is_same_step = abs(data.dt / self.dt - 1) < 1e-6
        if (
            data.dimension != len(self.source_names)
            or not is_same_step
            or data.lengths.max() < min_length
        ):
            raise DataError(
                f"`data` must have the source's {len(self.source_names)} states at dt "
                f"{self.dt:.6g}, and a trajectory of at least {min_length} samples; got {data}."
            )
        check_model_angles(data, self.source_angles)
        data = data.encode_angles(self.source_angles)
        if self.source_observation:
            data = encode_trajectories(data, self.source_observation.embedding)
        buffer = SampleBuffer.from_trajectories(data)
        pairs = SnapshotPairs.from_buffer(buffer, buffer.subsample_indices(PAIR_BUDGET))
        return replace(self, validation_pairs=pairs)

    @property
    def domain(self) -> str:
        """A description of where the map holds."""
        return "in the region that both data sets cover, where they determine it"

    def transform_states(self, states: Tensor, *, inverse: bool = False) -> Tensor:
        """Map (..., state) encoded states to the target's or, if ``inverse``, to the source's."""
        charts = (self.target, self.source) if inverse else (self.source, self.target)
        return transform_points(states.reshape(-1, states.shape[-1]), *charts).reshape(states.shape)

    def transform_points(self, points: Tensor, *, inverse: bool = False) -> Tensor:
        """Map flat CPU observations to the target's or, if ``inverse``, to the source's."""
        sides = (
            (self.source_angles, self.source_observation),
            (self.target_angles, self.target_observation),
        )
        origin, (angles, observation) = sides[:: -1 if inverse else 1]
        states = self.transform_states(_encode_points(points, *origin), inverse=inverse)
        return wrap_angles(observation.decode_states(states) if observation else states, angles)

    def __repr__(self) -> str:
        text = f"{self.method}, states={len(self.residual_evaluator.scale)}"
        text += f", delays={self.delays}" * any(self.delays)
        text += f", defect={self.defect:.2g}, coverage={self.coverage:.1%}"
        text += f", time_ratio={self.time_ratio:.6g}" * (self.time_ratio != 1)
        return f"FittedMap({text}{'' if self.is_unique else ', not unique'})"


def _encode_points(points: Tensor, angles: Angles, observation: ObservationModel | None) -> Tensor:
    values = encode_angles(points, angles)
    return observation.encode_points(values) if observation else values
