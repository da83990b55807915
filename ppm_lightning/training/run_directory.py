"""The run directory and its files."""

import itertools
from pathlib import Path
from typing import Any

from ppm_lightning.atomic_io import write_text
from ppm_lightning.errors import UserError
from ppm_lightning.training.config import format_config, get_config_version, parse_config_text, read_config_text
from ppm_lightning.training.options import Options

BEST, LAST, REFIT = (Path("checkpoints", f"{name}.ckpt") for name in ("best", "last", "refit"))
CONFIG, METRICS, TEST_PREDICTIONS = "config.yaml", "metrics.json", "test_predictions.csv"
OPEN_CASE_SCORES = "open_case_scores.json"
_CONFIG_HEADER = "# The options of a ppm_lightning run. `ppm fit --config` repeats it.\n"


def create_run_directory(root: Any) -> Path:
    """Create the next lightning_logs/version_N. Concurrent runs get different directories."""
    parent = resolve_local_path(root or "", "trainer.default_root_dir") / "lightning_logs"
    suffixes = [path.name.removeprefix("version_") for path in parent.glob("version_*")]
    for version in itertools.count(max(map(int, filter(str.isdigit, suffixes)), default=-1) + 1):
        try:
            (run_directory := parent / f"version_{version}").mkdir(parents=True)
            break
        except OSError as error:
            if not run_directory.exists():  # Otherwise a concurrent run has just created it.
                raise UserError(
                    f"Cannot write in {parent}: {error.strerror}. Set `trainer.default_root_dir`."
                ) from error
    return run_directory


def resolve_local_path(path: Any, option: str) -> Path:
    if "://" in str(path):
        raise UserError(f"`{option}` takes a local directory, not a URL, since files are replaced atomically.")
    return Path(path).expanduser().absolute()


def find_checkpoint(location: str | Path, *names: Path) -> Path:
    """Return the checkpoint at `location`, or if that is a run directory, the first of `names` that exists in it."""
    path = Path(location).expanduser()
    if path.is_dir():
        path = next((path / name for name in names if (path / name).exists()), path / names[-1])
    if not path.is_file():
        raise UserError(f"There is no checkpoint {path}. `ppm fit` writes lightning_logs/version_N/{names[-1]}.")
    return path.absolute()


def write_run_config(run_directory: Path, options: Options) -> None:
    write_text(run_directory / CONFIG, _CONFIG_HEADER + format_config(options))


def read_run_config(directory: Path) -> Options | None:
    """Return the unmigrated options in config.yaml, or None if it is missing, corrupt or not written by a run."""
    try:
        options = parse_config_text(text := read_config_text(directory / CONFIG))
    except UserError:
        return None
    return options if text.startswith(_CONFIG_HEADER) or get_config_version(options) == 1 else None


def remove_stale_outputs(run_directory: Path) -> None:
    """Remove the files that derive from `best.ckpt`, before it is replaced."""
    for name in (REFIT, METRICS, TEST_PREDICTIONS, OPEN_CASE_SCORES):
        (run_directory / name).unlink(missing_ok=True)
