"""The ASGI application: its routes, access control, error responses and request metrics."""

import time
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from pipeline.errors import InputError, PipelineError
from pipeline.serving.http.access import AccessPolicy
from pipeline.serving.http.invocations import InvocationHandler
from pipeline.serving.http.metrics import ServerMetrics
from pipeline.serving.http.openapi import build_openapi_document
from pipeline.serving.loaded_model import LoadedModel
lazy from pipeline.serving.http.docs_page import render_docs_page, render_token_page

_MLFLOW_PROTOCOL_VERSION = "3.19.0"
_MAX_MESSAGE_LENGTH = 1_000
_CLIENT_CLOSED_REQUEST = 499  # nginx's status; it appears only in the metrics
_HEALTH_PATHS = ("/health", "/ping")
_PATHS = ("/invocations", "/docs", "/openapi.json", "/metrics", "/version", *_HEALTH_PATHS)
_ERROR_CODES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "ENDPOINT_NOT_FOUND", 500: "INTERNAL_ERROR"}


@dataclass
class ServedModel:
    """The model that new requests get. Another thread may replace it at any time."""

    current: LoadedModel

    def start_updates(self) -> None:
        """Start to keep `current` up to date. A fixed model has no updates."""


class ScoringApp:
    def __init__(self, served: ServedModel, policy: AccessPolicy) -> None:
        self._served, self._policy, self._metrics = served, policy, ServerMetrics()
        self._invocations = InvocationHandler(self._metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, path, status = time.perf_counter(), scope["path"], 500
        try:
            response = await self._build_response(Request(scope, receive), path)
            status = response.status_code
        finally:
            # Arbitrary paths would create unboundedly many time series.
            self._metrics.record_request(path if path in _PATHS else "other", status, time.perf_counter() - start_time)
        await response(scope, receive, send)

    async def _build_response(self, request: Request, path: str) -> Response:
        if path not in _HEALTH_PATHS and (rejection := self._policy.find_rejection(request.headers)):
            status, message = rejection
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            if status == 401 and path == "/docs":
                return HTMLResponse(render_token_page(), status, headers)
            return _build_error_response(status, message, headers)
        if path not in _PATHS:
            return _build_error_response(404, f"No such path. The paths are {', '.join(_PATHS)}.")
        methods = ("POST",) if path == "/invocations" else ("GET", "HEAD")
        if request.method not in methods:
            return _build_error_response(405, f"{path} takes {methods[0]} requests.", {"Allow": ", ".join(methods)})
        model = self._served.current  # Read once, so that the header names the version that predicted.
        match path:
            case "/invocations":
                return await self._handle_invocation(request, model)
            case "/docs":
                return HTMLResponse(render_docs_page(model, bool(self._policy.token)))
            case "/openapi.json":
                return JSONResponse(build_openapi_document(model, bool(self._policy.token)))
            case "/metrics":
                return Response(self._metrics.render_text(model), media_type=CONTENT_TYPE_LATEST)
            case "/version":
                return PlainTextResponse(_MLFLOW_PROTOCOL_VERSION)
        return PlainTextResponse("\n")

    async def _handle_invocation(self, request: Request, model: LoadedModel) -> Response:
        try:
            response = await self._invocations.build_response(request, model)
        except InputError as error:
            response = _build_error_response(400, str(error))
        except PipelineError as error:  # such as a custom estimator that fails
            response = _build_error_response(500, str(error))
        except HTTPException as error:
            response = _build_error_response(error.status_code, error.detail)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_CLOSED_REQUEST)
        response.headers["X-Model-Version"] = ",".join(str(member.version) for member in model.members)
        return response


def _build_error_response(status: int, message: str, headers: dict[str, Any] | None = None) -> Response:
    text = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()  # JSON can carry lone surrogates.
    error_code = _ERROR_CODES.get(status, "INVALID_PARAMETER_VALUE")
    return JSONResponse({"error_code": error_code, "message": text}, status, headers)
