"""Scores of a trained model: on held-out cases, on a newer export, and in a backtest."""
