"""The HTTP service: it stores events as they arrive, and predicts as `ppm predict` does."""
