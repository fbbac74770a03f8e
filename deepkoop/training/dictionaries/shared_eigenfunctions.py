"""Two systems: one network, whose two heads give each system's principal eigenfunctions."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from deepkoop.exceptions import DataError
from deepkoop.matching import rates as matching_rates
from deepkoop.matching.eigenfunctions import Eigenfunctions, PrincipalMode, find_principal_modes
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.pins import Pins, compute_pinned_weights, pair_basins_by_pins
from deepkoop.matching.principal import BasinData
from deepkoop.models.dictionaries import DictionaryPair, Neural
from deepkoop.numerics.devices import CPU, move_to_device
from deepkoop.numerics.gauss_newton import take_gauss_newton_step
from deepkoop.training.dictionaries.data import Batches, PairDataModule
from deepkoop.training.dictionaries.encoder import (
    Head,
    Normalization,
    attach_head,
    build_trunk,
    lift_complex,
)
from deepkoop.training.dictionaries.module import DictionaryModule, compute_spectral_gap

STEPS_PER_EPOCH, INITIAL_DAMPING = 5, 1e-4
# The number of samples on which each eigenfunction's norm and phase are constrained.
MAX_NORMALIZATION_POINTS = 200


class SharedEigenfunctionModule(DictionaryModule):
    """Minimizes ``|phi(x_next) - exp(rate * time) * phi(x)|^2`` over both systems' modes.

    The systems share the trunk and the continuous-time eigenvalues (rates), which are updated by
    Levenberg-Marquardt steps. The heads are solved for inside the loss (variable projection):
    updating them by such steps too is a thousand times less accurate in the same time.

    Args:
        datamodule: The data of both systems.
        systems: The flow map and the attractor of each.
        modes: Their common principal modes.
        networks: Each system's scaling, on the same untrained trunk.
        pins: The point correspondences at which both systems' eigenfunctions are to be equal.
        max_epochs: The maximum number of epochs.
    """

    early_stopping_epochs = 4
    unknowns: Tensor
    damping: Tensor

    def __init__(
        self,
        datamodule: PairDataModule,
        systems: Sequence[FittedSystem],
        modes: Sequence[PrincipalMode],
        networks: Sequence[Neural],
        pins: Pins | None,
        max_epochs: int,
    ) -> None:
        super().__init__(datamodule, max_epochs)
        self.modes, self.networks, self.pins = modes, networks, pins
        times = [lag * x.model.dt for lag, x in zip(datamodule.lags, systems, strict=True)]
        # The unit of time is the source's lag, so that no step depends on the unit of dt.
        self.lag_times = [time / times[0] for time in times]
        rates = [complex(x.rates.mean.real) if x.is_real else x.rates.mean for x in modes]
        exponents = torch.view_as_real(times[0] * torch.tensor(rates, dtype=torch.complex128))
        parts = [*list(networks[0].layers)[:-1], exponents.to(datamodule.device)]
        self.shapes = [part.shape for part in parts]
        self.register_buffer("unknowns", torch.cat([part.flatten() for part in parts]))
        self.register_buffer("damping", self.unknowns.new_tensor(INITIAL_DAMPING))
        basins = [BasinData(x, 0, tuple(rate * x.model.dt for rate in rates)) for x in systems]
        estimates = [basin.fit_eigenfunctions(None, modes, 1) for basin in basins]
        states = [batch.states for batch in datamodule.full_batches]
        self.constraints = list(map(self._build_constraints, estimates, states))
        if pins is not None:
            # These raise before training for pins that match would reject after it.
            pair_basins_by_pins(pins, systems[0], systems[1])
            compute_pinned_weights(estimates[0], estimates[1], modes, pins, states[0].cpu())

    def export_dictionary(self) -> DictionaryPair:
        heads = self._solve_heads(self.unknowns)
        trunks = [move_to_device(system_heads[0].trunk, CPU) for system_heads in heads]
        source, target = (torch.stack([head.weights for head in x], dim=1).cpu() for x in heads)
        if self.pins is not None:
            expected = lift_complex(trunks[0], self.pins.source) @ source
            actual = lift_complex(trunks[1], self.pins.target) @ target
            target = target * (actual.conj() * expected).sum(dim=0) / actual.norm(dim=0) ** 2
        is_output = torch.tensor([[True, not mode.is_real] for mode in self.modes])
        columns = [torch.view_as_real(weights)[:, is_output] for weights in (source, target)]
        return DictionaryPair(*map(attach_head, trunks, columns))

    def configure_optimizers(self) -> None:
        """Levenberg-Marquardt steps need no torch optimizer."""

    def training_step(self, batches: Batches) -> None:
        for _ in range(STEPS_PER_EPOCH):
            self.unknowns, damping = take_gauss_newton_step(
                self._compute_residual, self._compute_jacobian(), self.unknowns, float(self.damping)
            )
            self.damping.fill_(damping)

    def compute_metrics(self, batches: Batches) -> dict[str, Tensor]:
        heads = self._solve_heads(self.unknowns)
        cases = [(head, batch) for x, batch in zip(heads, batches, strict=True) for head in x]
        validation_loss = torch.stack([head.compute_loss(batch) for head, batch in cases]).mean()
        eigenvalues = torch.stack([head.estimate_eigenvalue() for head, _ in cases]).view(2, -1)
        return {
            "loss": torch.stack([head.compute_loss(head.batch) for head, _ in cases]).mean(),
            "held_out_loss": validation_loss,
            "held_out_error": validation_loss.sqrt(),
            "spectral_gap": compute_spectral_gap(eigenvalues.diag_embed(), 1 / self.lag_times[1]),
        }

    def _build_constraints(self, estimate: Eigenfunctions, states: Tensor) -> list[Normalization]:
        """Return functionals that are 1 on a polynomial estimate of one mode, and 0 on the others.

        With only a norm constraint, two heads could converge to the mode that is easier to fit.
        """
        points = states[:: 1 + len(states) // MAX_NORMALIZATION_POINTS]
        values = estimate(points.cpu())
        conjugates = values[:, [not mode.is_real for mode in self.modes]].conj()
        functionals = torch.linalg.pinv(torch.cat([values, conjugates], dim=1)).to(points.device)
        return [Normalization(points, functional) for functional in functionals[: len(self.modes)]]

    def _solve_heads(self, unknowns: Tensor) -> list[list[Head]]:
        """Return each system's head for each mode, given the flattened trunk and rates."""
        parts = unknowns.split([shape.numel() for shape in self.shapes])
        *layers, rates = map(torch.reshape, parts, self.shapes)
        heads = []
        for index, batch in enumerate(self.datamodule.full_batches):
            solve_head = partial(Head, build_trunk(self.networks[index], layers), batch)
            eigenvalues = (self.lag_times[index] * torch.complex(*rates.T)).exp()
            heads.append(list(map(solve_head, self.constraints[index], eigenvalues)))
        return heads

    def _compute_residual(self, unknowns: Tensor) -> Tensor:
        residuals = ([head.residual for head in heads] for heads in self._solve_heads(unknowns))
        return torch.cat([part for x in residuals for part in map(_as_real_rows, x, self.modes)])

    def _compute_jacobian(self) -> Tensor:
        blocks = []
        for heads, time in zip(self._solve_heads(self.unknowns), self.lag_times, strict=True):
            for index, head in enumerate(heads):
                by_trunk, by_exponent = head.compute_jacobian()
                by_rates = by_trunk.new_zeros(len(by_trunk), 2 * len(heads))
                by_rates[:, 2 * index] = time * by_exponent
                by_rates[:, 2 * index + 1] = 1j * time * by_exponent
                blocks.append(_as_real_rows(torch.cat([by_trunk, by_rates], 1), self.modes[index]))
        return torch.cat(blocks)


def find_shared_modes(source: FittedSystem, target: FittedSystem) -> list[PrincipalMode]:
    """Return the principal modes of the single attractor, and raise if the systems' differ."""
    matching_rates.check_same_attractors(source.spectra, target.spectra)
    pairs = matching_rates.pair_all_rates(source.spectra, target.spectra, 1.0)
    matching_rates.check_same_rates(pairs, "If the time units differ, give both `dt` in one unit.")
    if len(source.spectra) > 1:
        raise DataError(
            f"The data reach {len(source.spectra)} attractors, and a shared encoder supports one. "
            "Give the trajectories of one basin, or use `match` with no `dictionary`."
        )
    modes = find_principal_modes(pairs)
    if resonant := [mode.rates.mean for mode in modes if mode.resonant_monomials]:
        raise DataError(
            f"The eigenvalue {matching_rates.format_rate(resonant[0])} is resonant (within its "
            "uncertainty, it equals another or a sum of others), so its eigenfunction is not "
            "unique and cannot be learned. Use `match` with no `dictionary` and several `pins`."
        )
    return modes


def _as_real_rows(rows: Tensor, mode: PrincipalMode) -> Tensor:
    return rows.real if mode.is_real else torch.cat([rows.real, rows.imag])
