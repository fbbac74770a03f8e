"""The autonomous model that a model with controls becomes at constant controls."""

from typing import Any, cast

from torch import Tensor

from deepkoop.models.control_maps import FixedControlMap, build_controlled_ensemble
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap
from deepkoop.models.model import KoopmanModel
from deepkoop.models.operators import KoopmanOperator
from deepkoop.models.outputs import ValidationResult
from deepkoop.models.spectrum import Spectrum


class FixedControlModel(KoopmanModel):
    """A ``KoopmanModel`` whose flow map is a ``FixedControlMap``.

    A history must have been recorded at those controls. It has no ``noise``, since the analyses
    get its own trajectories.
    """

    flow_map: Any

    def __init__(
        self,
        embedding: StateEmbedding,
        flow_map: FixedControlMap,
        koopman_operator: KoopmanOperator,
        spectrum: Spectrum,
        support_points: Tensor,
        ridge: float,
        validation: ValidationResult | None,
        fold_flow_maps: FlowMap | None,
    ) -> None:
        parts = embedding, cast(FlowMap, flow_map), koopman_operator, spectrum, support_points
        super().__init__(*parts, ridge, None, validation, fold_flow_maps)

    def get_ensemble(self, scale: float = 1.0) -> list[Any]:
        """Return jackknife flow maps, ``scale`` standard errors from the model's own."""
        own = self.flow_map
        members = build_controlled_ensemble(own.step, self.fold_flow_maps, scale)
        return [FixedControlMap(x, own.dictionary, own.inputs, own.offset) for x in members]
