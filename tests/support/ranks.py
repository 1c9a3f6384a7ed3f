"""Runs a function on several gloo ranks, on the CPU and over loopback.

    def _total(scale):                    # a top-level function of the test file
        x = torch.tensor(scale * dist.get_rank())
        dist.all_reduce(x)
        return x

    assert run_ranks(2, _total, 3) == [3, 3]

Ranks see no GPU, and share their imports, which would take longer than most tests: the first is
forked from a server that has imported PyTorch. It imports the test file, and forks the others.
"""

import collections
import contextlib
import datetime
import functools
import gc
import importlib
import inspect
import io
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    # torch.compile imports networkx on first use.
    preloaded = ["torch._dynamo", "networkx", "pytest", "transformer_engine.pytorch"]
    context.set_forkserver_preload(preloaded)
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": next(n for _, n in socket.if_nameindex() if n.startswith("lo")),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with mock.patch.dict(os.environ, environment):
        multiprocessing.forkserver.ensure_running()
    return context


def _dumps(value):
    """Once Megatron is imported, a tensor's plain pickle would make its reader import it too."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _loads(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def _fork(pipes):
    """Become one process for each pipe. Returns this one's rank."""
    gc.freeze()  # or each would walk, and so copy, all that has been imported
    rank = next((rank for rank in range(1, len(pipes)) if os.fork() == 0), 0)
    for other in pipes[:rank] + pipes[rank + 1 :]:
        other.close()  # so that a rank that dies is noticed at once
    return rank


def _ranks(pipes, store, timeout, imports, path, name, arguments):
    os.setpgrp()  # all ranks can then be ended together
    rank = 0
    try:
        torch.set_num_threads(1)
        function = runpy.run_path(path)[name]
        for module in imports:
            importlib.import_module(module)
        rank = _fork(pipes)
        patience = datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", f"file://{store}", patience, len(pipes), rank)
        torch.manual_seed(0)
        args, kwargs = _loads(arguments)
        result = function(*args, **kwargs)
        dist.barrier()
        pipes[rank].send_bytes(_dumps((None, result)))
    except BaseException:
        pipes[rank].send_bytes(_dumps((traceback.format_exc(), None)))
    pipes[rank].poll(timeout)  # stay connected, or the other ranks would report this one's exit
    os._exit(0)


def run_ranks(size, function, *args, timeout=120, imports=(), **kwargs):
    """Return each rank's result. The default process group is ready, and every seed is 0.

    `imports` names slow modules that the function would otherwise import on each rank.
    """
    context, results = _context(), {}
    call = inspect.getfile(function), function.__name__, _dumps((args, kwargs))
    ours, theirs = zip(*(context.Pipe() for _ in range(size)))
    with tempfile.TemporaryDirectory() as folder:
        arguments = theirs, f"{folder}/store", timeout, imports, *call
        first = context.Process(target=_ranks, args=arguments)
        first.start()
        try:
            for pipe in theirs:
                pipe.close()
            deadline = time.monotonic() + timeout
            while waiting := {pipe: rank for rank, pipe in enumerate(ours) if rank not in results}:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[*waiting.values()]} still ran after {timeout} s"
                for pipe in sorted(ready, key=waiting.get):
                    failure, results[waiting[pipe]] = _loads(pipe.recv_bytes())
                    assert failure is None, f"rank {waiting[pipe]} failed:\n{failure}"
        finally:
            first.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(first.pid, signal.SIGKILL)
            first.join()
            for pipe in ours:
                pipe.close()
    return [results[rank] for rank in range(size)]


class Traffic(TorchDispatchMode):
    """Counts the bytes of this rank's sends and its collectives' results, whoever starts them.

    `bytes` has a key such as ("gather", torch.uint8) for each kind and dtype that has occurred.
    """

    KINDS = "gather", "scatter", "reduce", "alltoall", "broadcast", "send"

    def __init__(self):
        super().__init__()
        self.bytes = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            for kind in [kind for kind in self.KINDS if kind in func.name()][:1]:
                for tensor in tree_leaves(args[0]):
                    self.bytes[kind, tensor.dtype] += tensor.nbytes
        return func(*args, **kwargs or {})
