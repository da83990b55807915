"""The HTTP interface."""

import asyncio
import hashlib
import logging
import time
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any

import anyio
from fastapi import Body, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import FastAPIDeprecationWarning, RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline
from pydantic import FailFast

from ppm_lightning.console import format_message
from ppm_lightning.errors import UserError
from ppm_lightning.report.worklist import content
from ppm_lightning.report.worklist.page import render_worklist, to_json
from ppm_lightning.serve.auth import HEALTH_PATH, AuthMiddleware, is_authorized
from ppm_lightning.serve.schemas import (
    MAX_CHARACTERS,
    CaseEvent,
    DeleteResponse,
    ErrorResponse,
    Event,
    Row,
    WriteResponse,
    to_rows,
)
from ppm_lightning.serve.service import Service
from ppm_lightning.serve.store import StorageError
from ppm_lightning.serve.stored_log import export_events
from ppm_lightning.serve.webhook import Webhook

MAX_BYTES, MAX_EVENTS = 8 * 2**20, 10_000
WRITE_QUEUE_TIMEOUT_SECONDS = 20
REFRESH_INTERVAL_SECONDS = 1
_DESCRIPTION = (
    "Stores events as they happen, and predicts how their cases continue. "
    f"A request may hold {MAX_EVENTS:,} events and {MAX_BYTES // 2**20} MiB."
)
_CASE_NOT_FOUND = "No event of this case is stored."
_NOT_FOUND_RESPONSE: dict[int | str, dict[str, Any]] = {404: {"model": ErrorResponse}}
_LOGGER = logging.getLogger(__name__)

Wait = Annotated[bool, Query(description="With false, the last seconds' events of other cases may be left out.")]


def create_app(
    service: Service, title: str, token: str | None, local_hosts: list[str], webhook: Webhook | None = None
) -> FastAPI:
    """Without a `token`, only requests whose Host header is in `local_hosts` are accepted."""

    @asynccontextmanager
    async def run_background_tasks(_: FastAPI) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_refresh_periodically, service)
            if webhook:
                tasks.start_soon(webhook.run)
            yield
            tasks.cancel_scope.cancel()

    # fastapi-offline passes deprecated arguments to FastAPI, which would be reported at every start.
    with warnings.catch_warnings(action="ignore", category=FastAPIDeprecationWarning):
        app = FastAPIOffline(
            title="ppm serve",
            description=_DESCRIPTION,
            redoc_url=None,
            max_body_size=MAX_BYTES,
            swagger_ui_parameters={"validatorUrl": None},
            responses={422: {"model": ErrorResponse}, 503: {"model": ErrorResponse}},
            exception_handlers={RequestValidationError: _handle_validation_error, UserError: _handle_user_error},
            lifespan=run_background_tasks,
        )
    app.add_middleware(GZipMiddleware, minimum_size=2**16, compresslevel=1)
    app.add_middleware(AuthMiddleware, token=token)
    if token is None:  # Prevents DNS rebinding.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=local_hosts)
    _add_event_routes(app, service)
    _add_prediction_routes(app, service)
    _add_worklist_routes(app, service, title, webhook)

    @app.get(HEALTH_PATH)
    def get_health(request: Request) -> dict[str, Any]:
        """200 while the database responds, and else 503. Without the token, the response has only the status."""
        is_trusted = is_authorized(request.headers, token)
        try:
            with service.store.open_reader() as reader:
                if not is_trusted:
                    reader.get_revision()
                    return {"status": "ok"}
                event_count = reader.count_events()
            service.reload_model(blocking=False)
            alarms = webhook and {"pending_alarms": webhook.outbox.count_pending(), "webhook_problem": webhook.problem}
        except StorageError as error:
            raise HTTPException(503, str(error) if is_trusted else None) from error
        model = {"model": service.deployment.model.name, "model_problem": service.model_problem}
        return {"status": "ok", "events": event_count, **model, **(alarms or {})}

    return app


