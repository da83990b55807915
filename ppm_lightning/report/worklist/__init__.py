"""The worklist: one page of open cases, as a file or live from the service."""
