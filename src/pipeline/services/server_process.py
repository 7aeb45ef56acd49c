"""The entry point of a server's process: python -m pipeline.services.server_process prefect|mlflow PORT."""

import sys
from typing import Any

from pipeline.services.asgi import run_app
from pipeline.services.prefect_internals import create_server_app
from pipeline.services.subprocesses import exit_with_parent
from pipeline.utils.environment import disable_garbage_collection
from pipeline.utils.sockets import bind_port


def _create_mlflow_app() -> Any:
    from pipeline.tracking.internals import create_ui_app
    from pipeline.tracking.store import open_store

    open_store()  # This updates the artifact paths of a home that was moved or copied.
    return create_ui_app()


if __name__ == "__main__":
    server_name, port = sys.argv[1:]
    exit_with_parent()
    with disable_garbage_collection():
        app = {"prefect": create_server_app, "mlflow": _create_mlflow_app}[server_name]()
    run_app(app, bind_port(int(port), f"--{server_name}-port"))
