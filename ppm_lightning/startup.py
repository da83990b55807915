"""Process start-up and shutdown."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

is_embedded = ContextVar("is_embedded", default=False)
"""True while a command runs inside another program, whose collector and streams must stay unchanged."""


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Exclude the objects created in the block from garbage collection, unless `is_embedded`.

    Importing torch and Lightning creates a million objects that live until exit.
    """
    if is_embedded.get():
        yield
        return
    _suppress_exit_output()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def exit_with_parent() -> None:
    """Wait for the parent process to end, and then end this one. Run it in a daemon thread of a child process."""
    import multiprocessing

    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@cache
def _suppress_exit_output() -> None:
    """Triton, which PyTorch imports, reports each frozen object as a leak after the last exit handler."""
    atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
