"""The embedding of data with angles, and the constraint that keeps states on their circles."""

import math
from functools import cached_property

import torch
from torch import Tensor

from deepkoop.data.angles import Angles, decode_angles, encode_angles, get_circle_columns
from deepkoop.models.embedding import StateEmbedding
from deepkoop.numerics.tensors import RowFunction, compute_std, replace_zeros

# A singular value this far below the first is rounding error.
RANK_TOLERANCE = 1e-8


class AngleEmbedding(StateEmbedding):
    """Maps angles to continuous coordinates, and embeds those with ``base``.

    A cosine and a sine are one degree of freedom. Flow maps are therefore projected on the unit
    circle, and linearized in its tangent space, so that the radial direction has no eigenvalue.

    Args:
        base: An embedding of the coordinates that ``encode_angles`` returns. It is affine.
        names: The channels' names.
        angles: The periodic channels.
    """

    def __init__(self, base: StateEmbedding, names: tuple[str, ...], angles: Angles) -> None:
        super().__init__(names, base.delays)
        self.base, self.angles = base, angles
        self.dimension, self.is_reduced = base.dimension, base.is_reduced
        self.is_linear = base.is_linear
        self.circles = get_circle_columns(angles, len(names))

    @property
    def is_identity(self) -> bool:
        return False

    def contains_windows(self, windows: Tensor) -> Tensor:
        return self.base.contains_windows(encode_angles(windows, self.angles))

    def encode_windows(self, windows: Tensor) -> Tensor:
        return self.base.encode_windows(encode_angles(windows, self.angles))

    def decode_states(self, states: Tensor) -> Tensor:
        return decode_angles(self.base.decode_states(states), self.angles)

    def compute_channel_std(self, states: Tensor) -> Tensor:
        return self.merge_deviations(compute_std(self.base.decode_states(states)))

    def merge_deviations(self, deviations: Tensor) -> Tensor:
        """Map the coordinates' standard deviations to the channels', in the channels' units."""
        merged = deviations[: self.channel_count].clone()
        for angle, sine_column in self.circles:
            merged[angle.index] = angle.radius * deviations[[angle.index, sine_column]].norm()
        return merged

    def constrain_states(self, states: Tensor) -> Tensor:
        if not self._is_constrained:
            return states
        pairs = self._decode_circles(states)
        corrections: Tensor = pairs / replace_zeros(pairs.norm(dim=-1, keepdim=True)) - pairs
        return states + corrections.flatten(-2) @ self._circle_decoder[2].to(states)

    def constrain_flow_map(self, flow_map: RowFunction) -> RowFunction:
        if not self._is_constrained:
            return flow_map
        return lambda states: self.constrain_states(flow_map(self.constrain_states(states)))

    def compute_tangent_bases(self, states: Tensor, scale: Tensor) -> Tensor:
        if not self._is_constrained:
            return super().compute_tangent_bases(states, scale)
        matrix, _, inverse = (x.to(states) for x in self._circle_decoder)
        # The directions that change no cosine or sine, and one along each circle.
        others = torch.linalg.svd(matrix * scale[:, None]).U[:, matrix.shape[1] :]
        cosines, sines = self._decode_circles(states).unbind(dim=-1)
        directions = -sines[..., None] * inverse[0::2] + cosines[..., None] * inverse[1::2]
        directions = torch.nn.functional.normalize(directions / scale, dim=-1)
        return torch.cat([directions.mT, others.expand(len(states), -1, -1)], dim=-1)

    @cached_property
    def _is_constrained(self) -> bool:
        """Whether there are circles, and the state determines their coordinates independently."""
        if not self.circles:
            return False
        matrix = self._circle_decoder[0]
        return int(torch.linalg.matrix_rank(matrix, rtol=RANK_TOLERANCE)) == matrix.shape[1]

    @cached_property
    def _circle_decoder(self) -> tuple[Tensor, Tensor, Tensor]:
        """The affine map from states to cosines and sines: its matrix, offset and pseudoinverse.

        It covers the whole delay window if the state determines that, and else the latest sample.
        """
        columns = [index for angle, sine in self.circles for index in (angle.index, sine)]
        window_shape = self.delays + 1, self.base.channel_count
        # The zero vector and the unit vectors, whose images determine an affine map.
        points = torch.eye(self.dimension + 1, dtype=torch.float64)[:, 1:]
        if self.dimension == math.prod(window_shape):
            images = self.base.encode_windows(points.unflatten(1, window_shape))
            windows = (points - images[0]) @ torch.linalg.pinv(images[1:] - images[0])
            values = windows.unflatten(1, window_shape)[..., columns].flatten(1).detach()
        else:
            values = self.base.decode_states(points)[:, columns].detach()
        matrix = values[1:] - values[0]
        return matrix, values[0], torch.linalg.pinv(matrix)

    def _decode_circles(self, states: Tensor) -> Tensor:
        """Map (..., state) to (..., circle, 2) cosines and sines."""
        matrix, offset, _ = self._circle_decoder
        pairs: Tensor = (states @ matrix.to(states) + offset.to(states)).unflatten(-1, (-1, 2))
        return pairs
