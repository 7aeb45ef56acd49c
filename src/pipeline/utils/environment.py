"""Environment variables: the home directory, the tracking URI and telemetry; and the redaction of secrets."""

import atexit
import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The libraries read these at import.
_LIBRARY_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}
_COLLECTION_THRESHOLD = 50_000  # new container objects; a library that is imported late creates about a million
_URI = re.compile(r"[A-Za-z][\w+.-]{0,40}://(?:(?!\w://)\S)+")
# Passwords are often unescaped, so one extends to the last "@" before the query, or else to its first "@".
_PASSWORD = re.compile(r"[\w+.-]+://[^:/?\[]*:((?:(?!\?\w+=).)+|[^@]+)@", re.DOTALL)
_PORT_AND_QUERY = re.compile(r"(?:\d+|\$\{\w+\})(?:/[^?]*)?\?\w+=")
_HTTP_HOST_AND_PORT = re.compile(r"https?://(?:localhost|[\w-]+\.[\w.-]+):\d+[/?]", re.IGNORECASE)
_URI_SECRET = re.compile(
    r"([?&;](?:[\w-]*(?:password|token|secret|signature|credential|key)|pwd|passwd|sig|auth)=)"
    r"(?!\$\{\w+\}(?![^\s&;.,:'\"]))[^\s&;'\"]+"  # A variable's name is not a secret.
    r"|(\b(?:3B)?PWD%3D)(?:(?!%3B)[^\s&])+",  # as in an escaped ODBC string
    re.IGNORECASE,
)


def find_checkout() -> Path | None:
    """Return the repository root, or None if the package is installed outside a checkout."""
    root = Path(__file__).resolve().parents[3]
    return root if (root / "pyproject.toml").is_file() and (root / "flows").is_dir() else None


def get_home() -> Path:
    configured_home = os.environ.get("PIPELINE_HOME")
    return (
        Path(configured_home).expanduser().resolve() if configured_home else (find_checkout() or Path.cwd()) / "mlflow"
    )


def ensure_home_directory(name: str) -> Path:
    """Create and return the home's subdirectory `name`. A new home has mode 0700, since it holds user data."""
    get_home().mkdir(0o700, parents=True, exist_ok=True)
    if get_home().parent == find_checkout() and [path.name for path in get_home().iterdir()] == ["README.md"]:
        get_home().chmod(0o700)  # Git created this directory, and it is still unused.
    (get_home() / name).mkdir(exist_ok=True)
    return get_home() / name


def get_tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{get_home() / 'mlflow.db'}"


def is_offline() -> bool:
    return os.environ.get("PIPELINE_OFFLINE", "").lower() not in {"", "0", "false", "no"}


def configure_library_defaults() -> None:
    """Disable telemetry and verbose logging, except where the user has set the environment variable."""
    for name, value in _LIBRARY_DEFAULTS.items():
        os.environ.setdefault(name, value)


def find_password(uri: str) -> re.Match[str] | None:
    """Return a match whose group 1 is the password of `uri`. `me:4/xyz@db` has one; `db:5432/x?user=a@b` has none."""
    match = _PASSWORD.match(uri)
    return None if not match or _PORT_AND_QUERY.match(match[1]) or _HTTP_HOST_AND_PORT.match(uri) else match


def replace_password(uri: str, replacement: str = "***") -> str:
    match = find_password(uri)
    return f"{uri[: match.start(1)]}{replacement}{uri[match.end(1) :]}" if match else uri


def redact_secrets(text: str) -> str:
    return _URI_SECRET.sub(r"\1\2***", _URI.sub(lambda uri: replace_password(uri[0]), text))


def reduce_garbage_collection() -> None:
    """Collect less often, and not at exit, where it takes seconds. Only for a process that this package owns."""
    gc.set_threshold(_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable the collector for imports, whose millions of long-lived objects it would scan repeatedly."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
