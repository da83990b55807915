"""The `ppm` command. Only this package parses or prints flags."""

from ppm_lightning.cli.dispatch import main, run_script

__all__ = ["main", "run_script"]
