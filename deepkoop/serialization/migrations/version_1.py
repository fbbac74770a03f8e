"""From format version 1, which stored class and argument names as the code spelled them."""

import re
from collections.abc import Callable
from typing import Any

import torch

Fields = dict[str, Any]

# Class: its tag, and its renamed fields. Any other class has its name in snake case as its tag.
RENAMES = {
    "RBF": "rbf",
    "Flow": "flow_map",
    "Model": "koopman_model flow=flow_map linear=koopman_operator cover=support_points "
    "resampled=fold_flow_maps",
    "Operator": "least_squares_operator advance=transition read_out=output_matrix "
    "strength=squared_singular_values",
    "LiftedPairs": "sufficient_statistics count=pair_count",
    "Validation": "validation_result",
    # Basins.
    "Attractor": "attractor limit=limit_set",
    "Saddle": "saddle limit=limit_set",
    "Limit": "limit_set",
    "Traps": "basin_classifier members=attractor_points owners=attractor_indices "
    "patience=max_steps",
    "Region": "data_support",
    "Basins": "basins region=support traps=classifier withheld=unclassified_fraction",
    "Stitched": "stitched_model block_of=block_indices",
    # Matching.
    "Steps": "snapshot_pairs earlier=states later=next_states held=folds",
    "Domain": "data_support samples=points reach=radius",
    "Chart": "chart region=support",
    "Defect": "conjugacy_residual flow=flow_map region=support",
    "Map": "fitted_map held_out=validation_pairs judge=residual_evaluator",
    "Distances": "distance_matrix",
    # Known equations.
    "Check": "eigenfunction_check",
    "Conjugacy": "conjugacy later=next_samples",
    "Bijection": "bijection guarded=has_branches",
    "TransverseSet": "transverse_set passage=crossing",
    "Sampled": "sampled_system flow=flow_map",
    "Chain": "composed_map",
    "Stack": "concatenated_map",
    "Inverse": "newton_inverse",
    "Restricted": "branch_restriction there=forward back=backward",
    "Charted": "transition_map",
    "Formulas": "symbolic_map",
    "FromPlane": "flow_from_plane",
    "LevelPassage": "level_set_crossing",
    "SurfacePassage": "surface_crossing heading=direction",
    "Propagated": "propagated_eigenfunction",
}


def migrate_checkpoint(contents: Fields) -> Fields:
    """Return a version 1 checkpoint's contents in format version 2."""
    return _migrate_fields(contents)


def _migrate_fields(fields: Fields) -> Fields:
    return {name: _migrate_value(value) for name, value in fields.items()}


def _migrate_value(value: Any) -> Any:
    match value:
        case {"items": items}:
            return {"items": _migrate_fields(items)}
        case {"class": name, "fields": fields}:
            tag, *renames = RENAMES.get(name, re.sub(r"\B([A-Z])", r"_\1", name).lower()).split()
            names = dict(rename.split("=") for rename in renames)
            fields = {names.get(key, key): item for key, item in _migrate_fields(fields).items()}
            return CONVERTERS[tag](fields) if tag in CONVERTERS else _build_object(tag, **fields)
        case {"module": name, "fields": fields}:
            attributes = _migrate_fields(fields)
            parameters, buffers, children = (
                attributes.pop(key, {"items": {}})["items"]
                for key in ("_parameters", "_buffers", "_modules")
            )
            return {
                "module": name,
                "attributes": attributes,
                "children": children,
                "state_dict": parameters | buffers,
                "parameters": dict.fromkeys(parameters, False),
            }
        case list() | tuple():
            return type(value)(map(_migrate_value, value))
    return value


def _build_object(tag: str, /, **fields: Any) -> Fields:
    return {"type": tag, "fields": fields}


def _convert_model(fields: Fields) -> Fields:
    old = fields["embedding"]["fields"]
    window = {"names": fields.pop("names"), "delays": old["delays"]}
    fields["embedding"] = _build_object("state_embedding", **window)
    if old["encoder"] is not None:
        modules = {x: _build_object("linear_map", matrix=old[x]) for x in ("encoder", "decoder")}
        scaling = {"mean": old["center"], "std": torch.ones_like(old["center"])}
        fields["embedding"] = _build_object(
            "latent_embedding", **window, **scaling, **modules, dimension=len(old["decoder"])
        )
    if (statistics := fields.pop("lifted")) is None:
        return _build_object("koopman_model", **fields)
    del fields["noise"], fields["validation"], fields["fold_flow_maps"]
    options = _build_object("search_options", max_residual_ratio=0.1, max_window_residual=0.25)
    return _build_object("edmd_model", **fields, statistics=statistics, options=options)


def _convert_basins(fields: Fields) -> Fields:
    model = fields["model"]["fields"]
    fields["support"]["fields"] |= {"points": model["support_points"], "margin": 0.12}
    # The thresholds that a loaded result uses, which version 1 did not store.
    options = {"merge_distance": 0.05, "period_tolerance": 2e-3, "stationary_tolerance": 0.01}
    options |= {"noise_margin": 1.5, "max_validation_error": 0.5, "escape_margin": 1.0}
    options |= {"ensemble_scale": 1.5, "perturbation": 2e-4, "support_margin": 0.12}
    fields["options"] = _build_object("basin_options", **options)
    return _build_object("basins", **fields, names=model["embedding"]["fields"]["names"])


def _convert_pairs(fields: Fields) -> Fields:
    return _build_object("snapshot_pairs", **fields | {"folds": fields["folds"].long() - 1})


def _convert_chart(fields: Fields) -> Fields:
    function = fields["function"] and fields["function"] | {"type": "basis_expansion"}
    thresholds = {"max_unchecked_distance": 0.05, "max_tangent_deviation": 0.25}
    options = _build_object("match_options", **thresholds)
    return _build_object("chart", **fields | {"function": function}, options=options)


def _convert_rate_pair(fields: Fields) -> Fields:
    options = _build_object("match_options", max_standard_errors=6.0, relative_tolerance=1e-3)
    return _build_object("rate_pair", **fields, options=options)


def _convert_bijection(fields: Fields) -> Fields:
    return _build_object("bijection", extra_clauses=_parse_domain(fields.pop("remark")), **fields)


def _convert_eigenfunction(fields: Fields) -> Fields:
    return _build_object("eigenfunction", clauses=_parse_domain(fields.pop("domain")), **fields)


def _parse_domain(text: str) -> tuple[tuple[str, str], ...]:
    """Split a domain's description into (kind, text) clauses."""
    clauses = []
    for part in text.split(", and "):
        if part.startswith("where ") and not part.startswith("where its image"):
            clauses.append(("condition", part.removeprefix("where ")))
        elif part not in ("", "everywhere"):
            clauses.append(("region" if part.startswith(("in ", "on ", "near ")) else "note", part))
    return tuple(clauses)


# For each tag whose fields changed in more than their names, what builds the version 2 object.
CONVERTERS: dict[str, Callable[[Fields], Fields]] = {
    "koopman_model": _convert_model,
    "basins": _convert_basins,
    "snapshot_pairs": _convert_pairs,
    "chart": _convert_chart,
    "rate_pair": _convert_rate_pair,
    "bijection": _convert_bijection,
    "eigenfunction": _convert_eigenfunction,
}
