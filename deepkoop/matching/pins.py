"""Point correspondences (``pins``), which fix the free scales of the eigenfunctions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.data.angles import Angles, encode_angles
from deepkoop.exceptions import PinError, format_list
from deepkoop.matching.eigenfunctions import Eigenfunctions, PrincipalMode, evaluate_monomials
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.rates import format_rate
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.tensors import Points, as_points


@dataclass(frozen=True)
class Pins:
    """Corresponding (pin, state) points of the two systems."""

    source: Tensor
    target: Tensor

    @classmethod
    def from_argument(cls, pins: object, dimension: int) -> "Pins":
        """Check a user's ``pins`` argument for states of the given ``dimension``."""
        points = (as_points(side, dimension, "pins") for side in check_pin_argument(pins))
        return cls.from_states(*(side.detach().reshape(-1, dimension) for side in points))

    @classmethod
    def from_states(cls, source: Tensor, target: Tensor) -> "Pins":
        """Check that (pin, ...) points are finite, and equally many."""
        if len(source) != len(target) or not len(source):
            raise PinError(
                "`pins` must have equally many points in both systems, and at least one; got "
                f"{len(source)} in the source and {len(target)} in the target."
            )
        if not (source.isfinite().all() and target.isfinite().all()):
            raise PinError("`pins` must be finite; got NaN or infinity.")
        return cls(source, target)

    def encode_angles(self, source_angles: Angles, target_angles: Angles) -> "Pins":
        """Return the pins in the continuous coordinates of each system's angles."""
        source = encode_angles(self.source, source_angles)
        return Pins(source, encode_angles(self.target, target_angles))


def check_pin_argument(pins: object) -> tuple[Points, Points]:
    """Return the source's and the target's part of a user's ``pins`` argument."""
    if not isinstance(pins, tuple | list) or len(pins) != 2:
        raise PinError(
            "`pins` must be (source_points, target_points): two (pin, state) arrays of "
            f"corresponding points, at least one in each basin; got {pins!r:.80}."
        )
    return pins[0], pins[1]


def pair_basins_by_pins(
    pins: Pins, source: FittedSystem, target: FittedSystem
) -> list[tuple[int, int, Pins]]:
    """Return each source basin's index, the corresponding target basin's, and their pins."""
    labels = _classify_pins(pins.source, source, "source")
    target_labels = _classify_pins(pins.target, target, "target")
    # A pin too near a boundary to be classified is not needed if its basin has another.
    is_used = (labels >= 0) & (target_labels >= 0)
    if (indices := (~is_used).nonzero()[:, 0].tolist()) and (
        len(labels[is_used].unique()) < len(source.spectra)
    ):
        raise PinError(
            f"Row {format_list(indices)} of `pins` lies on a basin boundary, and a basin has no "
            "other row. Give points well inside each basin, the source's first."
        )
    pins = Pins(pins.source[is_used], pins.target[is_used])
    labels, target_labels = labels[is_used], target_labels[is_used]
    links = sorted(set(zip(labels.tolist(), target_labels.tolist(), strict=True)))
    if not len(links) == len(labels.unique()) == len(target_labels.unique()):
        raise PinError(
            "The `pins` contradict each other: some that share a basin in one system lie in "
            "different basins of the other. Check that the rows correspond."
        )
    for index, spectrum in enumerate(source.spectra):
        if index not in labels:
            raise PinError(
                f"`pins` has no point in the basin of the source's {spectrum}. Give one in each of "
                f"the {len(source.spectra)} basins, or match only the trajectories of the others."
            )
    return [(a, b, Pins(pins.source[labels == a], pins.target[labels == a])) for a, b in links]


def _classify_pins(points: Tensor, system: FittedSystem, name: str) -> Tensor:
    """Return the basin of each point, or -1; raise a ``PinError`` for any outside the data."""
    if indices := (~system.support.contains_points(points)).nonzero()[:, 0].tolist():
        raise PinError(
            f"Row {format_list(indices)} of `pins` lies outside the {name}'s data. Give points "
            "within the data and well inside a basin, the source's first."
        )
    if system.basins is None or len(system.spectra) < 2:
        return torch.zeros(len(points), dtype=torch.long)
    return system.basins.classify_states(points)


def compute_pinned_weights(
    source: Eigenfunctions,
    target: Eigenfunctions,
    modes: Sequence[PrincipalMode],
    pins: Pins,
    samples: Tensor,
) -> Tensor:
    """Return (feature, mode) weights of the source's eigenfunctions that equal the target's.

    Each combines a mode and its resonant monomials to fit the pins by least squares.

    Args:
        source: The source's eigenfunctions.
        target: The target's eigenfunctions.
        modes: The principal modes of both.
        pins: The point correspondences in this basin.
        samples: (sample, state) the source's data in this basin.

    Raises:
        PinError: If the pins do not determine a combination.
    """
    pin_values, expected, values = source(pins.source), target(pins.target), source(samples)
    columns = []
    for index, mode in enumerate(modes):
        monomials = [(index,), *mode.resonant_monomials]
        products = evaluate_monomials(values, monomials)
        rms = products.abs().square().mean(dim=0).sqrt()
        design = evaluate_monomials(pin_values, monomials) / rms
        _check_identifiable(design, expected[:, index], mode)
        scales = torch.linalg.lstsq(design, expected[:, index, None]).solution[:, 0] / rms
        column = scales[0] * source.weights[:, index]
        if mode.resonant_monomials:
            problem = factorize_least_squares(source.dictionary(samples))
            resonant = torch.view_as_real(products[:, 1:] @ scales[1:])
            column = column + torch.view_as_complex(problem.solve_weights(resonant))
        columns.append(column)
    return torch.stack(columns, dim=1)


def _check_identifiable(design: Tensor, expected: Tensor, mode: PrincipalMode) -> None:
    """Require a well-conditioned (pin, monomial) ``design``, and nonzero ``expected`` values."""
    (pin_count, term_count), minimum = design.shape, mode.rates.options.min_pin_magnitude
    if term_count > 1 and (pin_count < term_count or torch.linalg.svdvals(design)[-1] < minimum):
        raise PinError(
            f"The eigenvalue {format_rate(mode.rates.source)} is resonant: within its tolerance it "
            f"equals another or a sum of others, so many maps fit the {pin_count} `pins` in its "
            f"basin. Give at least {max(term_count, pin_count + 1)}, on different trajectories and "
            "in different directions from the attractor."
        )
    if min(design[:, 0].norm(), expected.norm()) < minimum:
        raise build_vanishing_error(mode.rates.source)


def build_vanishing_error(rate: complex) -> PinError:
    """Return the error for pins on the zero set of the eigenfunction of ``rate``."""
    return PinError(
        f"The `pins` lie where the eigenfunction of eigenvalue {format_rate(rate)} vanishes, so "
        "they cannot fix its scale. Add one farther from the attractor, in another direction."
    )
