"""The schema registry: the closed table of the classes that a checkpoint can hold.

Tags and stored field names are the file format, and do not follow renames in the code. After an
attribute is renamed, its field is written ``stored_name=attribute_name``. A new field needs a
default in the constructor; any other change needs a new format version and a migration.
"""

from typing import Any, NamedTuple

from deepkoop import systems
from deepkoop.analytic.bijection import Bijection
from deepkoop.analytic.characteristics import PropagatedEigenfunction, TransverseSet
from deepkoop.analytic.conjugacy import Conjugacy
from deepkoop.analytic.crossings import FlowFromPlane, LevelSetCrossing, SurfaceCrossing
from deepkoop.analytic.differentiable_maps import (
    BranchRestriction,
    ComposedMap,
    ConcatenatedMap,
    NewtonInverse,
)
from deepkoop.analytic.dynamics import SampledSystem
from deepkoop.analytic.eigenfunction import Eigenfunction, EigenfunctionCheck
from deepkoop.analytic.equilibria import Equilibrium
from deepkoop.analytic.fitted import TransitionMap
from deepkoop.analytic.formulas import SymbolicMap
from deepkoop.analytic.generator import Generator
from deepkoop.analytic.laplace import LaplaceAverage, LaplaceInverse
from deepkoop.analytic.level_sets import LevelSet
from deepkoop.analytic.one_state import TravelTime
from deepkoop.basins.attractor import Attractor, Saddle
from deepkoop.basins.classifier import BasinClassifier
from deepkoop.basins.diagram import Bifurcation, BifurcationDiagram, Branch
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.basins.metastable import MetastableSets
from deepkoop.basins.options import BasinOptions
from deepkoop.basins.rate_matrix import Kinetics
from deepkoop.basins.result import Basins
from deepkoop.basins.spectral import InvariantSets
from deepkoop.basins.stitched import StitchedModel
from deepkoop.data.angles import Angle
from deepkoop.data.observations import ArrayNames
from deepkoop.data.pairs import SnapshotPairs
from deepkoop.data.support import DataSupport
from deepkoop.estimation.edmd import EDMDModel
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.matching.charts import Chart, ConjugacyResidual
from deepkoop.matching.comparison import Comparison, DistanceMatrix
from deepkoop.matching.fitted_map import FittedMap
from deepkoop.matching.minimal_embedding import MinimalEmbedding
from deepkoop.matching.observation import ObservationModel
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.pins import Pins
from deepkoop.matching.rates import RatePair
from deepkoop.models import control_maps, dictionaries
from deepkoop.models.angle_embedding import AngleEmbedding
from deepkoop.models.calibration import CalibrationWindows
from deepkoop.models.chained_embedding import ChainedEmbedding
from deepkoop.models.controlled import ControlledModel
from deepkoop.models.dictionaries.controlled import ControlDictionary
from deepkoop.models.embedding import LatentEmbedding, LinearMap, StateEmbedding
from deepkoop.models.expansion import BasisExpansion, FlowMap
from deepkoop.models.fixed_control import FixedControlModel
from deepkoop.models.model import KoopmanModel
from deepkoop.models.network_model import (
    ControlledNetworkModel,
    ModelPair,
    NetworkAnalysis,
    NetworkModel,
)
from deepkoop.models.operators import LeastSquaresOperator
from deepkoop.models.outputs import ValidationResult
from deepkoop.models.projecting_encoder import ProjectingEncoder
from deepkoop.models.spectrum import Spectrum
from deepkoop.models.stochastic import (
    LagAnalysis,
    SlowSubspace,
    StochasticModel,
    StochasticSpectrum,
)


class Schema(NamedTuple):
    """A stored class, and its space-separated fields, which are arguments of its constructor."""

    tag: str
    stored_class: type
    fields: str

    @property
    def attribute_names(self) -> dict[str, str]:
        """Maps each stored field name to the name of its attribute and constructor argument."""
        return {field.split("=")[0]: field.split("=")[-1] for field in self.fields.split()}

    def get_fields(self, value: Any) -> dict[str, object]:
        """Return an instance's fields, by their stored names."""
        arguments = value.get_arguments() if hasattr(value, "get_arguments") else {}
        return {
            stored: arguments[name] if name in arguments else getattr(value, name)
            for stored, name in self.attribute_names.items()
        }

    def build_instance(self, fields: dict[str, object]) -> object:
        """Call the constructor with fields that are given by their stored names."""
        names = self.attribute_names
        return self.stored_class(**{names[stored]: value for stored, value in fields.items()})


