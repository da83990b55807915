"""`Webhook`: posts each new alarm to a URL at least once.

One task finds the open cases that have an alarm and records them in the `Outbox`. Another delivers them. Requests wait
for neither. The URL may be a secret, so no message holds any part of it.
"""

import asyncio
import hashlib
import json
import logging
import time
import uuid
import weakref
from functools import partial

import anyio
import httpx
from pydantic_core import to_json

from ppm_lightning.console import format_message
from ppm_lightning.errors import UserError
from ppm_lightning.inference.alarms import get_risk_column
from ppm_lightning.serve.outbox import Alarm, Outbox
from ppm_lightning.serve.schemas import to_rows
from ppm_lightning.serve.service import Service

TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 300
_LEASE_MARGIN_SECONDS = 5
_IDLE_FACTOR = 4
"""After a search for alarms, the next waits this many times its duration, so searching takes a fifth of the time."""
_LOGGER = logging.getLogger(__name__)


def parse_webhook_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise UserError("`webhook` must be a URL that starts with http:// or https:// and a host name.")


class Webhook:
    """Call `run` in the server's event loop."""

    def __init__(self, service: Service, url: httpx.URL) -> None:
        self._service, self._url, self.outbox = service, url, Outbox(service.store)
        self._problems: dict[str, str | None] = {}
        self._searched_snapshot: weakref.ref | None = None
        self._limiter = anyio.CapacityLimiter(2)  # The request threads' pool can be exhausted.

    @property
    def problem(self) -> str | None:
        """Why the last search or delivery has failed. None if both have succeeded."""
        return " ".join(filter(None, list(self._problems.values()))) or None

    async def run(self) -> None:
        for name in ("httpx", "httpcore"):  # They log each request's URL.
            logging.getLogger(name).setLevel(logging.WARNING)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._search_periodically)
            tasks.start_soon(self._deliver_continuously)

    async def _search_periodically(self) -> None:
        while True:
            start = time.monotonic()
            try:
                await anyio.to_thread.run_sync(self._record_new_alarms, limiter=self._limiter)
                self._set_problem("search", None)
            except Exception as error:  # Such as a database outage. The next search repeats the work.
                self._set_problem("search", f"Cannot search for alarms: {_describe_error(error)}")
            await asyncio.sleep(max(POLL_INTERVAL_SECONDS, _IDLE_FACTOR * (time.monotonic() - start)))

    def _record_new_alarms(self) -> None:
        # A new snapshot follows each change of the events, of the model, and of the clock under `as_of=now`.
        with self._service.get_deployment().open_snapshot("open") as snapshot:
            if self._searched_snapshot and self._searched_snapshot() is snapshot:
                return
            table = snapshot.table
        if "alarm" in table:
            table = table[table["alarm"]]
            alarm_type = get_risk_column(table).removesuffix("_probability")
            keys = [_compute_key(alarm_type, case_id) for case_id in table["case_id"]]
            new_keys, alarms = self.outbox.find_new_keys(keys), []
            for row in to_rows(table.loc[[key in new_keys for key in keys]]):
                alarm_id, case_id = str(uuid.uuid4()), row["case_id"]
                body = to_json({"id": alarm_id, "type": alarm_type, "case": row}).decode()
                alarms.append(Alarm(_compute_key(alarm_type, case_id), alarm_id, case_id, body))
            self.outbox.add_alarms(alarms)
        self._searched_snapshot = weakref.ref(snapshot)

    async def _deliver_continuously(self) -> None:
        while True:
            try:
                async with httpx.AsyncClient(timeout=None) as client:
                    while True:
                        if not await self._deliver_next(client):
                            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            except Exception as error:  # A claimed alarm becomes due again when its lease ends.
                self._set_problem("delivery", f"Cannot deliver alarms: {_describe_error(error)}")
                await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _deliver_next(self, client: httpx.AsyncClient) -> bool:
        """Return True if an alarm was due and the receiver has accepted it."""
        run_in_thread = partial(anyio.to_thread.run_sync, limiter=self._limiter)
        if not (alarm := await run_in_thread(self.outbox.claim_alarm, TIMEOUT_SECONDS + _LEASE_MARGIN_SECONDS)):
            if self._problems.get("delivery") and not await run_in_thread(self.outbox.count_pending):
                self._set_problem("delivery", None)  # Another replica has delivered them.
            return False
        failure = await self._post_alarm(client, alarm)
        self._set_problem("delivery", failure and f"Cannot deliver alarms: {failure}. They will be sent again.")
        if failure:
            delay_seconds = min(POLL_INTERVAL_SECONDS * 2 ** min(alarm.attempt_count, 30), MAX_RETRY_DELAY_SECONDS)
            await run_in_thread(self.outbox.schedule_retry, alarm, delay_seconds)
        else:
            await run_in_thread(self.outbox.mark_delivered, alarm)
        return not failure

    async def _post_alarm(self, client: httpx.AsyncClient, alarm: Alarm) -> str | None:
        """Return why the delivery has failed, or None. Redirects are not followed, and the response is not read."""
        headers = {"Content-Type": "application/json", "Idempotency-Key": alarm.id}
        try:
            # httpx's own timeout applies to each read, so a slow receiver could exceed it indefinitely.
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                client.stream("POST", self._url, content=alarm.body, headers=headers) as response,
            ):
                return None if response.is_success else f"the webhook responded with status {response.status_code}"
        except TimeoutError:
            return f"the webhook did not respond within {TIMEOUT_SECONDS:g} s"
        except httpx.HTTPError as error:
            return f"the request to the webhook failed with {type(error).__name__}"

    def _set_problem(self, stage: str, problem: str | None) -> None:
        if problem and problem != self._problems.get(stage):
            _LOGGER.warning("%s", problem)
        self._problems[stage] = problem


def _compute_key(alarm_type: str, case_id: str) -> str:
    return hashlib.sha256(json.dumps([alarm_type, case_id]).encode()).hexdigest()


def _describe_error(error: Exception) -> str:
    """The text of a library's error could hold the URL."""
    return format_message(str(error)) if isinstance(error, UserError) else f"{type(error).__name__}."
