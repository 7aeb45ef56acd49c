"""The Prefect flows and their deployments."""

from pathlib import Path

from pipeline.utils.environment import configure_library_defaults

ABALONE = Path(__file__).with_name("abalone.toml")

configure_library_defaults()
