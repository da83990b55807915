"""The future of the whole process: forecasts, simulated logs and scenarios."""
