"""The documentation page of a served model: one HTML file that loads nothing from elsewhere."""

import json
from pathlib import Path

import jinja2

from pipeline.config.job_settings import DEFAULT_LEVEL
from pipeline.serving.http.openapi import ERROR_DESCRIPTIONS, describe_outputs
from pipeline.serving.input_columns import build_example_row, describe_inputs
from pipeline.serving.loaded_model import LoadedModel

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def render_docs_page(model: LoadedModel, has_token: bool) -> str:
    return _TEMPLATES.get_template("docs.html").render(
        model=model,
        has_token=has_token,
        inputs=describe_inputs(model),
        outputs=describe_outputs(model),
        errors=ERROR_DESCRIPTIONS,
        default_level=DEFAULT_LEVEL,
        example=json.dumps({"dataframe_records": [build_example_row(model)]}, indent=2, ensure_ascii=False),
    )


def render_token_page() -> str:
    """Return a page that fetches the documentation with a token, which a browser's navigation cannot send."""
    return _TEMPLATES.get_template("token.html").render()
