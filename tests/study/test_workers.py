"""How worker processes are started."""

import os
import sys
from multiprocessing import forkserver
from unittest import mock

import pytest

from ppm_lightning.study.workers import get_process_context, get_thread_count, start_fork_server


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("2,1", 2), (" 2 , 1", 2), ("", 4), ("0", 4), ("many", 4)])
def test_the_thread_count_is_the_outermost_level_of_omp_num_threads(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert get_thread_count(process_count=2) == expected


@pytest.mark.parametrize(("platform", "method"), [("darwin", "spawn"), ("win32", "spawn"), ("linux", "forkserver")])
def test_only_linux_uses_a_fork_server(platform, method):
    with mock.patch.object(sys, "platform", platform), mock.patch.object(forkserver, "ensure_running") as start_server:
        start_fork_server("ppm_lightning.study.trial")
        assert get_process_context().get_start_method() == method
    assert start_server.called == (method == "forkserver")