async def _refresh_periodically(service: Service) -> None:
    """Update the index, so that `wait=false` is recent and other requests have few changes to apply."""
    limiter = anyio.CapacityLimiter(1)
    while True:
        await asyncio.sleep(REFRESH_INTERVAL_SECONDS)
        try:
            with suppress(UserError):  # The next request reports it.
                await anyio.to_thread.run_sync(lambda: service.get_deployment().update(), limiter=limiter)
        except Exception:
            _LOGGER.exception("The background refresh has failed.")


def _add_event_routes(app: FastAPI, service: Service) -> None:
    # Writes queue for their own thread. In the shared pool, those that wait for a lock would starve the reads.
    limiter = anyio.CapacityLimiter(1)

    async def run_write[Result](write: Callable[[], Result]) -> Result:
        deadline = time.monotonic() + WRITE_QUEUE_TIMEOUT_SECONDS

        def run_before_deadline() -> Result:
            if time.monotonic() > deadline:
                raise StorageError(f"The request has waited {WRITE_QUEUE_TIMEOUT_SECONDS} s for other writes.")
            return write()

        try:
            return await anyio.to_thread.run_sync(run_before_deadline, limiter=limiter)
        except StorageError:
            raise
        except UserError as error:
            raise HTTPException(422, format_message(f"{error} Nothing was stored.")) from error

    def write_batch(batch: list[Event] | list[CaseEvent], case_id: str | None = None) -> WriteResponse:
        counts, warnings = service.write_batch([event.model_dump(exclude_unset=True) for event in batch], case_id)
        return WriteResponse(received=len(batch), **vars(counts), warnings=warnings)

    @app.post("/events", response_model_exclude_defaults=True)
    async def post_events(batch: Annotated[list[Event], FailFast(), Body(max_length=MAX_EVENTS)]) -> WriteResponse:
        """Store all of the events, or none. An event that is already stored is updated with the values sent."""
        return await run_write(lambda: write_batch(batch))

    @app.put("/cases/{case_id:path}/events", response_model_exclude_defaults=True)
    async def put_case_events(
        case_id: str, batch: Annotated[list[CaseEvent], FailFast(), Body(max_length=MAX_EVENTS)]
    ) -> WriteResponse:
        """Replace all of a case's events, or create the case."""
        if not batch:
            raise HTTPException(422, "The list of events is empty. To remove a case, use DELETE /cases/{id}.")
        return await run_write(lambda: write_batch(batch, case_id))

    @app.delete("/cases/{case_id:path}", responses=_NOT_FOUND_RESPONSE)
    async def delete_case(case_id: str) -> DeleteResponse:
        """Delete all of a case's events."""
        if "\0" in case_id or not (count := (await run_write(lambda: service.store.replace_case(case_id, []))).deleted):
            raise HTTPException(404, _CASE_NOT_FOUND)
        return DeleteResponse(deleted=count)

    @app.get("/events", response_class=Response)
    def get_events() -> Response:
        """All events as a Parquet file, which `ppm fit` reads."""
        with service.store.open_reader() as reader:
            events = export_events(reader, service.deployment.log_builder.attributes)
        return Response(events.to_parquet(index=False), media_type="application/vnd.apache.parquet")


def _add_prediction_routes(app: FastAPI, service: Service) -> None:
    @app.get("/cases")
    def list_cases(
        response: Response,
        only_open: bool = False,
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int | None, Query(ge=0)] = None,
    ) -> list[Row]:
        """The rows of predictions.csv. The header X-Total-Count has their number before `offset` and `limit`."""
        with service.get_deployment().open_snapshot("open" if only_open else "all") as snapshot:
            table = snapshot.table
        table = table[table["status"] == "open"] if only_open else table
        response.headers["X-Total-Count"] = str(len(table))
        return to_rows(table.iloc[offset : None if limit is None else offset + limit])

    @app.get("/cases/{case_id:path}", responses=_NOT_FOUND_RESPONSE)
    def get_case(case_id: str, explain: bool = False, suffix: bool = False, wait: Wait = True) -> Row:
        """One row of predictions.csv. `explain` adds its reasons, and `suffix` its likeliest remaining activities."""
        deployment = service.get_deployment() if wait else service.deployment
        snapshot = deployment.load_case(case_id, wait, looks_ahead=explain or suffix)
        if snapshot.log.events.empty:
            raise HTTPException(404, _CASE_NOT_FOUND)
        return to_rows(snapshot.predict(explain=explain, suffix=suffix))[0]

    @app.get("/forecast")
    def get_forecast() -> list[Row]:
        """The rows of forecast.csv, for four weeks."""
        return to_rows(service.get_deployment().get_forecast())


