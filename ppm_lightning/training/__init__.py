"""One training run: its config, its trainer and its directory.

`config`, `devices`, `options`, `run_directory`, `stored_run` and `summary` serve prediction too, so importing them must
not import Lightning.
"""
