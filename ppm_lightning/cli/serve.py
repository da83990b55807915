"""`ppm serve`."""

import gc
import logging
import sys
import warnings
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from jsonargparse.typing import SecretStr

from ppm_lightning.cli.messages import get_log_name
from ppm_lightning.cli.trained import TrainedCommand, build_prediction_parser
from ppm_lightning.console import print_message
from ppm_lightning.errors import StaleExportWarning, UserError
from ppm_lightning.formatting import format_count
from ppm_lightning.report.worklist.snapshot import TrainedModel
from ppm_lightning.training.stored_run import StoredRun
from ppm_lightning.training.summary import describe_log

if TYPE_CHECKING:
    from ppm_lightning.data import EventLogDataModule
    from ppm_lightning.serve.service import Service

_EXTRA_MODULES = ("alembic", "fastapi", "fastapi_offline", "httpx", "uvicorn")
_GIL_SWITCH_SECONDS = 2e-4
"""A prediction releases the GIL in many array operations. While a write runs, it waits this long after each."""


def run(command: str, arguments: list[str]) -> None:
    parser = build_prediction_parser(command)
    add = parser.add_argument
    add("--storage", default="sqlite:///ppm_events.db", help="The SQLite or PostgreSQL database that keeps the events.")
    add("--host", default="127.0.0.1", help="The address to listen on. Any but a loopback address needs PPM_TOKEN.")
    add("--port", type=int, default=8000, help="The port to listen on. 0 selects a free one.")
    add("--webhook", type=SecretStr | None, help="Post each new alarm to this URL. It needs --alarm_cost.")
    trained_command = TrainedCommand(command, parser, arguments)
    if not all(map(find_spec, _EXTRA_MODULES)):
        raise UserError(
            f"ppm serve needs an extra: pip install '.[serve]' in a clone, or pip install {' '.join(_EXTRA_MODULES)}"
        )
    _serve(trained_command)


def _serve(command: TrainedCommand) -> None:
    import uvicorn

    from ppm_lightning.serve.app import create_app
    from ppm_lightning.serve.auth import open_listener, read_token
    from ppm_lightning.serve.service import Service
    from ppm_lightning.serve.store import EventStore, StorageError
    from ppm_lightning.serve.webhook import Webhook, parse_webhook_url

    def load_model(path: Path) -> TrainedModel:
        stored = StoredRun.open(path)
        return command.load_model(command.open_log(stored, **{"data.path": None}), stored)

    warnings.simplefilter("ignore", StaleExportWarning)  # The check would see only the requested cases.
    warnings.filterwarnings("ignore", ".*the SLA gives no deadline")  # The worklist marks those cases.
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("ppm_lightning.serve").setLevel(logging.INFO)
    options, token, title = command.options, read_token(), ""
    host, port = options["host"], options["port"]
    webhook_url = None if options["webhook"] is None else parse_webhook_url(options["webhook"].get_secret_value())
    if webhook_url and options["alarm_cost"] is None:
        raise UserError("`webhook` posts alarms, so it needs `alarm_cost` and `miss_cost`.")
    with open_listener(host, port, token) as listener, closing(EventStore(options["storage"])) as store:
        service = Service(store, command.find_checkpoint, load_model, command.predict_kwargs)
        deployment = service.deployment
        if command.overrides.keys() & {"data", "data.path"}:
            title = _import_log(service, command.open_log())
        with store.open_reader() as reader:
            events = format_count(reader.count_events(), "event")
        print_message(f"Predicting with {deployment.model.name}, from the {events} in {store.address}.")
        try:
            deployment.validate_events()
        except StorageError:
            raise
        except UserError as error:  # The service must start, because corrections go through it.
            print_message(f"Warning: {error}")
        if column := deployment.log_builder.deadline_column:
            print_message(f"Each case's deadline comes from its attribute {column!r}.")
        host = f"[{host}]" if ":" in host else host
        webhook = Webhook(service, webhook_url) if webhook_url else None
        app = create_app(service, title, token, ["localhost", "127.0.0.1", "[::1]", host], webhook)
        print_message(f"The worklist is at http://{host}:{listener.getsockname()[1]}/ and the API's docs are at /docs.")
        gc.freeze()  # A full collection of the imported modules' objects would stall a request.
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])


def _import_log(service: "Service", data: "EventLogDataModule") -> str:
    """Store the log's events and return its name. The log is not referenced afterwards, so its memory is freed."""
    counts = service.import_log(data.log)
    describe_log(data.log, service.deployment.model.predictor.preprocessor)
    updated = f", and updated {counts.updated:,}" if counts.updated else ""
    print_message(f"Stored {format_count(counts.new, 'new event')}{updated}.")
    return get_log_name(data)
