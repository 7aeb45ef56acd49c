"""Ports on loopback."""

from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from pipeline.utils.sockets import bind_port


def get_local_url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def is_responding(port: int, path: str) -> bool:
    """Return whether a GET request for `path` on `port` returns status 200."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def find_free_port() -> int:
    with bind_port(0) as listener:
        return int(listener.getsockname()[1])