def _add_worklist_routes(app: FastAPI, service: Service, title: str, webhook: Webhook | None) -> None:
    page = render_worklist(title)

    def send_if_changed(request: Request, body: bytes) -> Response:
        # A hash of the content is valid across restarts and replicas, whatever their options.
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "Cache-Control": "no-store"}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(body, headers=headers, media_type="application/json")

    @app.get("/", response_class=HTMLResponse)
    def get_worklist() -> HTMLResponse:
        """The open cases as a page, which polls for changes."""
        return HTMLResponse(page, headers={"Content-Security-Policy": "frame-ancestors 'none'"})

    @app.get("/worklist/status", include_in_schema=False)
    def get_status() -> JSONResponse:
        deployment = service.get_deployment()
        warnings = deployment.describe_misdated_events()
        if problem := service.model_problem:
            warnings.insert(0, f"The checkpoint cannot be used, so these figures come from the previous one. {problem}")
        if webhook and (problem := webhook.problem):
            warnings.append(problem)
        model = content.describe_model(deployment.model, deployment.predict_options)
        return JSONResponse({"model": model, "warnings": warnings})

    @app.get("/worklist/overview", include_in_schema=False)
    def get_overview(request: Request) -> Response:
        with service.get_deployment().open_snapshot("open") as snapshot:
            if snapshot.page_json is None:
                snapshot.page_json = to_json(content.build_overview(snapshot)).encode()
            return send_if_changed(request, snapshot.page_json)

    @app.get("/worklist/forecast", include_in_schema=False)
    def get_forecast(request: Request) -> Response:
        forecast = content.build_forecast(lambda: service.get_deployment().get_forecast(accepts_recent=True))
        return send_if_changed(request, to_json(forecast).encode())

    @app.get("/worklist/details", include_in_schema=False)
    def get_details(case_id: str) -> JSONResponse:
        snapshot = service.get_deployment().load_case(case_id, looks_ahead=True)
        return JSONResponse(content.build_details(snapshot, [case_id]))


def _handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
    """Describe the first error in one sentence. FastAPI's default response would echo the whole input."""
    first = error.errors()[0]
    error_type, (location, *path) = first["type"], first["loc"]
    if location != "body":
        return JSONResponse({"detail": f"{path[0]}: {first['msg']}."}, 422)
    if error_type == "too_long":
        return JSONResponse({"detail": f"A batch may hold {MAX_EVENTS:,} events. Nothing was stored."}, 413)
    if error_type == "json_invalid" or not path:
        message = "The body must be a JSON list of objects."
    elif len(path) == 1:
        message = f"Row {path[0] + 1} is not a JSON object with valid keys."
    elif error_type == "missing" or first["input"] is None:
        message = f"Row {path[0] + 1} has no value for {path[1]!r}."
    else:
        expected = f"a number, or text of at most {MAX_CHARACTERS:,} characters without a NUL"
        message = f"Row {path[0] + 1} has a bad value for {path[1][:60]!a}. It must be {expected}."
    return JSONResponse({"detail": f"{message} Nothing was stored."}, 422)


async def _handle_user_error(_: Request, error: UserError) -> JSONResponse:
    """503 if the database is unavailable, and 409 if the model cannot predict the stored events."""
    if isinstance(error, StorageError):
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "5"})
    return JSONResponse({"detail": format_message(str(error))}, 409)
