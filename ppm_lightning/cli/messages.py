"""The help texts and messages that the commands on a run share."""

from pathlib import Path
from typing import Any, NoReturn

from jsonargparse.typing import SecretStr

from ppm_lightning.errors import UserError
from ppm_lightning.logs.database import is_database_url
from ppm_lightning.training.config import format_config
from ppm_lightning.training.options import Options, merge_options
from ppm_lightning.training.stored_run import LogSource, StoredRun

CHECKPOINT_HELP = "A checkpoint or a run directory. The run's options come from it."
INTERVAL_HELP = "The fraction of true values that intervals cover."


def make_missing_checkpoint_error(command: str) -> UserError:
    return UserError(f"ppm {command} needs a trained model: --ckpt_path lightning_logs/version_N")


def print_stored_config(stored: StoredRun, overrides: Options) -> NoReturn:
    overrides = {name: str(value) if isinstance(value, SecretStr) else value for name, value in overrides.items()}
    print(format_config(merge_options(stored.options, overrides)), end="")
    raise SystemExit(0)


def get_log_name(data: Any) -> str:
    """Return a short name for the log of a `LogSource` or a data module."""
    if not data.path:
        return data.name if isinstance(data, LogSource) else type(data).__name__
    return "query" if is_database_url(data.path) else Path(data.path).name.partition(".")[0]


def shorten_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
