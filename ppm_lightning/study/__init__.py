"""Grids and searches over logs, backbones, tasks and MTO methods, stored in Optuna."""
