"""A process in which Triton compiles kernels, as one that has begun to interpret them cannot.

Tests share it, since it takes seconds to start.
"""

import functools
import inspect
import multiprocessing
import os
import runpy
import signal
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest


@functools.cache
def _process():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return pool, pool.submit(os.getpid).result()


def _call(path, name, *args):
    runpy.run_path(path)[name](*args)


def run_in_compiler(function, *args):
    """Call a top-level function of a test file there."""
    pytest.importorskip("triton")
    pool, pid = _process()
    call = pool.submit(_call, inspect.getfile(function), function.__name__, *args)
    try:
        call.result()
    except BaseException:  # the next test gets a new process
        _process.cache_clear()
        if not call.done():
            os.kill(pid, signal.SIGKILL)
        pool.shutdown()
        raise
