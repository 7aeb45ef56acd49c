"""Settings as a run stores them: a TOML file that holds all of them, and flat params for those that apply."""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import tomli_w

from pipeline.config.loading import NULL, PROVENANCE_TABLE
from pipeline.config.settings import Settings
from pipeline.utils.environment import redact_secrets
from pipeline.utils.uris import is_url

MASK = "***"
_SECRET_PARAMETER = re.compile(r"(password|secret|token|credentials?|(api|access|private|secret)_?key)$", re.IGNORECASE)
_EXCLUDED: Any = {"operations": {"notify"}}  # a secret
_COLUMN_TABLES = {"roles", "monotone", "bands"}  # Their keys are column names, which need not be valid as MLflow keys.
# The condition on the params under which a setting, or a table of settings, has an effect on a training run.
_CONDITIONS: dict[tuple[str, ...], Callable[[Mapping[str, str]], bool]] = {
    ("refresh", "cache_if_down", "uci_url", "uci_timeout"): lambda params: params["source"].lower().startswith("uci:"),
    ("synthetic",): lambda params: params["source"].lower().startswith("synthetic:"),
    ("quantile",): lambda params: params["metric"] == "quantile",
    ("tweedie_power",): lambda params: params["metric"] == "tweedie",
    ("search", "reuse_search"): lambda params: "torch" in params["families"],
    ("contamination",): lambda params: params["outliers"] == "auto" or "lof" in params["outliers"],
    ("iqr_factor",): lambda params: params["outliers"] == "auto" or "iqr" in params["outliers"],
    ("test_size",): lambda params: "test_source" not in params,
    ("cron", "timezone", "run_timeout", "score", "monitor"): lambda _: False,
}


def format_config(settings: Settings, provenance: Mapping[str, Any]) -> str:
    """Return every setting, defaults included, as TOML. `provenance.masked` lists the values that were replaced."""
    values = settings.model_dump(exclude_none=True, exclude=_EXCLUDED)
    if bounds := values.get("bounds"):
        values["bounds"] = [
            sign * math.inf if bound is None else bound for sign, bound in zip((-1, 1), bounds, strict=True)
        ]
    masked_paths: list[tuple[str | int, ...]] = []
    document = _convert_value(values, (), masked_paths)
    known_provenance = {key: value for key, value in provenance.items() if value is not None}
    return tomli_w.dumps({**document, PROVENANCE_TABLE: {**known_provenance, "masked": masked_paths}})


def mask_secret_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return an estimator's constructor `parameters` with each credential replaced by `MASK`."""
    return {name: MASK if _is_secret(name, value) else value for name, value in parameters.items()}


def _is_secret(parameter_name: object, value: object) -> bool:
    return isinstance(value, str) and bool(_SECRET_PARAMETER.search(str(parameter_name)))


def _convert_value(value: Any, path: tuple[str | int, ...], masked_paths: list[tuple[str | int, ...]]) -> Any:
    """Return `value` in TOML's types. Mask a secret or a value that TOML cannot hold, and append its `path`."""
    converted = MASK
    match value:
        case None:
            return NULL
        case bool() | int() | float():
            return value
        case list() | tuple():
            return [_convert_value(item, (*path, index), masked_paths) for index, item in enumerate(value)]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _convert_value(item, (*path, key), masked_paths) for key, item in value.items()}
        case str() if not (path[0] == "estimators" and _is_secret(path[-1], value)):
            converted = value if is_url(value) and MASK in value else redact_secrets(value)
            if converted == value:
                return value
    masked_paths.append(path)
    return converted


def flatten_settings(settings: Settings) -> dict[str, str]:
    """Return the settings that apply as MLflow params: strings, with a dotted name for each key of a table."""
    values = settings.model_dump(mode="json", exclude_none=True, exclude=_EXCLUDED)
    for spec in values["estimators"].values():
        spec["params"] = mask_secret_parameters(spec["params"])
    return select_applicable_params(_flatten_values(values))


def select_applicable_params(params: Mapping[str, str]) -> dict[str, str]:
    """Return `params` without those that are empty, or that the other settings leave without effect."""
    resolved = {**get_default_params(), **params}
    inapplicable = {name for names, applies in _CONDITIONS.items() if not applies(resolved) for name in names}
    return {
        name: value
        for name, value in params.items()
        if name.partition(".")[0] not in inapplicable and value not in {"[]", "{}"}
    }


@cache
def get_default_params() -> dict[str, str]:
    """Return the param of each setting that has a default other than None."""
    values = Settings.model_validate({"source": "table"}).model_dump(mode="json", exclude_none=True)
    return _flatten_values(values)


def _flatten_values(values: Mapping[str, Any]) -> dict[str, str]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_table = isinstance(value, dict) and name not in _COLUMN_TABLES
        flat |= {f"{name}.{key}": item for key, item in value.items()} if is_table else {name: value}
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for name, value in flat.items()
    }
