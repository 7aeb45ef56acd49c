"""The URLs of pages in MLflow's UI."""

import os
from urllib.parse import quote, urlsplit

from pipeline.utils.environment import get_tracking_uri


def get_ui_url() -> str:
    """Return the base URL of the UI, without credentials."""
    default_url = get_tracking_uri() if get_tracking_uri().startswith("http") else "http://127.0.0.1:5000"
    parts = urlsplit(os.environ.get("PIPELINE_MLFLOW_UI_URL") or default_url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")


def get_runs_url(experiment: str) -> str:
    return _build_page_url(f"experiments/{experiment}/runs")


def get_run_url(experiment: str, run_id: str) -> str:
    return _build_page_url(f"experiments/{experiment}/runs/{run_id}")


def get_report_url(experiment: str, run_id: str) -> str:
    return _build_page_url(f"experiments/{experiment}/runs/{run_id}/artifacts/report.html")


def get_version_url(name: str, version: int) -> str:
    return _build_page_url(f"models/{quote(name)}/versions/{version}")


def _build_page_url(path: str) -> str:
    return f"{get_ui_url()}/#/{path}?workflowType=machine_learning"  # Without it, the menus are those for GenAI.
