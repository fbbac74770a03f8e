"""A map with its inverse and its domain."""

from dataclasses import dataclass, replace

import numpy as np

from deepkoop.analytic.arrays import drop_nan_rows, get_scale
from deepkoop.analytic.differentiable_maps import BranchRestriction, DifferentiableMap
from deepkoop.analytic.domains import Domain, pull_back_domain
from deepkoop.analytic.formulas import compose_maps, get_closed_form
from deepkoop.numerics.tensors import Array


@dataclass(frozen=True, eq=False)
class Bijection:
    """A map and its inverse.

    Attributes:
        samples: (point, state) points at which both are defined.
        has_branches: Whether the domain is limited to the points that survive a round trip.
        extra_clauses: What the conditions of the forward formulas do not say about the domain.
    """

    forward: DifferentiableMap
    backward: DifferentiableMap
    samples: Array
    has_branches: bool = False
    extra_clauses: Domain = ()

    @property
    def clauses(self) -> Domain:
        """The whole description of the domain."""
        formulas = get_closed_form(self.forward)
        return (formulas.clauses if formulas else ()) + self.extra_clauses

    def restrict_map(self, function: DifferentiableMap) -> DifferentiableMap:
        """Restrict a function of the same inputs to this map's branch."""
        if not self.has_branches:
            return function
        return BranchRestriction(function, self.forward, self.backward, get_scale(self.samples))

    def add_preimages(self, images: Array) -> "Bijection":
        """Add to the samples the preimages of (point, state) images, where they exist."""
        preimages = drop_nan_rows(self.backward(images))
        return replace(self, samples=np.concatenate([self.samples, preimages]))

    def build_inverse(self) -> "Bijection":
        """Return the inverse, sampled at the images of the samples."""
        clauses = self.extra_clauses if get_closed_form(self.backward) else self.clauses
        images, domain = drop_nan_rows(self.forward(self.samples)), pull_back_domain(clauses)
        return Bijection(self.backward, self.forward, images, self.has_branches, domain)

    def append_map(self, other: "Bijection") -> "Bijection":
        """Return ``other`` applied after this map."""
        forward = compose_maps(self.forward, other.forward)
        backward = compose_maps(other.backward, self.backward)
        is_closed = get_closed_form(forward) is not None
        first, second = (b.extra_clauses if is_closed else b.clauses for b in (self, other))
        clauses = first + pull_back_domain(second, is_final=False)
        has_branches = self.has_branches or other.has_branches
        return Bijection(forward, backward, self.samples, has_branches, clauses)
