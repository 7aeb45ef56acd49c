"""The OpenAPI 3.1 document of a served model."""

from typing import Any

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.serving.http.invocations import MAX_BODY_BYTES, MAX_EXPLAINED_ROWS
from pipeline.serving.input_columns import InputDescription, build_example_row, describe_inputs
from pipeline.serving.loaded_model import LoadedModel

type Schema = dict[str, Any]

ERROR_DESCRIPTIONS = {
    "400": "A malformed body, an invalid option, a missing column, or a value of the wrong type.",
    "401": "The server has a token, and the request does not send it.",
    "403": "The server has no token, and the Host or Origin header is not allowed.",
    "408": "The upload of the body stalled.",
    "413": f"A body of more than {MAX_BODY_BYTES // 10**6} MB, or more than {MAX_EXPLAINED_ROWS:,} rows to explain.",
    "415": "An unsupported content type, or text that is not UTF-8.",
}
_OUTPUTS = {
    "prediction": ("number", "The predicted {target}."),
    "lower": ("number", "The lower end of the prediction interval."),
    "upper": ("number", "The upper end of the prediction interval."),
    "warnings": ("string", "Reasons to distrust this row's prediction, separated by semicolons; empty if none."),
}


def build_openapi_document(model: LoadedModel, has_token: bool) -> Schema:
    """Return the document of a server of `model`. With `has_token`, it declares bearer authentication."""
    targets = ", ".join(member.target for member in model.members)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": model.name,
            "version": ",".join(str(member.version) for member in model.members),
            "description": f"Predicts {targets}, in MLflow's scoring protocol.",
        },
        "paths": {
            "/invocations": {"post": _describe_invocation(model)},
            "/health": {"get": _describe_text_endpoint("getHealth", "The server is ready.") | {"security": []}},
            "/metrics": {
                "get": _describe_text_endpoint("getMetrics", "Metrics in Prometheus's text format.", "401", "403")
            },
        },
        "security": [{"token": []}] if has_token else [],
        "components": {
            "schemas": _build_schemas(model),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def describe_outputs(model: LoadedModel) -> dict[str, Schema]:
    """Return the schema of each column that every output row of `model` has."""
    return {
        model.get_output_name(name, member): {"type": json_type, "description": text.format(target=member.target)}
        for member in model.members
        for name, (json_type, text) in _OUTPUTS.items()
    }


def _describe_invocation(model: LoadedModel) -> Schema:
    json_body = {
        "schema": {"oneOf": [_make_reference("RecordsRequest"), _make_reference("SplitRequest")]},
        "example": {"dataframe_records": [build_example_row(model)]},
    }
    responses = {"200": ("One output row for each input row, in order.", "Predictions")}
    responses |= {status: (description, "Error") for status, description in ERROR_DESCRIPTIONS.items()}
    return {
        "operationId": "predict",
        "summary": "Score rows",
        "parameters": [{"name": name, "in": "query", "schema": s} for name, s in _describe_options(model).items()],
        "requestBody": {
            "required": True,
            "content": {
                "application/json": json_body,
                "text/csv": {"schema": {"type": "string", "description": "A header, and a line for each row."}},
                "application/vnd.apache.parquet": {"schema": {"type": "string", "format": "binary"}},
            },
        },
        "responses": {
            status: {"description": description, "content": {"application/json": {"schema": _make_reference(name)}}}
            for status, (description, name) in responses.items()
        },
    }


def _describe_text_endpoint(operation_id: str, description: str, *error_statuses: str) -> Schema:
    response = {"description": description, "content": {"text/plain": {"schema": {"type": "string"}}}}
    errors = {status: {"description": ERROR_DESCRIPTIONS[status]} for status in error_statuses}
    return {"operationId": operation_id, "responses": {"200": response, **errors}}


def _describe_options(model: LoadedModel) -> dict[str, Schema]:
    max_level = min(float(member.model.intervals.levels[-1]) for member in model.members)
    level = {"type": "number", "exclusiveMinimum": 0, "maximum": max_level}
    return {
        "level": level | {"description": f"The coverage of the intervals; by default {DEFAULT_LEVEL}."},
        "explain": {"type": "boolean", "description": "Add `base` and an `effect_COLUMN` for each input column."},
    }


def _build_schemas(model: LoadedModel) -> dict[str, Schema]:
    params = {"params": _make_reference("Options")}
    split_table = {
        "columns": _make_array({"type": "string"}),
        "data": _make_array(_make_array({"type": ["number", "string", "null"]})),
    }
    version: Schema = {"type": "integer"}
    if not isinstance(model.version, int):
        version = _make_object(dict.fromkeys(model.version, version))
    return {
        "Row": _make_object({column.name: _describe_input(column) for column in describe_inputs(model)}),
        "Options": _make_object({}, _describe_options(model)) | {"additionalProperties": False},
        "RecordsRequest": _make_object(
            {"dataframe_records": _make_array(_make_reference("Row")) | {"minItems": 1}}, params
        ),
        "SplitRequest": _make_object({"dataframe_split": _make_object(split_table)}, params),
        # The additional properties are those of `explain`.
        "Prediction": _make_object(describe_outputs(model)) | {"additionalProperties": True},
        "Predictions": _make_object(
            {"predictions": _make_array(_make_reference("Prediction")), "model_version": version}
        ),
        "Error": _make_object({"error_code": {"type": "string"}, "message": {"type": "string"}}),
    }


def _describe_input(column: InputDescription) -> Schema:
    """Return the schema of `column`. Its categories are `examples`, since an `enum` would forbid unseen ones."""
    json_type = "number" if column.role == "number" else "string"
    return {
        **({"type": json_type, "exclusiveMinimum": 0} if column.is_exposure else {"type": [json_type, "null"]}),
        "description": column.summary,
        "examples": list(column.categories) or [column.example],
    }


def _make_object(required: dict[str, Schema], optional: dict[str, Schema] | None = None) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _make_array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _make_reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}
