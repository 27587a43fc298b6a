"""The rules of the zoo's metadata schema, restated so that checking them needs no network."""

from typing import Any

NAME = "meta_schema_20240725.json"


def build_typed_properties(**names_by_type: str) -> dict[str, Any]:
    return {name: {"type": json_type} for json_type, names in names_by_type.items() for name in names.split()}


def build_array_schema(*types: str) -> dict[str, Any]:
    return {"type": "array", "items": {"type": list(types)}}


# An input or output is a tensor, described by these keys, or a plain value.
ARGUMENT = {
    "type": ["object", "number", "string", "boolean"],
    "required": ["type", "format", "num_channels", "spatial_shape", "dtype", "value_range"],
    "properties": {
        **build_typed_properties(
            string="type format dtype", integer="num_channels", boolean="is_patch_data", object="channel_def"
        ),
        "spatial_shape": build_array_schema("string", "integer"),
        "value_range": build_array_schema("number"),
    },
}
NETWORK = {
    "type": "object",
    "required": ["inputs", "outputs"],
    "properties": {
        name: {"type": "object", "additionalProperties": ARGUMENT}
        for name in ("inputs", "outputs", "post_processed_outputs")
    },
}
REQUIRED = build_typed_properties(
    string="schema version monai_version pytorch_version numpy_version task description authors copyright",
    object="required_packages_version network_data_format",
)
OPTIONAL = build_typed_properties(
    string="data_source data_type image_classes label_classes pred_classes intended_use",
    object="changelog eval_metrics supported_apps",
)
SCHEMA = {
    "type": "object",
    "required": list(REQUIRED),
    "properties": REQUIRED | OPTIONAL | {"references": build_array_schema("string")},
    "patternProperties": {r"^\w+_data_format$": NETWORK},
}
