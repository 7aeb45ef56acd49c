"""One thin Prefect task for each stage. `flows/` chains them."""

from pipeline.utils.environment import configure_library_defaults

configure_library_defaults()
