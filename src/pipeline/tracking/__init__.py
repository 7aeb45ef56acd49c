"""The only importer of MLflow: the store, runs, model packaging and the registry."""

from pipeline.utils.environment import configure_library_defaults

configure_library_defaults()
