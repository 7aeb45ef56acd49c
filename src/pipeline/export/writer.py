"""Writing an export directory."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import jinja2
import pandas as pd

from pipeline.errors import InputError
from pipeline.export.raw_values import describe_raw_values
from pipeline.export.requirements import iterate_custom_estimators, list_requirements
from pipeline.model.estimator_files import get_distributions, get_package
from pipeline.serving.exported_model import MODEL_DIRECTORY, is_export, load_export, save_model_files
from pipeline.serving.input_columns import build_example_row, describe_inputs
from pipeline.serving.loaded_model import LoadedModel
from pipeline.utils.bundled_code import copy_code
from pipeline.utils.files import translate_disk_full

# Not the export's root, where the copy would shadow the installed package for a Python process started there.
_CODE_DIRECTORY = "runtime"
_ENTRY_MODULE = "pipeline.serving.export_scripts"


@translate_disk_full()
def write_export(model: LoadedModel, directory: Path) -> None:
    """Write `model` to `directory`. In an earlier export, files that the user has added are kept."""
    check_output_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=directory) as temporary_directory:
        staged, replaced = Path(temporary_directory, "staged"), Path(temporary_directory)
        _write_files(model, staged)
        load_export(staged)
        # The manifest comes first, so that the directory is recognized as an export if this loop is interrupted.
        for path in sorted(staged.iterdir(), key=lambda path: path.name != MODEL_DIRECTORY):
            if os.path.lexists(target := directory / path.name):
                target.rename(replaced / path.name)
            path.rename(target)


def check_output_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is absent, empty or an export."""
    if not directory.exists() or is_export(directory):
        return
    if not directory.is_dir():
        raise InputError(f"`--output {directory}` is a file. Name a directory.")
    if any(not path.name.startswith((".export-", ".git")) for path in directory.iterdir()):
        raise InputError(f"`--output {directory}` holds other files. Name a new or empty directory, or an export.")


def find_unpackaged_modules(model: LoadedModel) -> list[str]:
    """Return the modules of the custom estimators in `model` that no installed distribution provides."""
    return sorted({get_package(item) for item in iterate_custom_estimators(model) if not get_distributions(item)})


def _write_files(model: LoadedModel, directory: Path) -> None:
    requirements, example = list_requirements(model), build_example_row(model)
    save_model_files(model, requirements, directory)
    copy_code(_ENTRY_MODULE, directory / _CODE_DIRECTORY / "pipeline")
    (directory / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))
    request = json.dumps({"dataframe_records": [example]}, indent=2, ensure_ascii=False)
    (directory / "example.json").write_text(f"{request}\n")
    pd.DataFrame([example]).to_parquet(directory / "example.parquet", index=False)
    _render_templates(model, directory)


def _render_templates(model: LoadedModel, directory: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters["code"] = _format_code_span
    context = {
        "model": model,
        "inputs": describe_inputs(model),
        "raw_values": describe_raw_values(model),
        "can_explain": all(member.model.background for member in model.members),
        "can_forecast": all(
            (plan := member.model.forecast_plan) and not plan.required_columns for member in model.members
        ),
        "trusted_packages": sorted(set(map(get_package, iterate_custom_estimators(model)))),
        "unpackaged_modules": find_unpackaged_modules(model),
        "python_version": f"{sys.version_info.major}.{sys.version_info.minor}",
    }
    for file_name, template_name in {
        "README.md": "README.md",
        "Dockerfile": "Dockerfile",
        "predict.py": "script.py",
        "serve.py": "script.py",
        f"{_CODE_DIRECTORY}/pipeline/__init__.py": "package.py",
    }.items():
        text = templates.get_template(f"{template_name}.jinja").render(context, command=Path(file_name).stem)
        (directory / file_name).write_text(text)


def _format_code_span(text: str) -> str:
    """Return `text` as a Markdown code span that is valid in a table cell."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text.replace('|', r'\|')}{padding}{fence}"