_MODEL = "embedding flow_map koopman_operator spectrum support_points ridge"
SCHEMAS = (
    # Systems and data.
    Schema("system", systems.System, "equations parameters controls diffusion"),
    Schema("conjugate", systems.Conjugate, "system mapping"),
    Schema(
        "simulation",
        systems.Simulation,
        "system box dt steps runs grid noise periods controls hold_steps",
    ),
    Schema("snapshot_pairs", SnapshotPairs, "states next_states folds"),
    Schema("angle", Angle, "index period low cut"),
    Schema("array_names", ArrayNames, "shape"),
    Schema("data_support", DataSupport, "points radius margin"),
    # Dictionaries.
    Schema("identity", dictionaries.Identity, "constant state"),
    Schema("rbf", dictionaries.RBF, "centers width placement constant state"),
    Schema("thin_plate", dictionaries.ThinPlate, "centers width placement constant state"),
    Schema("monomials", dictionaries.Monomials, "degree interactions constant state"),
    Schema("polynomials", dictionaries.Polynomials, "degree interactions box constant state"),
    Schema("fourier", dictionaries.Fourier, "waves width constant state"),
    Schema("neural", dictionaries.Neural, "outputs hidden center scale layers skip constant state"),
    Schema("custom", dictionaries.Custom, "function constant state"),
    Schema("concatenated", dictionaries.Concatenated, "parts"),
    Schema("dictionary_pair", dictionaries.DictionaryPair, "source target"),
    # Models.
    Schema(
        "koopman_model",
        KoopmanModel,
        f"{_MODEL} noise validation fold_flow_maps prefers_linear is_bounded process_noise "
        "calibration",
    ),
    Schema(
        "stochastic_model",
        StochasticModel,
        f"{_MODEL} noise validation fold_flow_maps process_noise calibration slow_subspace "
        "lag_analysis",
    ),
    Schema(
        "stochastic_spectrum",
        StochasticSpectrum,
        "multipliers residuals trusted shares modes vectors dt principal rate_errors",
    ),
    Schema("slow_subspace", SlowSubspace, "weights matrix replicates"),
    Schema(
        "lag_analysis",
        LagAnalysis,
        "lag lags rates rate_errors horizons correlations correlation_errors",
    ),
    Schema(
        "calibration_windows",
        CalibrationWindows,
        "observations folds channels states reconstruction_std",
    ),
    Schema("edmd_model", EDMDModel, f"{_MODEL} statistics options calibration"),
    Schema("network_model", NetworkModel, "network names analysis"),
    Schema(
        "network_analysis",
        NetworkAnalysis,
        "spectrum support_points validation prefers_linear is_bounded is_incremental calibration "
        "control_names control_points error_paths",
    ),
    Schema("controlled_network_model", ControlledNetworkModel, "network names analysis"),
    Schema("model_pair", ModelPair, "source target"),
    Schema(
        "controlled_model",
        ControlledModel,
        f"{_MODEL} lifting control_names control_points noise validation fold_flow_maps is_bounded "
        "input_delays has_feedthrough control_encoder coupling error_paths",
    ),
    Schema("fixed_control_model", FixedControlModel, f"{_MODEL} validation fold_flow_maps"),
    Schema("controlled_flow_map", control_maps.ControlledFlowMap, "expansion limits"),
    Schema("fixed_control_map", control_maps.FixedControlMap, "step dictionary inputs offset"),
    Schema("controlled_operator", control_maps.ControlledOperator, "autonomous input_matrix"),
    Schema(
        "control_dictionary",
        ControlDictionary,
        "base columns factors standardization is_base_standardized",
    ),
    Schema("state_embedding", StateEmbedding, "names delays"),
    Schema(
        "latent_embedding",
        LatentEmbedding,
        "names delays mean std encoder decoder dimension max_error",
    ),
    Schema("angle_embedding", AngleEmbedding, "base names angles"),
    Schema("chained_embedding", ChainedEmbedding, "frame_embedding base noise_radius"),
    Schema("projecting_encoder", ProjectingEncoder, "estimator decoder"),
    Schema("linear_map", LinearMap, "matrix"),
    Schema("basis_expansion", BasisExpansion, "dictionary weights"),
    Schema("flow_map", FlowMap, "dictionary weights"),
    Schema(
        "least_squares_operator",
        LeastSquaresOperator,
        "basis transition output_matrix squared_singular_values",
    ),
    Schema(
        "spectrum",
        Spectrum,
        "multipliers residuals trusted shares modes vectors dt principal rate_errors",
    ),
    Schema("validation_result", ValidationResult, "horizon error linear dmd no_change"),
    Schema("sufficient_statistics", SufficientStatistics, "rows pair_count"),
    Schema(
        "search_options",
        SearchOptions,
        "fold_count pair_budget max_features min_margin max_margin embedding_margin "
        "max_unreduced_channels min_unexplained max_unexplained delay_margin "
        "min_noise_correlation max_correction_cost max_residual_ratio max_window_residual "
        "max_eigenvalue_error max_eigenvalue_shift max_rollout_error_ratio",
    ),
    # Basins.
    Schema(
        "basins",
        Basins,
        "attractors saddles labels accuracy unclassified_fraction unit_multipliers model names "
        "support classifier options",
    ),
    Schema(
        "metastable_sets",
        MetastableSets,
        "attractors saddles labels accuracy unclassified_fraction unit_multipliers model names "
        "support classifier options membership_function kinetics spectral_gap",
    ),
    Schema(
        "kinetics",
        Kinetics,
        "rates rate_errors rate_bounds counts weights weight_errors passage_times "
        "passage_time_errors",
    ),
    Schema(
        "basin_options",
        BasinOptions,
        "merge_distance period_tolerance stationary_tolerance noise_margin max_validation_error "
        "min_z_score min_contraction max_outlier_fraction max_family_size "
        "max_unclassified_fraction escape_margin "
        "ensemble_scale perturbation capture_fraction support_margin support_radius_factor "
        "min_support_radius max_radius_per_dimension min_regime_trajectories "
        "min_spectral_gap min_crispness_fraction",
    ),
    Schema(
        "attractor",
        Attractor,
        "points rates rate_errors period share extrapolated limit_set angles",
    ),
    Schema("saddle", Saddle, "point rates between limit_set"),
    Schema("limit_set", LimitSet, "kind states rates width period"),
    Schema(
        "basin_classifier",
        BasinClassifier,
        "attractor_points attractor_indices radii max_steps reference_flow_map",
    ),
    Schema(
        "bifurcation_diagram",
        BifurcationDiagram,
        "controls basins causes branches bifurcations unstable_points names control_names",
    ),
    Schema("branch", Branch, "controls attractors"),
    Schema("bifurcation", Bifurcation, "kind controls error point frequency branch"),
    Schema("invariant_sets", InvariantSets, "multipliers points weights model"),
    Schema("stitched_model", StitchedModel, "blocks labels basins block_indices"),
    # Matching.
    Schema(
        "fitted_map",
        FittedMap,
        "source target method rates time_ratio pins dt validation_pairs residual_evaluator "
        "source_names target_names source_angles target_angles source_observation "
        "target_observation is_unique",
    ),
    Schema("observation_model", ObservationModel, "embedding error"),
    Schema("minimal_embedding", MinimalEmbedding, "base projection graph tolerance"),
    Schema("chart", Chart, "support function options replicates min_error"),
    Schema("conjugacy_residual", ConjugacyResidual, "flow_map support scale floor"),
    Schema("pins", Pins, "source target"),
    Schema("rate_pair", RatePair, "source target uncertainty options"),
    Schema(
        "comparison",
        Comparison,
        "distance paired unpaired_source unpaired_target attractors time_ratio unshared_terms "
        "cause invariants",
    ),
    Schema(
        "match_options",
        MatchOptions,
        "max_standard_errors relative_tolerance max_relative_error min_variance_fraction "
        "redundancy_tolerance max_basin_residual residual_warning_threshold "
        "residual_error_threshold max_pin_error min_pin_magnitude support_radius_factor "
        "min_support_radius support_quantile max_unchecked_distance max_tangent_deviation "
        "max_map_error max_unexplained_variance max_undetected_gap",
    ),
    Schema("distance_matrix", DistanceMatrix, "names matrix causes"),
    # Known equations.
    Schema("conjugacy", Conjugacy, "source target bijection method defects next_samples dt"),
    Schema(
        "eigenfunction",
        Eigenfunction,
        "system rate function method clauses samples residual intervals",
    ),
    Schema("eigenfunction_check", EigenfunctionCheck, "rate residual proved"),
    Schema("equilibrium", Equilibrium, "point rates formulas"),
    Schema("generator", Generator, "system equilibrium degree exact entries modes"),
    Schema("level_set", LevelSet, "eigenfunction start plane level points closure deviation"),
    Schema("transverse_set", TransverseSet, "system crossing description samples"),
    Schema("sampled_system", SampledSystem, "names dt flow_map"),
    Schema("bijection", Bijection, "forward backward samples has_branches extra_clauses"),
    Schema("composed_map", ComposedMap, "parts"),
    Schema("concatenated_map", ConcatenatedMap, "parts oscillating"),
    Schema("newton_inverse", NewtonInverse, "function samples"),
    Schema("branch_restriction", BranchRestriction, "function forward backward scale"),
    Schema("transition_map", TransitionMap, "origins destinations scale"),
    Schema("symbolic_map", SymbolicMap, "names texts conditions"),
    Schema("flow_from_plane", FlowFromPlane, "system state level"),
    Schema("level_set_crossing", LevelSetCrossing, "system function growth level"),
    Schema("surface_crossing", SurfaceCrossing, "system surface size box direction"),
    Schema("propagated_eigenfunction", PropagatedEigenfunction, "values rate"),
    Schema("laplace_average", LaplaceAverage, "system origin rates series degree horizon scale"),
    Schema("laplace_inverse", LaplaceInverse, "average"),
    Schema("travel_time", TravelTime, "system intervals"),
)
SCHEMAS_BY_TAG = {schema.tag: schema for schema in SCHEMAS}
SCHEMAS_BY_CLASS = {schema.stored_class: schema for schema in SCHEMAS}
