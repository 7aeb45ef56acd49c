"""The handler of POST /invocations, in MLflow's scoring protocol."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from typing import Any

import pandas as pd
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from pipeline.config.job_settings import PredictOptions
from pipeline.config.loading import validate_section
from pipeline.serving import request_parsing
from pipeline.serving.http.batching import Record, RowBatcher, extract_batchable_record
from pipeline.serving.http.metrics import ServerMetrics
from pipeline.serving.loaded_model import LoadedModel
from pipeline.utils.cancellation import cancel_event, raise_if_cancelled

MAX_BODY_BYTES = 16_000_000
MAX_EXPLAINED_ROWS = 1_000  # per request, since each row takes thousands of predictions
_MAX_CONCURRENT_EXPLANATIONS = 2  # of several rows; bounds their memory and their part of the CPU time
_MAX_INLINE_BYTES = 65_536  # A larger JSON body is decoded in a thread.
_BODY_IDLE_TIMEOUT_SECONDS = 30  # A stalled upload would otherwise block the shutdown.
_JSON = "application/json"

_PARSERS: dict[str, Callable[[Any, Sequence[request_parsing.InputColumn]], pd.DataFrame]] = {
    _JSON: request_parsing.parse_json_rows,
    "text/csv": request_parsing.parse_csv_rows,
    "application/vnd.apache.parquet": request_parsing.parse_parquet_rows,
}


class InvocationHandler:
    def __init__(self, metrics: ServerMetrics) -> None:
        self._metrics, self._batcher = metrics, RowBatcher()
        self._explanation_slots = asyncio.Semaphore(_MAX_CONCURRENT_EXPLANATIONS)

    async def build_response(self, request: Request, model: LoadedModel) -> Response:
        """Return the predictions of `model` for the rows in `request`."""
        media_type = _get_media_type(request)
        content: Any = await _read_body(request)
        if media_type == _JSON:
            is_small, parse_json = len(content) <= _MAX_INLINE_BYTES, request_parsing.parse_json
            content = parse_json(content) if is_small else await run_in_threadpool(parse_json, content)
        options = _parse_options(request.query_params, content)
        model.check_options(options.level, options.explain)
        if not options.explain and (record := extract_batchable_record(content, model)):
            return self._render(model, [await self._batcher.predict_record(model, record, options.level)])
        rows = await run_in_threadpool(_PARSERS[media_type], content, model.columns)
        if options.explain and len(rows) > MAX_EXPLAINED_ROWS:
            raise HTTPException(413, f"With `explain`, the limit is {MAX_EXPLAINED_ROWS:,} rows. Send fewer rows.")
        return await self._predict_until_disconnect(request, model, rows, options)

    async def _predict_until_disconnect(
        self, request: Request, model: LoadedModel, rows: pd.DataFrame, options: PredictOptions
    ) -> Response:
        def predict_rows() -> Response:
            raise_if_cancelled()
            return self._render(model, model.predict(rows, options.level, options.explain).to_dict("records"))

        is_disconnected = threading.Event()
        disconnect = asyncio.ensure_future(request.receive())  # After the body, the only ASGI message is a disconnect.
        disconnect.add_done_callback(lambda _: is_disconnected.set())
        try:
            async with self._explanation_slots if options.explain and len(rows) > 1 else nullcontext():
                with cancel_event.set(is_disconnected):
                    return await run_in_threadpool(predict_rows)
        except CancelledError:
            raise ClientDisconnect from None
        finally:
            disconnect.cancel()

    def _render(self, model: LoadedModel, predictions: list[Record]) -> Response:
        self._metrics.record_rows(model, predictions)
        return JSONResponse({"predictions": predictions, "model_version": model.version})


def _get_media_type(request: Request) -> str:
    media_type, _, parameters = request.headers.get("content-type", "").lower().partition(";")
    if media_type.strip() not in _PARSERS or ("charset" in parameters and "utf-8" not in parameters):
        raise HTTPException(415, f"Content-Type must be one of {', '.join(_PARSERS)}, with text in UTF-8.")
    return media_type.strip()


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_IDLE_TIMEOUT_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"The request body exceeds {MAX_BODY_BYTES // 10**6} MB. Send fewer rows.")
                timeout.reschedule(asyncio.get_running_loop().time() + _BODY_IDLE_TIMEOUT_SECONDS)
    except TimeoutError:
        raise HTTPException(408, f"No part of the request body arrived for {_BODY_IDLE_TIMEOUT_SECONDS} s.") from None
    return bytes(body)


def _parse_options(query: Mapping[str, str], content: Any) -> PredictOptions:
    """Return the options in the JSON `params` of `content` or, as for CSV, in `query`."""
    query_options = {name: query[name] for name in PredictOptions.model_fields if name in query}
    return validate_section(PredictOptions, query_options | request_parsing.get_request_params(content))
