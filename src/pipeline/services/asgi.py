"""Serving an ASGI app on loopback, to local clients and same-origin pages only."""

import socket
from typing import Any

import uvicorn


def run_app(app: Any, listener: socket.socket) -> None:
    """Serve `app` on `listener` until the process receives a termination signal."""
    # asyncio sets this only on sockets that it opened; without it, each response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    restricted_app = _restrict_to_same_origin(app, listener.getsockname()[1])
    config = uvicorn.Config(restricted_app, log_level="warning", lifespan="on", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


def _restrict_to_same_origin(app: Any, port: int) -> Any:
    """Wrap `app` to reject foreign Origin and Host headers: Prefect allows any origin, and MLflow any local one."""
    allowed_hosts = {f"{host}:{port}".encode() for host in ("127.0.0.1", "localhost")}

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope.get("headers", ()))
        host, origin = headers.get(b"host"), headers.get(b"origin")
        if scope["type"] == "lifespan" or (host in allowed_hosts and origin in (None, b"http://%s" % host)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body", "body": b"The Host or Origin header is not allowed."})

    return handle_request
